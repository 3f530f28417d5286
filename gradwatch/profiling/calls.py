"""Tells which module made a node.

Autograd numbers its nodes in the order in which they are made, and a node's number is called its date here. So the
count of nodes at the two ends of a module's call brackets the nodes that the call made.
"""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradwatch.profiling.batch import MAX_ARGUMENTS, Batch, tensors_among
from gradwatch.read.node_ages import node_counter
from gradwatch.read.saved_tensors import is_slice
from gradwatch.read.tensors import storage_of, version_of

# It stands in place of a module's id for work that is done outside every module.
NOBODY = 0
_MAX_ENTRIES = 500_000


@dataclass
class CallEdge:
    """One end of a call: the recorder's mark, the count of nodes, and the addresses of what went in or came out."""

    mark: int
    date: int
    addresses: set[int]


@dataclass
class Call:
    """One call of a module, which is known by its id."""

    module: int
    depth: int
    start: CallEdge
    end: CallEdge | None = None
    has_calls: bool = False
    # While the call runs, its inputs with their versions.
    inputs: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    # It wrote to one of its inputs.
    works_in_place: bool = False


@dataclass
class Calls:
    """Follows the modules' calls in one step, on one thread. With `mark`, it also lists each call."""

    is_watched: Callable[[int], bool]
    mark: Callable[[], int] | None = None
    # The calls of the step before.
    earlier: Calls | None = None
    listed: list[Call] = field(default_factory=list)
    # The ids of the compiled modules that were called.
    compiled: set[int] = field(default_factory=set)
    # The storages that inputs were slices of.
    sliced: set[weakref.ref[Any]] = field(default_factory=set)
    autocast: bool = False
    batch: Batch = field(default_factory=Batch)
    # From each of these dates on, nodes were made by the module at the same index of `_owners`.
    _dates: list[int] = field(default_factory=list)
    _owners: list[int] = field(default_factory=list)
    # The calls that have not returned, outermost first, each with its module's id.
    _running: list[tuple[int, Call | None]] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not self._dates

    @property
    def is_full(self) -> bool:
        return len(self._dates) + len(self.listed) > _MAX_ENTRIES

    def make_room(self) -> None:
        """Forgets the calls so far if they take half of the room. Call it between two outermost calls."""
        if len(self._dates) + len(self.listed) > _MAX_ENTRIES // 2:
            self.listed.clear()
            self._dates.clear()
            self._owners.clear()

    def keep_from(self, date: int, batch: Batch) -> None:
        """Drops the listed calls that came before a forward, which began at this date and had this batch."""
        self.listed = [call for call in self.listed if call.start.date >= date]
        self.batch = batch

    def owner(self, date: int) -> int:
        """Returns the id of the module that made the node with this date."""
        index = bisect_right(self._dates, date)
        if index:
            return self._owners[index - 1]
        return self.earlier.owner(date) if self.earlier else NOBODY

    def makers(self) -> set[int]:
        """Returns the ids of the modules that have made a node."""
        return set(self._owners[:-1]) - {NOBODY}

    def entered(self, module: nn.Module, is_compiled: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        key = self._key(module)
        if key is None:
            return
        date = node_counter() or 0
        call = None
        if is_compiled:
            self.compiled.add(key)
        if not self._running and len(self.sliced) < MAX_ARGUMENTS:
            self._note_slices(tensors_among((args, kwargs)))
        if self.mark and not self.is_full:
            tensors = tensors_among((args, kwargs))
            call = Call(key, len(self._running), CallEdge(self.mark(), date, _addresses(tensors)))
            call.inputs = [(tensor, version_of(tensor)) for tensor in tensors]
            self.listed.append(call)
            if self._running and (outer := self._running[-1][1]):
                outer.has_calls = True
            if tensors:
                self.batch.entered(module, is_compiled, args, kwargs)
                self._note_autocast(tensors[0])
        self._running.append((key, call))
        self._note_owner(date)

    def left(self, module: nn.Module, mode: object, output: Any) -> None:
        key = self._key(module)
        date = node_counter() or 0
        # Inner calls that an error broke off never left, and are ended here too.
        while key is not None and self._running:
            running_key, call = self._running.pop()
            if call:
                call.works_in_place = any(version_of(tensor) != version for tensor, version in call.inputs)
                call.inputs = []
            if running_key == key:
                if call and self.mark:
                    call.end = CallEdge(self.mark(), date, _addresses(tensors_among(output)))
                break
        self._note_owner(date)

    def break_off(self) -> None:
        """Ends the calls that are still running, and lets go of their inputs."""
        for _, call in self._running:
            if call:
                call.inputs = []
        if self._running:
            self._running.clear()
            self._note_owner(node_counter() or 0)

    def _key(self, module: nn.Module) -> int | None:
        """Returns the id of the module, or of the one inside a compiled wrapper, if that is watched."""
        attributes = module.__dict__
        inner = attributes["_modules"].get("_orig_mod", module) if "dynamo_ctx" in attributes else module
        return id(inner) if self.is_watched(id(inner)) else None

    def _note_owner(self, date: int) -> None:
        owner = self._running[-1][0] if self._running else NOBODY
        if self._dates and self._dates[-1] == date:
            self._owners[-1] = owner
        elif len(self._dates) <= _MAX_ENTRIES:
            self._dates.append(date)
            self._owners.append(owner)

    def _note_slices(self, tensors: list[torch.Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in tensors:
                storage = storage_of(tensor)
                if storage is not None and is_slice(tensor, storage):
                    self.sliced.add(weakref.ref(storage))

    def _note_autocast(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            device_type = tensor.device.type
        self.autocast |= torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def _addresses(tensors: list[torch.Tensor]) -> set[int]:
    with torch._C.DisableTorchFunction():
        return {storage.data_ptr() for storage in map(storage_of, tensors) if storage is not None}
