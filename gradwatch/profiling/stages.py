"""Cuts a recorded trace into stages: the peak of each, its largest tensors, and what lowers an evaluation's."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gradwatch.plans import MOST_HALVINGS, Lever, Outcome
from gradwatch.profiles import BACKWARD, DATA, FORWARD, Allocation, Peak
from gradwatch.profiling.blocks import Block, BlockLog
from gradwatch.profiling.trace import Stretch, Trace
from gradwatch.read import frames

_LARGEST_SHOWN = 5
_LEAST_SHARE_SHOWN = 0.01


@dataclass(frozen=True)
class StagePeak:
    peak: Peak
    largest: tuple[Allocation, ...] = ()
    levers: tuple[Lever, ...] = ()
    outcomes: tuple[Outcome, ...] = ()
    # Of the work between steps: how far its peak is above what the training had left.
    added_bytes: int = 0


def of_trace(trace: Trace, log: BlockLog, step: int, names: Mapping[int, str], base: int) -> Iterator[StagePeak]:
    """`names` are the modules' by id. `base` is added to every level."""
    for stage in dict.fromkeys(stretch.stage for stretch in trace.stretches):
        stretches = [stretch for stretch in trace.stretches if stretch.stage == stage]
        spans = [(position, stretch) for stretch in stretches for position in _span(log, stretch)]
        highest, stretch = max(spans, key=lambda span: log.levels[span[0]])
        site = frames.site_at(stretch.position)
        steps = step if stage == "train" else step - 1
        peak = Peak(log.levels[highest] + base, str(trace.device), stage, steps, str(site) if site else None)
        largest = _largest(trace, log, highest, names)
        if stage == "evaluate":
            yield StagePeak(peak, largest, *_evaluation_levers(trace, log, stretches, base))
        else:
            yield StagePeak(peak, largest, added_bytes=log.levels[highest] - _left_by_training(trace, log, highest))


def _left_by_training(trace: Trace, log: BlockLog, position: int) -> int:
    """Returns the level at which the last training before this position ended."""
    ends = (log.positions[stretch.end.mark] for stretch in trace.stretches if stretch.stage == "train")
    first = log.positions[trace.stretches[0].start.mark]
    return log.levels[max((end for end in ends if end <= position), default=first)]


def _span(log: BlockLog, stretch: Stretch) -> range:
    return range(log.positions[stretch.start.mark], log.positions[stretch.end.mark] + 1)


def _largest(trace: Trace, log: BlockLog, position: int, names: Mapping[int, str]) -> tuple[Allocation, ...]:
    """Returns the largest groups of blocks that were alive at a position, by size and maker."""
    alive = [block for block in log.blocks if 0 < block.born <= position < block.died]
    alive.sort(key=lambda block: -block.size)
    least = _LEAST_SHARE_SHOWN * log.levels[position]
    makers = _Makers(trace, log, names)
    groups = Counter((block.size, makers.of(block)) for block in alive if block.size >= least)
    return tuple(Allocation(size, count, maker) for (size, maker), count in groups.items())[:_LARGEST_SHOWN]


class _Makers:
    def __init__(self, trace: Trace, log: BlockLog, names: Mapping[int, str]) -> None:
        self._trace = trace
        self._log = log
        self._names = names
        self._starts = [log.positions[stretch.start.mark] for stretch in trace.stretches]

    def of(self, block: Block) -> str:
        trace, log = self._trace, self._log
        stretch = trace.stretches[max(bisect_right(self._starts, block.born) - 1, 0)]
        if stretch.phase == BACKWARD:
            date = next((date for date, (start, end) in log.nodes.items() if start <= block.born <= end), -1)
            return f"the backward of {self._names.get(trace.calls.owner(date), 'the loss')}"
        # The last call that has the block inside it is the innermost.
        for call in reversed([*trace.evaluation_calls.listed, *trace.calls.listed]):
            if call.end and log.positions.get(call.start.mark, 0) < block.born < log.positions.get(call.end.mark, 0):
                return self._names.get(call.module, "the model")
        site = frames.site_at(stretch.position)
        if stretch.stage == "evaluate":
            return f"the {'forward' if stretch.phase == FORWARD else 'code after the forward'} at {site}"
        if stretch.phase == DATA:
            return f"the code from {site} on" if site else "the code between two steps"
        return "the loss" if stretch.phase == FORWARD else "the update"


