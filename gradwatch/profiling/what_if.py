"""Replays a step's log of blocks as it would be after one change to the training, and gives the peak that would result.

What the log cannot tell is replayed both ways, so each answer is a range.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from gradwatch.profiles import BACKWARD, DATA, FORWARD, UPDATE
from gradwatch.profiling.blocks import Block, BlockLog, Change
from gradwatch.profiling.calls import Call
from gradwatch.profiling.modules import Graph
from gradwatch.profiling.trace import Trace
from gradwatch.read.saved_tensors import Saved

# A device's allocator rounds each block up to a multiple of this many bytes.
_ROUNDING_BYTES = 512
# One weight accounts for at most this many live blocks of its size, besides those that are known to be the model's.
_MAX_BLOCKS_PER_WEIGHT = 2
# A gradient that is added to an old one is freed within this many events of the start of AccumulateGrad.
_ACCUMULATION_EVENTS = 4
# A softmax's backward has its result, and the gradients on both of its sides.
_LOGITS_IN_BACKWARD = 3


@dataclass(frozen=True)
class Range:
    """The least and the most that a number of bytes may be."""

    low: int
    high: int


class Edit(NamedTuple):
    """What one change does to the blocks, in a hopeful and in a wary reading."""

    hopeful: Sequence[Change] = ()
    wary: Sequence[Change] = ()
    grows_with_batch: bool = False
    # Further changes, which are the same in both readings and for any batch.
    fixed: Sequence[Change] = ()


class _SavedBlock(NamedTuple):
    """A storage that a graph saved for its backward, with the block that holds it."""

    graph: Graph
    saved: Saved
    block: Block


class WhatIf:
    """Gives the peak after each kind of change. `weights` has the elements and the bytes of each parameter."""

    def __init__(self, log: BlockLog, trace: Trace, weights: Sequence[tuple[int, int]]) -> None:
        self._log = log
        self._trace = trace
        self._weights = weights
        self._graphs = [graph for graph in trace.graphs if graph.end]
        self._saved = [
            _SavedBlock(graph, saved, block)
            for graph in self._graphs
            for saved in graph.saved
            if saved.device == str(trace.device) and (block := log.block_at(saved.address, graph.start))
        ]
        # Backwards that were not walked are like those that were, so the replay passes over them.
        walked_until = log.end
        if trace.backwards > len(self._graphs) > 0:
            walked_until = log.positions[self._graphs[-1].end]
        # What comes before the step's first forward is another stage, or the last step's second update.
        own = (part for part in trace.stretches if part.stage == "train" and part.phase != UPDATE)
        began = self._began = next((log.positions[part.start.mark] for part in own), 0)
        self._is_replayed = [
            phase == UPDATE or (phase is not None and began <= position <= walked_until)
            for position, phase in enumerate(log.phases)
        ]
        self.peak = self._peak([])

        # The blocks that grow with the batch, and those that may.
        self._of_batch, self._doubtful = self._find_batch_blocks()
        # Among the first, those with no activation's size in any precision, which are taken for a kernel's scratch.
        activation_sizes = {
            _rounded(round(block.size * factor)) for block in self._activations() for factor in (0.5, 1, 2)
        }
        self._scratch = [block for block in self._of_batch if _rounded(block.size) not in activation_sizes]
        # The blocks that may grow with the square of the batch.
        square_sizes = {_rounded(block.size) for _, saved, block in self._saved if is_batch_by_batch(saved, trace)}
        self._squares = [block for block in (*self._of_batch, *self._doubtful) if _rounded(block.size) in square_sizes]

    def peak_after(self, edits: Sequence[Edit] = (), factor: float = 1) -> Range:
        """Returns the peak after these edits together, with a batch that is `factor` times as large."""
        hopeful, wary = self._scaled_batch(factor) if factor != 1 else ([], [])
        for edit in edits:
            scale = factor if edit.grows_with_batch else 1
            for changes, own in ((hopeful, edit.hopeful), (wary, edit.wary)):
                changes += [*((start, stop, round(size * scale)) for start, stop, size in own), *edit.fixed]
        peaks = self._peak(hopeful), self._peak(wary)
        return Range(min(peaks), max(peaks))

    def _scaled_batch(self, factor: float) -> tuple[list[Change], list[Change]]:
        sure = [block.grown(round(block.size * (factor - 1))) for block in self._of_batch]
        doubtful = [block.grown(round(block.size * (factor - 1))) for block in self._doubtful]
        # A kernel's scratch space is in part the weights, laid out anew, so half of its change is taken back.
        scratch = [block.grown(round(block.size * (1 - factor) / 2)) for block in self._scratch]
        squared = [block.grown(round(block.size * (factor**2 - factor))) for block in self._squares]
        return sure + doubtful + squared, sure + scratch

    def loss_in_chunks(self, head: Call, weight_gradient_bytes: int, chunks: int) -> Edit | None:
        """Returns the edit that checkpoints the last layer and the loss, chunk by chunk.

        It is None unless the loss saves a tensor as large as that layer's output, as a softmax does.
        """
        log = self._log
        assert head.end
        outputs = filter(None, (log.block_at(address, head.end.mark) for address in head.end.addresses))
        logits = max((block.size for block in outputs), default=0)
        # A language model's loss drops one position, and is taken in full precision.
        of_loss = (block.size for _, saved, block in self._saved if saved.first >= head.end.date)
        sizes = {size for size in of_loss if logits / 2 < size <= 2 * logits}
        runs = [log.nodes[date] for date in range(head.start.date, head.end.date) if date in log.nodes]
        if not (sizes and runs and len(self._graphs) == 1):
            return None
        entered = log.positions[head.start.mark]
        done = max(end for _, end in runs)
        alike = (block for block in self._of_batch if block.size in {logits, *sizes})
        gone = [block.gone(0, log.end) for block in alike if not block.born or entered < block.born <= done]
        # Each chunk's backward has its own logits, and a gradient of the weight beside the sum of those so far.
        chunk = done, done + 1, _LOGITS_IN_BACKWARD * max(sizes) // chunks
        return Edit([*gone, chunk], [*gone, chunk], True, [(done, done + 1, weight_gradient_bytes)])

    def largest_factor(self, limit: int) -> float | None:
        """Returns the factor by which the batch could grow before some moment of the step passes the limit."""
        log = self._log
        all_doubled = log.changed(block.grown(block.size) for block in (*self._of_batch, *self._doubtful))
        squares_doubled = log.changed(block.grown(block.size) for block in self._squares)
        moments = compress(zip(log.levels, all_doubled, squares_doubled, strict=True), self._is_replayed)
        factors = (
            _factor_to_fill(room=limit - level, linear=with_all - with_squares, squared=with_squares - level)
            for level, with_all, with_squares in moments
            if with_all > level
        )
        return min(factors, default=None)

    def mixed_precision(self) -> int:
        """Returns a cautious guess at the peak under autocast.

        Most of what the batch makes is halved, and each float32 weight gets a copy of half its size.
        """
        already_small = {block for _, saved, block in self._saved if not saved.is_full_precision}
        changes = [block.grown(-block.size // 3) for block in self._of_batch if block not in already_small]
        cast_bytes = sum(2 * elements for elements, size in self._weights if size == 4 * elements)
        for graph in self._graphs:
            start = self._log.positions[graph.start]
            end = self._log.positions[graph.end]
            # The backward frees the copies as it goes.
            changes += [(start, end, cast_bytes // 2), (start, (start + end) // 2, cast_bytes // 2)]
        return self._peak(changes)

    def gradients_freed(self) -> Edit:
        """Returns the edit by which the old gradients are freed before the forward, instead of after it or never."""
        log = self._log
        # A new gradient that is added to a zeroed one is freed at once. It would stay, in that one's place.
        in_accumulation = {start + offset for start in log.accumulations for offset in range(_ACCUMULATION_EVENTS)}
        new_gradients = [block for block in log.blocks if block.died in in_accumulation]
        added_at: dict[int, deque[int]] = {}
        for block in sorted(new_gradients, key=lambda block: block.died):
            added_at.setdefault(_rounded(block.size), deque()).append(block.died)
        forward_start = log.phases.index(FORWARD) if FORWARD in log.phases else log.end
        changes = []
        for old_gradient in filter(None, map(log.earliest, self._trace.old_gradients)):
            if old_gradient.died < log.end:
                changes.append(old_gradient.gone(forward_start, old_gradient.died))
            elif positions := added_at.get(_rounded(old_gradient.size)):
                changes.append(old_gradient.gone(forward_start, positions.popleft()))
        return Edit(fixed=changes)

    def update_with(self, scratch: Range) -> Edit:
        """Returns the edit by which the update needs `scratch` bytes in place of its present temporary tensors."""
        log = self._log
        gone: list[Change] = []
        tops = []
        for part in range(self._began), range(self._began, log.end):
            in_update = {at for at in part if log.phases[at] == UPDATE}
            if temporary := [block for block in log.blocks if block.born in in_update and block.died < log.end]:
                highest = max(sorted(in_update), key=log.levels.__getitem__)
                # What is freed before the update's highest point, as in clipping, is not the optimizer's.
                gone += [block.gone(0, log.end) for block in temporary if block.died > highest]
                tops.append(highest)
        return Edit([(at, at + 1, scratch.low) for at in tops], [(at, at + 1, scratch.high) for at in tops], fixed=gone)

    def checkpointed(self, calls: Sequence[Call]) -> Edit:
        """Returns the edit that checkpoints these calls. They must be in order, and not contain each other."""
        starts = [call.start.date for call in calls]
        saved_by_call: dict[int, list[_SavedBlock]] = {}
        for item in self._saved:
            index = bisect_right(starts, item.saved.first) - 1
            if index >= 0:
                saved_by_call.setdefault(index, []).append(item)
        edges = [edge for call in self._trace.calls.listed for edge in (call.start, call.end) if edge]
        clock = sorted((edge.date, self._log.positions[edge.mark]) for edge in edges)
        if_freed_early: list[Change] = []
        if_freed_late: list[Change] = []
        inputs_kept_until: dict[Block, int] = {}
        for index, items in saved_by_call.items():
            for early, late in self._checkpoint(calls[index], items, clock, inputs_kept_until):
                if_freed_early.append(early)
                if_freed_late.append(late)
        kept_inputs = [(block.died, until, block.size) for block, until in inputs_kept_until.items()]
        return Edit(if_freed_early + kept_inputs, if_freed_late + kept_inputs, grows_with_batch=True)

    def _checkpoint(
        self, call: Call, items: list[_SavedBlock], clock: list[tuple[int, int]], inputs_kept_until: dict[Block, int]
    ) -> Iterator[tuple[Change, Change]]:
        """Yields the changes from checkpointing one call, and notes how long the checkpoint keeps its inputs.

        Each change comes twice: as if no variable kept a tensor past its last use, and as if all did until the return.
        """
        log = self._log
        end = call.end
        assert end
        saver_dates = [date for _, saved, _ in items for date in (saved.first, saved.last) if date < end.date]
        saver_runs = [log.nodes[date] for date in saver_dates if date in log.nodes]
        if not saver_runs:
            return
        entered = log.positions[call.start.mark]
        returned = log.positions[end.mark]
        # The second forward runs when the backward first needs one of the call's saved tensors.
        recomputed, _ = min(saver_runs)
        _, backward_done = max(saver_runs)
        outputs = {log.block_at(address, end.mark) for address in end.addresses}
        dropped_bytes = 0
        for graph, saved, block in items:
            is_internal = entered < block.born < returned and saved.last < end.date and block not in outputs
            if not is_internal or block.died > log.positions[graph.end]:
                continue
            if saved.is_cast:
                # Autocast keeps its copies of the weights until its block ends.
                early = late = log.positions[graph.start]
            else:
                early = min(_position_after(saved.last, clock), returned)
                late = returned
            dropped_bytes += block.size
            yield block.gone(early, recomputed), block.gone(late, recomputed)
        for address in call.start.addresses:
            if input_block := log.block_at(address, call.start.mark):
                inputs_kept_until[input_block] = max(inputs_kept_until.get(input_block, 0), backward_done)
        # The second forward needs what the first did, and stops at the last operation that saves a tensor.
        stop = min(returned, _position_after(max(saver_dates), clock))
        scratch_bytes = max(log.levels[entered : stop + 1]) - log.levels[entered] - dropped_bytes
        second_forward = (recomputed, recomputed + 1, max(scratch_bytes, 0))
        yield second_forward, second_forward

    def _activations(self) -> set[Block]:
        return {block for _, saved, block in self._saved if not saved.is_cast}

    def _model_blocks(self) -> set[Block | None]:
        """Returns the blocks of the model's tensors, of their casts and of their gradients."""
        blocks: set[Block | None] = {block for _, saved, block in self._saved if saved.is_cast}
        for graph in self._graphs:
            blocks.update(self._log.block_at(address, graph.end) for address in graph.gradients)
        blocks.update(map(self._log.earliest, self._trace.model_addresses))
        return blocks

    def _find_batch_blocks(self) -> tuple[list[Block], list[Block]]:
        """Returns the blocks that grow with the batch, and those with both a weight's and an activation's size."""
        weights_by_size = Counter[int]()
        for elements, size in self._weights:
            # A weight may also be there in half or in single precision.
            weights_by_size.update({_rounded(size), _rounded(2 * elements), _rounded(4 * elements)})
        activation_sizes = {_rounded(block.size) for block in self._activations()}
        model_blocks = self._model_blocks()
        ends = (call.end for call in self._trace.calls.listed if call.end)
        outputs = (self._log.block_at(address, end.mark) for end in ends for address in end.addresses)
        step_sizes = activation_sizes | {_rounded(block.size) for block in outputs if block}
        of_batch = []
        doubtful = []
        # By size, a heap of the positions at which the live doubtful blocks die.
        deaths_by_size: dict[int, list[int]] = {}
        for block in sorted(self._log.blocks, key=lambda block: block.born):
            if block in model_blocks or (block.born and self._log.phases[block.born] not in (DATA, FORWARD, BACKWARD)):
                continue
            size = _rounded(block.size)
            # What is made once and stays, as DDP's buckets are, does not grow with the batch.
            if block.born and block.died == self._log.end and size not in step_sizes:
                continue
            if size not in weights_by_size:
                of_batch.append(block)
            elif size in activation_sizes:
                # Each weight accounts for a few blocks of its size at a time, and the rest are activations.
                deaths = deaths_by_size.setdefault(size, [])
                while deaths and deaths[0] <= block.born:
                    heapq.heappop(deaths)
                if len(deaths) < _MAX_BLOCKS_PER_WEIGHT * weights_by_size[size]:
                    heapq.heappush(deaths, block.died)
                    doubtful.append(block)
                else:
                    of_batch.append(block)
        return of_batch, doubtful

    def _peak(self, changes: Iterable[Change]) -> int:
        return max(compress(self._log.changed(changes), self._is_replayed), default=0)


def is_batch_by_batch(saved: Saved, trace: Trace) -> bool:
    """Returns whether a saved tensor is a square matrix with a row for each sample, as in a contrastive loss.

    Such a loss may take up to four views of each sample.
    """
    batch = trace.calls.batch.size or 0
    return not saved.is_cast and batch > 1 and saved.square in range(batch, 4 * batch + 1, batch)


def _position_after(date: int, clock: list[tuple[int, int]]) -> int:
    """Returns the position at which a module was next entered or left after the node with this date was made.

    `clock` has the date and the position of each such moment, in order.
    """
    index = min(bisect_left(clock, (date + 1,)), len(clock) - 1)
    _, position = clock[index]
    return position


def _factor_to_fill(room: int, linear: int, squared: int) -> float:
    """Solves `linear * (x - 1) + squared * (x * x - 1) == room`."""
    total = max(room + linear + squared, 0)
    denominator = linear + math.sqrt(linear**2 + 4 * squared * total)
    return 2 * total / (denominator or 1)


def _rounded(size: int) -> int:
    return math.ceil(size / _ROUNDING_BYTES) * _ROUNDING_BYTES
