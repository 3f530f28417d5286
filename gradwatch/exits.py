"""Hears of failures that leave no trace for an exit handler: `sys.exit("message")`, and an error in a thread."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from gradwatch.records import Crash

# A file, a line's number and a function.
Line = tuple[str, int, str]

# An error is described at once, since keeping it would keep its frames' tensors if the exit is caught.
describe: Callable[[BaseException, Line | None], Crash | None] | None = None
# Called on the thread that it ends.
on_thread_error: Callable[[BaseException], None] | None = None

_exit = sys.exit
_thread_hook = threading.excepthook
# When the main thread last asked to exit with a failure, by `perf_counter`, and why.
_failed_at: float | None = None
_failure = SystemExit(1)
_crash: Crash | None = None


def note(status: Any, cause: BaseException | None = None, line: Line | None = None) -> None:
    """`cause` is the error that was being handled."""
    global _failed_at, _crash
    if threading.current_thread() is threading.main_thread():
        succeeds = status is None or (isinstance(status, int) and not status)
        _failed_at, request = None if succeeds else time.perf_counter(), SystemExit(status)
        request.__context__ = cause
        _crash = describe(request, line) if describe and not succeeds else None


def failure(last_activity: float | None) -> SystemExit | None:
    """An exit that training went on after was caught."""
    return _failure if _failed_at is not None and _failed_at > (last_activity or 0) else None


def crash_of(error: BaseException) -> Crash | None:
    return _crash if error is _failure else None


@functools.wraps(sys.exit)
def _noting_exit(status: Any = None, /) -> NoReturn:
    # No variable holds the frame, which would be a cycle.
    code, number = sys._getframe(1).f_code, sys._getframe(1).f_lineno
    note(status, sys.exc_info()[1], (code.co_filename, number, code.co_name))
    _exit(status)


def _noting_thread_error(details: threading.ExceptHookArgs) -> None:
    try:
        if on_thread_error and details.exc_value and not isinstance(details.exc_value, SystemExit):
            on_thread_error(details.exc_value)
    finally:
        _thread_hook(details)


def listen() -> None:
    """Someone else's replacement of `sys.exit`, such as a test's mock, is left alone."""
    global _failed_at, _thread_hook, _hooks_threads
    if sys.exit is _exit:
        sys.exit, _failed_at = _noting_exit, None
    if not _hooks_threads:
        _thread_hook, threading.excepthook, _hooks_threads = threading.excepthook, _noting_thread_error, True


def stop_listening() -> None:
    global _hooks_threads
    if sys.exit is _noting_exit:
        sys.exit = _exit
    if threading.excepthook is _noting_thread_error:
        threading.excepthook, _hooks_threads = _thread_hook, False


# Our hook is in place, or beneath someone else's that calls it.
_hooks_threads = False
