"""The one account of how this process's job ends. Every output gets it as an `Ending`, through a watch's status."""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys
import threading
from dataclasses import dataclass
from types import FrameType, TracebackType

from gradwatch.core.crashes import crash_of, handled_error
from gradwatch.read import frames, last_statement
from gradwatch.read.frame_locals import variables
from gradwatch.records import Crash
from gradwatch.status import Ending
from gradwatch.support import notebooks, pytest_runs
from gradwatch.support.exit_hooks import Line
from gradwatch.support.worker import is_exiting

STATUS_UNKNOWN = "the script ended by SystemExit, with a status that was not seen; `gradwatch run` sees every exit"


@dataclass
class _ExitRequest:
    # It is described at once, since keeping the error would keep its frames' tensors if the script catches it.
    crash: Crash | None
    # The script has caught it, or has raised another in its place.
    was_caught: bool = False


class _ExitTag:
    """An attribute of a SystemExit. It is freed with that error, and then notes whether the script had caught it."""

    def __init__(self, request: _ExitRequest, origin: object) -> None:
        self._request = request
        self._origin = origin

    def __reduce__(self) -> tuple[type[bool], tuple[()]]:
        """Pickles as False, since a worker's error may be sent to its parent."""
        return bool, ()

    def __del__(self) -> None:
        if _script is None:
            return
        if _script in frames.stack(sys._getframe()):
            self._request.was_caught = True
            return
        # The traceback of what ended the script is still alive, and shows whether that began where this exit did.
        traces = (referrer for referrer in gc.get_referrers(_script) if type(referrer) is TracebackType)
        self._request.was_caught = self._origin not in map(_origin_of, traces)


# The frame that runs the whole script or, in a multiprocessing worker, its target.
_script: FrameType | None = None
_request: _ExitRequest | None = None
# Set by `gradwatch run`, which sees how its script ends.
_declared: Ending | None = None
# The error of a thread that trained, and died after its watch had ended.
_thread_crash: Crash | None = None


def follow_script() -> None:
    """Finds the frame that runs the script, whose last statement will show how it ended."""
    global _script
    if _script is not None:
        return
    if multiprocessing.parent_process():
        _script = next(filter(_runs_worker, _main_stack()), None)
    else:
        _script = next(filter(_runs_script, reversed(_main_stack())), None)


def follow_thread(thread: threading.Thread) -> None:
    """Listens for the error of a thread that has trained, once the end of its watch may take our excepthook away."""
    report = vars(thread).get("_invoke_excepthook")
    if thread is threading.main_thread() or report is None or report.__module__ == __name__:
        return

    def note_and_report(thread: threading.Thread) -> None:
        global _thread_crash
        try:
            _thread_crash = _thread_crash or crash_of(handled_error())
        finally:
            report(thread)

    vars(thread)["_invoke_excepthook"] = note_and_report


def forget_script() -> None:
    """Drops the script's frame, which would keep its globals alive, and so its open files from being flushed."""
    global _script
    _script = None


def note_exit(request: SystemExit, line: Line | None = None) -> None:
    """Notes a SystemExit that may end the process: one on the main thread, before the exit handlers have begun."""
    global _request
    if threading.current_thread() is not threading.main_thread() or _is_over() or "_gradwatch" in vars(request):
        return
    _request = _ExitRequest(crash_of(request, line))
    vars(request)["_gradwatch"] = _ExitTag(_request, _origin_of(request.__traceback__))


def declare(error: BaseException | None) -> None:
    """Records that the script has returned, or has ended with this error."""
    global _declared
    _declared = Ending(crash_of(error))


def error_in_flight() -> BaseException | None:
    """Returns the error that is ending the script, or passing through a `finally` block on this thread."""
    error = handled_error()
    return error if error and last_statement.is_passing_through(error) else uncaught_error()


def uncaught_error() -> BaseException | None:
    """Returns the error that has reached the top of the script, if any."""
    # Test runners and prompts also leave their errors in `sys.last_*`, but those tracebacks stop short of the top.
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_back is not None or _is_at_prompt():
        return None
    is_top = trace.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return getattr(sys, "last_value", None) if is_top else None


