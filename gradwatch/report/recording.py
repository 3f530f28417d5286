"""One watch's history, whether it was read from a log or from the running watch."""

from __future__ import annotations

import socket
import time
from dataclasses import dataclass, replace
from pathlib import Path

from gradwatch.records import ShapeChange, StepRecord
from gradwatch.status import Source, Status
from gradwatch.support import processes

# A process's start time is known only to within this, since it is counted from the machine's boot.
_CLOCK_SECONDS = 60.0


@dataclass(frozen=True)
class Recording:
    status: Status
    steps: tuple[StepRecord, ...]
    changes: tuple[tuple[int, ShapeChange], ...]
    # Unix time of the last sign of life.
    updated: float
    host: str | None = None
    pid: int | None = None
    path: Path | None = None

    def with_unseen(self, note: str) -> Recording:
        """Returns a copy with one more note of what should have been seen and was not."""
        return replace(self, status=replace(self.status, unseen=(*self.status.unseen, note)))

    def is_alive(self) -> bool | None:
        """Whether the process that wrote the log still runs; None if that was on another machine."""
        if self.host != socket.gethostname() or not self.pid:
            return None
        return processes.is_alive(self.pid, started_by=self.updated + _CLOCK_SECONDS)


def record(source: Source) -> Recording:
    status = source.status()
    # Later entries win: the timeline and `current` have their sampled fields filled in.
    steps = {step.step: step for step in (*source.recent(), *source.timeline(), status.current) if step}
    return Recording(status, tuple(steps[number] for number in sorted(steps)), source.changes(), time.time())
