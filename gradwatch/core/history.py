"""Step records in constant memory. One thread writes at a time; any thread may read."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from gradwatch.records import ShapeChange, StepRecord

_KEPT = 1024


class History:
    def __init__(self) -> None:
        self.latest: StepRecord | None = None
        self.seconds = 0.0
        self.shape_changes = 0
        self._recent: deque[StepRecord] = deque(maxlen=_KEPT)
        self._changes: deque[tuple[int, ShapeChange]] = deque(maxlen=_KEPT)
        self._timeline: list[StepRecord] = []
        self._stride = 1
        self._samples: dict[str, Any] = {}

    def add(self, fields: dict[str, Any], samples: Mapping[str, Any] | None) -> StepRecord:
        """Makes a record, several times as quickly as the frozen class would. Fields left out have their defaults."""
        record = object.__new__(StepRecord)
        record.__dict__.update(fields)
        if samples:
            record.__dict__.update(samples)
            self._samples = {**self._samples, **{name: value for name, value in samples.items() if value is not None}}
        self.latest = record
        self.seconds += record.seconds
        self._recent.append(record)
        if not (record.step - 1) % self._stride:
            filled = object.__new__(StepRecord)
            filled.__dict__.update(fields, **self._samples)
            filled.__dict__.pop("shape_changes", None)
            self._timeline.append(filled)
            if len(self._timeline) == _KEPT:
                self._timeline, self._stride = self._timeline[::2], self._stride * 2
        return record

    def add_changes(self, step: int, changes: Iterable[ShapeChange]) -> None:
        for change in changes:
            self._changes.append((step, change))
            reshaped = change.change in ("resized", "replaced") and change.old_shape != change.new_shape
            self.shape_changes += reshaped and not change.is_buffer

    def current(self) -> StepRecord | None:
        return self.latest and replace(self.latest, **self._samples)

    def recent(self) -> tuple[StepRecord, ...]:
        return tuple(self._recent)

    def timeline(self) -> tuple[StepRecord, ...]:
        return tuple(self._timeline)

    def changes(self) -> tuple[tuple[int, ShapeChange], ...]:
        return tuple(self._changes)
