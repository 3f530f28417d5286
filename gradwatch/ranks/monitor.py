"""One thread for the process, which notices that training has stalled. It never waits for the store or for a step."""

from __future__ import annotations

import atexit
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gradwatch.patches.patch import Patch, patch
from gradwatch.ranks import groups
from gradwatch.ranks.board import Board
from gradwatch.ranks.notes import Count, Place
from gradwatch.ranks.sharing import Sharer, Sharing
from gradwatch.ranks.whereabouts import Wait, Whereabouts
from gradwatch.read.private import find
from gradwatch.support.guard import Guard
from gradwatch.support.locks import reentrant_lock
from gradwatch.support.worker import Worker

_TICK_SECONDS = 1.0
_TICK_SECONDS_OF_A_RANK = 0.5
# A process is looked at once it has been idle for this long, and for as long as so many of its steps take.
_IDLE_SECONDS = 3.0
_IDLE_STEPS = 4
_MOST_IDLE_SHARE_OF_TIMEOUT = 1 / 4
_STOP_SECONDS = 1.0


class Activity(NamedTuple):
    """The last event of a watch."""

    thread_id: int
    idle_seconds: float
    steps: int


@dataclass(frozen=True)
class Stall:
    """All that this process knows while it does not train."""

    place: Place
    idle_seconds: float
    step_seconds: float
    wait: Wait | None
    rank: int = 0
    size: int = 1
    # None unless this rank waits, and knows where its neighbours stand.
    board: Board | None = None
    # This rank's, and its neighbours'.
    counts: dict[int, tuple[Count, ...]] = field(default_factory=dict)
    trouble: str | None = None


class Member(Sharer, Protocol):
    """A watch, as the monitor sees it."""

    @property
    def counts(self) -> tuple[Count, ...]: ...

    def activity(self) -> Activity | None:
        """Returns None where a pause is no stall, as between the cells of a notebook."""

    def step_seconds(self) -> float: ...

    def looked_at(self, stall: Stall | None) -> None: ...

    def group_ending(self) -> None: ...


