"""Notes the exit status of each watched program, which only the process that started it is told.

A program cannot say that it was killed, and Python does not tell its exit handlers the status.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from gradwatch.sinks import letters


class Exit(NamedTuple):
    # As `subprocess` gives it: negative for a signal.
    status: int
    # The Unix time at which the parent learnt of it.
    time: float


def record(mailbox: Path) -> None:
    """Notes the status of every watched program that this process waits for through `subprocess`."""
    if os.name != "posix":
        return
    original = subprocess.Popen._handle_exitstatus  # type: ignore[attr-defined]

    @functools.wraps(original)
    def note_status(process: subprocess.Popen[Any], *arguments: object, **keywords: object) -> None:
        original(process, *arguments, **keywords)
        note(mailbox, process.pid, process.returncode)

    subprocess.Popen._handle_exitstatus = note_status  # type: ignore[attr-defined]


def record_workers(mailbox: Path) -> None:
    """Does the same for the ranks that `multiprocessing` starts, as `torch.multiprocessing.spawn` has it do."""
    if os.name != "posix":
        return
    from multiprocessing.popen_fork import Popen

    original = Popen.poll

    @functools.wraps(original)
    def poll(process: Popen, *arguments: Any, **keywords: Any) -> int | None:
        was_running = process.returncode is None
        status = original(process, *arguments, **keywords)
        # A worker that exits tells of its own end.
        if was_running and status is not None and status < 0:
            note(mailbox, process.pid, status)
        return status

    Popen.poll = poll  # type: ignore[method-assign,assignment]


def note(mailbox: Path, pid: int, status: int) -> None:
    with contextlib.suppress(OSError):
        if letters.has_written(mailbox, pid):
            (mailbox / f"{pid}.exit").write_text(str(status))


def read(mailbox: Path) -> dict[int, Exit]:
    """Returns the exits by process id."""
    exits = {}
    for path in mailbox.glob("*.exit"):
        with contextlib.suppress(OSError, ValueError):
            exits[int(path.stem)] = Exit(int(path.read_text()), path.stat().st_mtime)
    return exits
