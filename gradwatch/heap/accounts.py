"""Takes a snapshot: gives each storage that a census has found to one holder, with what its graphs have saved."""

from __future__ import annotations

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType

import torch
from torch import Tensor, nn

from gradwatch.heap.census import Census, Holding, live_tensors
from gradwatch.read import frames, gc_pause, graph, saved_tensors
from gradwatch.read.modules import named_modules
from gradwatch.read.tensors import Node, dense_parts, is_exactly, node_of, read_device, read_grad, storage_of
from gradwatch.snapshots import NO_VARIABLE, Holder, Snapshot, Storage, largest_first
from gradwatch.support.weak_map import WeakMap

# The CPU time for the user's variables, for the graphs, and for the search beyond them.
_USER_SECONDS = 0.6
_GRAPH_SECONDS = 0.5
_FURTHER_SECONDS = 0.25
# Libraries keep some small tensors of their own, which are not worth a search through all of their modules.
_BYTES_WORTH_A_SEARCH = 2**20
_MOST_NODES = 1_000_000
_LARGE_STORAGE_BYTES = 2**16

# An address is used again once it is freed, so a large storage is known by a number from one snapshot to the next.
_serials = WeakMap[torch.UntypedStorage, int]()
_new_serials = itertools.count(time.time_ns())

# A storage's device, address and size. Slices of one NumPy array are storages of their own, and may overlap.
_Extent = tuple[torch.device, int, int]


