"""Runs a script in this process as `python` would, with its models watched."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import os
import pkgutil
import runpy
import sys
import threading
import traceback
import types
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader

from gradwatch import exits
from gradwatch.config import read_settings, read_variable, switched_on
from gradwatch.launch.autowatch import AutoWatch
from gradwatch.launch.step_limit import StepLimit
from gradwatch.records import Severity, Status, at_least, verdict_of
from gradwatch.report.summary import in_brief, steps_watched

FAILED_ON_FINDING = 3
TOO_FEW_STEPS = 4
_THREADS_SECONDS = 3


def run(
    command: Sequence[str],
    is_module: bool,
    conclude: Callable[[Sequence[Status], int], int] | None,
    limit: StepLimit | None = None,
) -> int:
    """Returns the exit status: what `conclude` makes of the watches and of the script's own.

    The interpreter is spent afterwards: its exit handlers have run.
    """
    pid, concluding = os.getpid(), threading.Lock()
    auto = None if switched_on("GRADWATCH_DISABLE") else AutoWatch.start(limit)
    if limit and auto and conclude:
        limit.on_refusal = lambda: concluding.acquire(blocking=False) and os._exit(conclude(auto.finish(), 0))
    status, error = 0, None
    failure: BaseException | None = None
    try:
        _execute(command, is_module)
        exits.note(0)
    except SystemExit as request:
        status = _exit_status(request.code)
        last = traceback.extract_tb(request.__traceback__)
        line = next((each for each in reversed(last) if each.filename != exits.__file__), None)
        exits.note(request.code, request.__context__, line and (line.filename, line.lineno or 0, line.name))
        failure = request if status else None
    except BaseException as uncaught:
        status, error, failure = 1, uncaught, uncaught
        exits.note(status)
    if error is not None:
        _print_traceback(error)

    if limit:
        limit.allow(_THREADS_SECONDS)  # a producer may wait for ever for the loop to take its next batch

    # The verdict must cover threads and workers that outlive the script's last line, yet an exit handler
    # cannot change the exit status. So take the interpreter's first two steps of shutdown here.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()

    # A child that the script forked itself comes through here too.
    if conclude and os.getpid() == pid:
        concluding.acquire()
        statuses = auto.finish() if auto else []
        if auto and failure and not statuses:
            _tell_of_early_failure(failure)
        status = conclude(statuses, status)
    if isinstance(error, KeyboardInterrupt):
        # Python then ends by SIGINT, which tells a calling shell to stop too. The traceback is already out.
        sys.excepthook = lambda *_: None
        raise error
    return status


def _tell_of_early_failure(error: BaseException) -> None:
    """Only where someone would hear of it."""
    if read_variable("GRADWATCH_NOTIFY") or read_variable("GRADWATCH_LOG_DIR"):
        from gradwatch.core import last_word

        last_word.before_watches(error, read_settings())


def _execute(command: Sequence[str], is_module: bool) -> None:
    target, *arguments = command
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    # multiprocessing is loaded already, with an alias for the old `__main__`. Spawned workers pickle by that name.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    sys.argv[:] = ["-m" if is_module else target, *arguments]
    adds_folder = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if adds_folder:
        del sys.path[0]

    path = os.path.join(os.getcwd(), target)
    if is_module:
        sys.path[:0] = [os.getcwd()] * adds_folder
        # What `python -m` itself calls. The public run_module takes `__main__` away again when it returns.
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(path) is not None:
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.path[:0] = [os.path.dirname(os.path.realpath(path))] * adds_folder
        vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        with open(path, "rb") as file:
            code = pkgutil.read_code(file) if path.endswith(".pyc") else None
            code = code or compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))


def _exit_status(code: object) -> int:
    if code is None or isinstance(code, int):
        return code or 0
    _say(str(code))
    return 1


def _print_traceback(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    error.__traceback__ = trace
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, trace
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    sys.excepthook(type(error), error, trace)


def give_verdict(statuses: Sequence[Status], status: int, fail_on: Severity | None, min_steps: int) -> int:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    verdict = "failed" if status else verdict_of(statuses)
    nothing = f"gradwatch: nothing was watched, as no backward reached a trainable tensor; verdict: {verdict}"
    _say(in_brief(statuses, verdict) if statuses else nothing)
    if status:
        return status
    severities = {finding.severity for each in statuses for finding in each.findings}
    if fail_on and any(at_least(severity, fail_on) for severity in severities):
        _say(f"gradwatch: exiting with {FAILED_ON_FINDING} because of --fail-on {fail_on}")
        return FAILED_ON_FINDING
    if steps_watched(statuses) < min_steps:
        _say(f"gradwatch: exiting with {TOO_FEW_STEPS} because of --min-steps {min_steps}")
        return TOO_FEW_STEPS
    return 0


def _say(text: str) -> None:
    # The script may have closed or removed the stream.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text + "\n")
