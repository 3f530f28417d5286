"""Where one step's memory and time went, as frozen data that prints as a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from gradwatch.module_tree import OUTSIDE, ROOT, Branch, ModuleProfile, fold, summed
from gradwatch.plans import Lever, Outcome, Plan, make_plan
from gradwatch.support import markup
from gradwatch.support.wording import count, duration, printable, size, table, wrapped

PHASES = ("data", "forward", "backward", "update")
DATA, FORWARD, BACKWARD, UPDATE = range(len(PHASES))
Stage = Literal["train", "evaluate", "other"]
STAGE_WORDS = {"train": "training", "evaluate": "evaluation", "other": "other work, such as loading or saving"}

_MOST_ROWS = 24
# A module with less than this share of the model's bytes gets no row.
_LEAST_SHARE = 0.005
_SHARE_EXPLAINED = 0.1
_MEANINGS = {
    ROOT: f"{ROOT} is what the model's own forward saves outside its layers, such as a loss that it computes",
    OUTSIDE: f"{OUTSIDE} is what is saved outside the model, as by the loss",
}
_LONGEST_NAME = 48
# Each column's title, with its field of `ModuleProfile`.
_BYTE_COLUMNS = {
    "saved": "saved_bytes",
    "of it casts": "cast_bytes",
    "parameters": "parameter_bytes",
    "gradients": "gradient_bytes",
    "optimizer": "optimizer_bytes",
}


@dataclass(frozen=True)
class Peak:
    """The highest memory of one stage. In `evaluate` the model runs and no backward follows."""

    bytes: int
    device: str
    stage: Stage
    # The step that it was in or, outside training, that it came after.
    step: int
    # `file:line` of the backward, or of the forward of an evaluation.
    location: str | None = None

    @property
    def moment(self) -> str:
        if self.stage == "train":
            when = f"at step {self.step:,}"
        else:
            when = f"after step {self.step:,}" if self.step else "before the first step"
        return f"{when} ({self.location})" if self.location else when

    def __str__(self) -> str:
        place = "the host" if self.device == "cpu" else self.device
        return f"{size(self.bytes)} on {place}, in {STAGE_WORDS[self.stage]}, {self.moment}"


@dataclass(frozen=True)
class Allocation:
    """Tensors of one size and one maker that were alive at a peak. `bytes` are those of each."""

    bytes: int
    count: int
    maker: str

    def __str__(self) -> str:
        return f"{count(self.count, 'tensor')} of {size(self.bytes)}, made by {self.maker}"


@dataclass(frozen=True)
class Phase:
    name: str
    # By the host's clock. On an accelerator that is the time to launch the work, and to wait for it.
    seconds: float | None = None
    peak_bytes: int | None = None
    # The true peak may be lower.
    peak_is_bound: bool = False
    # By the accelerator's own clock.
    device_seconds: float | None = None


@dataclass(frozen=True)
class Advice:
    """One way to lower the peak or the time. docs/profile.md lists the kinds."""

    kind: str
    text: str
    # By how much the peak would fall; None where that cannot be told to within a tenth.
    saves_bytes: int | None = None
    # The blocks to checkpoint.
    modules: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.text if self.saves_bytes is None else f"saves {size(self.saves_bytes)}: {self.text}"


@dataclass(frozen=True, repr=False)
class Profile:
    """One step's profile. The fields from `peak_bytes` to `levels` are known only after `profile_next_step()`."""

    step: int
    modules: tuple[ModuleProfile, ...]
    phases: tuple[Phase, ...]
    peak_bytes: int | None = None
    peak_phase: str | None = None
    peak_is_bound: bool = False
    # An earlier step, if the peaks were measured there and no module's figures have changed since.
    peak_step: int | None = None
    batch_size: int | None = None
    largest_batch: int | None = None
    # The bytes in use through the step, as (phase, the most in one stretch).
    levels: tuple[tuple[str, int], ...] = ()
    # Best first.
    advice: tuple[Advice, ...] = ()
    device: str | None = None
    # What it could not split or measure, each as a sentence.
    notes: tuple[str, ...] = ()
    # Highest first. The first is `peak_bytes`, and `largest` was alive then.
    stages: tuple[Peak, ...] = ()
    largest: tuple[Allocation, ...] = ()
    # What a plan is made from. Only `gradwatch profile` works these out.
    levers: tuple[Lever, ...] = ()
    outcomes: tuple[Outcome, ...] = ()
    limit_bytes: int | None = None

    @property
    def has_evaluation(self) -> bool:
        return any(peak.stage == "evaluate" for peak in self.stages)

    def __str__(self) -> str:
        title = f"gradwatch profile of step {self.step}"
        if self.device:
            title += f", on {self.device}"
        lines = [title, "", *table(module_rows(self.modules)), "", *table(phase_rows(self)), "", peak_line(self)]
        lines += [f"  {line}" for line in stage_lines(self)]
        if self.advice:
            lines += ["", "advice:"]
        for number, advice in enumerate(self.advice, 1):
            lines += wrapped(f"  {number}. ", str(advice))
        if notes := [*self.notes, *explanations(self)]:
            lines.append("")
        for note in notes:
            lines += wrapped("note: ", note)
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return markup.block(
            markup.line(str(self).partition("\n")[0]),
            markup.table(module_rows(self.modules)),
            markup.table(phase_rows(self)),
            markup.line(peak_line(self)),
            *map(markup.line, stage_lines(self)),
            *(markup.line(f"{number}. {advice}") for number, advice in enumerate(self.advice, 1)),
            *(markup.line(f"note: {note}") for note in (*self.notes, *explanations(self))),
        )


