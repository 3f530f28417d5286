"""What the letters of a job's other processes, and their exit statuses, mean for the job."""

from __future__ import annotations

import contextlib
import json
import signal
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from gradwatch.core.endings import STATUS_UNKNOWN
from gradwatch.launch import exit_statuses
from gradwatch.launch.exit_statuses import Exit
from gradwatch.records import Crash
from gradwatch.report.reader import LogError, read_log
from gradwatch.sinks import letters, runlog
from gradwatch.sinks.letters import Letter
from gradwatch.status import Ending, Status, first_failure
from gradwatch.support.processes import is_alive
from gradwatch.support.wording import agree, printable, rank_list

# A worker leaves this file in the mailbox once it has taken the steps that were to be profiled.
STOPPED = "stopped"
_POLL_SECONDS = 0.05
_FATES = {
    "SIGKILL": "was killed, as by the kernel when the host runs out of memory",
    "SIGABRT": "aborted on an error in C++ code, such as collectives that do not match; see its last output",
    "SIGSEGV": "crashed in C or C++ code; PYTHONFAULTHANDLER=1 shows the line",
}
# A launcher sends these to the other ranks when one has failed. To those that linger it later sends SIGKILL.
_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")
_SECONDS_BEFORE_LAUNCHER_KILLS = 5.0
# Lightning's rank 0 ends without waiting for the ranks that it has started. They get this long to end too.
_SECONDS_FOR_LAST_RANKS = 20.0


def read(mailbox: Path, has_job_failed: bool) -> list[Letter]:
    """Returns the letters, with what is known of how their processes exited."""
    exits = exit_statuses.read(mailbox)
    workers = letters.read(mailbox)
    last_of_process = {letter.pid: letter for letter in workers}
    for index, letter in enumerate(workers):
        if letter.pid in exits and (letter is last_of_process[letter.pid] or _is_unfinished(letter.status)):
            workers[index] = replace(letter, status=_after_exit(letter, exits, has_job_failed))
    return workers


def crash_of_exit(status: int, program: str = "the process") -> Crash | None:
    """Describes an exit status as `subprocess` gives it. Returns None for 0."""
    if status >= 0:
        return Crash("exit", printable(f"{program} ended with status {status}")) if status else None
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    fate = _FATES.get(name, "was killed")
    return Crash(name, printable(f"{program} {fate}"), is_echo=name in _STOP_SIGNALS)


def _after_exit(letter: Letter, exits: Mapping[int, Exit], has_job_failed: bool) -> Status:
    status = replace(letter.status, unseen=tuple(note for note in letter.status.unseen if note != STATUS_UNKNOWN))
    own = exits[letter.pid]
    crash = crash_of_exit(own.status)
    if crash is None:
        return Ending().applied_to(status)
    if own.status > 0:
        # A test runner's status tells of its tests.
        return status if letter.is_test_runner else Ending(replace(crash, time=own.time)).applied_to(status)
    # A sweep may kill its poor trials on purpose.
    if not (has_job_failed and _is_unfinished(status)):
        return letter.status
    first_failed = min(other.time for other in exits.values() if other.status)
    is_late = status.identity.world_size > 1 and own.time - first_failed > _SECONDS_BEFORE_LAUNCHER_KILLS
    return Ending(replace(crash, is_echo=crash.is_echo or is_late, time=own.time)).applied_to(_latest_status(letter))


def _latest_status(letter: Letter) -> Status:
    """Returns the status of a killed worker from its log, which is written more often than its letter."""
    if letter.log:
        with contextlib.suppress(LogError):
            logged = read_log(Path(letter.log), []).status
            if logged.steps > letter.status.steps:
                return replace(logged, unseen=letter.status.unseen)
    return letter.status


def _is_unfinished(status: Status) -> bool:
    return status.state == "running" or status.job_goes_on


