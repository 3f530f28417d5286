"""What a watch records: findings, steps and repairs, as plain frozen data.

Nothing here refers to a tensor, so any thread may read it. Unknown is None, never 0.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, get_args

from gradwatch.pictures import Graph
from gradwatch.support import markup
from gradwatch.support.wording import names, printable

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
Shape = tuple[int, ...]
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
