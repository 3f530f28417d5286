"""Ends a profiled job in the middle, so that none of its code runs again: it might save a half-trained model."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from typing import NoReturn

import psutil

# These end by themselves: they remove what a dead job left in shared memory, or are sending a message of ours.
_HELPERS = ("resource_tracker", "torch_shm_manager", os.path.join("gradwatch", "sinks", "courier.py"))
# `gradwatch run` wraps it.
_exit = os._exit


def drop_signal_handlers() -> None:
    """A DataLoader's handler, for one, raises in the main thread when its workers are killed."""
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                ends_the_job = number in (signal.SIGINT, signal.SIGTERM)
                signal.signal(number, signal.SIG_DFL if ends_the_job else signal.SIG_IGN)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        # The script may have closed or removed it.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def exit_with_descendants(status: int) -> NoReturn:
    """Kills every process that this one has started, and exits at once."""
    try:
        pids = [process.pid for process in psutil.Process().children(recursive=True) if not _is_helper(process)]
        # No other thread gets the interpreter from here on, so none can act on the death of a worker.
        sys.setswitchinterval(1000)
        # All are frozen first, or the later ones would see the earlier ones die.
        for number in (signal.SIGSTOP, signal.SIGKILL) if os.name == "posix" else (signal.SIGTERM,):
            for pid in pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
    finally:
        _exit(status)


def wait_to_be_killed(root: int) -> NoReturn:
    """Holds a worker still. If it ended, the script would take its work for done and go on."""
    try:
        process = psutil.Process(root)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    finally:
        exit_with_descendants(0)


def _is_helper(process: psutil.Process) -> bool:
    try:
        return any(helper in word for word in process.cmdline() for helper in _HELPERS)
    except psutil.Error:
        return False
