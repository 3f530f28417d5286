"""`resync()`: the only code that changes the user's objects. Every check and refusal comes before the first change."""

from __future__ import annotations

import gc
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.heap.schedulers import search as search_for_schedulers
from gradwatch.model.models import Models
from gradwatch.model.optimizers import TrackedOptimizer
from gradwatch.model.surgery import Surgery
from gradwatch.read import objects, shapes
from gradwatch.read.tensors import is_distributed, is_tensor, read_data, tensors_in, write_data
from gradwatch.records import Repair, Shape
from gradwatch.repair import copies, fresh_state, kept, schedulers, state
from gradwatch.repair.members import Members, Planner, RepairLog
from gradwatch.repair.state import Recipient
from gradwatch.repair.subject import Subject
from gradwatch.repair.survivors import Survivors
from gradwatch.support.messages import say
from gradwatch.support.wording import agree, names


def resync(
    runs: Sequence[tuple[Subject, int]], given_kept: Mapping[str, Mapping[int, Any]] | None, given_copies: object
) -> Repair:
    """Mends the optimizers, schedulers and copies of some runs, each of which comes with its present step.

    `given_kept` and `given_copies` are the user's arguments `kept` and `copies`, which have not been checked yet.
    """
    log: RepairLog = defaultdict(list)
    with _plain_torch():
        for run, _ in runs:
            _refuse_what_cannot_be_mended(run.models)
        kept_rows = kept.read(given_kept, [run.models.by_every_name() for run, _ in runs])
        plans = [_Plan(run, step, Survivors(run.models, kept_rows, step), log) for run, step in runs]
        watched = [(plan.run.models, plan.survivors) for plan in plans]
        copy_plans = [copies.plan(user_copy, watched) for user_copy in copies.read(given_copies)]
        for plan in plans:
            plan.apply()
        for copy_plan in copy_plans:
            copy_plan.apply(log)
    # Another optimizer, or a wrapper, may have had to reset its own state of the same parameter.
    reset = set(log["state_reset"])
    log["state_carried"] = [name for name in log["state_carried"] if name not in reset]
    repair = Repair(**{field: tuple(dict.fromkeys(entries)) for field, entries in log.items()})
    _warn(repair)
    return repair


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Leaves whatever mode the caller is in, such as inference mode or another default device."""
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
        yield


def _refuse_what_cannot_be_mended(models: Models) -> None:
    parameters = models.parameters()
    if models.sharded or (models.edits and any(map(is_distributed, parameters.values()))):
        raise RuntimeError("resync() cannot mend sharded parameters: shard the model and build the optimizer again")
    if unfit := [name for name, tensor in parameters.items() if tensor.requires_grad and tensor.is_inference()]:
        raise RuntimeError(
            f"{names(unfit)} {agree(unfit, 'was', 'were')} made in inference mode, and cannot train: prune under "
            "torch.no_grad(), or inside torch.inference_mode(False). Nothing was changed"
        )
    if models.wrapper_is_stale:
        gc.collect()  # a wrapper that was deleted may linger in a cycle
    if models.wrapper_is_stale:
        raise RuntimeError(
            "resync() cannot mend a DistributedDataParallel wrapper, which keeps the old parameters: keep its .module, "
            "delete the wrapper, call resync(), and wrap the module again. Nothing was changed"
        )


class _Handover(NamedTuple):
    """An optimizer's state for one tensor, and the parameters that get it. With no recipient, the state is dropped."""

    optimizer: Optimizer
    old: Tensor
    recipients: list[Recipient]


