"""Counts the graphs that are still alive, by marks in their nodes' metadata.

A mark dies with the last node that carries it, also with the collector off, and keeps nothing alive.
"""

from __future__ import annotations

import itertools
import math
import operator
import random
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from gradwatch.interrupts import pass_on
from gradwatch.probes.fuses import SHARE, chance, fuse
from gradwatch.probes.tensors import Node, read_node

# Past this many live marks only some graphs are marked, each standing for several, so that memory stays flat.
_EXACT_UP_TO = 2048
_MARKS_PER_DOUBLING = 512
_OUTPUTS_MARKED = 16
_OUTPUT_DEPTH = 3
_has_attributes = type.__dict__["__dictoffset__"].__get__
_watch_numbers = itertools.count()


class Mark:
    """Shared by the marked nodes of one step, or of one validation batch."""

    step: int
    validation: bool
    # How many graphs it stands for.
    weight = 1
    # A backward has run without retain_graph, so the saved tensors are gone.
    freed = False
    retired = False
    # A walk has met it on the way of a backward.
    used = False
    # It was put on a graph that a search came upon.
    found_late = False


class Marks:
    def __init__(self) -> None:
        self.key = f"gradwatch.{next(_watch_numbers)}"
        # By weight. The callback that drops a dead mark is C code, so it is safe on any thread and at any moment.
        self._retired: dict[int, set[weakref.ref[Mark]]] = {1: set()}
        self._exact = self._retired[1]
        # The retained graphs. It is `_estimate` once any mark has stood for several.
        self.count: Callable[[], int] = partial(len, self._exact)
        self._random = random.Random(0)
        # Graphs to leave out before the next mark, and that mark's weight.
        self._skips, self._weight = 0, 1

    @property
    def is_exact(self) -> bool:
        return len(self._exact) < _EXACT_UP_TO

    def new(self, step: int, validation: bool = False) -> Mark:
        """A mark of weight 0 is left out of the count, and put on no node."""
        mark = Mark()
        mark.step, mark.validation = step, validation
        if len(self._exact) < _EXACT_UP_TO:
            self._skips, self._weight = 0, 1
        elif self._skips:
            mark.weight, self._skips = 0, self._skips - 1
        else:
            mark.weight, self._weight = self._weight, 1 << max((self.count() // _MARKS_PER_DOUBLING).bit_length(), 1)
            # As if each graph had one chance in `_weight`, but with one draw for a mark instead of one for a step.
            self._skips = int(math.log1p(-self._random.random()) / math.log1p(-1 / self._weight))
            self.count = self._estimate
        return mark

    def put(self, node: Node, mark: Mark) -> None:
        if mark.weight:
            node.metadata.setdefault(self.key, mark)

    def retire(self, mark: Mark) -> None:
        """From now on the mark counts as a retained graph, for as long as it lives."""
        mark.retired = True
        if mark.weight:
            live = self._exact if mark.weight == 1 else self._retired.setdefault(mark.weight, set())
            live.add(weakref.ref(mark, live.discard))

    def _estimate(self) -> int:
        return sum(map(operator.mul, self._retired, map(len, self._retired.values())))

    def some(self, most: int) -> list[Mark]:
        # A copy, because a mark may die on another thread at any moment.
        marks = (reference() for reference in itertools.islice(self._exact.copy(), most))
        return [mark for mark in marks if mark is not None]


def output_nodes(output: Any) -> list[Node]:
    """The nodes of what a forward returned: a tensor, or containers and records of them."""
    nodes, pending = [], [(output, _OUTPUT_DEPTH)]
    for value, depth in pending:
        kind = type(value)
        parts: Iterable[Any] = ()
        try:
            if issubclass(kind, Tensor):
                if (node := read_node(value)) is not None:
                    nodes.append(node)
                    if chance() < SHARE:
                        fuse(node)
                continue
            if issubclass(kind, (tuple, list)):
                parts = (tuple if issubclass(kind, tuple) else list).__iter__(value)
            elif issubclass(kind, dict):
                parts = dict.values(value)
            elif _has_attributes(kind):  # a dataclass or a distribution
                parts = object.__getattribute__(value, "__dict__").values()
        except (AttributeError, RuntimeError) as error:  # a view that was modified in place raises only if it is used
            pass_on(error)
        if depth:
            pending += zip(itertools.islice(parts, _OUTPUTS_MARKED), itertools.repeat(depth - 1))
    return nodes
