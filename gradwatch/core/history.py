"""Step records in constant memory. A step only adds a raw row, and the rows are read in batches or on request."""

import os
import time
from collections import deque
from collections.abc import Container, Mapping, Sequence
from heapq import heappush, heapreplace
from itertools import islice
from operator import add, attrgetter
from typing import Any, NamedTuple

from gradwatch.events.step import OWN_WORK, seconds_by_phase
from gradwatch.profiles import PHASES
from gradwatch.records import ShapeChange, StepRecord
from gradwatch.status import Round
from gradwatch.support.extremes import Extremes
from gradwatch.support.locks import reentrant_lock

_STEPS_PER_BATCH = 64
_STEPS_KEPT = 1024
_SLOWEST_KEPT = 64
_MOST_CHANGES_PER_STEP = 4096
# From this stride on, so many neighbours on the timeline share one sample. One each would come to 1.5 MB.
_LONG_STRIDE = 128
_ROWS_PER_SAMPLE = 8

Fields = Mapping[str, Any]
# Any thread may read the raw rows. The work is that of one batch at most, so one lock serves the whole process.
_reading = reentrant_lock()


class _Row(NamedTuple):
    """A step as it is kept. Its record is made only when someone asks."""

    step: int
    time: float
    seconds: float
    nodes_built: int | None
    retained_graphs: int | None
    fields: Fields
    phase_seconds: list[float]


class Totals(NamedTuple):
    seconds: float
    phase_seconds: Sequence[float]
    own_seconds: float