class _Plan:
    """The repair of one watch. Making it changes nothing of the user's; it holds indices, and no new tensor."""

    def __init__(self, run: Subject, step: int, survivors: Survivors, log: RepairLog) -> None:
        self.run = run
        self.survivors = survivors
        self._log = log
        self._parameters = run.models.parameters()
        self._planner = Planner(run.models, self._parameters, log)
        wrappers = _Wrappers()
        with search_for_schedulers(run.search, run.optimizers, step, on_instance=wrappers.consider) as schedules:
            self._scheduler_moves = schedulers.plan_moves(run, schedules)

        self._members = [
            self._planner.plan(tracked, optimizer)
            for tracked, optimizer in run.optimizers.live()
            if tracked.owned and _may_change(tracked)
        ]
        self._planner.place_newcomers(self._members)
        self._planner.keep_order(self._members)
        self._learn_rows(step)

        wrappers_by_id = wrappers.by_inner_id([optimizer for _, optimizer in run.optimizers.live()])
        self._handovers: list[_Handover] = []
        # The parameters that need the state with which their optimizer starts.
        self._stateless: list[tuple[Optimizer, Recipient]] = []
        for members in self._members:
            for optimizer in (members.optimizer, *wrappers_by_id.get(id(members.optimizer), ())):
                self._handovers += self._plan_handovers(optimizer, members)
            self._stateless += self._plan_stateless(members)
        self._check_fresh_state()

    def apply(self) -> None:
        self._drop_gradients_and_graphs()
        # Each part of the plan is let go once it is done, so that the old tensors are freed one by one.
        while self._members:
            members = self._members.pop()
            have_rows_moved = any(map(self.survivors.has_moved, tensors_in(members.optimizer)))
            self._planner.apply(members, have_rows_moved)
        self._handovers.reverse()
        while self._handovers:
            self._hand_over(*self._handovers.pop())
        for optimizer, recipient in self._stateless:
            fresh_state.give(optimizer, recipient.group, recipient.tensor)
        self._move_state_to_devices()
        self._log["schedulers_moved"] += [move.apply() for move in self._scheduler_moves]
        self.survivors.finish()
        left_out_ids = {id(self._parameters.get(name)) for name in self._log["left_out"]}
        self.run.models.replacements.newcomers.intersection_update(left_out_ids)
        self.run.optimizers.note_model_change()

    def _learn_rows(self, step: int) -> None:
        """Compares values, to learn of the cuts and reorders that no hook saw."""
        surgery = Surgery(self.run.models, self.run.optimizers)
        for members in self._members:
            for old, replacements in members.replacements:
                surgery.notice_unheard_reorder(step, old, old)
                for new in replacements:
                    if new is not old:
                        surgery.notice_unheard_reorder(step, new, new)
                        self.survivors.compare(old, new)
        self.survivors.resolve_ambiguous_rows(list(self._parameters.values()))

    def _plan_handovers(self, optimizer: Optimizer, members: Members) -> Iterator[_Handover]:
        """Yields what must happen to the state of `optimizer`, which is the members' own or a wrapper around that."""
        if isinstance(optimizer, torch.optim.LBFGS):
            return  # its state is one flat history, which the planner resets
        name_by_id = self._planner.names
        groups = members.group_by_id()
        for old, replacements in members.replacements:
            stays = bool(replacements) and replacements[0] is old
            if not _has_state(optimizer, old):
                if not stays:
                    yield _Handover(optimizer, old, [])
                continue
            if stays and (
                id(old) not in name_by_id or self.survivors.are_in_order(optimizer, name_by_id[id(old)], old)
            ):
                continue
            recipients = []
            for new in replacements:
                name = name_by_id[id(new)]
                group = groups[id(new)]
                rows = self.survivors.for_state(optimizer, group, name, old, new)
                recipients.append(Recipient(name, new, group, rows))
            yield _Handover(optimizer, old, recipients)

    def _plan_stateless(self, members: Members) -> Iterator[tuple[Optimizer, Recipient]]:
        """Yields the parameters that join an optimizer and inherit no state."""
        optimizer = members.optimizer
        groups = members.group_by_id()
        settled_ids = set(map(id, tensors_in(optimizer)))
        for old, replacements in members.replacements:
            if _has_state(optimizer, old):
                settled_ids.update(map(id, replacements))
        for tensors in members.groups:
            for tensor in tensors:
                if id(tensor) not in settled_ids:
                    yield optimizer, Recipient(self._planner.names[id(tensor)], tensor, groups[id(tensor)], None)

    def _check_fresh_state(self) -> None:
        """Raises if an optimizer must start some state afresh, and cannot. One parameter of each is enough to tell."""
        reset = [
            (optimizer, recipient)
            for optimizer, _, recipients in self._handovers
            for recipient in recipients
            if recipient.rows is None
        ]
        one_each = {id(optimizer): (optimizer, recipient) for optimizer, recipient in (*reset, *self._stateless)}
        for optimizer, recipient in one_each.values():
            fresh_state.check(optimizer, recipient.group, recipient.name)

    def _drop_gradients_and_graphs(self) -> None:
        """Drops the gradients that are no longer valid, and frees parameters from graphs that pin an old shape."""
        log = self._log
        invalid = {misfit.name for misfit in shapes.gradient_misfits(self._parameters)}
        invalid.update(recipient.name for handover in self._handovers for recipient in handover.recipients)
        # zero_grad() has not reached the new parameters, so whatever they have has piled up.
        invalid.update(log["repointed"], log["added"])
        for name, tensor in self._parameters.items():
            if name in invalid and tensor.grad is not None:
                tensor.grad = None
                log["gradients_dropped"].append(name)
            other_shapes = [shape for shape in self.survivors.former_shapes(name, tensor) if shape != tensor.shape]
            if other_shapes and _is_pinned(tensor, other_shapes[-1]):
                _release_from_graphs(tensor)
                log["graphs_released"].append(name)

    def _hand_over(self, optimizer: Optimizer, old: Tensor, recipients: list[Recipient]) -> None:
        old_state = optimizer.state.pop(old, {})
        old_state = dict(old_state) if isinstance(old_state, dict) else {}
        for recipient in recipients:
            # `hand_over` empties the dict to free its tensors, so all but the last recipient get a copy.
            own_state = old_state if recipient is recipients[-1] else dict(old_state)
            if state.hand_over(optimizer, own_state, recipient):
                self._log["state_carried"].append(recipient.name)
            else:
                self._log["state_reset"].append(recipient.name)
                self._stateless.append((optimizer, recipient))

    def _move_state_to_devices(self) -> None:
        for tracked, optimizer in self.run.optimizers.live():
            # An optimizer with hooks of its own may keep its state on the host on purpose.
            if not tracked.owned or optimizer._optimizer_step_pre_hooks:
                continue
            for name, tensor in self.run.models.held_by(optimizer).items():
                for key in list(shapes.state_elsewhere(optimizer, tensor)):
                    optimizer.state[tensor][key] = optimizer.state[tensor][key].to(tensor.device)
                    self._log["state_moved"].append(name)


