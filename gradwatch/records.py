"""The plain, frozen data through which probes, rules and sinks meet.

Nothing here refers to a tensor, so any thread may read it. Unknown is None, never 0.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, get_args

from gradwatch.pictures import Graph
from gradwatch.profiles import Peak, Profile
from gradwatch.support import markup
from gradwatch.support.wording import names, printable

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
Shape = tuple[int, ...]
RunState = Literal["running", "finished", "failed"]
Verdict = Literal["failed", "findings", "unwatched", "partial", "clean"]
CheckName = Literal["updates", "gradients", "graphs", "memory", "speed", "replicas", "exit"]
CHECKS: tuple[CheckName, ...] = get_args(CheckName)
# Why `replicas` is unchecked in a job of one process.
ONE_RANK = "one rank"
# The cause under which a rule reports a finding whose holder is not known yet.
UNNAMED = ""
# In a cause, it comes before the number of a round of pruning. Earlier rounds stay open while a later one is.
ROUND = " in round "
# How the last note of a withdrawn finding begins.
WITHDRAWN = "withdrawn: "


def at_least(severity: Severity, threshold: Severity) -> bool:
    return SEVERITIES.index(severity) >= SEVERITIES.index(threshold)


@dataclass(frozen=True)
class Site:
    """A line of the user's code."""

    file: str
    line: int
    function: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Finding:
    """One diagnosed cause. `str(finding)` is the whole diagnosis."""

    kind: str
    severity: Severity
    subject: str
    message: str
    fix: str
    location: str | None = None
    step: int = 0
    resolved_step: int | None = None
    notes: tuple[str, ...] = ()
    function: str | None = None
    source: str | None = None
    # Unique in its watch, and kept when the finding is named, escalated or resolved.
    number: int = 0
    # Later events disproved it. It is then info and resolved, and its last note says why.
    withdrawn: bool = False
    # The rank that found it, in a job of several.
    rank: int | None = None
    # The pytest test that it was found in.
    test: str | None = None
    # The graph that it is about.
    graph: Graph | None = field(default=None, compare=False, repr=False)

    @property
    def how_it_ended(self) -> str:
        return "withdrawn" if self.withdrawn else "resolved"

    @property
    def withdrawal(self) -> str:
        """Why it was withdrawn, or "" if it was not."""
        return self.notes[-1].removeprefix(WITHDRAWN) if self.withdrawn and self.notes else ""

    def at_step(self, step: int | None) -> str:
        """Returns `step 7`, or `rank 1, step 7`."""
        return f"step {step}" if self.rank is None else f"rank {self.rank}, step {step}"

    def counts_as(self, severity: Severity) -> bool:
        """Whether it fails a gate that is set to this severity. A finding that was fixed still does."""
        return at_least(self.severity, severity) and not self.withdrawn

    def __str__(self) -> str:
        lines = [f"gradwatch {self.severity}[{self.kind}] {self.at_step(self.step)}: {self.message}"]
        lines += _place_lines(self.location, self.function, self.source)
        if self.test:
            lines.append(f"  test: {self.test}")
        lines += [f"  note: {note}" for note in self.notes]
        lines.append(f"  help: {self.fix}")
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        diagnosis = markup.card(str(self), self.severity) + (markup.html_of(self.graph.picture()) if self.graph else "")
        if self.resolved_step is None:
            return markup.block(diagnosis)
        label = f"{self.how_it_ended} at step {self.resolved_step}: {self.kind}, {self.subject}"
        return markup.block(markup.folded(label, diagnosis))


def _place_lines(location: str | None, function: str | None, source: str | None) -> list[str]:
    if not location:
        return []
    lines = [f"  --> {location} in {function}" if function else f"  --> {location}"]
    if source:
        line_number = location.rpartition(":")[2]
        lines.append(f"{line_number:>5} |     {source}")
    return lines


