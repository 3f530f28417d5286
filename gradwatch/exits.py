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


def note(status: Any) -> None:
    global _failed_at
    if threading.current_thread() is threading.main_thread():
        succeeds = status is None or (isinstance(status, int) and not status)
        _failed_at = None if succeeds else time.perf_counter()


def failure(last_activity: float | None) -> SystemExit | None:
    """An exit that training went on after was caught."""
    return SystemExit(1) if _failed_at is not None and _failed_at > (last_activity or 0) else None


@functools.wraps(sys.exit)
def _noting_exit(status: Any = None, /) -> NoReturn:
    note(status)
    _exit(status)


def listen() -> None:
    """Someone else's replacement, such as a test's mock, is left alone."""
    global _failed_at
    if sys.exit is _exit:
        sys.exit, _failed_at = _noting_exit, None


def stop_listening() -> None:
    if sys.exit is _noting_exit:
        sys.exit = _exit
