"""Reads run logs. Whatever is intact is kept, and whatever is not is named."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradwatch.profiles import Profile
from gradwatch.records import Finding, ShapeChange, StepRecord
from gradwatch.report.logformat import FORMAT, VERSION, decode, decode_step
from gradwatch.report.recording import Recording
from gradwatch.status import Identity, Round, Status, verdict_of
from gradwatch.support.wording import count

# A header is short. Reading no further keeps a checkpoint given by mistake out of memory.
_HEADER_BYTES = 2**16
_WHY_NONE = "A healthy run leaves a log only if it is given --log-dir or log_dir"
# A line that is still recognisably one of these, and has swallowed no other, has no bearing on the verdict.
_HARMLESS = re.compile(r'\{\s*"type":\s*"(step|change|round|profile|peak_profile)"(?!.*"type")')
_END_UNSEEN = "the process went on after the watch had ended, and the log does not say how it ended"
_LAUNCHER_UNSEEN = "this worker ended well, and the script that started it was killed, or did not say how it ended"
# The end of a log's name, with the time at which its watch began.
_LOG_NAME = re.compile(r"-(\d{8}-\d{6})-rank\d+-[0-9a-f]{6}\.jsonl$")


class LogError(ValueError):
    """The message names the file and the cause."""


@dataclass(frozen=True)
class _Process:
    host: str | None = None
    pid: int | None = None


@dataclass(frozen=True)
class _Stamp:
    time: float
    launcher_pid: int | None = None


@dataclass(frozen=True)
class _Step:
    step: int


def read_logs(paths: Iterable[Path], problems: list[str]) -> list[Recording]:
    """Reads files, and the .jsonl files in or under folders. What had to be skipped is added to `problems`."""
    recordings: dict[Path, Recording] = {}
    for path in paths:
        if not os.path.lexists(path):
            raise LogError(f"there is no {path}. {_WHY_NONE}")
        if not os.path.isdir(path):
            recordings[path.resolve()] = read_log(path, problems)
            continue
        # Names that start with a dot are the litter of editors and of macOS archives.
        files = sorted(file for file in path.rglob("*.jsonl") if not file.name.startswith("."))
        if not files:
            raise LogError(f"{path} holds no run log (*.jsonl). {_WHY_NONE}")
        refusals = []
        for file in files:
            try:
                recordings[file.resolve()] = read_log(file, problems)
            except LogError as error:
                refusals.append(str(error))
        if len(refusals) == len(files):
            raise LogError("\n".join(refusals))
        problems += [f"skipped: {refusal}" for refusal in refusals]
        _note_later_refusal(files, recordings)
    return list(recordings.values())


def _note_later_refusal(files: list[Path], recordings: dict[Path, Recording]) -> None:
    """Makes the latest readable run partial if a later log is damaged, so that it does not pass for the latest run."""
    times = {file.resolve(): match[1] for file in files if (match := _LOG_NAME.search(file.name))}
    read = times.keys() & recordings.keys()
    refused = times.keys() - recordings.keys()
    if not read or not refused:
        return
    latest = max(read, key=lambda file: recordings[file].status.identity.started)
    damaged = max(refused, key=lambda file: times[file])
    if times[damaged] >= times[latest]:
        recordings[latest] = recordings[latest].with_unseen(f"a later log, {damaged.name}, cannot be read")


def read_log(path: Path, problems: list[str]) -> Recording:
    try:
        with path.open("rb") as file:
            start = file.read(_HEADER_BYTES)
            # PowerShell's `>` writes UTF-16.
            encoding = json.detect_encoding(start)
            header = _header(path, start, encoding)
            text = (start + file.read()).decode(encoding, errors="replace")
    except OSError as error:
        raise LogError(f"cannot read {path}: {error.strerror}") from None
    try:
        history = _History(decode(Identity, header), decode(_Process, header))
    except ValueError as error:
        raise LogError(f"{path} has a damaged header: {error}") from None

    lines = [(number, line) for number, line in enumerate(_split(text), 1) if line]
    damage = []
    lost_lines = 0
    for number, line in lines[1:]:
        try:
            data = _parse(line)
            if data is None:
                # A killed writer leaves half of its last line.
                if number == lines[-1][0] and not text.endswith(("\n", "\r")):
                    break
                raise ValueError("it is not a JSON object")
            if data.get("type") == "header" and data != header:
                raise LogError(f"{path} holds several logs, the second from line {number}; keep each in its own file")
            history.add(data)
        except LogError:
            raise
        except ValueError as error:
            damage.append(f"line {number}: {error}")
            if not _HARMLESS.match(line):
                lost_lines += 1
    if damage:
        problems.append(f"{path}: skipped {count(len(damage), 'damaged line')} ({damage[0]})")
    return _with_unseen(history.recording(path), lost_lines, history.verdict, history.launcher_pid)


def _with_unseen(recording: Recording, lost_lines: int, written_verdict: object, launcher_pid: int | None) -> Recording:
    """Notes what keeps a log from showing that its job was clean."""
    status = recording.status
    unseen = list(status.unseen)
    if lost_lines:
        unseen.append(f"the log has {count(lost_lines, 'damaged line')}, which may have held a finding or the end")
    elif written_verdict in ("findings", "failed") and verdict_of([status]) != written_verdict:
        unseen.append(f"the log ends with the verdict {written_verdict}, and the line that says why is missing")
    # A job that is still running is not partial for that.
    if status.job_goes_on and not recording.is_alive():
        unseen.append(_END_UNSEEN)
    if launcher_pid and status.state == "finished" and not dataclasses.replace(recording, pid=launcher_pid).is_alive():
        unseen.append(_LAUNCHER_UNSEEN)
    return dataclasses.replace(recording, status=dataclasses.replace(status, unseen=tuple(unseen), job_goes_on=False))


def _split(text: str) -> list[str]:
    """Returns the stripped lines. `splitlines` would also split at characters that JSON allows inside strings."""
    return [line.strip(" \t\0\x1a\ufeff") for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")]


def _parse(line: str) -> dict[str, Any] | None:
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) else None


def _header(path: Path, start: bytes, encoding: str) -> dict[str, Any]:
    text = start.decode(encoding, errors="replace")
    first = next(filter(None, _split(text)), None)
    if first is None:
        raise LogError(f"{path} is empty")
    header = _parse(first)
    if header is None or header.get("format") != FORMAT:
        cause = "it does not start with a gradwatch header"
        if f'"{FORMAT}"' in text:
            cause = "its first line is not the whole header; a log has one JSON object on each line, the header first"
        raise LogError(f"{path} is not a gradwatch run log: {cause}")
    version = header.get("version")
    if isinstance(version, (int, float)) and version > VERSION:
        raise LogError(
            f"{path} has log format {version}, newer than this gradwatch reads (up to {VERSION}); upgrade gradwatch"
        )
    if version != VERSION:
        raise LogError(f"{path} has a damaged header: `version` must be {VERSION}, not {json.dumps(version)}")
    return header


class _History:
    """Collects the lines of one log. A later line about the same step or finding replaces the earlier one."""

    def __init__(self, identity: Identity, process: _Process) -> None:
        # These two are as the last status line has them.
        self.verdict: object = None
        self.launcher_pid: int | None = None
        self._status = Status(identity)
        self._identity = dataclasses.asdict(identity)
        self._process = process
        self._updated = identity.started
        self._steps: dict[int, StepRecord] = {}
        self._findings: dict[int, Finding] = {}
        self._changes: dict[tuple[int, ShapeChange], None] = {}
        self._rounds: dict[int, Round] = {}
        self._profiles: dict[str, Profile] = {}

    def add(self, data: dict[str, Any]) -> None:
        match data.get("type"):
            case "step":
                record = decode_step(data)
                self._steps[record.step] = record
                self._updated = max(self._updated, record.time)
            case "finding":
                finding = decode(Finding, data)
                self._findings[finding.number] = finding
            case "change":
                self._changes[decode(_Step, data).step, decode(ShapeChange, data)] = None
            case "round":
                self._rounds[decode(_Step, data).step] = decode(Round, data)
            case "status":
                stamp = decode(_Stamp, data)
                self._updated = max(self._updated, stamp.time)
                self._status = decode(Status, {**data, "identity": self._identity})
                self.verdict = data.get("verdict")
                self.launcher_pid = stamp.launcher_pid
            case "profile" | "peak_profile" as kind:
                self._profiles[kind] = decode(Profile, data)
            case None:
                raise ValueError("`type` is missing")

    def recording(self, path: Path) -> Recording:
        steps = tuple(self._steps[number] for number in sorted(self._steps))
        status = dataclasses.replace(
            self._status,
            steps=max(self._status.steps, steps[-1].step if steps else 0),
            current=steps[-1] if steps else None,
            findings=tuple(self._findings[number] for number in sorted(self._findings)),
            rounds=tuple(self._rounds[step] for step in sorted(self._rounds)),
            profile=self._profiles.get("profile"),
            peak_profile=self._profiles.get("peak_profile"),
        )
        changes = tuple(sorted(self._changes, key=lambda change: change[0]))
        return Recording(status, steps, changes, self._updated, self._process.host, self._process.pid, path)