def _evaluation_levers(
    trace: Trace, log: BlockLog, stretches: list[Stretch], base: int
) -> tuple[tuple[Lever, ...], tuple[Outcome, ...]]:
    forwards = [log.positions[forward.mark] for forward in trace.forwards.evaluation if forward.mark in log.positions]
    positions = [position for stretch in stretches for position in _span(log, stretch)]
    of_batch, results = _batch_and_results(trace, log, forwards, range(positions[0], positions[-1] + 1))

    def outcome(kinds: tuple[str, ...], factor: float) -> Outcome:
        changes = [block.grown(round(block.size * (factor - 1))) for block in of_batch]
        changes += [block.gone(0, log.end) for block in results if "predictions" in kinds]
        levels = list(log.changed(changes))
        return Outcome("evaluate", kinds, max(levels[position] for position in positions) + base)

    if trace.forwards.evaluates_with_graph:
        text = "run the evaluation under torch.no_grad(): it builds a graph that no backward uses"
        return (Lever("no_grad", text, cost=0),), ()
    levers = [Lever("predictions", _about_predictions(trace), cost=2)]
    outcomes = [outcome((), 1), outcome(("predictions",), 1)]
    batch = trace.forwards.evaluation_batch
    for halvings in range(1, min(batch.bit_length(), MOST_HALVINGS + 1)):
        smaller = batch >> halvings
        switch = f" (per_device_eval_batch_size={smaller})" if trace.is_under_trainer else ""
        text = f"evaluate in batches of {smaller:,}, not {batch:,}{switch}"
        lever = Lever(f"evaluation_batch/{halvings}", text, cost=1 + halvings / 10, batch_size=smaller)
        levers.append(lever)
        outcomes += [outcome((lever.kind, *more), smaller / batch) for more in ((), ("predictions",))]
    return tuple(levers), tuple(outcomes)


def _batch_and_results(
    trace: Trace, log: BlockLog, forwards: list[int], stage: range
) -> tuple[list[Block], list[Block]]:
    """A forward's inputs and blocks are the batch's if they are gone two forwards later. The others are results.

    After the last forward, only a block that is small enough to be the results joined together is one of them.
    """
    of_batch: list[Block] = []
    results: list[Block] = []
    starts = (call.start for call in trace.evaluation_calls.listed if not call.depth)
    inputs = {log.block_at(address, start.mark) for start in starts for address in start.addresses}
    input_sizes = {block.size for block in inputs if block and block.born}
    for block in log.blocks:
        lives_through = bisect_right(forwards, block.died) - bisect_right(forwards, block.born)
        if block.born and lives_through < 2 and (log.phases[block.born] == FORWARD or block.size in input_sizes):
            of_batch.append(block)
        elif block.born in stage:
            results.append(block)
    last = max(forwards, default=0)
    piled_up = sum(block.size for block in log.blocks if stage.start <= block.born < last < block.died)
    return of_batch, [block for block in results if block.born < last or block.size <= 2 * piled_up]


def _about_predictions(trace: Trace) -> str:
    if trace.device.type == "cpu":
        switch = ", with preprocess_logits_for_metrics" if trace.is_under_trainer else ""
        return f"keep only what the metric needs of each batch's predictions, such as their argmax{switch}"
    switch = "eval_accumulation_steps=1" if trace.is_under_trainer else ".cpu()"
    return f"move each batch's predictions off the device, with {switch}"
