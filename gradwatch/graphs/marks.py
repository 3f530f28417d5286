"""Counts the graphs that are still alive, by marks in their nodes' metadata.

A mark dies with the last node that carries it, also with the collector off, and keeps nothing alive.
"""

from __future__ import annotations

import itertools
import math
import operator
import random
import weakref
from collections.abc import Callable
from functools import partial

from gradwatch.read.graph import Mark
from gradwatch.read.tensors import Node

# Past this many live marks only some graphs are marked, each standing for several, so that memory stays flat.
_EXACT_UP_TO = 2048
_MARKS_PER_DOUBLING = 512
_watch_numbers = itertools.count()


class Marks:
    def __init__(self) -> None:
        self.key = f"gradwatch.{next(_watch_numbers)}"
        # By weight. The callback that drops a dead mark is C code, so it is safe on any thread and at any moment.
        self._retired: dict[int, set[weakref.ref[Mark]]] = {1: set()}
        self._exact = self._retired[1]
        # Returns the number of retained graphs. It becomes `_estimate` once any mark has stood for several.
        self.count: Callable[[], int] = partial(len, self._exact)
        self._random = random.Random(0)
        # Graphs to leave out before the next mark, and that mark's weight.
        self._skips = 0
        self._weight = 1
        self._next_serial = 1

    @property
    def is_exact(self) -> bool:
        return len(self._exact) < _EXACT_UP_TO

    def new(self, step: int, validation: bool = False) -> Mark:
        """Returns a mark for a new graph. A mark of weight 0 is left out of the count, and put on no node."""
        mark = Mark()
        mark.step = step
        mark.validation = validation
        if len(self._exact) < _EXACT_UP_TO:
            self._skips = 0
            self._weight = 1
        elif self._skips:
            mark.weight = 0
            self._skips -= 1
        else:
            mark.weight = self._weight
            self._weight = 1 << max((self.count() // _MARKS_PER_DOUBLING).bit_length(), 1)
            # As if each graph had one chance in `_weight`, but with one draw for a mark instead of one for a step.
            self._skips = int(math.log1p(-self._random.random()) / math.log1p(-1 / self._weight))
            mark.serial = self._next_serial
            self._next_serial += self._skips + 1
            self.count = self._estimate
        return mark

    def put(self, node: Node, mark: Mark) -> None:
        if mark.weight:
            node.metadata.setdefault(self.key, mark)

    def date(self, node: Node, step: int) -> None:
        """Records the step that made a node, for later walks to see. It adds nothing to the count."""
        mark = Mark()
        mark.step = step
        mark.validation = False
        mark.used = mark.found_late = True
        node.metadata.setdefault(self.key, mark)

    def retire(self, mark: Mark) -> None:
        """Makes the mark count as a retained graph from now on, for as long as it lives."""
        mark.retired = True
        if mark.weight:
            live = self._exact if mark.weight == 1 else self._retired.setdefault(mark.weight, set())
            live.add(weakref.ref(mark, live.discard))

    def _estimate(self) -> int:
        """Returns the sum of the weights of the live retired marks."""
        return sum(map(operator.mul, self._retired, map(len, self._retired.values())))

    def some(self, most: int) -> list[Mark]:
        """Returns up to `most` of the live retired marks that stand for one graph."""
        # A copy, because a mark may die on another thread at any moment.
        marks = (reference() for reference in itertools.islice(self._exact.copy(), most))
        return [mark for mark in marks if mark is not None]
