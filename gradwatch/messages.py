"""All that gradwatch says in a job goes to the `gradwatch` logger, which prints to stderr unless set up otherwise.

Handlers run on a thread of their own. There one that raises or hangs cannot reach the training loop, and `logging`
cannot swallow what a signal handler raises.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import threading
from collections import deque

from gradwatch.background import join_threads, start_thread

_log = logging.getLogger("gradwatch")
_WRITER = "gradwatch-messages"
# A message should be out before the error that it explains, so a writer that is free gets this long.
_PATIENCE_SECONDS = 0.2
_FLUSH_SECONDS = 3.0

_waiting: deque[tuple[contextvars.Context, int, str]] = deque(maxlen=1024)
_writing = threading.Lock()


def say(text: str, level: int = logging.WARNING) -> None:
    if not _log.isEnabledFor(level):
        return
    _waiting.append((contextvars.copy_context(), level, text))
    if not _writing.locked():
        if writer := start_thread(_write, _WRITER):
            writer.join(_PATIENCE_SECONDS)
        else:
            _write()


def flush() -> None:
    """Waits a few seconds at most for a slow handler."""
    join_threads(_WRITER, _FLUSH_SECONDS)


def _write() -> None:
    while _waiting and _writing.acquire(blocking=False):
        try:
            with contextlib.suppress(BaseException):
                context, level, text = _waiting.popleft()
                context.run(_log.log, level, "%s", text)
        finally:
            _writing.release()


def _forget_in_child() -> None:
    global _writing
    _writing = threading.Lock()
    _waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