class _Ledger:
    def __init__(self, mark_key: str | None) -> None:
        self.has_walked_all = True
        self._mark_key = mark_key
        self._seconds_left = _GRAPH_SECONDS
        self._owners: dict[_Extent, str] = {}
        self._serials: dict[_Extent, int] = {}
        # By holder and device.
        self._graphs = Counter[tuple[str, str]]()
        self._tensor_ids: set[int] = set()
        self._nodes: set[Node] = set()

    def enter(self, named: Sequence[tuple[str, Sequence[Tensor]]]) -> None:
        """Counts the tensors, and then their graphs. What several holders have goes to the first."""
        for name, tensors in named:
            self._tensor_ids.update(map(id, tensors))
            self._count(name, tensors)
        for name, tensors in named:
            roots = {node: tensor for tensor in tensors if (node := node_of(tensor)) and node not in self._nodes}
            if roots:
                self._count_graphs(name, roots)

    def strays(self, tensors: Iterable[Tensor]) -> dict[_Extent, Tensor]:
        """Returns the memory of these tensors that no holder has, each with a tensor on it."""
        unmet = (tensor for tensor in tensors if id(tensor) not in self._tensor_ids)
        return self.still_stray({extent: tensor for tensor in unmet for extent, _ in _storages(tensor)})

    def still_stray(self, strays: Mapping[_Extent, Tensor]) -> dict[_Extent, Tensor]:
        return {extent: tensor for extent, tensor in strays.items() if extent not in self._owners}

    def enter_strays(self, strays: Mapping[_Extent, Tensor]) -> None:
        # There can be millions of small ones, so their storages are not read again.
        self._owners.update(dict.fromkeys(strays, NO_VARIABLE))
        rest = [tensor for (_, _, size), tensor in strays.items() if size >= _LARGE_STORAGE_BYTES or node_of(tensor)]
        self.enter([(NO_VARIABLE, rest)])

    def holders(self) -> list[Holder]:
        sizes = Counter[tuple[str, str]]()
        tensors = Counter[tuple[str, str]]()
        by_device = defaultdict[torch.device, list[tuple[int, int, str]]](list)
        for (device, start, size), name in self._owners.items():
            by_device[device].append((start, start + size, name))
        for device, ranges in by_device.items():
            device_name = str(device)
            counted_up_to = 0
            for start, end, name in sorted(ranges):
                tensors[name, device_name] += 1
                if end > counted_up_to:
                    sizes[name, device_name] += end - max(start, counted_up_to)
                    # On some devices, such as MPS, a storage's address is only a handle.
                    counted_up_to = end if device.type == "cpu" else 0
        return [
            Holder(*account, sizes[account], tensors[account], self._graphs[account])
            for account in tensors.keys() | self._graphs.keys()
        ]

    def large_storages(self) -> tuple[Storage, ...]:
        return tuple(
            Storage(serial, self._owners[extent], str(extent[0]), extent[2]) for extent, serial in self._serials.items()
        )

    def _count(self, name: str, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            for extent, storage in _storages(tensor):
                self._owners.setdefault(extent, name)
                if extent[2] >= _LARGE_STORAGE_BYTES:
                    serial = _serials.setdefault(storage, next(_new_serials))
                    self._serials.setdefault(extent, serial)

    def _count_graphs(self, name: str, roots: Mapping[Node, Tensor]) -> None:
        began = time.thread_time()
        # Reading what the nodes have saved takes about as long as the walk.
        walk = graph.walk(roots, _MOST_NODES, began + max(self._seconds_left, 0) / 3, without=self._nodes)
        self.has_walked_all &= walk.complete
        self._nodes.update(walk.nodes)
        for node in graph.savers(walk.nodes):
            self._count(name, saved_tensors.kept_by(node))
        leaves = walk.leaves()
        self._count(name, [*leaves, *(gradient for leaf in leaves if (gradient := read_grad(leaf)) is not None)])
        marks = walk.marks(self._mark_key) if self._mark_key else set()
        weights = {mark if mark.validation else mark.step: mark.weight for mark in marks}
        device = str(read_device(next(iter(roots.values()))))
        self._graphs[name, device] += sum(weights.values()) or len(roots)
        self._seconds_left -= time.thread_time() - began


def take(
    models: Sequence[nn.Module] = (),
    optimizers: Sequence[torch.optim.Optimizer] = (),
    *,
    step: int | None = None,
    mark_key: str | None = None,
    allocated: Mapping[str, int] | None = None,
    is_alone: bool = True,
) -> Snapshot:
    """Returns what the calling thread's variables, and the rest of the process, keep alive.

    `allocated` has the bytes in use on each device. `is_alone` is False while other threads train.
    """
    stack: list[FrameType] = list(frames.stack())
    layer_ids = {id(module) for model in models for _, module in named_modules(model)} - set(map(id, models))
    census = Census(stack, models, layer_ids, is_alone)
    ledger = _Ledger(mark_key)
    try:
        with gc_pause.paused(), torch._C.DisableTorchFunction():
            cut_short = _fill(ledger, census, optimizers, is_alone)
    finally:
        census.release()
        stack.clear()
    holders = ledger.holders()
    unattributed = None
    if allocated:
        unattributed = max(sum(allocated.values()) - sum(item.bytes for item in holders if item.device in allocated), 0)
    return Snapshot(step, largest_first(holders), unattributed, cut_short, storages=ledger.large_storages())


def _fill(ledger: _Ledger, census: Census, optimizers: Sequence[object], is_alone: bool) -> str | None:
    """Returns why the ledger may lack something, or None."""
    census.through_user_code(optimizers, time.thread_time() + _USER_SECONDS)
    _enter_holdings(ledger, census)
    if not is_alone:
        return "another thread that has trained is still alive, so only this thread's local variables were searched"
    strays = ledger.strays(live_tensors())
    is_unfinished = not census.is_through_user_code
    if _are_worth_a_search(strays):
        has_seen_all = census.through_the_rest(time.thread_time() + _FURTHER_SECONDS)
        _enter_holdings(ledger, census)
        strays = ledger.still_stray(strays)
        is_unfinished = not has_seen_all and _are_worth_a_search(strays)
    ledger.enter_strays(strays)
    if not ledger.has_walked_all:
        return "some graphs were too long to walk, so what they have saved is only partly counted"
    if is_unfinished and strays:
        holding = census.unfinished()
        where = f" in `{census.name_of(holding)}`" if holding else ""
        return f"time ran out{where}, so the tensors under {NO_VARIABLE} may have a variable after all"
    return None


def _are_worth_a_search(strays: Iterable[_Extent]) -> bool:
    return sum(size for _, _, size in strays) >= _BYTES_WORTH_A_SEARCH


def _enter_holdings(ledger: _Ledger, census: Census) -> None:
    def order(holding: Holding) -> tuple[int, bool, int]:
        # A list comes before the loop variable that is on its last item.
        items = len(holding.tensors) + (not issubclass(type(holding.trail.value), Tensor))
        return holding.role, holding.is_in_a_library, -items

    holdings = sorted((holding for holding in census.holdings.values() if holding.tensors), key=order)
    ledger.enter([(census.name_of(holding), holding.tensors) for holding in holdings])
    for holding in holdings:
        holding.tensors.clear()


def _storages(tensor: Tensor) -> Iterator[tuple[_Extent, torch.UntypedStorage]]:
    """Yields each storage with its whole extent, so that a view counts with all that it pins."""
    # A subclass's own way to list its parts is the user's code. Its attributes are searched instead.
    for part in dense_parts(tensor) if is_exactly(tensor, Tensor, nn.Parameter) else (tensor,):
        if (storage := storage_of(part)) is not None:
            yield (storage.device, storage.data_ptr(), storage.nbytes()), storage
