"""Watches the models of a process that never calls attach()."""

from __future__ import annotations

import dataclasses
import multiprocessing
import sys
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from gradwatch.config import read_settings
from gradwatch.core.identity import identify
from gradwatch.launch.startup.gradwatch_after_torch import AfterTorch
from gradwatch.records import SEVERITIES
from gradwatch.status import Status
from gradwatch.support.guard import Guard
from gradwatch.support.locks import reentrant_lock

if TYPE_CHECKING:
    from gradwatch.core.agent import Agent
    from gradwatch.launch.adopter import Adopter

_ENDED_WATCHES_KEPT = 256


class AutoWatch:
    """Starts a watch on whatever trains in this process.

    `on_start` gets each watch of the process, the script's own too. In a kernel, a watch outlasts its models.
    """

    def __init__(self, on_start: Callable[[Agent], None], in_kernel: bool = False, is_profiling: bool = False) -> None:
        self._on_start = on_start
        self._in_kernel = in_kernel
        self._is_profiling = is_profiling
        self._guard = Guard()
        self._lock = reentrant_lock()
        self._adopter: Adopter | None = None
        self._agents: list[Agent] = []
        self._ended: deque[Status] = deque()
        # Scripts set variables such as CUDA_VISIBLE_DEVICES before they import torch, so we must not import it first.
        if "torch" in sys.modules:
            self._guard.run("model search", self._install)
        else:
            sys.meta_path.insert(0, AfterTorch(lambda: self._guard.run("model search", self._install)))

    def leave(self) -> None:
        """Stops looking for models, and ends the watch that it started. The script's own watches go on."""
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, AfterTorch)]
        if self._adopter:
            self.stop_finding()
            sys.modules["gradwatch.core.agent"].on_start.remove(self._note)
            self._adopter.close()

    def stop_finding(self) -> None:
        if self._adopter:
            sys.modules["gradwatch.patches.hooks"].set_finder(None)

    def statuses(self) -> list[Status]:
        """Returns the statuses of this process's watches. The last also tells what the search for models missed."""
        statuses = [*self._ended, *(agent.status() for agent in self._agents)]
        if statuses and self._adopter:
            last = statuses[-1]
            statuses[-1] = dataclasses.replace(
                last,
                unchecked=(*last.unchecked, *self._adopter.passed_over),
                unseen=(*last.unseen, *self._guard.unseen),
                errors=last.errors + self._guard.errors,
            )
        return statuses

    def _install(self) -> None:
        from gradwatch.core import agent, early_hangs
        from gradwatch.launch.adopter import Adopter
        from gradwatch.patches import hooks

        self._adopter = Adopter(self._guard, read_settings, self._in_kernel, is_profiling=self._is_profiling)
        # A forked worker inherits its parent's entry.
        agent.on_start[:] = [callback for callback in agent.on_start if not _is_autowatch_method(callback)]
        agent.on_start.append(self._note)
        for running in agent.agents():
            self._note(running)
        hooks.set_finder(self._adopter)
        # A loader's worker has its rank's variables too.
        is_rank = identify(None, "").world_size > 1 and multiprocessing.current_process().name == "MainProcess"
        if is_rank and not self._in_kernel:
            early_hangs.answer_without_watch()

    def _note(self, agent: Agent) -> None:
        self._on_start(agent)
        with self._lock:
            self._ended += [known.status() for known in self._agents if known.has_ended]
            self._agents = [known for known in self._agents if not known.has_ended] + [agent]
            while len(self._ended) > _ENDED_WATCHES_KEPT:
                self._drop_an_ended_watch()

    def _drop_an_ended_watch(self) -> None:
        """Drops the status that matters least. Its steps go to the oldest, so that the job's total stays right."""
        dropped = min(self._ended, key=_importance)
        self._ended.remove(dropped)
        oldest = self._ended[0]
        self._ended[0] = dataclasses.replace(oldest, steps=oldest.steps + dropped.steps)


def _is_autowatch_method(callback: object) -> bool:
    return isinstance(getattr(callback, "__self__", None), AutoWatch)


def _importance(status: Status) -> tuple[bool, int, bool]:
    worst = max((SEVERITIES.index(finding.severity) for finding in status.findings), default=0)
    return status.state == "failed", worst, bool(status.unseen)
