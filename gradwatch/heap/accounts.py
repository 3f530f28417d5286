"""Takes a snapshot: gives each storage that a census has found to one holder, with what its graphs have saved."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import Tensor, nn

from gradwatch.heap.census import Census, Holding, live_tensors
from gradwatch.read import frames, gc_pause, graph, saved_tensors
from gradwatch.read.modules import named_modules
from gradwatch.read.tensors import Node, dense_parts, is_exactly, node_of, read_device, read_grad, storage_of
from gradwatch.snapshots import NO_VARIABLE, Holder, Snapshot, largest_first

# The CPU time for the user's variables, for the graphs, and for the search beyond them.
_USER_SECONDS = 0.6
_GRAPH_SECONDS = 0.5
_FURTHER_SECONDS = 0.25
# Libraries keep some small tensors of their own, which are not worth a search through all of their modules.
_BYTES_WORTH_A_SEARCH = 2**20
_MOST_NODES = 1_000_000


@dataclass
class _Account:
    bytes: Counter[str] = field(default_factory=Counter)
    tensors: Counter[str] = field(default_factory=Counter)
    graphs: Counter[str] = field(default_factory=Counter)


class _Ledger:
    def __init__(self, mark_key: str | None) -> None:
        self.accounts = defaultdict[str, _Account](_Account)
        self.has_walked_all = True
        self._mark_key = mark_key
        self._seconds_left = _GRAPH_SECONDS
        self._addresses: set[tuple[torch.device, int]] = set()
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

    def uncounted(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [tensor for tensor in tensors if id(tensor) not in self._tensor_ids]

    def bytes_of(self, tensors: Iterable[Tensor]) -> int:
        """Returns the bytes that these tensors would add."""
        return sum({key: amount for key, amount in _storages(tensors) if key not in self._addresses}.values())

    def holders(self) -> list[Holder]:
        return [
            Holder(name, device, account.bytes[device], account.tensors[device], account.graphs[device])
            for name, account in self.accounts.items()
            for device in account.bytes.keys() | account.graphs.keys()
        ]

    def _count(self, name: str, tensors: Iterable[Tensor]) -> None:
        for address, amount in _storages(tensors):
            if address not in self._addresses:
                self._addresses.add(address)
                device = str(address[0])
                self.accounts[name].bytes[device] += amount
                self.accounts[name].tensors[device] += 1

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
        self.accounts[name].graphs[device] += sum(weights.values()) or len(roots)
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
    return Snapshot(step, largest_first(holders), unattributed, cut_short)


def _fill(ledger: _Ledger, census: Census, optimizers: Sequence[object], is_alone: bool) -> str | None:
    """Returns why the ledger may lack something, or None."""
    census.through_user_code(optimizers, time.thread_time() + _USER_SECONDS)
    _enter_holdings(ledger, census)
    if not is_alone:
        return "other threads are training, so only this thread's variables were searched"
    strays = ledger.uncounted(live_tensors())
    is_unfinished = not census.is_through_user_code
    if ledger.bytes_of(strays) >= _BYTES_WORTH_A_SEARCH:
        has_seen_all = census.through_the_rest(time.thread_time() + _FURTHER_SECONDS)
        _enter_holdings(ledger, census)
        is_unfinished = not has_seen_all and ledger.bytes_of(strays) >= _BYTES_WORTH_A_SEARCH
    ledger.enter([(NO_VARIABLE, ledger.uncounted(strays))])
    if not ledger.has_walked_all:
        return "some graphs were too long to walk, so what they have saved is only partly counted"
    if is_unfinished and NO_VARIABLE in ledger.accounts:
        return f"time ran out, so the tensors under {NO_VARIABLE} may have a variable after all"
    return None


def _enter_holdings(ledger: _Ledger, census: Census) -> None:
    def order(holding: Holding) -> tuple[int, int]:
        # A list comes before the loop variable that is on its last item.
        return holding.role, -(len(holding.tensors) + (not issubclass(type(holding.trail.value), Tensor)))

    holdings = sorted((holding for holding in census.holdings.values() if holding.tensors), key=order)
    ledger.enter([(census.name_of(holding), holding.tensors) for holding in holdings])


def _storages(tensors: Iterable[Tensor]) -> Iterable[tuple[tuple[torch.device, int], int]]:
    """Yields the address and the whole size of each storage, so that a view counts with all that it pins."""
    for tensor in tensors:
        # A subclass's own way to list its parts is the user's code. Its attributes are searched instead.
        for part in dense_parts(tensor) if is_exactly(tensor, Tensor, nn.Parameter) else (tensor,):
            if (storage := storage_of(part)) is not None:
                yield (storage.device, storage.data_ptr()), storage.nbytes()