def of_watch(error: BaseException | None) -> Ending:
    """Returns how the job stands as one of its watches ends, with this error or none."""
    if isinstance(error, SystemExit):
        note_exit(error)
    if crash := crash_of(error):
        return Ending(crash)
    if _is_over() and threading.current_thread() is threading.main_thread():
        return of_process()
    # A pool kills its workers when it has their results, and so does Jupyter its kernels.
    outlives_its_work = _is_at_prompt() or _is_worker()
    return Ending(job_goes_on=not outlives_its_work or handled_error() is not None)


def so_far(is_watching: bool) -> Ending | None:
    """Returns how the script has ended, or the failure that is unwinding it while a watch runs. Otherwise None."""
    if _is_over():
        return of_process()
    crash = crash_of(error_in_flight()) if is_watching else None
    return Ending(crash) if crash else None


def of_process() -> Ending:
    """Returns how the job has ended. Call it once the script, or the worker's target, has ended."""
    ending = _of_script()
    return Ending(_thread_crash) if _thread_crash and not ending.error else ending


def _of_script() -> Ending:
    if _declared:
        return _declared
    if error := uncaught_error():
        return Ending(crash_of(error))
    # pytest's own status tells of its tests.
    if _is_at_prompt() or pytest_runs.is_test_runner():
        return Ending()
    if _script and _runs_worker(_script):
        return Ending(_crash_of_worker(_script))
    if _script and last_statement.has_returned(_script):
        return Ending()
    # A `raise` at the top level overrides an exit with status 0 that was heard before it.
    has_raised = _script is not None and last_statement.has_raised(_script)
    if _request and not _request.was_caught and (_request.crash or not has_raised):
        return Ending(_request.crash)
    if _script and (request := last_statement.exit_raised_by(_script)):
        return Ending(crash_of(request, (_script.f_code.co_filename, _script.f_lineno, _script.f_code.co_name)))
    return Ending(unseen=(STATUS_UNKNOWN,))


def of_os_exit(status: int) -> Ending:
    """Returns the ending of a script that is calling `os._exit`."""
    if not status:
        return so_far(is_watching=True) or Ending()
    return Ending(crash_of(handled_error()) or Crash("os._exit", f"status {status}"))


def _crash_of_worker(bootstrap: FrameType) -> Crash | None:
    """Returns the failure of a multiprocessing worker, from one of its finalizers.

    Before Python 3.12.4 those run while the error is in flight. In later versions, only the exit status is left.
    """
    if _request and _request.crash and not _request.was_caught:
        return _request.crash
    if error := handled_error():
        return crash_of(error)
    if not (status := variables(bootstrap).get("exitcode")):
        return None
    return _request.crash if _request and _request.crash else Crash("exit", f"a worker ended with status {status}")


def _origin_of(trace: TracebackType | None) -> object:
    """Returns the code and the instruction at which a traceback began."""
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace and (trace.tb_frame.f_code, trace.tb_lasti)


def _main_stack() -> list[FrameType]:
    """Returns the main thread's frames, innermost first."""
    # No variable may hold a frame of this call, since that would make a cycle.
    if threading.current_thread() is threading.main_thread():
        return list(frames.stack())
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    return list(frames.stack(top)) if top else []


def _runs_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def _runs_worker(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_bootstrap" and frame.f_globals.get("__name__") == "multiprocessing.process"


def _is_over() -> bool:
    return _declared is not None or is_exiting()


def _is_at_prompt() -> bool:
    return hasattr(sys, "ps1") or notebooks.shell() is not None


def _is_worker() -> bool:
    is_ray_worker = bool(sys.argv) and sys.argv[0].endswith(os.path.join("workers", "default_worker.py"))
    return is_ray_worker or multiprocessing.parent_process() is not None


def _forget_in_child() -> None:
    global _script, _request, _declared, _thread_crash
    _script = _request = _declared = _thread_crash = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
