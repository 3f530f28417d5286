"""Words each warning or worse, its withdrawal, and a failed run as a message for people. `outbox.py` sends it."""

from __future__ import annotations

import getpass
import os
import re
import socket
import tempfile
from collections import deque

from gradwatch.config import Settings
from gradwatch.records import Crash, Finding, at_least
from gradwatch.sinks import outbox
from gradwatch.sinks.console import ending_line
from gradwatch.sinks.runlog import DEFAULT_FOLDER
from gradwatch.status import Source
from gradwatch.support.interrupts import tolerating
from gradwatch.support.wording import count

_MOST_REMEMBERED = 1024
# Slack's <!channel>, <@user> and <url|text>, and everyone's @name.
_MENTION = re.compile(r"<(?=[!@#]|\w+:)|@(?=\w)")


class Notifier:
    def __init__(self, source: Source, settings: Settings) -> None:
        self._source = source
        self._outbox = outbox.for_urls(settings.notify)
        self._pid = os.getpid()
        self._folders = _shared_folders(os.path.abspath(settings.log_dir or DEFAULT_FOLDER))
        self._told: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        # The numbers of the findings that people were told of, and so must hear the withdrawal of.
        self._alarms: deque[int] = deque(maxlen=_MOST_REMEMBERED)

    def emit(self, finding: Finding) -> None:
        if finding.resolved_step is None and at_least(finding.severity, "warning"):
            title = f"{finding.severity}[{finding.kind}] {finding.subject}"
            self._post(f"{title} {finding.location}", title, str(finding))
            if finding.number not in self._alarms:
                self._alarms.append(finding.number)
        elif finding.withdrawn and finding.number in self._alarms:
            title = f"withdrawn[{finding.kind}] {finding.subject}"
            self._post(f"{title} {finding.location}", title, ending_line(finding))

    def failed(self, crash: Crash) -> None:
        # Whoever pressed Ctrl-C knows of it.
        if crash.kind != "KeyboardInterrupt":
            text = f"gradwatch: the run failed after {count(self._source.status().steps, 'step')}\n{crash.in_full()}"
            # Ranks that fail alike differ in their numbers.
            key = re.sub(r"\d+", "", crash.message) + f"{crash.kind} {crash.location}"
            self._post(key, f"failed with {crash.kind}", text, crash)

    def flush(self, wait: bool) -> None:
        if wait and os.getpid() == self._pid:
            self._outbox.wait_until_sent()

    def close(self) -> None:
        status = self._source.status()
        if status.error and status.state == "failed":
            self.failed(status.error)
        self.flush(wait=True)

    def _post(self, key: str, title: str, text: str, crash: Crash | None = None) -> None:
        if key in self._told or os.getpid() != self._pid:
            return
        self._told.append(key)
        status = self._source.status()
        identity = status.identity
        rank = f", rank {identity.rank} of {identity.world_size}" if identity.world_size > 1 else ""
        footer = f"run {identity.run}, model {identity.model}{rank}, on {socket.gethostname()}"
        if status.log_dir:
            footer += f"\nits log: gradwatch report {status.log_dir}"
        self._outbox.post(
            {
                "run": _without_mentions(identity.run),
                "title": _without_mentions(title),
                "text": _without_mentions(text),
                "footer": _without_mentions(footer),
                "key": key,
                "launch": identity.launch,
                "folders": self._folders,
                "is_crash": bool(crash),
                "is_echo": bool(crash and crash.is_echo),
            }
        )


def _without_mentions(text: str) -> str:
    """Inserts spaces of no width, so that a name cannot mention anyone in a chat, or become a link with other words."""
    return _MENTION.sub("\\g<0>\u200b", text)


def _shared_folders(log_dir: str) -> list[str]:
    """Returns the folders where the ranks of one machine, and those of one log folder, note what they have sent."""
    user = ""
    with tolerating(OSError, KeyError):  # a container's user may have no name
        user = getpass.getuser()
    return [os.path.join(tempfile.gettempdir(), f"gradwatch-sent-{user}"), os.path.join(log_dir, ".sent")]