def ending_of(workers: Sequence[Letter], mailbox: Path) -> Ending:
    """Returns the job's ending by its workers. One that failed fails it, and one that fell silent leaves it partial."""
    failed = first_failure([letter.status for letter in workers])
    unseen = [_silence_of(letter) for letter in workers if _is_unfinished(letter.status)]
    for path in sorted(mailbox.glob("*.unwatched")):
        with contextlib.suppress(OSError, ValueError):
            unseen.append(printable(json.loads(path.read_bytes())))
    return Ending(failed.error if failed else None, tuple(dict.fromkeys(unseen)))


def absent_ranks(watches: Sequence[Status]) -> tuple[str, ...]:
    """Returns a note for each run that has ranks of which neither the job nor its other ranks have heard."""
    by_run = defaultdict[str, list[Status]](list)
    for watch in watches:
        by_run[watch.identity.run].append(watch)
    notes = []
    for run in by_run.values():
        absent = set(range(max(watch.identity.world_size for watch in run))) - {watch.identity.rank for watch in run}
        # Where ranks hear one another, they name any that is not watched. The rest are on other machines.
        if absent and not any(watch.has_heard_next_rank or watch.unseen for watch in run):
            notes.append(f"{rank_list(sorted(absent))} {agree(list(absent), 'was', 'were')} not watched")
    return tuple(notes)


def _silence_of(letter: Letter) -> str:
    identity = letter.status.identity
    who = f"rank {identity.rank}" if identity.world_size > 1 else f"a worker that trained {identity.model}"
    fate = "is still running" if is_alive(letter.pid) else "was killed, or did not say how it ended"
    return f"{who} {fate}"


def amend_logs(workers: Sequence[Letter], ending: Ending) -> None:
    """Tells the workers' logs that the job has ended.

    `gradwatch report` shows the latest run, which must not be clean if the job as a whole was not.
    """
    latest_run = [letter for letter in workers if letter.status.identity.run == workers[-1].status.identity.run]
    went_well = all(letter.status.state == "finished" for letter in latest_run)
    for letter in workers:
        if letter.log and letter.status.state != "running":
            status = letter.status
            if went_well and letter is workers[-1]:
                status = ending.applied_to(status)
            runlog.amend(Path(letter.log), status)


def as_stopped(workers: Sequence[Letter]) -> list[Letter]:
    """Returns the letters once the profile has frozen the job. A worker that was still alive has done nothing wrong."""
    stopped = []
    for letter in workers:
        if letter.status.state != "running" or not is_alive(letter.pid):
            stopped.append(letter)
        elif letter.status.steps or letter.status.identity.world_size > 1:
            stopped.append(replace(letter, status=Ending().applied_to(letter.status)))
        elif letter.log:
            # It has nothing to show, and would hide the profile if it were the latest run.
            Path(letter.log).unlink(missing_ok=True)
    return stopped


def wait_for_last_ranks(mailbox: Path) -> None:
    """Waits for the ranks that are still alive when the job's first process has ended well."""
    deadline = time.monotonic() + _SECONDS_FOR_LAST_RANKS
    for pid in {letter.pid for letter in letters.read(mailbox) if letter.status.identity.world_size > 1}:
        while is_alive(pid) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        with contextlib.suppress(psutil.Error):
            # Only a child of this process has a status to give.
            if (status := psutil.Process(pid).wait(0)) is not None:
                exit_statuses.note(mailbox, pid, int(status))


def wait_for_steps(mailbox: Path, seconds: float) -> None:
    """Waits until the ranks that step have taken their steps. They do so together, unlike other workers."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(map(_is_stepping_rank, letters.read(mailbox))):
        time.sleep(_POLL_SECONDS)


def _is_stepping_rank(letter: Letter) -> bool:
    status = letter.status
    is_stepping = status.state == "running" and bool(status.steps or status.identity.rank == 0)
    return is_stepping and status.identity.world_size > 1 and is_alive(letter.pid)
