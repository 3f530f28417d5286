"""Ends the watches as the process ends, and passes on the errors that end it or one of its threads."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Sequence
from typing import Protocol

from gradwatch import exits
from gradwatch.background import join_threads
from gradwatch.core import crashes, last_word
from gradwatch.guard import Guard
from gradwatch.sinks import outbox

CLOSER = "gradwatch-close"


class Running(Protocol):
    def close_at_exit(self) -> None: ...

    def thread_failed(self, error: BaseException) -> None: ...


_running: Sequence[Running] = ()
_exit_handler_pid = _earlier_error = 0


def look_after(running: Sequence[Running]) -> None:
    """Called whenever a watch has joined this list."""
    global _running, _exit_handler_pid, _earlier_error
    _running, _earlier_error = running, last_error_id()
    exits.describe = lambda error, line: Guard().run("crash", crashes.describe, error, line)
    exits.on_thread_error = _thread_failed
    exits.listen()
    if _exit_handler_pid != os.getpid():
        _exit_handler_pid = os.getpid()
        atexit.register(_close_all)
        if multiprocessing.parent_process():  # such a child ends without running atexit handlers
            multiprocessing.util.Finalize(None, _close_all, exitpriority=1)


def wait_for_closing() -> None:
    """For watches that ended inside the training loop. Each of their waits is bounded."""
    join_threads(CLOSER)


def last_error_id() -> int:
    return id(getattr(sys, "last_value", None))


def error_at_exit(earlier: int, last_event: float | None) -> BaseException | None:
    # Python leaves an uncaught exception here; a prompt or a notebook also leaves those that the user survived.
    error = getattr(sys, "last_value", None)
    is_fatal = error is not None and id(error) != earlier and not hasattr(sys, "ps1")
    return sys.exc_info()[1] or (error if is_fatal else exits.failure(last_event))


def as_failure(error: BaseException | None) -> BaseException | None:
    return None if isinstance(error, SystemExit) and not error.code else error


def _close_all() -> None:
    running = list(_running)
    for watch in running:
        watch.close_at_exit()
    wait_for_closing()
    if not running and (error := as_failure(error_at_exit(_earlier_error, last_word.ended_at))):
        last_word.after_watches(error)
    last_word.forget()
    outbox.flush()


def _thread_failed(error: BaseException) -> None:
    for watch in list(_running):
        watch.thread_failed(error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=last_word.forget)