class History:
    """One thread writes at a time, and any thread may read."""

    def __init__(self, counts_nodes: bool = True, counts_graphs: bool = True) -> None:
        self.shape_changes = 0
        self.changes_total = 0
        # When the last step that has been read closed, by `perf_counter`.
        self.last_close = 0.0
        # Replaced whole, so that other threads need no lock.
        self.rounds: tuple[Round, ...] = ()
        self._counts_nodes = counts_nodes
        self._counts_graphs = counts_graphs
        # Each has the step, its nodes, its retained graphs, its `times`, and the fields that listeners have added.
        self.unread_rows: deque[tuple[int, int | None, int, list[float], Fields | None]] = deque()
        # What listeners have measured for the next row.
        self._fields: Fields | None = None
        self._is_reading = False
        self._seconds = [0.0] * (OWN_WORK + 1)
        self._recent: deque[_Row] = deque(maxlen=_STEPS_KEPT)
        self._changes: deque[tuple[int, ShapeChange]] = deque(maxlen=_STEPS_KEPT)
        self._timeline: list[tuple[_Row, Fields]] = []
        self._stride = 1
        # A heap, so that a stall outlasts the thinning of the timeline.
        self._slowest: list[tuple[float, int, _Row, Fields]] = []
        self._extreme_counts = Extremes[tuple[_Row, Fields]]()
        self._extreme_times = Extremes[tuple[_Row, Fields]]()
        self._extreme_host = Extremes[tuple[_Row, Fields]]()
        self._samples: Fields = {}

    def add(self, step: int, nodes_built: int | None, retained_graphs: int, times: list[float]) -> None:
        """Adds a raw row. `times` are those of `Step`."""
        self.unread_rows.append((step, nodes_built, retained_graphs, times, self.take_fields()))
        if not step % _STEPS_PER_BATCH:
            self.read_rows()

    def take_fields(self) -> Fields | None:
        """Returns what has been measured for the next row, which starts empty again."""
        fields = self._fields
        self._fields = None
        return fields

    def add_to_row(self, fields: Fields) -> None:
        self._fields = {**self._fields, **fields} if self._fields else fields

    def note_samples(self, samples: Fields, unknown: Container[str]) -> None:
        """A field that is None keeps its last sample, unless it was looked for and is `unknown`."""
        self.read_rows()
        known = {name: value for name, value in samples.items() if value is not None or name in unknown}
        self._samples = {**self._samples, **known}

    def add_changes(self, step: int, changes: Sequence[ShapeChange]) -> None:
        if not changes:
            return
        earlier = self._fields.get("shape_changes", ()) if self._fields else ()
        self.add_to_row({"shape_changes": (*earlier, *changes)[:_MOST_CHANGES_PER_STEP]})
        if self.rounds and (last := self.rounds[-1]).step == step:
            self.rounds = (*self.rounds[:-1], Round(step, last.changes + len(changes), last.first))
        else:
            self.rounds = (*self.rounds[1 - _STEPS_KEPT :], Round(step, len(changes), changes[0].name))
        for change in changes:
            self._changes.append((step, change))
            self.changes_total += 1
            is_reshaped = change.change in ("resized", "replaced") and change.old_shape != change.new_shape
            if is_reshaped and not change.is_buffer:
                self.shape_changes += 1

    def totals(self) -> Totals:
        self.read_rows()
        seconds = self._seconds
        return Totals(sum(seconds), seconds[: len(PHASES)], seconds[OWN_WORK])

    def latest(self) -> StepRecord | None:
        self.read_rows()
        return _record(self._recent[-1], {}) if self._recent else None

    def current(self) -> StepRecord | None:
        """Returns the last step's record, with the last sample of each sampled field."""
        self.read_rows()
        return _record(self._recent[-1], self._samples) if self._recent else None

    def recent(self) -> tuple[StepRecord, ...]:
        self.read_rows()
        return tuple(_record(row, {}) for row in tuple(self._recent))

    def timeline(self, known: Container[int] = ()) -> tuple[StepRecord, ...]:
        self.read_rows()
        entries = [*self._timeline, *((row, samples) for _, _, row, samples in tuple(self._slowest))]
        for extremes in (self._extreme_counts, self._extreme_times, self._extreme_host):
            entries += extremes.items()
        by_step = {row.step: (row, samples) for row, samples in entries if row.step not in known}
        ordered = (by_step[step] for step in sorted(by_step))
        return tuple(_record(row, {**samples, "shape_changes": ()}) for row, samples in ordered)

    def changes(self) -> tuple[tuple[int, ShapeChange], ...]:
        return tuple(self._changes)

    def read_rows(self) -> None:
        with _reading:
            # A signal handler may ask for a record in the middle of a reading.
            if self._is_reading:
                return
            try:
                self._is_reading = True
                wall_clock_offset = time.time() - time.perf_counter()
                while self.unread_rows:
                    self._read_entry(wall_clock_offset, *self.unread_rows.popleft())
            finally:
                self._is_reading = False

    def _read_entry(
        self,
        offset: float,
        step: int,
        nodes_built: int | None,
        retained: int,
        times: list[float],
        fields: Fields | None,
    ) -> None:
        seconds = seconds_by_phase(times)
        self.last_close = times[-1]
        self._seconds = list(map(add, self._seconds, seconds))
        row = _Row(
            step,
            times[-1] + offset,
            times[-1] - times[0],
            nodes_built if self._counts_nodes else None,
            retained if self._counts_graphs else None,
            fields or {},
            seconds,
        )
        self._recent.append(row)
        if len(self._slowest) < _SLOWEST_KEPT:
            heappush(self._slowest, (row.seconds, step, row, self._samples))
        elif row.seconds > self._slowest[0][0]:
            heapreplace(self._slowest, (row.seconds, step, row, self._samples))
        levels = (retained, nodes_built or 0, *(device.allocated_bytes for device in row.fields.get("devices", ())))
        self._extreme_counts.add(step, row.fields.get("model"), levels, (row, self._samples))
        if fields and (host := fields.get("host")):
            self._extreme_host.add(step, None, (host.used_bytes,), (row, self._samples))
        if not step % _STEPS_PER_BATCH:
            self._keep_extreme_times()
        index, offset = divmod(step - 1, self._stride)
        if self._stride == 1 or offset == _turn(index, row):
            self._add_to_timeline(row)

    def _keep_extreme_times(self) -> None:
        """No two steps take the same time, so it is much cheaper to look at a whole batch of them at once."""
        batch = sorted(islice(reversed(self._recent), _STEPS_PER_BATCH), key=attrgetter("seconds"))
        for row in (batch[0], batch[-1]):
            self._extreme_times.add(row.step, None, (row.seconds,), (row, self._samples))

    def _add_to_timeline(self, row: _Row) -> None:
        timeline = self._timeline
        shares_sample = self._stride >= _LONG_STRIDE and len(timeline) % _ROWS_PER_SAMPLE
        timeline.append((row, timeline[-1][1] if shares_sample else self._samples))
        if len(timeline) == _STEPS_KEPT:
            is_first_time = self._stride == 1
            kept = [timeline[index + (_turn(index, row) if is_first_time else 0)] for index in range(0, _STEPS_KEPT, 2)]
            self._stride *= 2
            group = _ROWS_PER_SAMPLE if self._stride >= _LONG_STRIDE else 1
            self._timeline = [(row, kept[index - index % group][1]) for index, (row, _) in enumerate(kept)]


def _turn(index: int, row: _Row) -> int:
    """Returns 0 or 1. Where two models take turns, every second step alone would show only one of them.

    The answer is the same for twice the index, so it outlasts the thinning.
    """
    return index.bit_count() % 2 if "model" in row.fields else 0


def _record(row: _Row, samples: Fields) -> StepRecord:
    """This is several times as quick as the frozen class's own constructor. Fields left out have its defaults."""
    record = object.__new__(StepRecord)
    fields = record.__dict__
    fields.update(row._asdict())
    fields.update(fields.pop("fields"))
    fields.update(samples)
    fields["phase_seconds"] = tuple(round(seconds, 7) or None for seconds in row.phase_seconds[: len(PHASES)])
    return record


def _renew_lock() -> None:
    global _reading
    _reading = reentrant_lock()


if hasattr(os, "register_at_fork"):
    # The thread that held it does not exist in the child.
    os.register_at_fork(after_in_child=_renew_lock)
