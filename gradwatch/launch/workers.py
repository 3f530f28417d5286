"""What the letters of a script's workers mean for its job."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from gradwatch.core import last_word
from gradwatch.interrupts import tolerating
from gradwatch.records import Ending, verdict_of
from gradwatch.sinks import letters
from gradwatch.sinks.letters import Letter

# A worker leaves this file in the mailbox once it has taken the steps that were to be profiled.
STOPPED = "stopped"
# The others get this long to do so too, on top of as long as the first took. One may be waiting for it for ever.
_GRACE_SECONDS = 20.0
_POLL_SECONDS = 0.05


def ending_of(workers: Sequence[Letter]) -> Ending:
    """A worker that failed fails the job. One that did not say how it ended leaves the job partial."""
    statuses = [letter.status for letter in workers]
    error = min((each.error for each in statuses if each.error), key=lambda error: error.is_echo, default=None)
    unseen = [
        f"a worker that trained {status.identity.model} was killed, or did not say how it ended"
        for status in statuses
        if status.state == "running" or status.job_goes_on
    ]
    return Ending(error, tuple(dict.fromkeys(unseen)))


def amend_latest_log(workers: Sequence[Letter], ending: Ending) -> None:
    """`gradwatch report` shows the latest run, which must not be clean if the job as a whole was not."""
    if not workers or not (latest := workers[-1]).log:
        return
    ranks = [each.status for each in workers if each.status.identity.run == latest.status.identity.run]
    if all(status.state == "finished" for status in ranks) and verdict_of(ranks) != "failed":
        last_word.amend_log(Path(latest.log), latest.status, ending)


def has_unwatched_ranks() -> bool:
    """Whether this process has started further ranks as programs of their own, as Lightning's `ddp` strategy does."""
    own = os.environ.get("LOCAL_RANK", "0")
    for child in psutil.Process().children():
        with tolerating(psutil.Error):
            if child.environ().get("LOCAL_RANK", own) != own:
                return True
    return False


def wait_for_a_stop(mailbox: Path) -> None:
    while not (mailbox / STOPPED).exists():
        time.sleep(_POLL_SECONDS)


def wait_for_the_others(mailbox: Path, began: float) -> None:
    """Waits until each worker that trains has taken its steps. `began` is when the script did, by `monotonic`."""
    now = time.monotonic()
    deadline = now + _GRACE_SECONDS + (now - began)
    while time.monotonic() < deadline:
        workers = letters.read(mailbox)
        is_training = any(each.status.state == "running" and _is_alive(each.pid) for each in workers)
        if not is_training:
            return
        time.sleep(_POLL_SECONDS)


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