@dataclass(frozen=True)
class Check:
    """One thing that must hold of healthy training. `detail` says what was measured, what broke, or why it is unknown.

    The reason for "unchecked" comes first. Anything more follows a colon, and the summary leaves it out.
    """

    state: Literal["held", "broken", "unchecked"]
    detail: str


@dataclass(frozen=True)
class Crash:
    """The error that a job ended with, and the innermost line of the user's that it came through."""

    kind: str
    message: str
    # It says only that another rank has died or does not come, or that the launcher has stopped this one.
    is_echo: bool = False
    location: str | None = None
    function: str | None = None
    source: str | None = None
    # The Unix time at which it was first seen.
    time: float | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self._headline()}, at {self.location}" if self.location else self._headline()

    def in_full(self) -> str:
        lines = [f"  {self._headline()}", *_place_lines(self.location, self.function, self.source)]
        return "\n".join(map(printable, lines))

    def _headline(self) -> str:
        return ": ".join(filter(None, (self.kind, self.message)))


class FindingError(RuntimeError):
    """Raised in the training loop when a finding reaches the `raise_on` severity."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


@dataclass(frozen=True)
class Kind:
    """A kind of finding, with the text that `gradwatch explain` and the docs show."""

    name: str
    family: Literal["leak", "desync", "memory", "health"]
    summary: str
    meaning: str
    harm: str
    before: str
    after: str
    false_alarms: str
    # The check that a warning or worse of this kind breaks.
    check: CheckName | None = None

    def finding(
        self,
        severity: Severity,
        subject: str,
        message: str,
        *,
        fix: str,
        site: Site | None = None,
        notes: tuple[str, ...] | list[str] = (),
        graph: Graph | None = None,
    ) -> Finding:
        """Returns a finding of this kind. It gets its step and its number when it is reported."""
        return Finding(
            self.name,
            severity,
            printable(subject),
            printable(message),
            printable(fix),
            location=printable(str(site)) if site else None,
            notes=tuple(map(printable, notes)),
            function=printable(site.function) if site else None,
            source=printable(site.source) if site else None,
            graph=graph,
        )


@dataclass(frozen=True)
class ShapeChange:
    """A parameter or buffer that differs from the last look at the model."""

    name: str
    change: Literal["resized", "replaced", "added", "removed"]
    old_shape: Shape | None
    new_shape: Shape | None
    is_buffer: bool = False
    # `file:line` of the assignment, where one was heard.
    location: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class DeviceMemory:
    """The allocator's statistics for one device of an accelerator."""

    device: str
    allocated_bytes: int
    reserved_bytes: int
    active_bytes: int | None = None
    requested_bytes: int | None = None
    inactive_split_bytes: int | None = None
    peak_bytes: int | None = None
    segments: int | None = None
    retries: int | None = None
    ooms: int | None = None
    limit_bytes: int | None = None
    # What CUDA graphs keep in their private pools, beyond the tensors that live there. None if no such pool is known.
    graph_pool_bytes: int | None = None

    @property
    def tensor_limit_bytes(self) -> int | None:
        """The most that can be allocated, which is the limit less the graphs' pools."""
        return self.limit_bytes and max(self.limit_bytes - (self.graph_pool_bytes or 0), 1)


@dataclass(frozen=True)
class HostMemory:
    """The host's memory. `used_bytes` is the process and its workers together, with shared pages counted once."""

    used_bytes: int
    process_bytes: int
    worker_bytes: int | None = None
    workers: int | None = None
    limit_bytes: int | None = None
    limit_source: str | None = None
    # What other processes take of that limit.
    others_bytes: int | None = None


MemoryCategory = Literal["parameters", "gradients", "optimizer", "buffers", "activations", "data", "retained", "other"]


@dataclass(frozen=True)
class MemoryUse:
    device: str
    category: MemoryCategory
    bytes: int


@dataclass(frozen=True)
class GpuReading:
    """What NVML last said of one device. `utilization` runs from 0 to 1; `time` is Unix time."""

    device: str
    time: float
    total_bytes: int | None = None
    used_bytes: int | None = None
    process_bytes: int | None = None
    utilization: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None


