"""Watches the models of a script that never calls attach(), in its process and in its multiprocessing workers."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import json
import multiprocessing.util
import os
import shutil
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from gradwatch.config import read_settings
from gradwatch.guard import Guard
from gradwatch.interrupts import pass_on
from gradwatch.launch.step_limit import StepLimit
from gradwatch.records import SEVERITIES, Status
from gradwatch.report.logformat import decode, encode

if TYPE_CHECKING:
    from gradwatch.core.agent import Agent
    from gradwatch.launch.adopter import Adopter

_ENDED_WATCHES_KEPT = 256


class AutoWatch:
    """Workers leave their statuses in `mailbox`, a temporary folder that exists only if one of them has."""

    def __init__(
        self, mailbox: Path, in_worker: bool, on_start: Callable[[Agent], None] | None = None, in_kernel: bool = False
    ) -> None:
        self._on_start, self._in_kernel = on_start, in_kernel
        self._mailbox = mailbox
        self._in_worker = in_worker
        self._letter = mailbox / os.urandom(8).hex()
        self._guard = Guard()
        self._lock = threading.RLock()
        self._adopter: Adopter | None = None
        self._agents: list[Agent] = []
        self._ended: deque[Status] = deque()
        # Scripts set variables such as CUDA_VISIBLE_DEVICES before they import torch, so we must not import it first.
        if "torch" in sys.modules:
            self._guard.run("model search", self._install)
        else:
            sys.meta_path.insert(0, _AfterTorch(lambda: self._guard.run("model search", self._install)))

    @classmethod
    def start(cls, limit: StepLimit | None = None) -> AutoWatch:
        mailbox = _new_mailbox()
        multiprocessing.current_process()._config["gradwatch"] = _Passenger(mailbox, limit)  # type: ignore[attr-defined]
        return cls(mailbox, False, limit.apply if limit else None)

    @classmethod
    def in_kernel(cls, on_start: Callable[[Agent], None]) -> AutoWatch:
        """Its watch lasts from one model to the next, and its workers are left alone."""
        return cls(_new_mailbox(), False, on_start, in_kernel=True)

    def leave(self) -> None:
        """Ends the watch that it started, and no other."""
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _AfterTorch)]
        if self._adopter:
            sys.modules["gradwatch.probes.hooks"].set_finder(None)
            sys.modules["gradwatch.core.agent"].on_start.remove(self._note)
            self._adopter.close()

    def finish(self) -> list[Status]:
        """Ends every watch of this process, the script's own too, and returns them with those of the workers."""
        self._close()
        statuses = self._statuses()
        for letter in sorted(self._mailbox.glob("*.json")):
            with contextlib.suppress(OSError, ValueError):
                statuses += [decode(Status, data) for data in json.loads(letter.read_bytes())]
        shutil.rmtree(self._mailbox, ignore_errors=True)
        return statuses

    def finish_in_worker(self) -> None:
        error = sys.exc_info()[1]
        self._close(None if isinstance(error, SystemExit) and not error.code else error)
        self._post()

    def _install(self) -> None:
        from gradwatch.core import agent
        from gradwatch.launch.adopter import Adopter
        from gradwatch.probes import hooks

        # A pool kills its workers, so they cannot wait until the end to tell.
        on_finding = (lambda _: self._post()) if self._in_worker else None
        self._adopter = Adopter(self._guard, lambda: read_settings(on_finding=on_finding), self._in_kernel)
        # A forked worker inherits its parent's entry.
        agent.on_start[:] = [each for each in agent.on_start if not isinstance(getattr(each, "__self__", 0), AutoWatch)]
        agent.on_start.append(self._note)
        for each in agent.agents():
            self._note(each)
        hooks.set_finder(self._adopter)

    def _note(self, agent: Agent) -> None:
        if self._on_start:
            self._on_start(agent)
        with self._lock:
            statuses = [(each, each.status()) for each in self._agents]
            self._agents = [each for each, status in statuses if status.state == "running"] + [agent]
            self._ended += [status for _, status in statuses if status.state != "running"]
            while len(self._ended) > _ENDED_WATCHES_KEPT:
                self._ended.remove(dropped := min(self._ended, key=_worst_severity))
                self._ended[0] = dataclasses.replace(self._ended[0], steps=self._ended[0].steps + dropped.steps)

    def _statuses(self) -> list[Status]:
        statuses = [*self._ended, *(agent.status() for agent in self._agents)]
        if statuses and self._adopter:
            unchecked = (*statuses[-1].unchecked, *self._adopter.passed_over)
            errors = statuses[-1].errors + self._guard.errors
            statuses[-1] = dataclasses.replace(statuses[-1], unchecked=unchecked, errors=errors)
        return statuses

    def _close(self, error: BaseException | None = None) -> None:
        if hooks := sys.modules.get("gradwatch.probes.hooks"):
            hooks.set_finder(None)
        for agent in self._agents:
            agent.close(error)

    def _post(self) -> None:
        if statuses := [encode(dataclasses.replace(status, current=None, rounds=())) for status in self._statuses()]:
            try:
                self._mailbox.mkdir(mode=0o700, exist_ok=True)
                self._letter.write_text(json.dumps(statuses))
                self._letter.replace(self._letter.with_suffix(".json"))
            except OSError as error:
                pass_on(error)
                self._guard.say_once("mailbox", f"this worker's findings will be missing from the summary: {error}")


def _new_mailbox() -> Path:
    return Path(tempfile.gettempdir(), f"gradwatch-{os.urandom(12).hex()}")


def _worst_severity(status: Status) -> int:
    return max((SEVERITIES.index(finding.severity) for finding in status.findings), default=-1)


class _Passenger:
    """Rides in the settings that multiprocessing hands to each child, which spawn pickles and fork inherits."""

    def __init__(self, mailbox: Path, limit: StepLimit | None) -> None:
        self._mailbox, self._limit = mailbox, limit
        self._arrivals: dict[int, AutoWatch] = {}
        multiprocessing.util.register_after_fork(self, _Passenger.arrive)

    def __reduce__(self) -> tuple[Callable[..., _Passenger], tuple[Path, StepLimit | None]]:
        return _unpickle_passenger, (self._mailbox, self._limit)

    def arrive(self) -> None:
        """Twice under forkserver, which unpickles first and then clears the finalizers."""
        if os.getpid() not in self._arrivals:
            self._arrivals[os.getpid()] = AutoWatch(self._mailbox, True, self._limit.apply if self._limit else None)
        # A forked worker ends without running atexit handlers.
        multiprocessing.util.Finalize(None, self._arrivals[os.getpid()].finish_in_worker, exitpriority=0)


def _unpickle_passenger(mailbox: Path, limit: StepLimit | None) -> _Passenger:
    passenger = _Passenger(mailbox, limit)
    passenger.arrive()
    return passenger


class _AfterTorch:
    """An import finder that calls back once `import torch` has finished, and then leaves."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        self._finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader

        # Libraries also look torch up without importing it, so finding it is too early to leave.
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(self)
            self._callback()

        loader.exec_module = exec_module
        return spec
