"""Keeps the lowest and the highest values of each stretch of a run, in constant memory."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
K = TypeVar("K")

_MOST_STRETCHES = 64
# A sweep can have any number of models. Past so many entries, an item counts for no group.
_MOST_ENTRIES_BY_GROUP = 2048


class Extremes(Generic[T]):
    """Each item has some levels, and belongs to a group, such as a model. One thread adds, and any may read."""

    def __init__(self) -> None:
        self._width = 1
        # By stretch, group, index of the level and sign: the most that the level times the sign has been, and its item.
        self._best: dict[tuple[int, Hashable, int, int], tuple[float, T]] = {}
        self._last: tuple[int, Hashable, Sequence[float]] | None = None

    def add(self, step: int, group: Hashable, levels: Sequence[float], item: T) -> None:
        while step >= self._width * _MOST_STRETCHES:
            self._widen()
        stretch = step // self._width
        if len(self._best) > _MOST_ENTRIES_BY_GROUP:
            group = None
        # Nearly every step of a healthy run is like the last.
        if self._last == (stretch, group, levels):
            return
        self._last = stretch, group, levels
        for index, level in enumerate(levels):
            for sign in (1, -1):
                _keep_higher(self._best, (stretch, group, index, sign), sign * level, item)

    def items(self) -> list[T]:
        return [item for _, item in tuple(self._best.values())]

    def _widen(self) -> None:
        merged: dict[tuple[int, Hashable, int, int], tuple[float, T]] = {}
        for (stretch, group, index, sign), (value, item) in self._best.items():
            _keep_higher(merged, (stretch // 2, group, index, sign), value, item)
        self._best = merged
        self._width *= 2
        self._last = None


def _keep_higher(best: dict[K, tuple[float, T]], key: K, value: float, item: T) -> None:
    if key not in best or value > best[key][0]:
        best[key] = value, item
