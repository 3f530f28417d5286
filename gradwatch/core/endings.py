"""The one account of how this process's job ends. Every output gets it as an `Ending`, through a watch's status."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
from dataclasses import dataclass
from types import FrameType

from gradwatch import notebooks
from gradwatch.core.crashes import crash_of
from gradwatch.exits import Line
from gradwatch.probes import frames, last_statement
from gradwatch.probes.variables import variables
from gradwatch.records import Crash, Ending

_STATUS_UNKNOWN = "the script ended by SystemExit, with a status that was not seen; `gradwatch run` sees every exit"


@dataclass
class _ExitRequest:
    # It is described at once, since keeping the error would keep its frames' tensors if the script catches it.
    crash: Crash | None
    was_caught: bool = False


class _Tag:
    """Goes on a SystemExit and dies with it. If the script is still running by then, it has caught the exit."""

    def __init__(self, request: _ExitRequest) -> None:
        self._request = request

    def __reduce__(self) -> tuple[type[bool], tuple[()]]:
        return bool, ()

    def __del__(self) -> None:
        if _script is not None:
            self._request.was_caught = _script in frames.stack(sys._getframe())


# The frame that runs the whole script or, in a multiprocessing worker, its target.
_script: FrameType | None = None
_request: _ExitRequest | None = None
# Set by `gradwatch run`, which sees how its script ends.
_declared: Ending | None = None


def follow_script() -> None:
    global _script
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    if top is None or _script is not None:
        return
    if multiprocessing.parent_process():
        _script = next((frame for frame in frames.stack(top) if _runs_worker(frame)), None)
    else:
        _script = next(filter(_runs_script, reversed(list(frames.stack(top)))), None)


def forget_script() -> None:
    """Its frame would keep the script's globals from being freed, and so its open files from being flushed."""
    global _script
    _script = None


def note_exit(request: SystemExit, line: Line | None = None) -> None:
    """Only the main thread's exit ends the process, and not once the exit handlers have begun."""
    global _request
    if threading.current_thread() is not threading.main_thread() or _is_over() or "_gradwatch" in vars(request):
        return
    _request = _ExitRequest(_crash_of_exit(request, line))
    vars(request)["_gradwatch"] = _Tag(_request)


def declare(error: BaseException | None) -> None:
    """Records that the script has returned, or has ended with this error."""
    global _declared
    _declared = Ending(_crash_of_exit(error) if isinstance(error, SystemExit) else crash_of(error))


def error_in_flight() -> BaseException | None:
    """Returns the error that is ending the script, or passing through a `finally` block on this thread."""
    error = sys.exc_info()[1]
    return error if error and last_statement.is_passing_through(error) else uncaught_error()


def uncaught_error() -> BaseException | None:
    # Python leaves it here. So do test runners and prompts with those that they catch, which stop short of the top.
    trace = getattr(sys, "last_traceback", None)
    is_uncaught = trace is not None and trace.tb_frame.f_back is None and not _is_at_prompt()
    return getattr(sys, "last_value", None) if is_uncaught else None


def of_watch(error: BaseException | None) -> Ending:
    """Returns how the job stands as one of its watches ends, with this error or none."""
    if isinstance(error, SystemExit):
        note_exit(error)
    if crash := crash_of(error):
        return Ending(crash)
    if _is_over():
        return of_process()
    # A pool kills its workers when it has their results, and so does Jupyter its kernels.
    outlives_its_work = _is_at_prompt() or _is_worker()
    return Ending(job_goes_on=not outlives_its_work or sys.exc_info()[1] is not None)


def so_far(is_watching: bool) -> Ending | None:
    """Returns how the script has ended, or the failure that is unwinding it while a watch runs. Otherwise None."""
    if _is_over():
        return of_process()
    crash = crash_of(error_in_flight()) if is_watching else None
    return Ending(crash) if crash else None


def of_process() -> Ending:
    """Call it once the script, or the worker's target, has ended."""
    if _declared:
        return _declared
    if error := uncaught_error():
        return Ending(crash_of(error))
    if _is_at_prompt():
        return Ending()
    if _script and _runs_worker(_script):
        return Ending(_crash_of_worker(_script))
    if _script and last_statement.has_returned(_script):
        return Ending()
    if _request and not _request.was_caught:
        return Ending(_request.crash)
    if _script and (request := last_statement.exit_raised_by(_script)):
        return Ending(crash_of(request, (_script.f_code.co_filename, _script.f_lineno, _script.f_code.co_name)))
    return Ending(unseen=(_STATUS_UNKNOWN,))


def of_os_exit(status: int) -> Ending:
    """Returns the ending of a script that is calling `os._exit`."""
    if not status:
        return so_far(is_watching=True) or Ending()
    return Ending(crash_of(sys.exc_info()[1]) or Crash("os._exit", f"status {status}"))


def _crash_of_exit(request: SystemExit, line: Line | None = None) -> Crash | None:
    crash, earlier = crash_of(request, line), request.__context__
    # An exit with 0 from a `finally` block hides the failure that was passing through it.
    if crash is None and earlier and last_statement.is_passing_through(earlier):
        return crash_of(earlier)
    return crash


def _crash_of_worker(bootstrap: FrameType) -> Crash | None:
    """Before Python 3.12.4 a worker's finalizers run while its error is in flight. Later, only its status is left."""
    if _request and _request.crash and not _request.was_caught:
        return _request.crash
    if error := sys.exc_info()[1]:
        return crash_of(error)
    if not (status := variables(bootstrap).get("exitcode")):
        return None
    return _request.crash if _request and _request.crash else Crash("exit", f"a worker ended with status {status}")


def _runs_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def _runs_worker(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_bootstrap" and frame.f_globals.get("__name__") == "multiprocessing.process"


def _is_over() -> bool:
    return _declared is not None or not threading.main_thread().is_alive()


def _is_at_prompt() -> bool:
    return hasattr(sys, "ps1") or notebooks.shell() is not None


def _is_worker() -> bool:
    is_rays = bool(sys.argv) and sys.argv[0].endswith(os.path.join("workers", "default_worker.py"))
    return is_rays or multiprocessing.parent_process() is not None


def _forget_in_child() -> None:
    global _script, _request, _declared
    _script = _request = _declared = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
