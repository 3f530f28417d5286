"""Knows which Prometheus servers scrape this process, so that an ending watch can wait for their last visit."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from gradwatch.status import Identity

LONGEST_WAIT_SECONDS = 20.0
# A scrape can come late; with this much slack, an interval of 15 s still fits in the longest wait.
_SLACK_SECONDS = 4.0
_MOST_SCRAPERS = 8


class _Visit(NamedTuple):
    time: float
    # None after a scraper's first visit.
    interval: float | None
    ended: tuple[Identity, ...]


class Scrapers:
    def __init__(self) -> None:
        self._visits: dict[str, _Visit] = {}
        self._changed = threading.Condition()

    def comes_often(self, client: str) -> bool:
        """Whether a watch that ended now would wait for this scraper. Call it while the scraper is being answered."""
        visit = self._visits.get(client)
        return visit is not None and _is_short(time.monotonic() - visit.time)

    def served(self, client: str, ended: Sequence[Identity]) -> None:
        """Notes a scrape that has been answered. `ended` are the watches whose final state was in the answer."""
        with self._changed:
            now = time.monotonic()
            before = self._visits.pop(client, None)
            interval = now - before.time if before else None
            self._visits[client] = _Visit(now, interval, tuple(ended))
            if len(self._visits) > _MOST_SCRAPERS:
                del self._visits[next(iter(self._visits))]
            self._changed.notify_all()

    def wait_until_told(self, watch: Identity, *, urgent: bool, announced: bool) -> None:
        """Returns once every scraper that is due soon has seen the watch's end, and at once if there is none.

        With `urgent` news it also waits for a scraper of unknown pace, and for a first one if the job is `announced`.
        """
        limit = time.monotonic() + LONGEST_WAIT_SECONDS
        with self._changed:
            while True:
                due = [_due(visit, urgent, limit) for visit in self._visits.values() if watch not in visit.ended]
                if urgent and announced and not self._visits:
                    due.append(limit)
                seconds = min(max(due, default=0.0), limit) - time.monotonic()
                if seconds <= 0:
                    return
                self._changed.wait(seconds)

    def told_of_an_end(self) -> dict[str, float]:
        """Returns the scrapers that have seen a watch end, each with the longest wait for its next visit."""
        return {
            client: min((visit.interval or math.inf) + _SLACK_SECONDS, LONGEST_WAIT_SECONDS)
            for client, visit in self._visits.items()
            if visit.ended
        }


def _is_short(interval: float) -> bool:
    return interval + _SLACK_SECONDS <= LONGEST_WAIT_SECONDS


def _due(visit: _Visit, urgent: bool, limit: float) -> float:
    """Returns the time until which the scraper's next visit is worth waiting for, or 0 if it is not."""
    if visit.interval is None:
        return limit if urgent else 0.0
    expected = visit.time + visit.interval
    if _is_short(visit.interval) or (urgent and expected < limit):
        return expected + _SLACK_SECONDS
    return 0.0
