"""`watch.resync()`: the only code that changes the user's objects. It plans first, so that it does all or nothing."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.messages import say
from gradwatch.probes import shapes
from gradwatch.probes.tensors import is_distributed, tensors_in
from gradwatch.records import Repair, Shape
from gradwatch.repair import kept_rows
from gradwatch.repair.kept_rows import Survivors
from gradwatch.tracking.models import Models
from gradwatch.tracking.optimizers import Optimizers, TrackedOptimizer
from gradwatch.wording import agree, names

State = dict[Any, Any]


@dataclass
class _Plan:
    """For one optimizer: each group's new tensors, and the state to drop and to set."""

    optimizer: Optimizer
    groups: list[list[Tensor]]
    dropped: list[Tensor] = field(default_factory=list)
    states: list[tuple[Tensor, State]] = field(default_factory=list)


def resync(models: Models, optimizers: Optimizers, kept: Mapping[str, Mapping[int, Any]] | None) -> Repair:
    parameters = models.parameters()
    _refuse_what_cannot_be_mended(models, parameters)
    planner = _Planner(models, parameters, kept_rows.read_kept(kept, parameters))
    members = [pair for pair in optimizers.live() if pair[0].owned]
    with torch.no_grad():
        plans = [planner.plan(tracked, optimizer) for tracked, optimizer in members]
    planner.place_newcomers(plans)
    said = planner.said
    former = models.former_shapes
    pinned = [name for name, tensor in parameters.items() if name in former and _is_pinned(tensor, former[name][-1])]
    # zero_grad() has not reached the new parameters, so whatever they have has piled up.
    unfit = {misfit.name for misfit in shapes.gradient_misfits(parameters)}.union(said["repointed"], said["added"])
    cleared = [name for name, tensor in parameters.items() if name in unfit and tensor.grad is not None]

    for name in cleared:
        parameters[name].grad = None
    for name in pinned:
        _release(parameters[name])
    for plan in plans:
        _apply(plan, parameters)
    models.added.clear()
    optimizers.note_model_change()

    lists = {key: tuple(dict.fromkeys(found)) for key, found in said.items()}
    done = Repair(**lists, gradients_dropped=tuple(cleared), graphs_released=tuple(pinned))
    if done.state_reset:
        say(
            f"gradwatch: resync() reset the optimizer state of {names(done.state_reset)}, since it could not tell "
            "which rows survived; kept={name: {dim: indices}} would carry it over"
        )
    if done.left_out:
        say(
            f"gradwatch: resync() left {names(done.left_out)} out, since more than one parameter group could take "
            f"{agree(done.left_out, 'it', 'them')}; use add_param_group()"
        )
    return done


def _refuse_what_cannot_be_mended(models: Models, parameters: Mapping[str, Tensor]) -> None:
    if models.sharded or (models.edits and any(map(is_distributed, parameters.values()))):
        raise RuntimeError("resync() cannot mend sharded parameters: shard the model and build the optimizer again")
    if models.wrapper_is_stale:
        gc.collect()  # a wrapper that was deleted may linger in a cycle
    if models.wrapper_is_stale:
        raise RuntimeError(
            "resync() cannot mend a DistributedDataParallel wrapper, which keeps the old parameters: keep its .module, "
            "delete the wrapper, call resync(), and wrap the module again. Nothing was changed"
        )


