"""Reads and checks `kept=`, by which the user says which rows survived."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwatch.model.row_matching import Rows
from gradwatch.records import Shape


def read(kept: Any, models: Sequence[Mapping[str, Tensor]]) -> dict[int, Rows]:
    """Returns, by each parameter's id, the old positions of its first rows. Any further rows are new.

    `models` has the parameters of each watch by name.
    """
    if kept is None:
        return {}
    if not isinstance(kept, Mapping) or not all(isinstance(dims, Mapping) for dims in kept.values()):
        raise TypeError('kept must be {name: {dim: indices}}, such as {"fc.weight": {0: [0, 2, 5]}}')
    rows_by_id: dict[int, Rows] = {}
    for name, dims in kept.items():
        tensor = _parameter(name, models)
        rank = tensor.dim()
        rows = rows_by_id.setdefault(id(tensor), {})
        for dim, indices in dims.items():
            if type(dim) is not int or not -rank <= dim < rank:
                raise ValueError(f"kept[{name!r}] names dimension {dim!r}, but the parameter has {rank}")
            old = _positions(name, indices)
            if len(old) > (size := tensor.shape[dim]):
                raise ValueError(f"kept[{name!r}][{dim}] has {len(old)} indices, but that dimension is now {size}")
            if not torch.equal(rows.setdefault(dim % rank, old), old):
                raise ValueError(f"kept[{name!r}][{dim}] differs from what kept says of that weight under another name")
    return rows_by_id


def describes(given: Rows, rows: Rows) -> bool:
    """Returns whether what the user gave agrees with the rows of a known cut."""
    return all(dim in rows and torch.equal(rows[dim][: len(old)], old) for dim, old in given.items())


def _parameter(name: object, models: Sequence[Mapping[str, Tensor]]) -> Tensor:
    matches = [parameters[name] for parameters in models if isinstance(name, str) and name in parameters]
    if len(matches) > 1:
        raise ValueError(
            f"kept names {name!r}, which {len(matches)} watches have; call resync() on the one that you mean"
        )
    if not matches:
        close = difflib.get_close_matches(str(name), [key for parameters in models for key in parameters], n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"kept names {name!r}, which is not a parameter{hint}")
    return matches[0]


def _positions(name: str, indices: Any) -> Tensor:
    try:
        positions = torch.as_tensor(indices, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        positions = None
    if positions is None or positions.dim() != 1 or (positions.is_floating_point() and positions.numel()):
        raise TypeError(f"kept[{name!r}] needs a list of whole numbers, or a boolean mask, for each dimension")
    return positions.nonzero().flatten() if positions.dtype == torch.bool else positions.long()


def checked(name: str, rows: Rows, old_shape: Shape, new_shape: Shape) -> Rows:
    """Checks the user's rows against a change of shape, and returns them with -1 added for each new row."""
    if len(old_shape) != len(new_shape):
        raise ValueError(f"kept cannot describe {name!r}, which went from {old_shape} to {new_shape}")
    for dim, (old_size, new_size) in enumerate(zip(old_shape, new_shape, strict=True)):
        if dim not in rows:
            if old_size != new_size:
                raise ValueError(f"kept[{name!r}] lacks dimension {dim}, which went from {old_size} to {new_size}")
            continue
        old = rows[dim]
        if len(old) < new_size < old_size:
            raise ValueError(f"kept[{name!r}][{dim}] has {len(old)} indices, but {new_size} of {old_size} remain")
        if len(old) and not 0 <= int(old.min()) <= int(old.max()) < old_size:
            raise ValueError(f"kept[{name!r}][{dim}] has indices outside the old size, {old_size}")
    return {dim: torch.cat([old, old.new_full((new_shape[dim] - len(old),), -1)]) for dim, old in rows.items()}
