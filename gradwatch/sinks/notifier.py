"""Sends each warning or worse, and a failed run, to people: to Slack, e-mail, a webhook, or whatever Apprise knows.

A process of its own, `courier.py`, does the sending. So nothing that it imports, logs or waits for is in the job's
way, and a message still goes out when a launcher kills the job straight after its error.
"""

from __future__ import annotations

import getpass
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradwatch.background import start_thread
from gradwatch.config import Settings
from gradwatch.guard import Guard
from gradwatch.interrupts import pass_on, tolerating
from gradwatch.records import Crash, Finding, Source, at_least
from gradwatch.sinks.runlog import DEFAULT_FOLDER
from gradwatch.wording import count

# So many messages may go out in this long. What comes meanwhile goes in the next one.
BURST, BURST_SECONDS = 3, 180.0
CLOSE_SECONDS = 5.0
_CHECK_SECONDS = 60.0
_MOST_WAITING = 256
_COURIER = str(Path(__file__).with_name("courier.py"))
# Slack's <!channel>, <@user> and <url|text>, and everyone's @name.
_MENTION = re.compile(r"<(?=[!@#]|\w+:)|@(?=\w)")

# Over all the watches of a process, since a sweep may bring thousands.
_sent_at: deque[float] = deque(maxlen=BURST)
_problems: dict[tuple[str, ...], str] = {}


def problem_with(urls: tuple[str, ...]) -> str:
    """Why nothing could be sent to one of these, without the URL itself; empty if there is no such reason."""
    if urls not in _problems:
        _problems[urls] = _answer(_start({"urls": urls}), _CHECK_SECONDS) or ""
    return _problems[urls]


class Notifier:
    def __init__(self, source: Source, settings: Settings, guard: Guard) -> None:
        self._source, self._urls, self._guard = source, settings.notify, guard
        self._pid = os.getpid()
        self._log_dir = os.path.abspath(settings.log_dir or DEFAULT_FOLDER)
        self._waiting: deque[dict[str, Any]] = deque(maxlen=_MOST_WAITING)
        self._told: deque[str] = deque(maxlen=4 * _MOST_WAITING)
        self._couriers: list[subprocess.Popen[bytes]] = []
        self._changed = threading.Condition()
        self._closing = False
        self._thread = start_thread(self._send_until_closed, "gradwatch-notify")

    def emit(self, finding: Finding) -> None:
        if finding.resolved_step is None and at_least(finding.severity, "warning"):
            title = f"{finding.severity}[{finding.kind}] {finding.subject}"
            self._queue(f"{title} {finding.location}", title, str(finding))

    def failed(self, crash: Crash) -> None:
        # Whoever pressed Ctrl-C knows of it.
        if crash.kind != "KeyboardInterrupt":
            steps = count(self._source.status().steps, "step")
            text = f"gradwatch: the run failed after {steps}\n{crash.in_full()}"
            self._queue(f"{crash.kind} {crash.location}", f"failed with {crash.kind}", text, crash)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        deadline = time.monotonic() + CLOSE_SECONDS
        if (status := self._source.status()).error and status.state == "failed":
            self.failed(status.error)
        with self._changed:
            self._closing = True
            self._changed.notify()
        if self._thread:
            self._thread.join(CLOSE_SECONDS)
        self._send()
        self._hear_back(deadline)

    def _queue(self, key: str, title: str, text: str, crash: Crash | None = None) -> None:
        if key not in self._told and os.getpid() == self._pid:
            self._told.append(key)
            item = {"key": key, "title": _quiet(title), "text": _quiet(text)}
            with self._changed:
                self._waiting.append({**item, "is_crash": bool(crash), "is_echo": bool(crash and crash.is_echo)})
                self._changed.notify()

    def _send_until_closed(self) -> None:
        if self._urls not in _problems:  # those of a variable have not been checked
            self._couriers.append(_start({"urls": self._urls}))
        while True:
            pause = _sent_at[0] + BURST_SECONDS - time.monotonic() if len(_sent_at) == BURST else 0
            if pause <= 0:
                self._guard.run("notify", self._send)
            self._hear_back(0)
            with self._changed:
                if not self._closing and (pause > 0 or not self._waiting):
                    self._changed.wait(1.0 if self._couriers or self._waiting else None)
                if self._closing:
                    return

    def _send(self) -> None:
        with self._changed:
            items = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if not items:
            return
        _sent_at.append(time.monotonic())
        status = self._source.status()
        identity = status.identity
        rank = f", rank {identity.rank} of {identity.world_size}" if identity.world_size > 1 else ""
        footer = f"run {identity.run}, model {identity.model}{rank}, on {socket.gethostname()}"
        footer += f"\nits log: gradwatch report {status.log_dir}" if status.log_dir else ""
        order = {
            "urls": self._urls,
            "run": _quiet(identity.run),
            "launch": identity.launch,
            "items": items,
            "footer": _quiet(footer),
            "folders": _shared_folders(self._log_dir),
        }
        self._couriers.append(_start(order))

    def _hear_back(self, deadline: float) -> None:
        for courier in list(self._couriers):
            if (answer := _answer(courier, max(deadline - time.monotonic(), 0))) is not None:
                self._couriers.remove(courier)
                if answer:
                    self._guard.say_once(answer, f"a message cannot be sent: {answer}; training is unaffected")


def _quiet(text: str) -> str:
    """A space of no width keeps a name from mentioning anyone, or from becoming a link with other words."""
    return _MENTION.sub("\\g<0>\u200b", text)


def _shared_folders(log_dir: str) -> Sequence[str]:
    """Where the ranks of one machine, and those of one log folder, see what the others have sent."""
    user = ""
    with tolerating(OSError, KeyError):  # a container's user may have no name
        user = getpass.getuser()
    return [os.path.join(tempfile.gettempdir(), f"gradwatch-sent-{user}"), os.path.join(log_dir, ".sent")]


def _start(order: dict[str, Any]) -> subprocess.Popen[bytes]:
    """The URLs go in a nameless file, as any user can read a command line, and a pipe can fill up or break."""
    with tempfile.TemporaryFile() as file:
        file.write(json.dumps({**order, "path": [each for each in sys.path if isinstance(each, str)]}).encode())
        file.seek(0)
        pipes: dict[str, Any] = {"stdin": file, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen([sys.executable, "-I", _COURIER], start_new_session=True, **pipes)


def _answer(courier: subprocess.Popen[bytes], seconds: float) -> str | None:
    """What went wrong, or an empty string; None while it is still at work."""
    try:
        courier.wait(seconds)
    except subprocess.TimeoutExpired as error:
        pass_on(error)
        return None
    return courier.communicate()[0].decode(errors="replace").strip()
