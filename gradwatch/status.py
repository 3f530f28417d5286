"""How a watch and its job stand, as plain frozen data, and the two interfaces through which that is published."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from gradwatch.profiles import Peak, Profile
from gradwatch.records import Check, Crash, Finding, Forecast, GpuReading, ShapeChange, StepRecord

RunState = Literal["running", "finished", "failed"]
Verdict = Literal["failed", "findings", "unwatched", "partial", "clean"]


@dataclass(frozen=True)
class Identity:
    """Which watch this is. `model` is unique among the watches of one process."""

    run: str
    rank: int
    world_size: int
    model: str
    started: float
    # The same for the ranks of one launch, and another for the next; None where the launcher does not tell.
    launch: str | None = None

    @property
    def rank_among_several(self) -> int | None:
        return self.rank if self.world_size > 1 else None


@dataclass(frozen=True)
class Trained:
    """One of a watch's models, by the name of its variable or else of its class."""

    name: str
    kind: str
    # The steps that updated it. A GAN's two networks take turns.
    updates: int
    parameters: int | None = None


@dataclass(frozen=True)
class Round:
    """The changes to parameters and buffers that one step saw."""

    step: int
    changes: int
    first: str


@dataclass(frozen=True)
class Status:
    """A watch as it stands now, also between steps: validation and crashes close no step."""

    identity: Identity
    state: RunState = "running"
    steps: int = 0
    step_seconds_total: float = 0.0
    # The last step, with each sampled field filled in from the last step that had it.
    current: StepRecord | None = None
    retained_graphs: int | None = None
    parameters: int | None = None
    shape_changes_total: int = 0
    # A checksum of parameter names and shapes; None unless the ranks are DDP replicas, which must agree.
    shape_digest: int | None = None
    findings: tuple[Finding, ...] = ()
    probes: tuple[tuple[str, bool], ...] = ()
    overhead_seconds: float = 0.0
    errors: int = 0
    # Unix time of the last forward, backward, step or replay of a CUDA graph.
    last_activity: float | None = None
    gpus: tuple[GpuReading, ...] = ()
    forecasts: tuple[Forecast, ...] = ()
    # Faults that could not be looked for and models that were not watched, each as a sentence.
    unchecked: tuple[str, ...] = ()
    # The count of all changes to parameters and buffers, of which only the latest are kept.
    changes_total: int = 0
    # As `StepRecord.phase_seconds`, over all steps.
    phase_seconds: tuple[float | None, ...] = ()
    profile: Profile | None = None
    # The last profile whose peaks were asked for. A later one has replaced it as `profile` if the model has changed.
    peak_profile: Profile | None = None
    models: tuple[Trained, ...] = ()
    # The last 1,024 steps that saw changes.
    rounds: tuple[Round, ...] = ()
    # A watch runs on after an error that ends a thread, a task or a cell. A cell's error is cleared by the next step.
    error: Crash | None = None
    # No cell of its notebook is running.
    is_paused: bool = False
    # Where its log is, once it has one.
    log_dir: str | None = None
    # What should have been seen and was not, each as a sentence. Any makes the verdict "partial" at best.
    unseen: tuple[str, ...] = ()
    # The watch has ended and its process has not, so the job can still fail.
    job_goes_on: bool = False
    # What was measured for each check, by name. `report.checks.checks_of` adds the findings and the exit.
    checks: tuple[tuple[str, Check], ...] = ()
    # The phases of the last profiled step that the device has got through.
    earlier_device_seconds: tuple[float | None, ...] = ()
    # It was given `log_dir`, so its job's other ranks should have logs too.
    always_logs: bool = False
    # It has read a note of the next rank, which is watched too.
    has_heard_next_rank: bool = False
    # The last record of memory that each stage has set, highest first.
    peaks: tuple[Peak, ...] = ()
    # It ran under `gradwatch profile`, which stops a script after a few steps.
    is_profiled: bool = False

    @property
    def device_seconds(self) -> tuple[float | None, ...]:
        """The time of each phase by the device's own clock; empty where it has none."""
        latest = tuple(phase.device_seconds for phase in self.profile.phases) if self.profile else ()
        return latest if any(seconds is not None for seconds in latest) else self.earlier_device_seconds

    @property
    def best_profile(self) -> Profile | None:
        """The profile with peaks, unless the latest repeats those or is of a model of another size."""
        latest = self.profile
        measured = self.peak_profile
        if not (latest and measured):
            return latest or measured
        is_resized = _parameter_bytes(latest) != _parameter_bytes(measured)
        return latest if latest.peak_step or is_resized else measured


def _parameter_bytes(profile: Profile) -> int:
    return sum(module.parameter_bytes for module in profile.modules)


@dataclass(frozen=True)
class Ending:
    """How a job ended, as far as that is known when a watch ends. With no field set, it ended well."""

    error: Crash | None = None
    unseen: tuple[str, ...] = ()
    job_goes_on: bool = False

    def applied_to(self, status: Status) -> Status:
        """Returns the status of the watch once it has ended so. A failure stays a failure."""
        error = status.error or self.error
        if error or status.state == "failed":
            return replace(status, state="failed", error=error, job_goes_on=False)
        unseen = tuple(dict.fromkeys((*status.unseen, *self.unseen)))
        return replace(status, state="finished", unseen=unseen, job_goes_on=self.job_goes_on)


def first_failure(statuses: Sequence[Status]) -> Status | None:
    """Returns the watch whose error is the cause. Once a rank has died, the others fail in their next collective."""

    def order(status: Status) -> tuple[bool, float]:
        assert status.error
        return status.error.is_echo, status.error.time or math.inf

    # The job's first process comes first, and repeats the error of its worker.
    return min((status for status in reversed(statuses) if status.error), key=order, default=None)


def verdict_of(statuses: Sequence[Status]) -> Verdict:
    """Returns the verdict so far on a job with these watches."""
    if any(status.state == "failed" or status.error for status in statuses):
        return "failed"
    if any(finding.severity != "info" for status in statuses for finding in status.findings):
        return "findings"
    if not any(status.steps for status in statuses):
        return "unwatched"
    return "partial" if any(status.unseen for status in statuses) else "clean"


class Source(Protocol):
    """What a sink may read, from any thread."""

    def status(self) -> Status: ...

    def recent(self) -> tuple[StepRecord, ...]:
        """Returns the last 1,024 steps."""

    def timeline(self, known: Container[int] = ()) -> tuple[StepRecord, ...]:
        """Returns the whole run in at most 1,024 evenly spaced steps and its extremes, with sampled fields filled in.

        The `known` steps are left out, since making a record is most of the work.
        """

    def changes(self) -> tuple[tuple[int, ShapeChange], ...]:
        """Returns the last 1,024 shape changes with their steps, those of an unfinished step included."""


class Sink(Protocol):
    def emit(self, finding: Finding) -> None:
        """A finding opened, was named, changed severity or ended. Runs on the training thread: never block."""

    def flush(self, wait: bool) -> None:
        """The status has changed in a pool's worker, which may be killed next. Any wait is bounded."""

    def close(self) -> None:
        """The watch ended, by detach() or at exit, and its status says how. Any wait is bounded."""