class _Planner:
    def __init__(self, models: Models, parameters: dict[str, Tensor], kept: Mapping[str, Survivors]) -> None:
        keys = ("repointed", "added", "removed", "left_out", "state_carried", "state_reset", "state_moved")
        self.said: dict[str, list[str]] = {key: [] for key in keys}
        self._models = models
        self._parameters = parameters
        self._names = {id(tensor): name for name, tensor in parameters.items()}
        self._kept = kept

    def plan(self, tracked: TrackedOptimizer, optimizer: Optimizer) -> _Plan:
        plan = _Plan(optimizer, [])
        held = set(map(id, tensors_in(optimizer)))
        for group in optimizer.param_groups:
            plan.groups.append([])
            for old in group["params"]:
                former_name = tracked.dropped.get(id(old))
                name = self._names.get(id(old)) or self._heir(former_name, old, held)
                if name is None and former_name:
                    plan.dropped.append(old)
                    self.said["removed"].append(former_name)
                    continue
                new = self._parameters[name] if name else old
                plan.groups[-1].append(new)
                if name and new is not old:
                    held.add(id(new))
                    plan.dropped.append(old)
                    self.said["repointed"].append(name)
                if name:
                    self._plan_state(plan, group, name, old, new)
        return plan

    def place_newcomers(self, plans: Sequence[_Plan]) -> None:
        """A new parameter joins the group of its nearest relatives, if they agree on one."""
        groups = [group for plan in plans for group in plan.groups]
        # Where an optimizer has been rebuilt, the newest is the one that will step.
        homes = {id(tensor): index for index, group in enumerate(groups) for tensor in group}
        placed = [(name, tensor) for name, tensor in self._parameters.items() if id(tensor) in homes]
        for name, tensor in self._parameters.items():
            if name in self._models.added and id(tensor) not in homes and tensor.requires_grad and groups:
                # Weight decay usually goes by whether a parameter is a matrix.
                alike = [pair for pair in placed if (pair[1].dim() > 1) == (tensor.dim() > 1)] or placed
                nearness = [_kinship(name, other) for other, _ in alike]
                nearest = {homes[id(each)] for (_, each), n in zip(alike, nearness, strict=True) if n == max(nearness)}
                if len(nearest) == 1 or len(groups) == 1:
                    groups[nearest.pop() if nearest else 0].append(tensor)
                    self.said["added"].append(name)
                else:
                    self.said["left_out"].append(name)

    def _heir(self, former_name: str | None, old: Tensor, held: set[int]) -> str | None:
        """The parameter that has taken this tensor's place."""
        if former_name:
            # torch's pruning and parametrizations move a parameter to another name.
            layer, _, key = former_name.rpartition(".")
            moved = f"{layer}.parametrizations.{key}.original".lstrip(".")
            spellings = (former_name, f"{former_name}_orig", former_name.removesuffix("_orig"), moved)
            found = [name for name in spellings if name in self._parameters][:1]
        elif id(old) in self._models.parameter_ids or type(old) is not torch.nn.Parameter:
            found = []
        else:  # replaced before attach(), or copied: only equal values can tell
            found = [
                name
                for name, new in self._parameters.items()
                if id(new) not in held and old.grad is None and kept_rows.are_equal(old, new)
            ]
        return found[0] if len(found) == 1 and id(self._parameters[found[0]]) not in held else None

    def _plan_state(self, plan: _Plan, group: dict[str, Any], name: str, old: Tensor, new: Tensor) -> None:
        optimizer = plan.optimizer
        state, rows = shapes.state_of(optimizer, old), self._kept.get(name)
        if not state or isinstance(optimizer, torch.optim.LBFGS):
            return
        former = self._models.former_shapes
        old_shape: Shape | None = tuple(old.shape)
        if new is old:
            misfit = any(shapes.state_misfits(optimizer, {name: new}, former))
            if not misfit and not (rows and kept_rows.only_reorders(rows, tuple(new.shape))):
                self._plan_move(plan, name, new, state)
                return
            candidates = reversed(former.get(name, [])) if misfit else [tuple(new.shape)]
            old_shape = next((shape for shape in candidates if _is_state_for(optimizer, state, shape)), None)
        elif rows is None:
            rows = kept_rows.match(old, new)
        carried = None
        if rows is not None and old_shape is not None and _is_state_for(optimizer, state, old_shape):
            kept_rows.check_fit(name, rows, old_shape, tuple(new.shape))
            carried = _carry(optimizer, group, state, rows, old_shape, new)
        self.said["state_reset" if carried is None else "state_carried"].append(name)
        plan.states.append((new, _fresh_state(optimizer, group, state, new) if carried is None else carried))

    def _plan_move(self, plan: _Plan, name: str, tensor: Tensor, state: State) -> None:
        # An optimizer with hooks of its own may keep its state on the host on purpose.
        away = {} if plan.optimizer._optimizer_step_pre_hooks else shapes.state_elsewhere(plan.optimizer, tensor)
        if away:
            self.said["state_moved"].append(name)
            plan.states.append((tensor, state | {key: value.to(tensor.device) for key, value in away.items()}))