@dataclass(frozen=True)
class Forecast:
    """When a device ("cpu" for the host) runs out at the present rate."""

    device: str
    bytes_per_step: float
    steps_left: float
    seconds_left: float
    limit_bytes: int


@dataclass(frozen=True)
class Holding:
    """What one variable keeps alive. `path` is spelled as code; `site` is the line that adds to it."""

    path: str
    graphs: int
    tensors: int
    bytes_by_device: tuple[tuple[str, int], ...]
    bytes_per_step: float | None = None
    site: Site | None = None

    @property
    def bytes(self) -> int:
        return sum(amount for _, amount in self.bytes_by_device)


@dataclass(frozen=True)
class StepRecord:
    """One optimizer step. The fields from `graph_nodes` to `memory` are None unless the step was sampled."""

    step: int
    time: float
    seconds: float
    nodes_built: int | None
    retained_graphs: int | None
    shape_changes: tuple[ShapeChange, ...] = ()
    devices: tuple[DeviceMemory, ...] = ()
    pinned_bytes: int | None = None
    graph_nodes: int | None = None
    saved_tensors: int | None = None
    saved_bytes: int | None = None
    retained_tensors: int | None = None
    retained_bytes: int | None = None
    parameters: int | None = None
    # The share of trainable elements that an optimizer covers, from 0 to 1.
    optimizer_coverage: float | None = None
    sparsity: float | None = None
    host: HostMemory | None = None
    memory: tuple[MemoryUse, ...] | None = None
    # Data, forward, backward and update, by the host's clock; None for one that was not seen apart from the others.
    phase_seconds: tuple[float | None, ...] = ()
    # When the sampled fields were measured. It is an earlier step where they have been filled in from that one.
    sampled_step: int | None = None
    sampled_time: float | None = None
    # The model that it updated, where the watch has several and it updated one of them.
    model: str | None = None


_REASONS = {
    "left_out": " (not training: more than one parameter group could take them)",
    "never_held": " (not training: no optimizer held them before)",
    "state_reset": " (the surviving rows are unknown, or the state cannot be cut or grown to fit them)",
    "copies_reset": " (new, or the surviving rows are unknown: they have the model's values)",
}


@dataclass(frozen=True)
class Repair:
    """What `watch.resync()` changed, by parameter name."""

    repointed: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    # New parameters for which no single parameter group suggests itself.
    left_out: tuple[str, ...] = ()
    state_carried: tuple[str, ...] = ()
    state_reset: tuple[str, ...] = ()
    gradients_dropped: tuple[str, ...] = ()
    graphs_released: tuple[str, ...] = ()
    # Their state was moved to the device that they are on now.
    state_moved: tuple[str, ...] = ()
    # They were put in their layers' new order, within their groups.
    reordered: tuple[str, ...] = ()
    # Trainable parameters that no optimizer held before either. They are no change.
    never_held: tuple[str, ...] = ()
    # The variables of the schedulers that were moved from an optimizer to the one that was built in its place.
    schedulers_moved: tuple[str, ...] = ()
    # The tensors of the copies that were cut to the surviving rows, and those that were given the model's values.
    copies_cut: tuple[str, ...] = ()
    copies_reset: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return any(items for action, items in vars(self).items() if action != "never_held")

    def __str__(self) -> str:
        counts = [f"{len(items):,} {action.replace('_', ' ')}" for action, items in vars(self).items() if items]
        lines = [f"resync: {', '.join(counts)}" if self else "nothing to repair"]
        for action, items in vars(self).items():
            if items:
                lines.append(f"{action.replace('_', ' ')}: {names(items)}{_REASONS.get(action, '')}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return markup.block(markup.card(str(self), "warning" if self.left_out or self.state_reset else "good"))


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
        """Returns the whole run in at most 1,024 evenly spaced steps and the slowest, with sampled fields filled in.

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
