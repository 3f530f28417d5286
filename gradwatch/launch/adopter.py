"""Puts the models that the finder comes upon under one watch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.config import Settings
from gradwatch.core.agent import Agent, agents
from gradwatch.launch.find_models import ModelFinder
from gradwatch.patches import hooks
from gradwatch.read.modules import model_name
from gradwatch.support import pytest_runs
from gradwatch.support.guard import Guard
from gradwatch.support.locks import reentrant_lock
from gradwatch.support.wording import count

# Each is looked at in every step. A sweep that keeps its models would get ever slower, so the idlest are let go
# until they are called again.
_MOST_MODELS = 32


class Adopter:
    """It is also the `Finder` that the hooks call, with the real one behind a lock and the guard."""

    def __init__(
        self,
        guard: Guard,
        settings: Callable[[], Settings],
        in_kernel: bool = False,
        agent: Agent | None = None,
        is_profiling: bool = False,
    ) -> None:
        """The models go to `agent` if that is given."""
        self._in_kernel = in_kernel
        self.passed_over: tuple[str, ...] = ()
        self._guard = guard
        self._settings = settings
        self._agent = agent
        self._earlier_steps = 0
        self._lock = reentrant_lock()
        self._finder = ModelFinder(self, is_profiling)
        self._test = pytest_runs.current_test()
        self.before_forward = partial(self._guarded, self._finder.before_forward)
        self.before_backward = partial(self._guarded, self._finder.before_backward)
        self.before_update = partial(self._guarded, self._finder.before_update)
        self.registered = partial(self._guarded, self._finder.registered)

    def adopt(self, model: nn.Module | list[Tensor]) -> None:
        agent = self._agent
        if agent is None or agent not in agents():
            self._earlier_steps = self.steps()
            for old in agents():
                old.close_if_empty()
            agent = self._agent = Agent(self._settings(), "tensors" if isinstance(model, list) else model_name(model))
            agent.recorder.ownership.follows_variables = False
            agent.outlives_models = self._in_kernel
            if agent.outputs.url and not (self._in_kernel or self._test):
                # The script has no `watch.url` to print.
                self._guard.say_once(agent.outputs.url, f"watching {agent.identity.model}; live at {agent.outputs.url}")
        if isinstance(model, list):
            agent.add_tensors(model, declared=False)
        else:
            # A cell that is run again builds its model anew, and the old one may linger.
            if self._in_kernel:
                agent.give_up_predecessor(model)
            agent.add_models(model)
            agent.give_up_idle(_MOST_MODELS)

    def note_earlier_forwards(self) -> None:
        if self._agent:
            self._agent.run.profiler.peaks.missed_first_forwards = True

    def close(self) -> None:
        if self._agent:
            self._agent.close()

    def is_watched(self, thing: nn.Module | Tensor) -> bool:
        if isinstance(thing, nn.Module):
            return hooks.watcher_of(thing) is not None
        return any(id(thing) in agent.run.models.parameter_ids and agent.holds(thing) for agent in agents())

    def is_adopted(self, module: nn.Module) -> bool:
        return self._agent is not None and hooks.watcher_of(module) is self._agent.recorder

    def steps(self) -> int:
        return self._earlier_steps + (self._agent.recorder.steps if self._agent else 0)

    def note_passed_over(self, models: int) -> None:
        note = f"{count(models, 'short-lived model')} went unwatched, since new ones came faster than steps"
        self.passed_over = (note,) if models else ()

    def _guarded(self, event: Callable[..., None], *details: Any) -> None:
        with self._lock, torch._C.DisableTorchFunction():
            if "_pytest" in sys.modules:
                self._guard.run("model search", self._follow_tests)
            self._guard.run("model search", event, *details)

    def _follow_tests(self) -> None:
        """Gives each of pytest's tests a watch of its own, so that no finding rests on another test's steps."""
        test = pytest_runs.current_test()
        if test != self._test:
            self._test = test
            self._finder.start_afresh()
            if self._agent:
                self._agent.close(wait=False)


@contextmanager
def adopting_all(agent: Agent) -> Iterator[None]:
    """Puts whatever trains in the block under this watch, in place of that of `gradwatch run`."""
    agent.recorder.ownership.follows_variables = False
    agent.outlives_models = True
    earlier = hooks.set_finder(Adopter(agent.run.guard, lambda: agent.settings, agent=agent))
    try:
        if isinstance(earlier, Adopter):
            earlier.close()
        yield
    finally:
        hooks.set_finder(earlier)
