"""Ends the watches as the process ends, and passes on the end of one of its threads or tasks."""

import atexit
import multiprocessing
import multiprocessing.util
import os
from collections.abc import Sequence
from typing import Protocol

from gradwatch.core import ended_watches, endings, pool_tasks
from gradwatch.core.crashes import crash_of, handled_error
from gradwatch.records import Crash
from gradwatch.sinks import endpoints, outbox
from gradwatch.status import Ending
from gradwatch.support import exit_hooks, messages
from gradwatch.support.guard import Guard
from gradwatch.support.worker import join_threads


class Running(Protocol):
    """A watch that has not ended."""

    def close(self, error: BaseException | None = None, wait: bool = True, ending: Ending | None = None) -> None: ...

    def thread_failed(self, error: BaseException, task_began: float) -> None: ...

    def task_ended(self, crash: Crash | None) -> None: ...


_running: Sequence[Running] = ()
_exit_handler_pid = 0
_listens_until_exit = False


class _ExitListener:
    def exit_requested(self, request: SystemExit, line: exit_hooks.Line) -> None:
        Guard().run("exit", endings.note_exit, request, line)

    def thread_failed(self, error: BaseException, task_began: float) -> None:
        for watch in list(_running):
            watch.thread_failed(error, task_began)


def look_after(running: Sequence[Running]) -> None:
    """Sees to it that the watches in this list hear how the process ends. Call it whenever one has joined the list."""
    global _running, _exit_handler_pid
    _running = running
    endings.follow_script()
    exit_hooks.listen(_ExitListener())
    pool_tasks.listen(lambda error: Guard().run("end of task", _task_ended, error))
    if _exit_handler_pid != os.getpid():
        _exit_handler_pid = os.getpid()
        atexit.register(_finish_at_exit)
        if multiprocessing.parent_process():  # such a child ends without running atexit handlers
            multiprocessing.util.Finalize(None, _finish_at_exit, exitpriority=1)


def listen_until_exit() -> None:
    """Hears how the process ends from now on, also while no watch is running."""
    global _listens_until_exit
    _listens_until_exit = True
    exit_hooks.listen(_ExitListener())


def last_watch_ended() -> None:
    if not _listens_until_exit:
        exit_hooks.stop_listening()


def leave_finish_to_caller() -> None:
    """Keeps `look_after` from registering an exit handler.

    `gradwatch run` calls `finish` itself, after the exit handler that waits for the script's workers.
    """
    global _exit_handler_pid
    _exit_handler_pid = os.getpid()


def wait_for_closing() -> None:
    """Waits for the sinks of the watches that ended inside the training loop. Each sink's own wait is bounded."""
    join_threads(ended_watches.CLOSER)


def finish(ending: Ending, error: BaseException | None = None) -> None:
    """Tells every output how the job has ended. `error` is for the rules that explain it."""
    wait_for_closing()
    ended_watches.tell(ending)
    for watch in list(_running):
        watch.close(error, ending=ending)
    ended_watches.forget()
    Guard().run("server", endpoints.serve_once_more, ending)
    outbox.flush()
    messages.flush()


def _finish_at_exit() -> None:
    finish(endings.of_process(), handled_error() or endings.uncaught_error())
    endings.forget_script()


def _task_ended(error: BaseException | None) -> None:
    crash = crash_of(error)
    wait_for_closing()
    ended_watches.tell(Ending(crash))
    for watch in list(_running):
        watch.task_ended(crash)
