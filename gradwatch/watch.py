"""The handle that `attach()` returns."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from gradwatch.pictures import Graph
from gradwatch.profiles import Peak, Profile
from gradwatch.records import CHECKS, Check, Finding, Repair, StepRecord
from gradwatch.snapshots import Snapshot
from gradwatch.status import Verdict

if TYPE_CHECKING:
    from torch import Tensor

    from gradwatch.core.agent import Agent
    from gradwatch.core.unwatched import Unwatched


class Watch:
    """A running watch. It runs on if dropped, and keeps no model, optimizer or tensor alive."""

    def __init__(self, agent: Agent | None) -> None:
        self._agent = agent
        self._unwatched: Unwatched | None = None

    @classmethod
    def _disabled(cls, model: object) -> Watch:
        """Returns a watch that sees nothing, and whose `resync()` still mends."""
        watch = cls(None)
        if "torch" in sys.modules:
            from gradwatch.core import unwatched
            from gradwatch.support.guard import Guard

            watch._unwatched = Guard().run("noting the model", unwatched.note, model)
        return watch

    @property
    def findings(self) -> list[Finding]:
        """Oldest first, resolved ones included; at most 256."""
        return list(self._agent.findings.all) if self._agent else []

    @property
    def latest(self) -> StepRecord | None:
        """The record of the last step, or None before the first."""
        return self._agent.history.latest() if self._agent else None

    @property
    def verdict(self) -> Verdict:
        """The first that holds: "failed"; "findings" (a warning or worse); "unwatched"; "partial"; "clean"."""
        return self._agent.verdict if self._agent else "unwatched"

    @property
    def checks(self) -> dict[str, Check]:
        """What must hold of healthy training, by name. Each is "held", "broken" or "unchecked", and says why."""
        from gradwatch.report.checks import checks_of

        if not self._agent:
            return dict.fromkeys(CHECKS, Check("unchecked", "nothing is watched"))
        return checks_of([self._agent.judged_status()])

    @property
    def url(self) -> str | None:
        """The live page, with Prometheus metrics under /metrics; None if nothing is served."""
        return self._agent.outputs.url if self._agent else None

    @property
    def profile(self) -> Profile | None:
        """Where the memory and the time of a recent step went, or None before the first. Print it."""
        if not self._agent:
            return None
        profiler = self._agent.run.profiler
        profiler.schedule.note_read()
        return profiler.latest

    @property
    def peak(self) -> Peak | None:
        """The whole job's highest memory so far: a device's allocator's, or else the process's resident memory."""
        return self._agent.peak() if self._agent else None

    def profile_next_step(self) -> None:
        """Has the next step's `profile` give the peak of each phase, and what would lower it.

        That step runs under torch's profiler, and ends more slowly. Call it in the loop, between two steps.
        """
        if self._agent:
            self._agent.profile_next(1)

    def snapshot(self) -> Snapshot:
        """All tensor memory by the variable that holds it, largest first. `later - earlier` is what grew. Print it.

        It reads no values and keeps nothing alive. Call it on the thread that trains.
        """
        return self._agent.questions.snapshot() if self._agent else Snapshot(None, (), cut_short="nothing is watched")

    def graph(self, tensor: Tensor) -> Graph:
        """What this tensor keeps alive through autograd, folded by module and by step. Print it."""
        return (
            self._agent.questions.graph(tensor) if self._agent else Graph("the tensor", 0, 0, None, is_cut_short=True)
        )

    def scalars(self) -> dict[str, float]:
        """The latest figures as `{"gradwatch/...": float}`, for any tracker. It waits for no device."""
        from gradwatch.sinks.scalars import scalars

        return scalars(self._agent.status()) if self._agent else {}

    def resync(
        self, kept: Mapping[str, Mapping[int, Any]] | None = None, copies: Iterable[object] | None = None
    ) -> Repair:
        """Repairs the optimizers, the gradients and autograd after parameters were pruned, grown or replaced.

        If it raises, it has changed nothing.

        Args:
            kept: `{name: {dim: indices}}`, the old positions of the rows that a parameter now starts with. It is
                needed only where the values cannot tell, as after a reorder in place.
            copies: averages and target networks to cut to match: modules, or dicts or lists of tensors.
        """
        if self._unwatched:
            from gradwatch.core import unwatched

            return unwatched.repair(self._unwatched, kept, copies)
        if not self._agent:
            from gradwatch.support.messages import say

            say("gradwatch: resync() mended nothing, as this is a copy of a watch; attach() the copied model")
            return Repair()
        from gradwatch.core.agent import repair

        return repair([self._agent], kept, copies)

    def detach(self) -> None:
        """Ends the watch, leaving no hook, thread or socket. Its findings stay readable."""
        if self._agent:
            self._agent.detach()

    def __reduce__(self) -> tuple[type[Watch], tuple[None]]:
        """A model that keeps its watch still copies and pickles. The copy's watch sees nothing."""
        return Watch, (None,)

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._agent:
            self._agent.close(error)

    def __repr__(self) -> str:
        if not self._agent:
            return "<gradwatch.Watch, disabled>"
        status = self._agent.status()
        facts = f"{status.state}, step {status.steps}, findings: {len(status.findings)}"
        return f"<gradwatch.Watch of {status.identity.model}, {facts}{f', {self.url}' if self.url else ''}>"

    def _repr_html_(self) -> str | None:
        from gradwatch.report import notebook

        return notebook.render(self._agent.judged_status(), self.url, self.verdict) if self._agent else None
