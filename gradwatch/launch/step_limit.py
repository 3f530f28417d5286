"""Has a script's first steps profiled, and then ends the script as `sys.exit(0)` would."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradwatch.core.agent import Agent

_MOST_REFUSALS = 3
_CLEAN_UP_SECONDS = 60


class StepLimit:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        # Ends the process, for a script that catches SystemExit and trains on, or waits for a thread that never ends.
        self.on_refusal: Callable[[], object] | None = None
        self._refusals = 0

    def __reduce__(self) -> tuple[type[StepLimit], tuple[int]]:
        return StepLimit, (self.steps,)

    def apply(self, agent: Agent) -> None:
        agent.on_news = self._stop_if_done
        agent.profile_next(self.steps)

    def allow(self, seconds: float) -> None:
        """Once the steps have been taken, the script has this long to end."""
        if self._refusals and self.on_refusal:
            timer = threading.Timer(seconds, self.on_refusal)
            timer.daemon = True
            timer.start()

    def _stop_if_done(self, agent: Agent) -> None:
        if agent.path.steps < self.steps:
            return
        agent.run.guard.run("profile", agent.run.profiler.read_device_times, wait=True)
        self._refusals += 1
        self.allow(_CLEAN_UP_SECONDS)
        if self._refusals > _MOST_REFUSALS and self.on_refusal:
            self.on_refusal()
        agent.profile_next(1)  # so that the next step comes here too, if there is one
        raise SystemExit(0)
