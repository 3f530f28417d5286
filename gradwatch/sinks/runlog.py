"""Keeps a watch's history on disk: always with `log_dir`, otherwise from the first warning on."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shlex
import socket
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradwatch.config import Settings
from gradwatch.profiles import Profile
from gradwatch.records import Finding, ShapeChange, StepRecord, at_least
from gradwatch.report.checks import checks_of
from gradwatch.report.logformat import FORMAT, VERSION, encode, encode_step, line
from gradwatch.sinks import letters
from gradwatch.status import Identity, Round, Source, Status, verdict_of
from gradwatch.support.guard import Guard
from gradwatch.support.interrupts import tolerating
from gradwatch.support.worker import Worker

DEFAULT_FOLDER = "gradwatch-logs"
# A file that has grown by this much is written afresh, from the watch's own bounded history.
GROWTH_BYTES = 4 * 2**20
FLUSH_SECONDS = 2.0
RETRY_SECONDS = 60.0
# Exit must not hang on a dead network disk.
CLOSE_SECONDS = 5.0
# Nor must attach(), which waits for the file so that a run that is killed at once has one.
OPEN_SECONDS = 1.0
# A profile can have a thousand modules, and is renewed on every sampled step.
PROFILE_SECONDS = 60.0


class RunLog:
    def __init__(self, source: Source, settings: Settings, guard: Guard) -> None:
        self._source = source
        self._guard = guard
        self._folder = settings.log_dir or Path(DEFAULT_FOLDER)
        # Fixed now, because the script may change its working directory, or may have deleted it.
        with tolerating(OSError):
            self._folder = self._folder.absolute()
        self._pending: deque[Finding] = deque(maxlen=1024)
        self._file = _File(source, self._folder)
        self._worker = Worker("gradwatch-runlog")
        if settings.log_dir:
            self._worker.start(self._write_until_closed)

    def wait_until_opened(self) -> None:
        self._worker.flush(OPEN_SECONDS)

    @property
    def folder(self) -> str | None:
        return str(self._folder) if self._worker.was_started else None

    @property
    def path(self) -> Path | None:
        return self._file.path

    def emit(self, finding: Finding) -> None:
        if not self._worker.is_open:
            return
        if not self._worker.was_started:
            if not at_least(finding.severity, "warning"):
                return
            self._guard.say_once(
                "run log",
                f"keeping this run's history; open it with: gradwatch report {shlex.quote(str(self._folder))}",
            )
            self._worker.start(self._write_until_closed)
        self._pending.append(finding)
        self._worker.wake()

    def flush(self, wait: bool) -> None:
        if wait:
            self._worker.flush(CLOSE_SECONDS)
        else:
            self._worker.wake()

    def close(self) -> None:
        if not self._worker.was_started or not self._worker.is_open:
            return
        self._worker.stop(CLOSE_SECONDS)
        if not self._worker.has_thread:
            self._write_until_closed()

    def _write_until_closed(self) -> None:
        interval = FLUSH_SECONDS
        is_last = False
        while not is_last:
            self._worker.wait(interval)
            with self._worker.round() as is_awaited:
                is_last = self._worker.is_stopping
                was_written = self._guard.run("run log", self._write, is_last or is_awaited)
            interval = FLUSH_SECONDS if was_written else RETRY_SECONDS

    def _write(self, whole: bool) -> bool:
        findings = [self._pending.popleft() for _ in range(len(self._pending))]
        try:
            self._file.update(findings, whole)
        except OSError as error:
            self._guard.say_once(
                "run log failed",
                f"cannot write the run log in {self._folder} ({error.strerror or error}); training is unaffected. "
                "Set log_dir or GRADWATCH_LOG_DIR to a folder that can be written",
            )
            return False
        return True


class _File:
    """One log file. It is open only while being written, so a forked worker never holds it."""

    def __init__(self, source: Source, folder: Path) -> None:
        self._source = source
        self._folder = folder
        self.path: Path | None = None
        # The bytes that may still be appended. None while the file is new, or after a write has failed half way.
        self._room: int | None = None
        # What the file holds already.
        self._steps: set[int] = set()
        self._changes: set[tuple[int, ShapeChange]] = set()
        self._rounds: set[Round] = set()
        self._profiles: dict[str, Profile] = {}
        self._profile_due = 0.0

    def update(self, findings: list[Finding], whole: bool) -> None:
        """Writes these findings and the news. With `whole`, it adds all that the file lacks, as for a last write."""
        status = self._source.status()
        room = self._room
        self._room = None
        if self.path is None:
            # The findings go first and alone: the process may be about to die.
            self.path = self._folder / _file_name(status.identity)
            self._replace(self.path, self._opening(status, findings))
            _append(self.path, self._new_history(status, whole=True))
            self._room = GROWTH_BYTES
        elif room is None or room <= 0 or not self.path.exists():
            self._forget_written()
            self._replace(self.path, self._opening(status, findings) + self._new_history(status, whole=True))
            self._room = GROWTH_BYTES
        else:
            news = _finding_lines([*findings, *status.findings] if whole else findings)
            _append(self.path, news)
            history = self._new_history(status, whole) + _status_line(status)
            _append(self.path, history)
            self._room = room - len(news) - len(history)

    def _forget_written(self) -> None:
        self._steps.clear()
        self._changes.clear()
        self._rounds.clear()
        self._profiles.clear()

    def _opening(self, status: Status, findings: list[Finding]) -> bytes:
        header = {"format": FORMAT, "version": VERSION, **encode(status.identity)}
        header.update(host=socket.gethostname(), pid=os.getpid())
        return line("header", header) + _finding_lines([*findings, *status.findings]) + _status_line(status)

    def _new_history(self, status: Status, whole: bool) -> bytes:
        """Returns the lines that the file lacks, and notes them as written."""
        steps = self._new_steps(status, whole)
        lines = [
            *self._new_change_lines(),
            *self._new_round_lines(status),
            *(line("step", encode_step(step)) for step in steps),
            *self._new_profile_lines(status, whole),
        ]
        return b"".join(lines)

    def _new_steps(self, status: Status, with_recent: bool) -> list[StepRecord]:
        records = list(self._source.recent()) if with_recent else []
        # Later records of a step win: the timeline and `current` have their sampled fields filled in.
        records += self._source.timeline(self._steps)
        if status.current:
            records.append(status.current)
        steps = {record.step: record for record in records if record.step not in self._steps}
        self._steps.update(steps)
        return [steps[number] for number in sorted(steps)]

    def _new_change_lines(self) -> list[bytes]:
        changes = self._source.changes()
        unwritten = [(step, change) for step, change in changes if (step, change) not in self._changes]
        self._changes = set(changes)
        return [line("change", {"step": step, **encode(change)}) for step, change in unwritten]

    def _new_round_lines(self, status: Status) -> list[bytes]:
        unwritten = [change_round for change_round in status.rounds if change_round not in self._rounds]
        self._rounds = set(status.rounds)
        return [line("round", encode(change_round)) for change_round in unwritten]

    def _new_profile_lines(self, status: Status, whole: bool) -> Iterator[bytes]:
        profiles = {"peak_profile": status.peak_profile}
        if whole or "profile" not in self._profiles or time.monotonic() >= self._profile_due:
            profiles["profile"] = status.profile
        for line_type, profile in profiles.items():
            if profile and profile is not self._profiles.get(line_type):
                self._profiles[line_type] = profile
                self._profile_due = time.monotonic() + PROFILE_SECONDS
                yield line(line_type, encode(profile))

    def _replace(self, path: Path, content: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        try:
            draft.write_bytes(content)
            draft.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise


def write_once(source: Source, folder: Path) -> Path | None:
    """Writes a whole log on the caller's thread. Returns its file, or None if it cannot be written."""
    file = _File(source, folder)
    with tolerating(OSError):
        file.update([], whole=True)
        return file.path
    return None


