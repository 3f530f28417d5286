"""Sees a script's job to its end, however that comes, and concludes once over the watches of all its processes."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from gradwatch.background import start_thread
from gradwatch.config import read_settings, read_variable
from gradwatch.core import endings, last_word, process
from gradwatch.core.identity import identify
from gradwatch.launch import stopping, workers
from gradwatch.launch.autowatch import AutoWatch, Job
from gradwatch.records import Ending, Status
from gradwatch.sinks import letters

if TYPE_CHECKING:
    from gradwatch.core.agent import Agent

# It gets the statuses and the script's exit status, and returns the command's.
Conclude = Callable[[Sequence[Status], int], int]

# A script that calls os._exit may do so because something hangs, and so may the end of its watches.
_OS_EXIT_SECONDS = 30.0
_RANKS_UNWATCHED = "the ranks that the script started as subprocesses were not watched; launch it with torchrun"


class Supervisor:
    def __init__(self, conclude: Conclude, profile_steps: int | None) -> None:
        self._conclude, self._concluding, self._began = conclude, threading.Lock(), time.monotonic()
        self._identity = identify(read_variable("GRADWATCH_RUN") or None, "no model")
        folder = read_variable("GRADWATCH_LOG_DIR")
        log = last_word.open_log_without_watch(self._identity, Path(folder).expanduser().absolute()) if folder else None
        mailbox = Path(tempfile.gettempdir(), f"gradwatch-{os.urandom(12).hex()}")
        self._job = job = Job(os.getpid(), mailbox, log, profile_steps)
        self._unseen: tuple[str, ...] = ()
        job.follow_workers()
        process.leave_finish_to_caller()
        self._auto = AutoWatch(self._welcome)
        self._wrap_os_exit()
        if profile_steps:
            start_thread(self._stop_with_workers, "gradwatch-profile")

    def script_ended(self, error: BaseException | None) -> None:
        endings.declare(error)

    def conclude(self, status: int, error: BaseException | None) -> int:
        # A child that the script forked itself comes through here too.
        if os.getpid() != self._job.root_pid:
            return status
        self._concluding.acquire()
        return self._summarise(endings.of_process(), status, error)

    def _summarise(self, own: Ending, status: int, error: BaseException | None = None) -> int:
        self._auto.stop_finding()
        theirs = letters.read(self._job.mailbox)
        shutil.rmtree(self._job.mailbox, ignore_errors=True)
        of_workers = workers.ending_of(theirs)
        ending = Ending(own.error or of_workers.error, (*of_workers.unseen, *self._unseen))
        process.finish(ending, error)
        workers.amend_latest_log(theirs, ending)
        statuses = [ending.applied_to(each) for each in (*self._auto.statuses(), *(each.status for each in theirs))]
        if not statuses and (self._job.first_log or (ending.error and read_variable("GRADWATCH_NOTIFY"))):
            last_word.tell_without_watch(ending, self._identity, read_settings(), self._job.first_log)
        stopping.flush_output()
        return self._conclude(statuses, status)

    def _welcome(self, agent: Agent) -> None:
        # Under a launcher, each rank has its own `gradwatch run` and speaks for itself.
        if agent.identity.world_size > self._identity.world_size and not self._unseen and workers.has_unwatched_ranks():
            self._unseen = (_RANKS_UNWATCHED,)
        self._job.welcome(agent, self._stop)

    def _stop_with_workers(self) -> None:
        workers.wait_for_a_stop(self._job.mailbox)
        self._stop()

    def _stop(self) -> NoReturn:
        """Ends a profiled job whose steps have been taken."""
        status = 1
        try:
            stopping.drop_signal_handlers()
            self._concluding.acquire()
            workers.wait_for_the_others(self._job.mailbox, self._began)
            status = self._summarise(Ending(), 0)
            stopping.flush_output()
        except Exception:
            traceback.print_exc()
        finally:
            stopping.exit_with_descendants(status)

    def _wrap_os_exit(self) -> None:
        """Otherwise a script that ends so would get no summary, and would pass any gate."""
        real_exit = os._exit

        def exit_late(status: int) -> NoReturn:
            time.sleep(_OS_EXIT_SECONDS)
            real_exit(status)

        @functools.wraps(real_exit)
        def exit_with_summary(status: int) -> NoReturn:
            try:
                if os.getpid() == self._job.root_pid and self._concluding.acquire(blocking=False):
                    start_thread(functools.partial(exit_late, status), "gradwatch-exit")
                    status = self._summarise(endings.of_os_exit(status), status)
                    stopping.flush_output()
            finally:
                real_exit(status)

        os._exit = exit_with_summary