class Monitor:
    def __init__(self) -> None:
        # Replaced whole, so that its threads need no lock.
        self.members: tuple[Member, ...] = ()
        self.sharing: Sharing | None = None
        # Hears of a stall while there is no watch. It keeps the monitor running.
        self.without_watch: Callable[[Stall], None] | None = None
        # Each watch counts this guard's errors among its own.
        self.guard = Guard()
        self._began = time.monotonic()
        self._group: weakref.ref[Any] | None = None
        self._patch: Patch | None = None
        self._whereabouts = Whereabouts()
        self._worker = Worker("gradwatch-monitor")
        self._worker.start(self._run)

    def follow_group(self) -> None:
        """Starts to share notes once there is a process group. Any thread may call it."""
        with _lock:
            group = groups.default_group()
            if group is (self._group and self._group()) or self._worker.is_stopping:
                return
            if self.sharing:
                self.sharing.stop(wait=False)
            self._group = None if group is None else weakref.ref(group)
            self.sharing = None
            if group is not None:
                self.sharing = Sharing(group.rank(), group.size(), lambda: self.members, is_remote)
                self._patch = self._patch or self._patch_end_of_group()

    def stop(self, wait: bool) -> None:
        self._worker.stop(_STOP_SECONDS if wait else 0)
        if self._patch:
            self._patch.undo()
            self._patch = None
        if self.sharing:
            self.sharing.stop(wait)

    def _patch_end_of_group(self) -> Patch | None:
        """`destroy_process_group()` may take the store with it. It calls this function while the store still stands."""
        c10d = find("distributed.distributed_c10d")

        def wrap(installed: Patch) -> Callable[[Any], None]:
            @functools.wraps(installed.original)
            def update_default_group(group: Any) -> None:
                try:
                    if group is None and installed.is_active and self._worker.is_open:
                        self.guard.run("end of the process group", self._group_ending)
                finally:
                    installed.original(group)

            return update_default_group

        return patch(c10d, "_update_default_pg", wrap) if hasattr(c10d, "_update_default_pg") else None

    def _group_ending(self) -> None:
        for member in self.members:
            member.group_ending()
        if self.sharing:
            self.sharing.stop(wait=True)

    def _run(self) -> None:
        while not self._worker.is_stopping:
            self._worker.pause(_TICK_SECONDS_OF_A_RANK if self.sharing else _TICK_SECONDS)
            if not self._worker.is_stopping:
                self.guard.run("stalls", self._look)

    def _look(self) -> None:
        self.follow_group()
        members, sharing = self.members, self.sharing
        if sharing:
            self._whereabouts.note_collectives()
        activities = {member: activity for member in members if (activity := member.activity())}
        # One watch may rest while another trains.
        latest = min(activities, key=lambda member: activities[member].idle_seconds, default=None)
        activity = activities[latest] if latest else None
        if activity is None and sharing:
            activity = Activity(threading.main_thread().ident or 0, time.monotonic() - self._began, 0)
        stall = self._stall(activity, latest, sharing) if activity else None
        if stall is None:
            self._whereabouts.forget()
        if sharing:
            sharing.tell_place(stall.place if stall else None, latest.counts if latest else ())
        for member in members:
            member.looked_at(stall if member is (latest or members[0]) else None)
        if stall and not members and self.without_watch:
            self.without_watch(stall)

    def _stall(self, activity: Activity, member: Member | None, sharing: Sharing | None) -> Stall | None:
        exchange = sharing.exchange if sharing and not sharing.trouble else None
        is_asked = bool(exchange and exchange.is_asked)
        if activity.idle_seconds < self._idle_limit(0.0) and not is_asked:
            return None
        step_seconds = member.step_seconds() if member else 0.0
        if activity.idle_seconds < self._idle_limit(step_seconds) and not is_asked:
            return None
        place = self._whereabouts.place(activity.thread_id, activity.steps, activity.idle_seconds)
        if sharing is None:
            return Stall(place, activity.idle_seconds, step_seconds, None)
        counts = {rank: note.counts for rank, note in exchange.notes.items()} if exchange else {}
        counts[sharing.rank] = member.counts if member else ()
        return Stall(
            place,
            activity.idle_seconds,
            step_seconds,
            self._whereabouts.wait,
            sharing.rank,
            sharing.size,
            exchange.board_for(place) if exchange else None,
            counts,
            sharing.trouble,
        )

    def _idle_limit(self, step_seconds: float) -> float:
        seconds = max(_IDLE_SECONDS, _IDLE_STEPS * step_seconds)
        group = self._group and self._group()
        timeout = groups.timeout_of(group) if group is not None else None
        return min(seconds, timeout * _MOST_IDLE_SHARE_OF_TIMEOUT) if timeout else seconds


_lock = reentrant_lock()
_monitor: Monitor | None = None
# This process is on another machine than the `gradwatch run` that started it.
is_remote = False


def join(member: Member) -> Monitor:
    global _monitor
    with _lock:
        monitor = _monitor = _monitor or Monitor()
        monitor.members = (*monitor.members, member)
    monitor.follow_group()
    return monitor


def leave(monitor: Monitor, member: Member | None) -> bool:
    """Takes a watch away, and waits for nothing. Returns whether that has stopped the monitor."""
    global _monitor
    with _lock:
        monitor.members = tuple(other for other in monitor.members if other is not member)
        if monitor.members or monitor.without_watch:
            return False
        if _monitor is monitor:
            _monitor = None
        monitor.stop(wait=False)
    return True


def run_until_exit(without_watch: Callable[[Stall], None]) -> None:
    """Has a rank answer the others before it has a watch, and after. It may get stuck while it loads its data."""
    global _monitor
    with _lock:
        monitor = _monitor = _monitor or Monitor()
        monitor.without_watch = without_watch
    atexit.register(_stop_at_exit, monitor)


def _stop_at_exit(monitor: Monitor) -> None:
    """A thread that comes back from a call into torch while Python shuts down aborts the process."""
    monitor.without_watch = None
    if leave(monitor, None):
        monitor.stop(wait=True)


def _forget_in_child() -> None:
    global _monitor, _lock
    _monitor = None
    _lock = reentrant_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
