"""Hears of `sys.exit("message")`. Python has forgotten the status by the time that exit handlers run."""

from __future__ import annotations

import functools
import sys
import threading
import time
from typing import Any, NoReturn

_exit = sys.exit
# When the main thread last asked to exit with a failure, by `perf_counter`.
_failed_at: float | None = None
# With which status or message, and from which line.
_failure = SystemExit(1)
_line: tuple[str, int, str] | None = None


def note(status: Any, line: tuple[str, int, str] | None = None) -> None:
    """`line` is a file, a line's number and a function."""
    global _failed_at, _failure, _line
    if threading.current_thread() is threading.main_thread():
        succeeds = status is None or (isinstance(status, int) and not status)
        _failed_at = None if succeeds else time.perf_counter()
        _failure, _line = SystemExit(status if type(status) in (int, str) else 1), line


def failure(last_activity: float | None) -> SystemExit | None:
    """An exit that training went on after was caught."""
    return _failure if _failed_at is not None and _failed_at > (last_activity or 0) else None


def line_of(error: BaseException) -> tuple[str, int, str] | None:
    return _line if error is _failure else None


@functools.wraps(sys.exit)
def _noting_exit(status: Any = None, /) -> NoReturn:
    # No variable holds the frame, which would be a cycle.
    note(status, (sys._getframe(1).f_code.co_filename, sys._getframe(1).f_lineno, sys._getframe(1).f_code.co_name))
    _exit(status)


def listen() -> None:
    """Someone else's replacement, such as a test's mock, is left alone."""
    global _failed_at
    if sys.exit is _exit:
        sys.exit, _failed_at = _noting_exit, None


def stop_listening() -> None:
    if sys.exit is _noting_exit:
        sys.exit = _exit
