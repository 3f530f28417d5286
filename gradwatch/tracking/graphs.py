"""Marks each step's graph so that those still alive can be counted, and walks it on sampled steps."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gradwatch.probes import graph
from gradwatch.probes.graph import Walk
from gradwatch.probes.marks import Mark, Marks, graph_outputs
from gradwatch.probes.tensors import Node, Tally, node_of, storage_keys
from gradwatch.tracking.step import Lane, Walked

# A graph made in training mode may be waiting for its backward. It gets this many steps.
_GRACE_STEPS = 32
_SHORT_RUN = 4
# Of those before one backward.
_FORWARDS_MARKED = 1024
# Healthy loops keep the last loss, and perhaps the best.
HEALTHY_GRAPHS = 2
_PROBE_EVERY = 64


class Graphs:
    """A round is a step; or a backward, for as long as no optimizer is known."""

    def __init__(self, reads_saved: bool) -> None:
        self.marks = Marks()
        self.round = 1
        self.retained = 0
        self.wants_walk = False
        self.last_walked = Walked()
        self._reads_saved = reads_saved
        # The most forward batches that one backward has been seen to use.
        self.longest_rollout = 0
        self._waiting: deque[weakref.ref[Mark]] = deque(maxlen=4 * _FORWARDS_MARKED)
        self._last_was_walked = False
        self._rose = {True: False, False: False}

    def after_forward(self, lane: Lane, module: nn.Module, output: Any) -> list[Tensor]:
        """Returns the output's tensors if they begin another validation batch."""
        tensors = graph_outputs(output)
        if not tensors:
            return tensors
        key, training = id(module), module.training
        begins = not lane.batches or key == lane.first_module
        # A frozen part in eval mode, between a training forward and its backward, is no validation.
        validation = not training and (not lane.training_modules or key in lane.training_modules)
        if validation and lane.training_modules:
            lane.training_modules, lane.batches, lane.forwards, begins = set(), 0, 0, True
        if training:
            lane.training_modules.add(key)
        if begins:
            lane.first_module = key
            lane.batches += 1
            if lane.batches > 1:
                self._begin_batch(lane, validation)
        mark = lane.batch_mark or lane.mark or self._step_mark(lane)
        new_validation_batch = begins and validation and lane.batch_mark is not None
        lane.forwards += 1
        if mark.weight and (new_validation_batch or lane.forwards <= _FORWARDS_MARKED):
            for tensor in tensors:
                self.marks.put(node_of(tensor), mark)
        return tensors if new_validation_batch else []

    def before_backward(self, lane: Lane, roots: Sequence[Any], keeps_graph: bool) -> list[Node]:
        nodes = graph.root_nodes(roots)
        mark = lane.mark or self._step_mark(lane)
        mark.freed = not keeps_graph
        for node in nodes:
            self.marks.put(node, mark)
        return nodes

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def must_walk(self, lane: Lane) -> bool:
        """Only a walk shows whether this backward uses the batches that have piled up."""
        return self.wants_walk or lane.batch_mark is not None or any(reference() for reference in self._waiting)

    def walk(self, lane: Lane, roots: list[Node], parameters: Sequence[Any] | None) -> Walk:
        """With `parameters`, whose memory is left out, it also sizes what the graph has saved."""
        walk = graph.walk(roots)
        seen = lane.walked = lane.walked or Walked()
        seen.walks += 1
        seen.complete &= walk.complete
        seen.nodes = len(walk.nodes) if walk.complete else None
        seen.operations = len(walk.nodes) - len(walk.accumulators)
        seen.leaf_ids.update(map(id, walk.leaves()))
        reached = walk.marks(self.marks.key)
        seen.earlier_steps.update(mark.step for mark in reached if mark.step < self.round)
        if len(reached) > 1:
            fresh = [mark for mark in reached if not mark.used and mark is not lane.mark and not mark.freed]
            self.longest_rollout = max(self.longest_rollout, len(fresh) + _SHORT_RUN if len(fresh) > 1 else 0)
        for mark in reached:
            mark.used = True
        # A tensor from the middle of the model keeps only the nodes beneath it.
        mark = lane.mark or self._step_mark(lane)
        for node, _ in walk.leaf_edges:
            self.marks.put(node, mark)
        if parameters is not None and self._reads_saved and walk.complete:
            tally = Tally(storage_keys(parameters))
            for tensor in graph.saved_tensors(walk.nodes):
                tally.add(tensor)
            seen.saved_tensors, seen.saved_bytes = tally.tensors, tally.bytes
        return walk

    def end_batches(self, lane: Lane) -> None:
        lane.batches, lane.forwards, lane.batch_mark = 0, 0, None
        lane.training_modules.clear()

    def close_round(self, lane: Lane) -> None:
        while self._waiting:
            mark = self._waiting[0]()
            if mark and not mark.used:
                if mark.step > self.round - _GRACE_STEPS:
                    break
                self.marks.retire(mark)
            self._waiting.popleft()
        count = self.marks.count()
        self._rose[self._last_was_walked] = count > self.retained
        # Where only walked steps stay marked, the holder is in the middle of the model, and every step must be walked.
        deep = count > HEALTHY_GRAPHS and self._rose[True] and not self._rose[False]
        self.wants_walk = deep and bool(self.round % _PROBE_EVERY)
        self.retained, self._last_was_walked = count, lane.walked is not None
        if lane.walked and lane.sampled:
            self.last_walked = lane.walked
        if lane.mark:
            self.marks.retire(lane.mark)
        lane.mark = None
        if lane.batches:
            self.end_batches(lane)
        self.round += 1

    def _step_mark(self, lane: Lane) -> Mark:
        lane.mark = self.marks.new(self.round)
        return lane.mark

    def _begin_batch(self, lane: Lane, validation: bool) -> None:
        previous, lane.batch_mark = lane.batch_mark, None
        if previous and previous.validation:
            self.marks.retire(previous)
            del previous  # the count is of marks that only graphs keep
            self.retained = self.marks.count()
        unmarked = not validation and lane.forwards >= _FORWARDS_MARKED
        if lane.batches > max(2 * self.longest_rollout, 1 if validation else _SHORT_RUN) and not unmarked:
            lane.batch_mark = self.marks.new(self.round, validation)
            if not validation:
                self._waiting.append(weakref.ref(lane.batch_mark))