class _Wrappers:
    """Collects wrappers such as Lookahead, which hold an optimizer and keep a `state` of their own."""

    def __init__(self) -> None:
        # Each wrapper, the id of its state, and the ids of the optimizers that it holds.
        self._wrappers: list[tuple[Any, int, list[int]]] = []

    def consider(self, instance: object, attributes: Mapping[str, Any]) -> None:
        own_state: Any = attributes.get("state")
        if not issubclass(type(own_state), dict):
            return
        inner_ids = [id(value) for value in attributes.values() if issubclass(type(value), Optimizer)]
        if not inner_ids:
            return
        # A trainer may hold an optimizer and a `state` too. Only a wrapper both steps and keys its state by parameter.
        steps = any("step" in objects.class_attributes(base) for base in objects.bases(type(instance)))
        if steps and any(map(is_tensor, dict.keys(own_state))):
            self._wrappers.append((instance, id(own_state), inner_ids))

    def by_inner_id(self, optimizers: Sequence[Optimizer]) -> dict[int, list[Optimizer]]:
        """Returns the wrappers by the id of the optimizer inside. It leaves out any that only share another's state."""
        state_ids = {id(optimizer.state) for optimizer in optimizers}
        wrappers: dict[int, list[Optimizer]] = {}
        for wrapper, state_id, inner_ids in self._wrappers:
            if state_id not in state_ids:
                state_ids.add(state_id)
                for inner_id in inner_ids:
                    wrappers.setdefault(inner_id, []).append(wrapper)
        return wrappers


def _has_state(optimizer: Optimizer, tensor: Tensor) -> bool:
    entry = optimizer.state.get(tensor)
    return bool(entry) if isinstance(entry, dict) else entry is not None


def _may_change(tracked: TrackedOptimizer) -> bool:
    """Returns False for an optimizer that another thread steps, since that may be in the middle of a step."""
    thread = tracked.thread
    if thread is None or thread is threading.current_thread() or not thread.is_alive():
        return True
    if tracked.dropped:
        say(f"gradwatch: resync() left {tracked.title} alone, since another thread steps it; call it there")
    return False


def _is_pinned(tensor: Tensor, former_shape: Shape) -> bool:
    """Returns whether an old graph may keep the parameter's AccumulateGrad node, which expects a former shape."""
    if not tensor.requires_grad:
        return True  # its node cannot be asked for, and may matter once it is unfrozen
    shapes.note_resize(tensor, former_shape)
    return shapes.pinned_shape(shapes.accumulator_of(tensor)) is not None


def _release_from_graphs(tensor: Tensor) -> None:
    # Data of another dtype makes autograd forget the parameter's node, and the old shape with it.
    data = read_data(tensor)
    if data.is_floating_point() or data.is_complex():
        other_dtype = torch.float16 if data.dtype == torch.float32 else torch.float32
        write_data(tensor, data.new_empty(0, dtype=other_dtype))
        write_data(tensor, data)


def _warn(repair: Repair) -> None:
    if repair.state_reset:
        say(
            f"gradwatch: resync() reset the optimizer state of {names(repair.state_reset)}, since that state cannot "
            "be cut or grown to fit, or the surviving rows are unknown; to give them, pass kept={name: {dim: indices}}"
        )
    if repair.left_out:
        say(
            f"gradwatch: resync() left {names(repair.left_out)} out, since more than one parameter group could take "
            f"{agree(repair.left_out, 'it', 'them')}; use add_param_group()"
        )
