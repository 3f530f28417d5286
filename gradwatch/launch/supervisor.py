"""Sees a job to its end, however that comes, and concludes once over the watches of all its processes."""

from __future__ import annotations

import os
import shutil
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from gradwatch.config import read_settings, read_variable
from gradwatch.core import ended_watches, endings, shutdown
from gradwatch.core.identity import identify
from gradwatch.launch import child, stopping, workers
from gradwatch.launch.autowatch import AutoWatch
from gradwatch.launch.job import Job
from gradwatch.launch.siblings import Siblings
from gradwatch.sinks import letters
from gradwatch.sinks.letters import Letter
from gradwatch.status import Ending, Status
from gradwatch.support import job_files
from gradwatch.support.worker import start_thread

if TYPE_CHECKING:
    from gradwatch.core.agent import Agent

# It gets the statuses, the script's exit status and the job's ending, and returns the command's exit status.
Conclude = Callable[[Sequence[Status], int, Ending], int]

# Once one rank has taken its steps, the others get this long on top of as long as it took. One may wait for ever.
_GRACE_SECONDS = 20.0
_POLL_SECONDS = 0.05


class Supervisor:
    def __init__(self, conclude: Conclude, profile_steps: int | None) -> None:
        self._conclude = conclude
        # Taken by the first of the job's endings, and never released.
        self._concluding = threading.Lock()
        self._began = time.monotonic()
        self._identity = identify(read_variable("GRADWATCH_RUN") or None, "no model")
        first_log = None
        if folder := read_variable("GRADWATCH_LOG_DIR"):
            first_log = ended_watches.open_log_without_watch(self._identity, Path(folder).expanduser().absolute())
        mailbox = Path(tempfile.gettempdir(), f"gradwatch-{os.urandom(12).hex()}")
        # The job of another `gradwatch run`, whose command has started this one.
        self._outer_job = Job.inherited()
        self._job = Job(socket.gethostname(), os.getpid(), mailbox, first_log, profile_steps)
        child.lead(self._job)
        shutdown.leave_finish_to_caller()
        self._auto = AutoWatch(self._watch_started, is_profiling=profile_steps is not None)
        # A script that calls os._exit would otherwise get no summary, and would pass any gate.
        stopping.before_os_exit(self._conclude_at_os_exit)
        self._siblings = Siblings()
        if profile_steps:
            stopping.prepare()
            start_thread(self._stop_with_the_others, "gradwatch-profile")

    def script_ended(self, error: BaseException | None) -> None:
        endings.declare(error)

    def conclude(self, status: int, error: BaseException | None) -> int:
        # A child that the script forked itself comes through here too.
        if os.getpid() != self._job.root_pid:
            return status
        self._concluding.acquire()
        return self._summarise(endings.of_process(), status, self._last_letters(status), error)

    def conclude_command(self, status: int, ending: Ending) -> int:
        """Concludes once a command has ended. Its own status says less than the error of a worker does."""
        self._concluding.acquire()
        worker_letters = self._last_letters(status)
        if any(letter.status.error for letter in worker_letters):
            ending = Ending()
        return self._summarise(ending, status, worker_letters)

    def _last_letters(self, status: int) -> list[Letter]:
        if not status:
            workers.wait_for_last_ranks(self._job.mailbox)
        return workers.read(self._job.mailbox, has_job_failed=bool(status))

    def _summarise(
        self, own_ending: Ending, status: int, worker_letters: Sequence[Letter], error: BaseException | None = None
    ) -> int:
        """Ends the watches, tells every output how the job ended, and returns the command's exit status."""
        self._auto.stop_finding()
        workers_ending = workers.ending_of(worker_letters, self._job.mailbox)
        shutil.rmtree(self._job.mailbox, ignore_errors=True)
        job_files.remove_stale(letter.pid for letter in worker_letters)
        unseen = workers_ending.unseen
        # Under a launcher, each rank has its own `gradwatch run` and speaks for itself.
        if self._identity.world_size == 1 and self._job.profile_steps is None:
            unseen += workers.absent_ranks([*self._auto.statuses(), *(letter.status for letter in worker_letters)])
        ending = Ending(own_ending.error or workers_ending.error, unseen)
        shutdown.finish(ending, error)
        workers.amend_logs(worker_letters, ending)
        # The error of a worker stays that worker's alone, so that the summary can name its rank.
        shared = Ending(unseen=ending.unseen) if workers_ending.error and not own_ending.error else ending
        watches = [ending.applied_to(watch) for watch in self._auto.statuses()]
        watches += [shared.applied_to(letter.status) for letter in worker_letters]
        must_notify = ending.error and read_variable("GRADWATCH_NOTIFY")
        if not watches and (self._job.first_log or must_notify):
            ended_watches.tell_without_watch(ending, self._identity, read_settings(), self._job.first_log)
        self._tell_outer_job(watches)
        stopping.flush_output()
        return self._conclude(watches, status, ending)

    def _tell_outer_job(self, watches: Sequence[Status]) -> None:
        if self._outer_job and watches:
            self._outer_job.remove_first_log()
            letters.mailbox = self._outer_job.reachable_mailbox()
            for watch in watches:
                letters.post(watch, log=None)

    def _watch_started(self, agent: Agent) -> None:
        self._job.watch_started(agent, self._stop)

    def _conclude_at_os_exit(self, status: int) -> int:
        if not self._concluding.acquire(blocking=False):
            return status
        worker_letters = workers.read(self._job.mailbox, has_job_failed=bool(status))
        return self._summarise(endings.of_os_exit(status), status, worker_letters)

    def _stop_with_the_others(self) -> None:
        """Stops the job once a worker, or another rank, has taken its steps."""
        while not (self._job.mailbox / workers.STOPPED).exists():
            if self._siblings.has_one_stopped():
                # A rank that steps is about to get there by itself.
                if self._has_stepped():
                    time.sleep(self._grace_seconds() / 2)
                break
            time.sleep(_POLL_SECONDS)
        self._stop()

    def _stop(self) -> NoReturn:
        """Ends a profiled job whose steps have been taken."""
        status = 1
        try:
            stopping.hold_script()
            self._concluding.acquire()
            workers.wait_for_steps(self._job.mailbox, self._grace_seconds())
            stopping.freeze_descendants()
            status = self._summarise(Ending(), 0, workers.as_stopped(letters.read(self._job.mailbox)))
            stopping.flush_output()
            if self._siblings.has_one_stopped() and not self._has_stepped():
                # This rank does not step, and another has the profile.
                status = 0
            self._siblings.wait_for_all(self._grace_seconds())
        except Exception:
            traceback.print_exc()
        finally:
            stopping.exit_with_descendants(status)

    def _has_stepped(self) -> bool:
        return any(status.steps for status in self._auto.statuses())

    def _grace_seconds(self) -> float:
        return _GRACE_SECONDS + time.monotonic() - self._began
