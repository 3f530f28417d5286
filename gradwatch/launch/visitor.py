"""Looks into a process that was started without gradwatch. From Python 3.14, `sys.remote_exec` runs a file in one."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from gradwatch.read import stacks
from gradwatch.support.processes import is_alive

_SECONDS_TO_BEGIN = 5.0
_SECONDS_TO_ANSWER = 60.0
_POLL_SECONDS = 0.05
# It removes itself, and does nothing once its asker has given up. Any error would be printed in the job's log.
_SCRIPT = """
def visit():
    import contextlib, os, sys
    with contextlib.suppress(OSError):
        os.unlink({script!r})
        open({answer!r} + ".begun", "x").close()
        sys.path.append({package!r})
        try:
            from gradwatch.launch.visitor import answer_to
            answer_to({answer!r})
        except Exception as error:
            with open({answer!r} + ".error", "w") as file:
                file.write(type(error).__name__ + ": " + str(error))
        finally:
            sys.path.remove({package!r})
visit()
"""


class VisitError(Exception):
    """The message says why the process cannot be looked into."""


def visit(pid: int) -> dict[str, Any]:
    """Returns the process's stacks and, if it has imported torch, its snapshot."""
    remote_exec = getattr(sys, "remote_exec", None)
    if remote_exec is None:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise VisitError(f"only Python 3.14 or later can look into such a process, and this is {version}")
    with tempfile.TemporaryDirectory(prefix="gradwatch-") as folder:
        answer = Path(folder, "answer")
        # It must outlast the folder, since a job that is stuck may get to it days later.
        descriptor, script = tempfile.mkstemp(prefix=stacks.VISIT_SCRIPT_PREFIX, suffix=".py")
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(_SCRIPT.format(script=script, answer=str(answer), package=str(Path(__file__).parents[2])))
        try:
            if psutil.Process(pid).username() != psutil.Process().username():
                raise PermissionError("it belongs to another user")
            remote_exec(pid, script)
        except (OSError, RuntimeError, psutil.Error) as error:
            os.unlink(script)
            needs = "it must run the same version of Python, and the system must let a debugger attach to it"
            raise VisitError(f"Python cannot enter it ({error}); {needs}") from None
        return _wait_for(answer, pid)


def _wait_for(answer: Path, pid: int) -> dict[str, Any]:
    began = time.monotonic()
    while not answer.exists():
        time.sleep(_POLL_SECONDS)
        if answer.with_suffix(".error").exists():
            time.sleep(_POLL_SECONDS)
            raise VisitError(f"looking into it failed with {answer.with_suffix('.error').read_text()}")
        if not (is_alive(pid) or answer.exists()):
            raise VisitError("it has ended")
        limit = _SECONDS_TO_ANSWER if answer.with_suffix(".begun").exists() else _SECONDS_TO_BEGIN
        if time.monotonic() - began > limit:
            raise VisitError(f"its main thread has run no Python for {limit:.0f} s; `py-spy dump` shows where it waits")
    data: dict[str, Any] = json.loads(answer.read_bytes())
    return data


def answer_to(path: str) -> None:
    """Runs on the main thread of the process that is asked, and patches nothing there."""
    data: dict[str, Any] = {"stacks": list(map(dataclasses.asdict, stacks.of_threads(set())))}
    if hasattr(sys.modules.get("torch"), "compile"):
        data["snapshot"] = _snapshot().as_json()
    else:
        data["why_not"] = "it has not imported torch"
    Path(f"{path}.draft").write_text(json.dumps(data))
    os.replace(f"{path}.draft", path)


def _snapshot() -> Any:
    from gradwatch.heap import accounts
    from gradwatch.memory import accelerators
    from gradwatch.memory.allocator import Allocator
    from gradwatch.read import frames

    allocated = {}
    if accelerator := accelerators.in_use(()):
        allocator = Allocator(accelerator)
        allocator.survey()
        allocated = {memory.device: memory.allocated_bytes for memory in allocator.read()[0]}
    # Another thread that is in a backward may be writing gradients.
    is_alone = not any(frame.f_code.co_name == "_engine_run_backward" for frame in frames.of_other_threads())
    return accounts.take(allocated=allocated, is_alone=is_alone)
