"""Tells the outputs of a watch that has ended how its job ended later. The end of a watch is not the end of its job."""

from __future__ import annotations

import os
import threading
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradwatch.config import Settings
from gradwatch.records import ShapeChange, StepRecord
from gradwatch.sinks import endpoints, letters, notifier, pushgateway, runlog
from gradwatch.status import Ending, Identity, Status
from gradwatch.support.guard import Guard
from gradwatch.support.worker import start_thread

# The name of the threads that end watches for a training loop, which must not wait.
CLOSER = "gradwatch-close"
_MOST_REMEMBERED = 32
_CLOSING_SECONDS = 60.0


@dataclass(eq=False)
class EndedWatch:
    """What is left of a watch once it has ended: a `Source` that keeps nothing of the user's alive."""

    last: Status
    settings: Settings
    log: Path | None = None
    # Set once the watch's own sinks have closed. An amended status is published only after their last one.
    closed: threading.Event = field(default_factory=threading.Event)

    def status(self) -> Status:
        return self.last

    def recent(self) -> tuple[StepRecord, ...]:
        return ()

    def timeline(self, known: Container[int] = ()) -> tuple[StepRecord, ...]:
        return ()

    def changes(self) -> tuple[tuple[int, ShapeChange], ...]:
        return ()

    def take(self, ending: Ending) -> bool:
        """Applies the ending to the watch's status. Returns whether that has changed."""
        before = self.last
        self.last = ending.applied_to(before)
        return self.last != before


# The watches that are waiting to hear how the job ends.
_ended: list[EndedWatch] = []
# The watches whose sinks may not all have closed yet.
_closing: list[EndedWatch] = []


def remember(status: Status, settings: Settings) -> EndedWatch:
    ended = EndedWatch(status, replace(settings, on_finding=None))
    _ended.append(ended)
    _closing[:] = [*_still_closing(), ended]
    return ended


def close_endpoints() -> None:
    """Takes the watches that are still closing off the server, without waiting for their other sinks.

    A new watch must not share a server that is about to close, since that has the old watch's address and token.
    """
    for ended in _still_closing():
        Guard().run("server", endpoints.close_endpoint, ended.last.identity)


def _still_closing() -> list[EndedWatch]:
    return [ended for ended in _closing if not ended.closed.is_set()]


def hand_over(identity: Identity, settings: Settings, guard: Guard) -> None:
    """Lets a new watch report the job's ending from now on. The watches that ended before it have ended well.

    An earlier watch of the same run goes on waiting if it has a log or a gateway that the new one does not write to.
    """
    amended = []
    for ended in list(_ended):
        is_same_run = ended.last.identity.run == identity.run
        if is_same_run and _has_other_outputs(ended.settings, settings) and len(_ended) <= _MOST_REMEMBERED:
            continue
        _ended.remove(ended)
        # The new watch's own pushes show that the process has gone on, and may be to the same group.
        if ended.settings.pushgateway == settings.pushgateway:
            ended.settings = replace(ended.settings, pushgateway=None)
        if ended.take(Ending()):
            amended.append(ended)
    if amended:
        start_thread(lambda: _publish(amended, guard), CLOSER)


def _has_other_outputs(old: Settings, new: Settings) -> bool:
    return old.log_dir not in (None, new.log_dir) or old.pushgateway not in (None, new.pushgateway)


def tell(ending: Ending) -> None:
    """Tells the outputs of the ended watches that the job, or a worker's task, has ended."""
    amended = [ended for ended in _ended if ended.take(ending)]
    forget()
    _publish(amended, Guard())


def forget() -> None:
    _ended.clear()


def open_log_without_watch(identity: Identity, folder: Path) -> Path | None:
    """Writes a log that stands for the job until it has a watch, so that one that is killed before then has a log."""
    return runlog.write_once(EndedWatch(Status(identity), Settings()), folder)


def tell_without_watch(ending: Ending, identity: Identity, settings: Settings, log: Path | None) -> None:
    """Tells how a script ended in which nothing was watched."""
    ended = EndedWatch(ending.applied_to(Status(identity)), replace(settings, pushgateway=None), log)
    ended.closed.set()
    _publish([ended], Guard())


def _publish(watches: Sequence[EndedWatch], guard: Guard) -> None:
    for ended in watches:
        ended.closed.wait(_CLOSING_SECONDS)
        if ended.log:
            guard.run("run log", runlog.amend, ended.log, ended.last)
        guard.run("letter", letters.post, ended.last, ended.log)
        guard.run("server", endpoints.amend, ended.last)
    pushes = [(ended.last, ended.settings.pushgateway) for ended in watches if ended.settings.pushgateway]
    if pushes:
        guard.run("pushgateway", pushgateway.push_once, pushes)
    for ended in watches:
        if ended.settings.notify:
            guard.run("Notifier", _notify, ended)


def _notify(ended: EndedWatch) -> None:
    notifier.Notifier(ended, ended.settings).close()


def _forget_in_child() -> None:
    _ended.clear()
    _closing.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
