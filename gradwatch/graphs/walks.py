"""Walks the graph of a backward, and keeps what the walks of one step have seen."""

import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from math import inf

from gradwatch.events.details import Backward
from gradwatch.events.listener import Listener
from gradwatch.events.step import Step
from gradwatch.events.subscriptions import Signal, Subscriptions
from gradwatch.graphs.counter import Graphs
from gradwatch.read import gc_pause, graph, node_ages
from gradwatch.read.graph import Walk
from gradwatch.support.guard import Guard
from gradwatch.support.pacing import Budget

# Later backwards of a step are taken to be like these.
WALKS_PER_STEP = 4
# A few forwards before one backward are the parts of one batch, and no rollout.
SHORT_ROLLOUT = 4
# Walks that were only asked for leave this much of the budget, in seconds, to the searches that name a holder.
_SECONDS_FOR_SEARCHES = 1.0
# While every step is walked for a holder, one round in this many is not, to see whether that is still needed.
_ROUNDS_BETWEEN_TRIALS = 64
# A generator's graph may wait for several of its critic's steps. Older nodes, such as those of data, are not a step's.
_RECENT_STEPS = 16


@dataclass
class WalkTotals:
    round: int = 0
    walks: int = 0
    complete: bool = True
    # The nodes of the last walk, or None if it was cut short.
    nodes: int | None = None
    # The same without AccumulateGrad, as autograd's counter counts them.
    operations: int = 0
    leaf_ids: set[int] = field(default_factory=set)
    earlier_steps: set[int] = field(default_factory=set)
    # What the last graph of a sampled step has saved. The bytes are by device.
    saved_tensors: int | None = None
    saved_bytes: Counter[str] = field(default_factory=Counter)

    def note_saved(self, tensors: int | None, bytes_by_device: Counter[str]) -> None:
        self.saved_tensors = tensors
        self.saved_bytes = bytes_by_device


class _Thread(threading.local):
    totals = WalkTotals()
    most_walks = WALKS_PER_STEP


