"""Tells of a failure that no watch was there to see: after the last one had ended, or before the first began."""

import time
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

from gradwatch.config import Settings
from gradwatch.core import crashes
from gradwatch.core.identity import identify
from gradwatch.guard import Guard
from gradwatch.records import ShapeChange, Status, StepRecord
from gradwatch.sinks import notifier, outbox, runlog


@dataclass(frozen=True)
class _Ended:
    """A `Source` that keeps nothing of the user's alive."""

    last: Status
    settings: Settings
    log: Path | None

    def status(self) -> Status:
        return self.last

    def recent(self) -> tuple[StepRecord, ...]:
        return ()

    def timeline(self, known: Container[int] = ()) -> tuple[StepRecord, ...]:
        return ()

    def changes(self) -> tuple[tuple[int, ShapeChange], ...]:
        return ()


_latest: _Ended | None = None
# Of the last watch, by `perf_counter`.
ended_at: float | None = None


def remember(status: Status, settings: Settings, log: Path | None) -> None:
    global _latest, ended_at
    _latest, ended_at = _Ended(status, replace(settings, on_finding=None), log), time.perf_counter()


def forget() -> None:
    global _latest
    _latest = None


def after_watches(error: BaseException) -> None:
    if _latest and _latest.last.state == "finished":
        _tell(_latest, error)


def before_watches(error: BaseException, settings: Settings) -> None:
    crashes.keep_secret(settings.notify)
    _tell(_Ended(Status(identify(settings.run, "no model")), settings, None), error)


def _tell(ended: _Ended, error: BaseException) -> None:
    guard, settings = Guard(), ended.settings
    failed = replace(ended, last=replace(ended.last, state="failed", error=guard.run("crash", crashes.describe, error)))
    if ended.log:
        guard.run("run log", runlog.amend, ended.log, failed.last)
    elif settings.log_dir:
        guard.run("run log", lambda: runlog.RunLog(failed, settings, guard).close())
    if settings.notify:
        guard.run("Notifier", lambda: notifier.Notifier(failed, settings).close())
        outbox.flush()
