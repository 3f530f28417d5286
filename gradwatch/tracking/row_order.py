"""Notices that a parameter's rows were reordered in place, as by `copy_()`, which nothing can hear.

Training moves each value a little, and a reorder puts unrelated values in its place. So a few values of each parameter
are noted now and then, with how far they had moved since the time before.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.probes.shapes import state_tensors
from gradwatch.probes.tensors import storage_of, witness
from gradwatch.probes.values import may_read, spread

_VALUES_NOTED = 256
# Fewer values can be uncorrelated by chance.
_FEWEST_VALUES = 4
# Scaling, clamping and noise leave the values more correlated than this with what they were.
_MAX_CORRELATION_IF_REORDERED = 0.75
# A bias that starts from zero changes altogether in a few steps. It may move this many times as far as it last did.
_MAX_DRIFT_RATIO = 2.0
_LONGEST_INTERVAL = 1024


@dataclass(frozen=True)
class _Note:
    step: int
    layout: object
    values: Tensor
    # The note before it, without its own predecessor.
    earlier: _Note | None = None
    # The memory of the parameter's optimizer state, which stays the same unless the script replaces it.
    state: tuple[object, ...] = ()


class RowOrder:
    def __init__(self) -> None:
        self._notes: dict[int, _Note] = {}
        # For each optimizer: the models' generation, the step at which that began, and the next step to note.
        self._schedules: weakref.WeakKeyDictionary[object, tuple[int, int, int]] = weakref.WeakKeyDictionary()

    def after_update(
        self, key: object, optimizer: Optimizer, tensors: Iterable[Tensor], step: int, generation: int
    ) -> None:
        """Takes notes whenever the run since the last change has grown by half. `key` stands for the optimizer."""
        known, since, due = self._schedules.get(key, (generation, step, step))
        if known != generation:
            since = due = step
        if step < due:
            return
        self._schedules[key] = generation, since, step + min(max((step - since) // 2, 1), _LONGEST_INTERVAL)
        states = ((tensor, state_tensors(optimizer, tensor)) for tensor in tensors)
        noted = [(tensor, state) for tensor, state in states if state and _is_plain(tensor)]
        for device in {tensor.device for tensor, _ in noted}:
            own = [pair for pair in noted if pair[0].device == device]
            if not may_read(own[0][0]):
                continue
            # One copy for all, since each waits for the device.
            samples = [spread(tensor.detach(), _VALUES_NOTED) for tensor, _ in own]
            parts = torch.cat(samples).cpu().float().split(list(map(len, samples)))
            for (tensor, state), values in zip(own, parts, strict=True):
                last = self._notes.get(id(tensor))
                earlier = _Note(last.step, last.layout, last.values) if last and last.step < step else None
                self._notes[id(tensor)] = _Note(step, _layout(tensor), values, earlier, tuple(map(witness, state)))

    def restart(self, tensor: Tensor, step: int) -> None:
        """Its order is accounted for up to now. `step` is the last that has closed."""
        self._notes.pop(id(tensor), None)
        if (values := _sample(tensor)) is not None:
            self._notes[id(tensor)] = _Note(step, _layout(tensor), values)

    def is_lost(self, key: int, tensor: Tensor, step: int) -> bool:
        """Whether the parameter with this id, whose values these are, has changed beyond what training could do."""
        note = self._notes.get(key)
        if note is None or note.layout != _layout(tensor) or (now := _sample(tensor)) is None:
            return False
        drift = 0.0
        if step > note.step:
            if note.earlier is None or note.earlier.layout != note.layout:
                return False
            stretch = max((step - note.step) / (note.step - note.earlier.step), 1)
            drift = stretch * float((note.values - note.earlier.values).norm())
        return float((now - note.values).norm()) > _MAX_DRIFT_RATIO * drift and _are_unrelated(note.values, now)

    def is_state_replaced(self, key: int, state: Iterable[Tensor]) -> bool:
        """Whether the script may have put the state in another order itself."""
        note = self._notes.get(key)
        return (
            note is not None and bool(note.state) and set(map(id, note.state)).isdisjoint(map(id, map(witness, state)))
        )

    def keep(self, ids: Collection[int]) -> None:
        self._notes = {key: note for key, note in self._notes.items() if key in ids}

    def forget(self, key: int) -> None:
        self._notes.pop(key, None)


def are_unrelated(old: Tensor, new: Tensor) -> bool:
    """Whether two tensors of one shape have unrelated values at the same positions."""
    # A sample is taken in the order of memory, so both need the same layout.
    alike = old if old.stride() == new.stride() else torch.empty_like(new).copy_(old)
    before, after = _sample(alike), _sample(new)
    return before is not None and after is not None and before.shape == after.shape and _are_unrelated(before, after)


def _are_unrelated(before: Tensor, after: Tensor) -> bool:
    # Masks put zeros in, and move nothing.
    counted = (after != 0) & (before != 0)
    if int(counted.sum()) < _FEWEST_VALUES:
        return False
    return float(torch.stack([before[counted], after[counted]]).corrcoef()[0, 1]) < _MAX_CORRELATION_IF_REORDERED


def _sample(tensor: Tensor) -> Tensor | None:
    if not _is_plain(tensor) or not may_read(tensor):
        return None
    return spread(tensor.detach(), _VALUES_NOTED).cpu().to(torch.float32, copy=True)


def _is_plain(tensor: Tensor) -> bool:
    return (
        tensor.is_floating_point()
        and tensor.element_size() > 1
        and not tensor.is_nested
        and storage_of(tensor) is not None
    )


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride()