class Walks(Listener):
    name = "walk"

    def __init__(self, subscriptions: Subscriptions, guard: Guard, graphs: Graphs, budget: Budget) -> None:
        super().__init__(subscriptions)
        # The first tells of every walk, and the second only those that hear the step.
        self.on_any_walk = Signal[[Backward]](subscriptions)
        self.on_walk = Signal[[Backward]](subscriptions)
        self.last_sample = WalkTotals()
        # The most forward batches that one backward has been seen to use.
        self.longest_rollout = 0
        self._guard = guard
        self._graph_limits = subscriptions.listen_for_graphs
        self._graphs = graphs
        self._budget = budget
        self._thread = _Thread()
        self._last_walked_round = 0
        self._retained_at_last_walk = 0
        self._rises_unwalked = False

    def totals(self, step: Step) -> WalkTotals | None:
        """Returns what this step's walks have seen, or None if it has had none."""
        totals = self._thread.totals
        return totals if totals.walks and totals.round == step.round else None

    def leaf_ids(self, step: Step) -> Set[int]:
        totals = self.totals(step)
        return totals.leaf_ids if totals else frozenset()

    def allow(self, walks: int) -> None:
        """Sets how many backwards of a step are walked on this thread."""
        self._thread.most_walks = walks

    def before_backward(self, step: Step, backward: Backward) -> None:
        self.walk(step, backward)

    def walk(self, step: Step, backward: Backward) -> None:
        """Walks this backward, unless that has been done, or the step or the run has had enough walks."""
        totals = self.totals(step) or WalkTotals(step.round)
        if backward.is_walked or totals.walks >= self._thread.most_walks or not backward.nodes:
            return
        if step.sampled:
            self._walk(step, backward, totals)
        elif self._budget.has_left(reserve=_SECONDS_FOR_SEARCHES):
            with self._budget.charging():
                self._walk(step, backward, totals)

    def step_closed(self, step: Step) -> None:
        """Asks for every step while only walked ones add to the count, as with a holder inside the model."""
        graphs, totals = self._graphs, self.totals(step)
        if totals and step.sampled:
            self.last_sample = totals
        # A step's graph is first counted as the next one closes.
        has_risen = graphs.retained > graphs.retained_before
        follows_walk = self._last_walked_round == step.round - 1
        if follows_walk:
            is_suspect = has_risen
        else:
            self._rises_unwalked = has_risen
            is_suspect = totals is not None and graphs.retained > self._retained_at_last_walk
        if totals:
            self._last_walked_round = step.round
            self._retained_at_last_walk = graphs.retained
        # A holder inside the model keeps only the marks of walked steps, so the next sample may be long in coming.
        self._graph_limits(self, -inf, graphs.retained + 1 if totals else inf)
        if is_suspect and not self._rises_unwalked:
            self.listen(after=1 if step.round % _ROUNDS_BETWEEN_TRIALS == 0 and follows_walk else 0)

    def _walk(self, step: Step, backward: Backward, totals: WalkTotals) -> None:
        with gc_pause.paused():
            walk = backward.walk
            self._thread.totals = totals
            self._add(totals, walk)
            self._follow_marks(step, backward, totals)
            if not walk.complete:
                limit = f"the limit is {graph.MOST_NODES:,} nodes"
                self._guard.say_once(
                    "long graph",
                    f"a graph is too long to walk whole, so its nodes and saved bytes are not counted ({limit})",
                )
            self.join(step)
            self.on_any_walk.tell_everyone(step, backward)
            self.on_walk.tell_audience(step, backward)

    def _add(self, totals: WalkTotals, walk: Walk) -> None:
        totals.walks += 1
        totals.complete &= walk.complete
        totals.nodes = len(walk.nodes) if walk.complete else None
        totals.operations = len(walk.nodes) - len(walk.accumulators)
        totals.leaf_ids.update(map(id, walk.leaves()))

    def _follow_marks(self, step: Step, backward: Backward, totals: WalkTotals) -> None:
        graphs, walk = self._graphs, backward.walk
        own = graphs.mark(step, backward.nodes)
        marks = [node.metadata.get(graphs.marks.key) for node in walk.nodes]
        reached = set(filter(None, marks))
        totals.earlier_steps.update(mark.step for mark in reached if mark.step < graphs.round)
        self._date_old_nodes(step, walk, totals)
        batches = [mark for mark in reached if not mark.used and not mark.freed and mark is not own]
        if len(batches) > 1:
            self.longest_rollout = max(self.longest_rollout, len(batches) + SHORT_ROLLOUT)
        for mark in reached:
            mark.used = True
        if totals.walks == 1 and own.weight:
            graphs.note_backward_line(step, goes_through_outputs=own in marks[len(backward.nodes) :])
        # A tensor from the middle of the model keeps only the nodes beneath it.
        starts = step.nodes.starts
        is_dated = len(starts) > _RECENT_STEPS and not step.nodes.on_other_threads
        oldest = starts[-_RECENT_STEPS] if is_dated else 0
        graphs.mark(step, [node for node, _ in walk.leaf_edges if node._sequence_nr() >= oldest])

    def _date_old_nodes(self, step: Step, walk: Walk, totals: WalkTotals) -> None:
        """Adds the earlier steps that left no mark. A chain such as `w = w - rate * gradient` passes through none."""
        built = (node_ages.node_counter() or inf) - step.nodes.starts[-1]
        if totals.operations <= built or step.nodes.on_other_threads:
            return
        starts = list(step.nodes.starts)
        for node in node_ages.operations(walk):
            age = len(starts) - bisect_right(starts, node._sequence_nr())
            past = self._graphs.round - age
            if 0 < age < len(starts) and past not in totals.earlier_steps:
                totals.earlier_steps.add(past)
                self._graphs.marks.date(node, past)
