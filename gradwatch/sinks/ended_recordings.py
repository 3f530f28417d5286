"""The watches that have ended, and that the page and Prometheus are still shown."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from gradwatch.report.recording import Recording
from gradwatch.status import Status, verdict_of

# A watch that ends before the others does not wait: Prometheus is shown its last state for a while instead.
_ENDED_SECONDS = 60.0
_MOST_ENDED = 8


class _Ended(NamedTuple):
    # When its status last changed, by the monotonic clock.
    changed_at: float
    recording: Recording


class EndedRecordings:
    def __init__(self) -> None:
        # It is replaced, never changed, so that the listener's thread needs no lock.
        self._ended: tuple[_Ended, ...] = ()

    def add(self, recording: Recording) -> None:
        """To make room, the oldest goes, but first the oldest that went well."""
        kept = list(self._ended)
        if len(kept) == _MOST_ENDED:
            went_well = (index for index, ended in enumerate(kept) if not _went_wrong(ended.recording))
            del kept[next(went_well, 0)]
        self._ended = (*kept, _Ended(time.monotonic(), recording))

    def amend(self, status: Status) -> bool:
        """Replaces the status of its watch. Returns whether that watch is among these."""
        kept = list(self._ended)
        matches = [index for index, ended in enumerate(kept) if ended.recording.status.identity == status.identity]
        for index in matches:
            kept[index] = _Ended(time.monotonic(), replace(kept[index].recording, status=status))
        self._ended = tuple(kept)
        return bool(matches)

    def last_status(self) -> Status | None:
        return self._ended[-1].recording.status if self._ended else None

    def recent_statuses(self) -> list[Status]:
        now = time.monotonic()
        return [ended.recording.status for ended in self._ended if now - ended.changed_at < _ENDED_SECONDS]

    def for_scrapers(self, running: Iterable[Status]) -> list[Status]:
        """A watch that was attached again has the labels of the one that it replaced, so only the latest is shown."""
        return list({_name(status): status for status in (*self.recent_statuses(), *running)}.values())

    def for_the_page(self, running: Iterable[Recording]) -> list[Recording]:
        """An ended watch stays on the page, unless it went well and a namesake has followed it."""
        recordings = [*(ended.recording for ended in self._ended), *running]
        latest = {_name(recording.status): recording for recording in recordings}
        shown = [
            recording
            for recording in recordings
            if _went_wrong(recording) or latest[_name(recording.status)] is recording
        ]
        return sorted(shown, key=lambda recording: recording.status.identity.started)


def _name(status: Status) -> tuple[str, str]:
    return status.identity.run, status.identity.model


def _went_wrong(recording: Recording) -> bool:
    return verdict_of([recording.status]) in ("failed", "findings", "partial")
