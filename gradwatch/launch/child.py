"""Watches a process that the job of `gradwatch run` has started: a multiprocessing worker, or another program."""

from __future__ import annotations

import atexit
import functools
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from gradwatch.config import switched_on
from gradwatch.core import endings, shutdown
from gradwatch.launch import exit_statuses, stopping, workers
from gradwatch.launch.autowatch import AutoWatch
from gradwatch.launch.job import Job
from gradwatch.report.summary import in_brief
from gradwatch.sinks import letters
from gradwatch.status import Ending, verdict_of
from gradwatch.support import messages
from gradwatch.support.guard import Guard

if TYPE_CHECKING:
    from gradwatch.core.agent import Agent

# By process id, since a forked process inherits it. None for a process that is itself the first of a job.
_children: dict[int, _Child | None] = {}


def lead(job: Job) -> None:
    """Makes this process the first of a job, which its workers then join. It joins no other job itself."""
    _children[os.getpid()] = None
    _hand_to_workers(job)
    if job.profile_steps is None:
        job.export()
        exit_statuses.record(job.mailbox)
        exit_statuses.record_workers(job.mailbox)
        _follow_forks(job)


def join_as_program(description: str) -> None:
    """Runs in any Python of the job, once it has imported torch."""
    if os.getpid() not in _children and not switched_on("GRADWATCH_DISABLE"):
        Guard().run("joining the job", _join_as_program, Job.parse(description))


def _join_as_program(job: Job) -> None:
    child = _join(job)
    _hand_to_workers(job)
    exit_statuses.record(job.mailbox)
    exit_statuses.record_workers(job.mailbox)
    _follow_forks(job)
    if letters.mailbox is None:
        from gradwatch.ranks import monitor

        monitor.is_remote = True
    # `sys.exit(main())` looks the function up before any watch has begun.
    shutdown.listen_until_exit()
    atexit.register(child.finish)
    if multiprocessing.parent_process():
        child.finish_with_worker()


def _follow_forks(job: Job) -> None:
    """Makes each child of `os.fork()` join the job. A hook of `register_at_fork` would run for `subprocess` too."""
    if not hasattr(os, "fork"):
        return
    original = os.fork

    @functools.wraps(original)
    def fork() -> int:
        pid = original()
        # multiprocessing has its workers join once it has set them up.
        if pid == 0 and not str(sys._getframe(1).f_globals.get("__name__")).startswith("multiprocessing."):
            Guard().run("joining the job", lambda: atexit.register(_join(job).finish))
        return pid

    os.fork = fork


def _join(job: Job) -> _Child:
    child = _children[os.getpid()] = _children.get(os.getpid()) or _Child(job)
    return child


def _hand_to_workers(job: Job) -> None:
    multiprocessing.current_process()._config["gradwatch"] = _WorkerSetup(job)  # type: ignore[attr-defined]


class _Child:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._pid = os.getpid()
        self._has_finished = False
        self._last_agent: Agent | None = None
        letters.mailbox = job.reachable_mailbox()
        stopping.before_os_exit(self._finish_at_os_exit)
        self._auto = AutoWatch(self._watch_started, is_profiling=job.profile_steps is not None)

    def finish_with_worker(self) -> None:
        """A forked worker ends without running atexit handlers."""
        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    def finish(self, ending: Ending | None = None) -> None:
        if self._has_finished or os.getpid() != self._pid:
            return
        self._has_finished = True
        self._auto.stop_finding()
        if self._last_agent is None:
            return
        shutdown.finish(ending or endings.of_process())
        statuses = self._auto.statuses()
        letters.post(statuses[-1], self._last_agent.outputs.log_path)
        if letters.mailbox is None:
            messages.say(in_brief(statuses, verdict_of(statuses)))
            messages.flush()

    def _watch_started(self, agent: Agent) -> None:
        self._last_agent = agent
        self._job.watch_started(agent, self._stop)

    def _finish_at_os_exit(self, status: int) -> int:
        self.finish(endings.of_os_exit(status))
        return status

    def _stop(self) -> None:
        try:
            stopping.hold_script()
            self.finish(Ending())
            stopping.flush_output()
            (self._job.mailbox / workers.STOPPED).touch()
        except BaseException:
            stopping.exit_with_descendants(1)
        stopping.wait_to_be_killed(self._job.root_pid)


class _WorkerSetup:
    """Makes each multiprocessing worker join the job.

    It is put among the settings that multiprocessing hands to each child, which spawn pickles and fork inherits.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        multiprocessing.util.register_after_fork(self, _WorkerSetup.set_up)

    def __reduce__(self) -> tuple[Callable[[Job], _WorkerSetup], tuple[Job]]:
        return _set_up_spawned_worker, (self._job,)

    def set_up(self) -> None:
        """Runs in a new worker. Under forkserver it runs twice, since that clears the finalizers after unpickling."""
        _join(self._job).finish_with_worker()


def _set_up_spawned_worker(job: Job) -> _WorkerSetup:
    setup = _WorkerSetup(job)
    setup.set_up()
    return setup
