"""Counts the graphs that are still alive, by marks in their nodes' metadata.

A mark dies with the last node that carries it, also with the collector off, and keeps nothing alive.
"""

from __future__ import annotations

import itertools
import math
import operator
import random
import weakref
from typing import Any

from torch import Tensor

from gradwatch.interrupts import pass_on
from gradwatch.probes.tensors import Node, is_tensor

# Past this many live marks only some graphs are marked, each standing for several, so that memory stays flat.
_EXACT_UP_TO = 2048
_MARKS_PER_DOUBLING = 512
_OUTPUTS_MARKED = 16
_watch_numbers = itertools.count()


class Mark:
    """Shared by the marked nodes of one step, or of one validation batch."""

    __slots__ = ("__weakref__", "found_late", "freed", "retired", "step", "used", "validation", "weight")

    def __init__(self, step: int, validation: bool, weight: int) -> None:
        self.step = step
        self.validation = validation
        self.weight = weight
        # A backward has run without retain_graph, so the saved tensors are gone.
        self.freed = False
        self.retired = False
        # A walk has met it on the way of a backward.
        self.used = False
        # It was put on a graph that a search came upon.
        self.found_late = False


class Marks:
    def __init__(self) -> None:
        self.key = f"gradwatch.{next(_watch_numbers)}"
        # By weight. The callback that drops a dead mark is C code, so it is safe on any thread and at any moment.
        self._retired: dict[int, set[weakref.ref[Mark]]] = {1: set()}
        self._exact = self._retired[1]
        self._random = random.Random(0)
        # Graphs to leave out before the next mark, and that mark's weight.
        self._skips, self._weight = 0, 1

    @property
    def is_exact(self) -> bool:
        return len(self._exact) < _EXACT_UP_TO

    def new(self, step: int, validation: bool = False) -> Mark:
        """A mark of weight 0 is left out of the count, and put on no node."""
        if len(self._exact) < _EXACT_UP_TO:
            self._skips, self._weight = 0, 1
            return Mark(step, validation, 1)
        if self._skips:
            self._skips -= 1
            return Mark(step, validation, 0)
        weight, self._weight = self._weight, 1 << max((self.count() // _MARKS_PER_DOUBLING).bit_length(), 1)
        # As if each graph had one chance in `_weight`, but with one draw for a mark instead of one for a step.
        self._skips = int(math.log1p(-self._random.random()) / math.log1p(-1 / self._weight))
        return Mark(step, validation, weight)

    def put(self, node: Node, mark: Mark) -> None:
        if mark.weight:
            node.metadata.setdefault(self.key, mark)

    def retire(self, mark: Mark) -> None:
        """From now on the mark counts as a retained graph, for as long as it lives."""
        mark.retired = True
        if mark.weight:
            live = self._exact if mark.weight == 1 else self._retired.setdefault(mark.weight, set())
            live.add(weakref.ref(mark, live.discard))

    def count(self) -> int:
        if len(self._retired) == 1:
            return len(self._exact)
        return sum(map(operator.mul, self._retired, map(len, self._retired.values())))

    def some(self, most: int) -> list[Mark]:
        # A copy, because a mark may die on another thread at any moment.
        marks = (reference() for reference in itertools.islice(self._exact.copy(), most))
        return [mark for mark in marks if mark is not None]


def graph_outputs(output: Any, depth: int = 3) -> list[Tensor]:
    """The tensors with a graph in what a forward returned: a tensor, or containers and records of them."""
    if is_tensor(output):
        return [output] if output.requires_grad and not _is_leaf(output) else []
    kind = type(output)
    if not depth or output is None:
        return []
    if issubclass(kind, (tuple, list)):
        parts = (tuple if issubclass(kind, tuple) else list).__iter__(output)
    elif issubclass(kind, dict):
        parts = iter(dict.values(output))
    else:  # a dataclass or a distribution
        try:
            parts = iter(object.__getattribute__(output, "__dict__").values())
        except AttributeError as error:
            pass_on(error)
            return []
    return [found for part in itertools.islice(parts, _OUTPUTS_MARKED) for found in graph_outputs(part, depth - 1)]


def _is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError as error:  # a view that was modified in place: torch raises only if it is used
        pass_on(error)
        return True