def amend(path: Path, status: Status) -> None:
    """Adds a status to the log of a watch that has ended. A log that has been moved since is not made again."""
    with tolerating(OSError):
        if path.exists():
            _append(path, _status_line(status))


def _append(path: Path, content: bytes) -> None:
    if content:
        with path.open("ab") as file:
            file.write(content)


def _finding_lines(findings: Iterable[Finding]) -> bytes:
    latest = {finding.number: finding for finding in findings}
    return b"".join(line("finding", encode(finding)) for finding in latest.values())


def _status_line(status: Status) -> bytes:
    """Returns the status without the parts that have lines of their own."""
    # A log that stands for a job with no watch has no checks.
    checks = tuple(checks_of([status]).items()) if status.checks else ()
    bare = dataclasses.replace(
        status, findings=(), rounds=(), current=None, profile=None, peak_profile=None, log_dir=None, checks=checks
    )
    fields = {"time": time.time(), **encode(bare)}
    del fields["identity"]
    if status.state != "running":
        fields["verdict"] = verdict_of([status])
    if letters.mailbox:
        fields["launcher_pid"] = letters.mailbox.launcher_pid
    return line("status", fields)


def _file_name(identity: Identity) -> str:
    run = re.sub(r"[^A-Za-z0-9_.-]+", "_", identity.run).strip("._-")[:80] or "run"
    started = time.strftime("%Y%m%d-%H%M%S", time.gmtime(identity.started))
    # The random part keeps apart the watches of one process, and jobs that share a name and a folder.
    return f"{run}-{started}-rank{identity.rank}-{os.urandom(3).hex()}.jsonl"
