"""How the workers of `gradwatch run` tell it of their watches: each status is a file in a shared folder.

A worker can be killed at any time, so it writes when a watch begins and whenever there is news.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from gradwatch.report.logformat import decode, encode
from gradwatch.status import Status
from gradwatch.support.guard import Guard
from gradwatch.support.interrupts import pass_on
from gradwatch.support.processes import is_alive
from gradwatch.support.pytest_runs import is_test_runner


@dataclass(frozen=True)
class Mailbox:
    """Where the workers of one `gradwatch run` write to it."""

    # It exists only once a worker has written.
    folder: Path
    # The process of `gradwatch run` itself, which adds a last status to each worker's log when the job ends.
    launcher_pid: int


@dataclass(frozen=True)
class Letter:
    status: Status
    pid: int
    log: str | None = None
    is_test_runner: bool = False


# Set in a worker of `gradwatch run`, and nowhere else.
mailbox: Mailbox | None = None
_guard = Guard()


def post(status: Status, log: Path | None) -> None:
    # Nobody would remove the folder again once the launcher has gone.
    if mailbox is None or not is_alive(mailbox.launcher_pid):
        return
    letter = Letter(replace(status, current=None, rounds=()), os.getpid(), str(log) if log else None, is_test_runner())
    name = hashlib.sha256(ascii(status.identity).encode()).hexdigest()[:16]
    draft = mailbox.folder / f"{letter.pid}-{name}.{threading.get_ident()}"
    try:
        mailbox.folder.mkdir(mode=0o700, exist_ok=True)
        draft.write_text(json.dumps(encode(letter)))
        draft.replace(draft.with_suffix(".json"))
    except OSError as error:
        pass_on(error)
        _guard.say_once("mailbox", f"this worker's findings will be missing from the summary: {error}")


def has_written(folder: Path, pid: int) -> bool:
    return any(folder.glob(f"{pid}-*.json"))


def read(folder: Path) -> list[Letter]:
    """Returns the letters in the order in which their watches began."""
    letters = []
    for path in folder.glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            letters.append(decode(Letter, json.loads(path.read_bytes())))
    return sorted(letters, key=lambda letter: letter.status.identity.started)
