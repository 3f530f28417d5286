"""Step records in constant memory. One thread writes at a time; any thread may read."""

from collections import deque
from collections.abc import Container, Mapping, Sequence
from dataclasses import fields
from heapq import heappush, heapreplace
from typing import Any

from gradwatch.profiles import PHASES
from gradwatch.records import Round, ShapeChange, StepRecord

_KEPT = 1024
_SLOWEST_KEPT = 64
# In a long run, so many neighbours on the timeline share one sample. One each would come to 1.5 MB.
_ROWS_PER_SAMPLE, _LONG_STRIDE = 8, 128
# A record's first five fields, any others that it has, and its phases' seconds. The record is made only when read.
Row = tuple[int, float, float, int | None, int | None, Mapping[str, Any] | None, list[float]]
_FIRST_FIELDS = [field.name for field in fields(StepRecord)][:5]


def _record(row: Row, samples: Mapping[str, Any]) -> StepRecord:
    """Several times as quick as the frozen class's own constructor. Fields left out have the class's defaults."""
    record = object.__new__(StepRecord)
    record.__dict__.update(zip(_FIRST_FIELDS, row, strict=False), **{**(row[5] or {}), **samples})
    record.__dict__["phase_seconds"] = tuple(round(seconds, 7) or None for seconds in row[6])
    return record


class History:
    def __init__(self) -> None:
        self.seconds = 0.0
        # Replaced whole.
        self.phase_seconds = [0.0] * len(PHASES)
        self.shape_changes = 0
        self.changes_total = 0
        self._recent: deque[Row] = deque(maxlen=_KEPT)
        self._changes: deque[tuple[int, ShapeChange]] = deque(maxlen=_KEPT)
        self._timeline: list[tuple[Row, Mapping[str, Any]]] = []
        self._stride = 1
        # A heap, so that a stall outlasts the thinning of the timeline.
        self._slowest: list[tuple[float, int, Row, Mapping[str, Any]]] = []
        self._slow_from = 0.0
        # Replaced whole.
        self.rounds: tuple[Round, ...] = ()
        self._samples: dict[str, Any] = {}

    @property
    def latest(self) -> StepRecord | None:
        return _record(self._recent[-1], {}) if self._recent else None

    def add(self, row: Row) -> None:
        self.seconds += row[2]
        self._recent.append(row)
        if row[2] > self._slow_from:
            slowest = self._slowest
            (heappush if len(slowest) < _SLOWEST_KEPT else heapreplace)(slowest, (row[2], row[0], row, self._samples))
            self._slow_from = slowest[0][0] if len(slowest) == _SLOWEST_KEPT else 0.0
        if not (row[0] - 1) % self._stride:
            timeline = self._timeline
            shares = self._stride >= _LONG_STRIDE and len(timeline) % _ROWS_PER_SAMPLE
            timeline.append((row, timeline[-1][1] if shares else self._samples))
            if len(timeline) == _KEPT:
                self._thin_timeline()

    def _thin_timeline(self) -> None:
        kept, self._stride = self._timeline[::2], self._stride * 2
        group = _ROWS_PER_SAMPLE if self._stride >= _LONG_STRIDE else 1
        self._timeline = [(row, kept[index - index % group][1]) for index, (row, _) in enumerate(kept)]

    def note_samples(self, samples: Mapping[str, Any], unknown: Container[str]) -> None:
        """What is None keeps its last sample, unless it was looked for and is `unknown`."""
        known = {name: value for name, value in samples.items() if value is not None or name in unknown}
        self._samples = {**self._samples, **known}

    def add_changes(self, step: int, changes: Sequence[ShapeChange]) -> None:
        if changes and self.rounds and (last := self.rounds[-1]).step == step:
            self.rounds = (*self.rounds[:-1], Round(step, last.changes + len(changes), last.first))
        elif changes:
            self.rounds = (*self.rounds[1 - _KEPT :], Round(step, len(changes), changes[0].name))
        for change in changes:
            self._changes.append((step, change))
            self.changes_total += 1
            reshaped = change.change in ("resized", "replaced") and change.old_shape != change.new_shape
            self.shape_changes += reshaped and not change.is_buffer

    def current(self) -> StepRecord | None:
        return _record(self._recent[-1], self._samples) if self._recent else None

    def recent(self) -> tuple[StepRecord, ...]:
        return tuple(_record(row, {}) for row in tuple(self._recent))

    def timeline(self, known: Container[int] = ()) -> tuple[StepRecord, ...]:
        slowest = (each[2:] for each in tuple(self._slowest))
        rows = {row[0]: (row, samples) for row, samples in (*tuple(self._timeline), *slowest) if row[0] not in known}
        return tuple(_record(rows[step][0], {**rows[step][1], "shape_changes": ()}) for step in sorted(rows))

    def changes(self) -> tuple[tuple[int, ShapeChange], ...]:
        return tuple(self._changes)
