"""What the threads that follow stalls and the other ranks may ask of a watch."""

import sys
import time
from collections.abc import Callable

import torch

from gradwatch.core.announcer import Announcer
from gradwatch.core.history import History
from gradwatch.core.outputs import Outputs
from gradwatch.core.recorder import Recorder
from gradwatch.patches import cuda_graphs
from gradwatch.ranks.monitor import Activity
from gradwatch.run import Run

# A worker that is killed is known to its launcher by its last letter.
_SECONDS_BETWEEN_LETTERS = 30.0


class Background:
    """It is the `Owner` of the run's `Peers`."""

    def __init__(
        self,
        run: Run,
        recorder: Recorder,
        history: History,
        announcer: Announcer,
        outputs: Outputs,
        is_resting: Callable[[], bool],
    ) -> None:
        self._run = run
        self._recorder = recorder
        self._history = history
        self._announcer = announcer
        self._outputs = outputs
        self._is_resting = is_resting
        self._started = time.perf_counter()
        self._last_letter = self._started
        self._last_rest = 0.0

    def last_event(self) -> float | None:
        """Returns when any thread last had an event or replayed a CUDA graph, by `perf_counter`."""
        times = [step.times[-1] for step in self._recorder.gate.steps() if step.round]
        if cuda_graphs.last_replay > self._started:
            times.append(cuda_graphs.last_replay)
        return max([*times, self._history.last_close]) or None

    def activity(self) -> Activity | None:
        now = time.perf_counter()
        if self._is_resting() or hasattr(sys, "ps1"):
            self._last_rest = now
        steps = self._recorder.gate.steps()
        step = max(steps, key=lambda step: (bool(step.round), step.times[-1]), default=None)
        last_event = self.last_event() or self._started
        # A later cell, or a later task, that does not train has not stalled.
        if step is None or last_event < self._last_rest:
            return None
        return Activity(step.thread.ident or 0, now - last_event, self._recorder.steps)

    def step_seconds(self) -> float:
        return self._history.totals().seconds / max(self._recorder.steps, 1)

    def tell_news(self) -> None:
        has_news = self._announcer.announce_from_background()
        if has_news or time.perf_counter() - self._last_letter > _SECONDS_BETWEEN_LETTERS:
            self._last_letter = time.perf_counter()
            self._outputs.post_letter()

    def compare_last(self, error: BaseException | None) -> None:
        """Has the last steps compared with the other ranks, unless an error may have left them or the device stuck."""
        peers = self._run.peers
        if error is not None and not isinstance(error, SystemExit):
            return
        if peers.replicas.all:
            with self._recorder.gate.exclusive(), torch._C.DisableTorchFunction():
                self._run.guard.run("replicas", peers.replicas.finish, self._recorder.steps)
        peers.catch_up(is_ending=True)