def _kinship(name: str, other: str) -> int:
    pairs = list(zip(name.split("."), other.split("."), strict=False))
    return next((depth for depth, (one, two) in enumerate(pairs) if one != two), len(pairs))


def _is_state_for(optimizer: Optimizer, state: State, shape: Shape) -> bool:
    """Whether every entry is a plain number, or a tensor laid out like a parameter of this shape."""
    return all(
        (value.numel() == 1 and (key == "step" or not value.dim()))
        or value.shape == shapes.expected_state_shape(optimizer, key, shape)
        if isinstance(value, Tensor)
        else value is None or isinstance(value, (int, float, str))
        for key, value in state.items()
    )


def _carry(
    optimizer: Optimizer, group: dict[str, Any], state: State, rows: Survivors, old_shape: Shape, new: Tensor
) -> State:
    carried = dict(state)
    for key, value in state.items():
        if isinstance(value, Tensor) and value.dim() and key != "step":
            shape = shapes.expected_state_shape(optimizer, key, tuple(new.shape))
            # A factored moment has averaged one dimension away.
            averaged = {"row_var": len(shape) - 1, "col_var": len(shape) - 2}.get(key)
            own_rows = {dim: pair for dim, pair in rows.items() if dim != averaged}
            start = group["lr"] if key == "step_size" else group.get("initial_accumulator_value", 0)
            moved = kept_rows.gather(value, own_rows, shape, float(start)).to(new.device)
            # Fused optimizers need the parameter's own strides.
            carried[key] = torch.empty_like(new, dtype=moved.dtype).copy_(moved) if shape == new.shape else moved
        elif isinstance(value, Tensor):
            carried[key] = value.to(new.device if shapes.belongs_on_device(optimizer, value) else "cpu", copy=True)
    return carried


def _fresh_state(optimizer: Optimizer, group: dict[str, Any], state: State, new: Tensor) -> State:
    if isinstance(optimizer, torch.optim.Adagrad):  # it makes its state when built, not at the first step
        return {
            "step": torch.zeros_like(state["step"]),
            "sum": torch.full_like(new, group["initial_accumulator_value"]),
        }
    return {}


def _is_pinned(tensor: Tensor, former_shape: Shape) -> bool:
    if not tensor.requires_grad:
        return True  # its node cannot be asked for, and may matter once it is unfrozen
    shapes.note_resize(tensor, former_shape)
    return shapes.pinned_shape(shapes.accumulator_of(tensor)) is not None


def _release(tensor: Tensor) -> None:
    """Data of another dtype makes autograd forget the parameter's node, and the old shape with it."""
    data = tensor.data
    if data.is_floating_point() or data.is_complex():
        tensor.data = data.new_empty(0, dtype=torch.float16 if data.dtype == torch.float32 else torch.float32)
        tensor.data = data


def _apply(plan: _Plan, parameters: Mapping[str, Tensor]) -> None:
    optimizer = plan.optimizer
    known = {id(tensor): name for name, tensor in parameters.items()}
    flat_misfit = isinstance(optimizer, torch.optim.LBFGS) and any(
        shapes.state_misfits(optimizer, parameters, dict.fromkeys(parameters, ()))
    )
    changed = False
    for group, tensors in zip(optimizer.param_groups, plan.groups, strict=True):
        changed |= list(map(id, tensors)) != list(map(id, group["params"]))
        if "param_names" in group:
            given = dict(zip(map(id, group["params"]), group["param_names"], strict=False))
            group["param_names"] = [given.get(id(tensor)) or known[id(tensor)] for tensor in tensors]
        # In place: L-BFGS, and users, keep the list itself.
        group["params"][:] = tensors
    for tensor in plan.dropped:
        optimizer.state.pop(tensor, None)
    for tensor, state in plan.states:
        optimizer.state.pop(tensor, None)
        if state:
            optimizer.state[tensor] = state
    if isinstance(optimizer, torch.optim.LBFGS) and (changed or flat_misfit):
        optimizer.state.clear()
        optimizer._numel_cache = None
