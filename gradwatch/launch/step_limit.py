"""Has a script's first steps profiled, and then ends the script as `sys.exit(0)` would."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradwatch.core.agent import Agent

_MOST_REFUSALS = 3


class StepLimit:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        # Ends the process, for a script that catches SystemExit and trains on.
        self.on_refusal: Callable[[], None] | None = None
        self._refusals = 0

    def __reduce__(self) -> tuple[type[StepLimit], tuple[int]]:
        return StepLimit, (self.steps,)

    def apply(self, agent: Agent) -> None:
        agent.on_news = self._stop_if_done
        agent.profile_next(self.steps)

    def _stop_if_done(self, agent: Agent) -> None:
        if agent.path.steps < self.steps:
            return
        agent.run.guard.run("profile", agent.run.profiler.read_device_times, wait=True)
        self._refusals += 1
        if self._refusals > _MOST_REFUSALS and self.on_refusal:
            self.on_refusal()
        agent.profile_next(1)  # so that the next step comes here too, if there is one
        raise SystemExit(0)
