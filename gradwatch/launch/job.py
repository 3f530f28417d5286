"""What the processes of one `gradwatch run` or `gradwatch profile` share, and how other programs learn of it."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gradwatch.launch.step_limit import limit_steps
from gradwatch.sinks.letters import Mailbox
from gradwatch.support.interrupts import tolerating
from gradwatch.support.processes import is_alive

if TYPE_CHECKING:
    from gradwatch.core.agent import Agent

# The files in `startup/` read these two.
_JOB_VARIABLE = "_GRADWATCH_JOB"
_STARTUP_VARIABLE = "_GRADWATCH_STARTUP"
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class Job:
    host: str
    root_pid: int
    # Where workers leave their letters.
    mailbox: Path
    # The log that stands for the job until it has a watch.
    first_log: Path | None
    # The steps to profile, with 0 for all; None under `gradwatch run`.
    profile_steps: int | None = None

    @classmethod
    def parse(cls, text: str) -> Job:
        """Returns the job that `export` has described."""
        fields = json.loads(text)
        first_log = Path(fields["first_log"]) if fields["first_log"] else None
        return cls(fields["host"], fields["root_pid"], Path(fields["mailbox"]), first_log)

    @classmethod
    def inherited(cls) -> Job | None:
        """Returns the job that has started this process, if any."""
        text = os.environ.get(_JOB_VARIABLE)
        return cls.parse(text) if text else None

    def export(self) -> None:
        """Makes every Python that this process starts from now on join the job, once it imports torch."""
        os.environ[_JOB_VARIABLE] = json.dumps(vars(self), default=str)
        os.environ[_STARTUP_VARIABLE] = _STARTUP
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH"))))

    def reachable_mailbox(self) -> Mailbox | None:
        """Returns None on another machine, as under `srun`, and once the job's first process has ended."""
        is_reachable = self.host == socket.gethostname() and is_alive(self.root_pid)
        return Mailbox(self.mailbox, self.root_pid) if is_reachable else None

    def watch_started(self, agent: Agent, stop: Callable[[], object]) -> None:
        """Removes the log that stood in for a watch. In a profile, `stop` is called once the steps are taken."""
        self.remove_first_log()
        if self.profile_steps is not None:
            limit_steps(agent, self.profile_steps, stop)

    def remove_first_log(self) -> None:
        if self.first_log:
            with tolerating(OSError):
                self.first_log.unlink()