def plan_for(profile: Profile, budget_bytes: int) -> Plan:
    """Returns the plan by which a profile whose peak was measured would fit a budget."""
    peaks: dict[str, int] = {peak.stage: peak.bytes for peak in profile.stages} or {"train": profile.peak_bytes or 0}
    # The training's outcomes cover the work between steps, which begins with what a step has left.
    peaks["train"] = max(peaks.get("train", 0), peaks.pop("other", 0))
    return make_plan(budget_bytes, peaks, profile.levers, profile.outcomes)


def module_rows(modules: Sequence[ModuleProfile]) -> Iterator[list[str]]:
    """Yields the heading, and the largest branches in the model's order. A row includes those beneath it."""
    root = fold(modules)
    if root.children:
        root.children.append(Branch(root.own, root.own, []))
    shown_ids = {id(branch) for branch in _largest_branches(root)}
    columns = {title: field for title, field in _BYTE_COLUMNS.items() if field != "cast_bytes" or root.total.cast_bytes}

    def rows(branch: Branch, depth: int) -> Iterator[list[str]]:
        total = branch.total
        if id(branch) in shown_ids:
            yield [
                "  " * depth + label(total) if depth else "all",
                f"{total.count:,}" if total.count > 1 else "",
                "?" if total.nodes is None else f"{total.nodes:,}",
                *(_bytes(getattr(total, field)) for field in columns.values()),
            ]
            depth += 1
        for child in branch.children:
            yield from rows(child, depth)

    yield ["module, with its parts", "times", "nodes", *columns]
    yield from rows(root, 0)
    if small := [branch.total for branch in _left_out(root, shown_ids) if branch.total.bytes]:
        rest = summed(f"({len(small):,} smaller)", small)
        shown_ids.add(id(branch := Branch(rest, rest, [])))
        yield from rows(branch, 1)


def _left_out(parent: Branch, shown_ids: set[int]) -> Iterator[Branch]:
    """Yields the branches that no row but the first includes."""
    for branch in parent.children:
        if shown_ids.isdisjoint(id(part) for _, part in branch.descend()):
            yield branch
        elif id(branch) not in shown_ids:
            yield Branch(branch.own, branch.own, [])
            yield from _left_out(branch, shown_ids)


def explanations(profile: Profile) -> list[str]:
    """Returns what a reader needs to know of the large rows that are no module, and of the peak."""
    saved = {module.name: module.saved_bytes or 0 for module in profile.modules}
    least = _SHARE_EXPLAINED * sum(saved.values())
    lines = [meaning for name, meaning in _MEANINGS.items() if saved.get(name, 0) > least]
    if profile.peak_bytes:
        lines.append("the parts do not add up to the peak: they are not all alive at once, and kernels need room too")
    return lines


def _largest_branches(root: Branch) -> list[Branch]:
    # A container with one child says nothing that the child does not.
    branches = [
        branch for _, branch in root.descend() if branch is root or len(branch.children) != 1 or branch.own.bytes
    ]
    branches.sort(key=lambda branch: -branch.total.bytes)
    least_bytes = _LEAST_SHARE * root.total.bytes
    return [branch for branch in branches[:_MOST_ROWS] if branch is root or branch.total.bytes > least_bytes]


def phase_rows(profile: Profile) -> Iterator[list[str]]:
    phases = profile.phases
    time_title = "time" if profile.device in (None, "cpu") else "host time"
    columns = {time_title: _times([phase.seconds for phase in phases])}
    if any(phase.device_seconds is not None for phase in phases):
        columns["device time"] = _times([phase.device_seconds for phase in phases])
    if profile.peak_bytes is not None:
        columns["peak"] = [_bounded(_bytes(phase.peak_bytes), phase.peak_is_bound) for phase in phases]
    yield ["phase", *columns]
    for index, phase in enumerate(phases):
        yield [phase.name, *(cells[index] for cells in columns.values())]


def peak_line(profile: Profile) -> str:
    if profile.peak_bytes is None:
        return "peak: not measured; `gradwatch profile` measures it"
    line = f"peak: {_bounded(size(profile.peak_bytes), profile.peak_is_bound)}"
    if profile.stages and profile.stages[0].stage != "train":
        line += f", in {STAGE_WORDS[profile.stages[0].stage]}"
    elif profile.peak_phase:
        line += f", in {profile.peak_phase}"
    if profile.peak_step:
        line += f", as measured at step {profile.peak_step}"
    return line


def stage_lines(profile: Profile) -> list[str]:
    stages = [f"{STAGE_WORDS[peak.stage]}: {size(peak.bytes)}, {peak.moment}" for peak in profile.stages]
    return [*stages, *(f"alive at the peak: {allocation}" for allocation in profile.largest)]


def label(module: ModuleProfile) -> str:
    """Returns a module's name for a table, with its class where the name's last part is only a number."""
    name = module.name
    if len(name) > _LONGEST_NAME:
        name = f"...{name[3 - _LONGEST_NAME :]}"
    is_numbered = name.rpartition(".")[2][:1] in "*{0123456789"
    return f"{name} ({module.kind[:_LONGEST_NAME]})" if is_numbered and module.kind else name


def _bounded(amount: str, is_bound: bool) -> str:
    return f"at most {amount}" if is_bound else amount


def _bytes(amount: int | None) -> str:
    if amount is None:
        return "?"
    return size(amount) if amount else "-"


def _times(phase_seconds: Sequence[float | None]) -> list[str]:
    total = sum(filter(None, phase_seconds)) or 1
    return ["?" if seconds is None else f"{duration(seconds)} {seconds / total:4.0%}" for seconds in phase_seconds]
