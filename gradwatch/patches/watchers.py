"""The watchers of this process, and which of them hear of backwards and optimizer steps.

A sweep that keeps its models keeps their watches too. So a watcher rests while others train, and wakes when its model
is called, a backward reaches one of its parameters, or an optimizer that holds one steps.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from gradwatch.patches.dynamo import opaque
from gradwatch.patches.state import Journal, Watcher
from gradwatch.read import graph
from gradwatch.support.locks import reentrant_lock
from gradwatch.support.pacing import is_power_of_two

# A critic may take several backwards for each of its generator's, and neither should rest in between.
_BACKWARDS_TO_REST = 16
# Resting watchers hear a backward once this many have passed, to notice that their model has gone or is new.
_BACKWARDS_BETWEEN_VISITS = 256
# With no more awake than these, each looks whether a backward is its own.
_FEW_WATCHERS = 4
_NODES_TO_FIND_OWNER = 256


class Watchers:
    def __init__(self) -> None:
        # Both tuples are replaced whole, so that the hooks need no lock.
        self.all: tuple[Watcher, ...] = ()
        self.awake: tuple[Watcher, ...] = ()
        self.are_several = False
        # The journal of the one thread that may have one.
        self.journal: Journal | None = None
        self.resting: set[Watcher] = set()
        self._lock = reentrant_lock()
        self._resting_by_parameter: dict[int, Watcher] = {}
        # For each watcher that is awake, the backwards since the last one that followed its forward.
        self._idle_backwards: dict[Watcher, int] = {}
        # The backwards since the last visit, and all that have followed no awake watcher's forward.
        self._backwards = 0
        self._unexpected_backwards = 0

    def add(self, watcher: Watcher) -> None:
        with self._lock:
            self.all = (*self.all, watcher)
            self._index()

    def remove(self, watcher: Watcher) -> None:
        with self._lock:
            self.all = tuple(other for other in self.all if other is not watcher)
            self.resting.discard(watcher)
            self._idle_backwards.pop(watcher, None)
            if len(self.all) == 1:
                self.resting.clear()
            owners = self._resting_by_parameter.items()
            self._resting_by_parameter = {key: owner for key, owner in owners if owner in self.resting}
            self._index()

    @opaque
    def wake(self, watcher: Watcher) -> None:
        with self._lock:
            self._idle_backwards.pop(watcher, None)
            if watcher in self.resting:
                self.resting.discard(watcher)
                self._index()

    def count_backwards(self, count: int) -> None:
        """Counts the backwards that a journal has taken."""
        self._backwards += count

    @opaque
    def wake_owners_of(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            self._wake_owners(group["params"][:1])

    @opaque
    def hearing_backward(self, roots: Sequence[Any]) -> tuple[Watcher, ...]:
        """Returns those of several watchers that a backward may belong to."""
        with self._lock:
            self._backwards += 1
            expecting = tuple(watcher for watcher in self.awake if watcher.expects_backward())
            self._rest_idle(expecting)
            is_visit = self._backwards >= _BACKWARDS_BETWEEN_VISITS
            if is_visit:
                self._backwards = 0
            if self.resting and not expecting:
                self._wake_owners(graph.walk(graph.root_nodes(roots), _NODES_TO_FIND_OWNER).leaves())
                self._unexpected_backwards += 1
                is_visit = is_visit or is_power_of_two(self._unexpected_backwards)
            if is_visit:
                return self.all
            if expecting and len(self.awake) > _FEW_WATCHERS:
                return expecting
            return self.awake

    def _rest_idle(self, expecting: Sequence[Watcher]) -> None:
        for watcher in self.awake:
            idle_backwards = self._idle_backwards.pop(watcher, 0) + 1
            if watcher in expecting:
                continue
            if idle_backwards < _BACKWARDS_TO_REST or not expecting or watcher.is_training_elsewhere():
                self._idle_backwards[watcher] = idle_backwards
            else:
                self._rest(watcher)

    def _rest(self, watcher: Watcher) -> None:
        self.resting.add(watcher)
        self._resting_by_parameter.update(dict.fromkeys(watcher.parameter_ids(), watcher))
        self._index()

    def _wake_owners(self, tensors: Sequence[object]) -> None:
        for tensor in tensors:
            if owner := self._resting_by_parameter.pop(id(tensor), None):
                self.wake(owner)

    def _index(self) -> None:
        self.awake = tuple(watcher for watcher in self.all if watcher not in self.resting)
        self.are_several = len(self.all) > 1


watchers = Watchers()

if hasattr(os, "register_at_fork"):
    # A forked DataLoader worker is not the training process, and may have inherited a held lock.
    os.register_at_fork(after_in_child=watchers.__init__)  # type: ignore[misc]
