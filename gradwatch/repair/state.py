"""Cuts one parameter's optimizer state to its new rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.interrupts import pass_on
from gradwatch.probes import rows, shapes
from gradwatch.probes.rows import Rows
from gradwatch.records import Shape

State = dict[Any, Any]


@dataclass(frozen=True)
class Heir:
    name: str
    tensor: Tensor
    group: dict[str, Any]
    # None resets the state.
    rows: Rows | None


def fits(optimizer: Optimizer, state: State, shape: Shape) -> bool:
    """Whether every entry is a plain number, or a tensor laid out like a parameter of this shape."""
    return all(
        (value.numel() == 1 and (key == "step" or not value.dim()))
        or value.shape == shapes.expected_state_shape(optimizer, key, shape)
        if isinstance(value, Tensor)
        else value is None or isinstance(value, (int, float, str))
        for key, value in state.items()
    )


def hand_over(optimizer: Optimizer, state: State, heir: Heir) -> bool:
    """It empties `state` as it goes, to free the memory. False if the heir starts afresh."""
    step = state.get("step")
    if heir.rows is not None:
        try:
            optimizer.state[heir.tensor] = {key: _cut(optimizer, key, state.pop(key), heir) for key in list(state)}
            return True
        except (RuntimeError, MemoryError, TypeError) as error:  # a full device, or a kind of tensor with no indexing
            pass_on(error)
    state.clear()
    if isinstance(optimizer, torch.optim.Adagrad):  # it makes its state when built, not at the first step
        start = torch.full_like(heir.tensor, heir.group["initial_accumulator_value"])
        optimizer.state[heir.tensor] = {"step": torch.zeros_like(torch.as_tensor(step)), "sum": start}
    return False


def _cut(optimizer: Optimizer, key: str, value: object, heir: Heir) -> object:
    new = heir.tensor
    if not isinstance(value, Tensor):
        return value
    if not value.dim() or key == "step":
        return value.to(new.device if shapes.belongs_on_device(optimizer, value) else "cpu", copy=True)
    shape = shapes.expected_state_shape(optimizer, key, tuple(new.shape))
    # A factored moment has averaged one dimension away.
    averaged = {"row_var": len(shape) - 1, "col_var": len(shape) - 2}.get(key) if shape != new.shape else None
    own_rows = {dim: sources for dim, sources in (heir.rows or {}).items() if dim != averaged}
    start = heir.group["lr"] if key == "step_size" else heir.group.get("initial_accumulator_value", 0)
    moved = rows.gather(value, own_rows, lambda: value.new_full(shape, float(start))).to(new.device)
    # Fused optimizers need the parameter's own strides.
    if shape == new.shape and moved.stride() != new.stride():
        return torch.empty_like(new, dtype=moved.dtype).copy_(moved)
    return moved
