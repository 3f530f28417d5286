"""Short-lived threads, for work that the training loop must not wait for."""

from __future__ import annotations

import threading
from collections.abc import Callable

from gradwatch.interrupts import pass_on


def start_thread(work: Callable[[], object], name: str) -> threading.Thread | None:
    """None where no thread can start, as during exit on Python 3.12."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        pass_on(error)
        return None
    return thread


def join_threads(name: str, seconds: float | None = None) -> None:
    for thread in threading.enumerate():
        if thread.name == name and thread is not threading.current_thread() and thread.is_alive():
            thread.join(seconds)
