"""Each backward walks through more past steps."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from gradwatch.graphs import graph_holders
from gradwatch.heap.places import Trail
from gradwatch.heap.search import Search
from gradwatch.pictures import Graph
from gradwatch.read import frames, graph
from gradwatch.read.tensors import Node
from gradwatch.records import UNNAMED, Finding, Kind, Site
from gradwatch.rules.base import Backward, Rule, Step
from gradwatch.support.wording import agree, carrier, count, detaching, names

KIND = Kind(
    "graph_growth",
    family="leak",
    check="graphs",
    summary="Each backward walks through more past steps",
    meaning=(
        "A tensor is carried from step to step with its history, so each step's graph contains all the earlier ones. "
        "Usually `retain_graph=True` was added to silence the error that this first caused."
    ),
    harm="Every step is slower than the last, memory grows, and gradients include terms from old batches.",
    before="output, state = model(batch, state)\nloss(output).backward(retain_graph=True)",
    after="output, state = model(batch, state.detach())\nloss(output).backward()",
    false_alarms="Stepping the optimizer on purpose inside a long window of backpropagation through time.",
)

# A backward must reach this many earlier steps, so that a shorter window of backpropagation through time passes.
# It is fewer than make a `graph_leak`, which this would otherwise be taken for.
_STEPS_TO_CONFIRM = 24
_RISES_TO_CONFIRM = 3
_WALKS_TO_RESOLVE = 8
_MAX_VARIABLES_TAGGED = 64
_MAX_NODES_PER_VARIABLE = 500
_MAX_ATTEMPTS_TO_NAME = 3
_tag_numbers = itertools.count()


class _BackwardReach:
    """Decides whether backwards keep reaching the same old step, through ever more steps."""

    def __init__(self) -> None:
        self.growing = False
        self.rises = 0
        self.oldest: int | None = None
        self._steps = 0
        self._walks_without_rise = 0

    @property
    def suspicious(self) -> bool:
        return self._walks_without_rise <= 2

    def add(self, earlier_steps: Collection[int], complete: bool) -> None:
        """Takes in the earlier steps that one step's walks reached, and whether those walks were complete."""
        if not complete and (self.growing or len(earlier_steps) > 1):
            if self.rises >= _RISES_TO_CONFIRM:
                self.growing = True
            return
        oldest = min(earlier_steps, default=None)
        rose = oldest == self.oldest and len(earlier_steps) > self._steps
        # With two optimizers, every other step may be innocent.
        if earlier_steps or self._walks_without_rise:
            self.rises = self.rises + 1 if rose else 0
            self.oldest = oldest
            self._steps = len(earlier_steps)
        self._walks_without_rise = 0 if rose else self._walks_without_rise + 1
        if rose and self.rises >= _RISES_TO_CONFIRM and self._steps >= _STEPS_TO_CONFIRM:
            self.growing = True
        elif self._walks_without_rise >= _WALKS_TO_RESOLVE:
            self.growing = False


class _TaggedVariable(NamedTuple):
    path: str
    site: Site | None
    feeds_itself: bool
    in_place: bool
    # Its history leads to no parameter, so it is itself what is trained, as in `w = w - rate * w.grad`.
    is_trained: bool = False


class GraphGrowth(Rule):
    """Tags the nodes that variables hold as a step opens. The tags that its backward meets name the carriers."""

    kind = KIND
    hears_every_walk = True

    def start(self) -> None:
        self.needs = [self.run.walks]
        self._reach = _BackwardReach()
        self._wants_walk = False
        self._wants_tags = False
        self._tag: str | None = None
        self._tagged_in_graph: list[_TaggedVariable] = []
        self._picture: Graph | None = None
        self._carriers: list[str] = []
        self._nodes = 0
        self._attempts = 0

    def step_opened(self, step: Step, changed: bool) -> None:
        if not self._wants_tags:
            return
        self._wants_tags = False
        self._tag = f"gradwatch.carrier.{next(_tag_numbers)}"
        with self.run.search.search() as search:
            if not any(graph_holders.graph_tensors(search)):
                self.run.search.widen(search)
            for place in graph_holders.graph_places(search)[:_MAX_VARIABLES_TAGGED]:
                for node, trail in place.graph_tensors[-8:]:
                    node.metadata.setdefault(self._tag, self._describe(search, trail, node))

    def _describe(self, search: Search, trail: Trail, node: Node) -> _TaggedVariable:
        line = self.run.search.statement(search, trail)
        path = search.path(trail)
        if line is None:
            return _TaggedVariable(path, None, feeds_itself=False, in_place=False)
        if len(line.target) == 1 and line.target[0] in search.aliases.get(id(trail.value), ()):
            path = line.target[0]
        feeds_itself = line.effect in ("accumulates", "stores")
        is_trained = feeds_itself and _leads_to_no_parameter(node)
        return _TaggedVariable(path, line.site(), feeds_itself, line.effect == "stores", is_trained)

    def graph_walked(self, step: Step, backward: Backward) -> None:
        walk = backward.walk
        self._nodes = len(walk.nodes)
        if self._tag:
            self._tagged_in_graph += filter(None, (node.metadata.get(self._tag) for node in walk.nodes))
            self._picture = self.draw(step, "the loss", backward.nodes)
        self.join(step)

    def step_closed(self, step: Step) -> None:
        reach = self._reach
        walked = self.run.walks.totals(step)
        if walked:
            was_growing = reach.growing
            reach.add(walked.earlier_steps, walked.complete)
            if reach.growing and self._tag:
                self._name_carriers(step)
            elif was_growing and not reach.growing:
                self._carriers = []
                self._attempts = 0
                self.report({})
            self.run.retained.note_growth(reach.growing, self._carriers)
            self._tag = None
            self._tagged_in_graph = []
            self._wants_tags = reach.growing and not self._carriers and self._attempts < _MAX_ATTEMPTS_TO_NAME
            # Steps that were not walked leave no marks beneath a carried state, so suspicion needs every step.
            suspicious = not reach.growing and len(walked.earlier_steps) > 1 and (reach.suspicious or step.sampled)
            self._wants_walk = self._wants_tags or suspicious
        if self._wants_walk:
            self.listen()

    def _name_carriers(self, step: Step) -> None:
        self._attempts += 1
        closed = self.run.graphs.round - 1
        # Of a chain of variables, the one nearest the old graph is where the history enters.
        chosen = [variable for variable in self._tagged_in_graph if variable.feeds_itself] or self._tagged_in_graph[:1]
        carriers = list(dict.fromkeys(variable.path for variable in chosen))
        self._carriers = carriers
        first = chosen[0] if chosen else None
        site = (first.site if first else None) or frames.site_at(step.backward_position)
        earlier_steps = closed - (self._reach.oldest or closed)
        finding = _finding(carriers, earlier_steps, self._nodes, first, site)
        if picture := self._picture:
            steps = max(picture.steps, earlier_steps + 1)
            picture = replace(picture, steps=steps, carrier=finding.subject if first else None)
            finding = replace(finding, graph=picture)
        self.report({carriers[0] if chosen else UNNAMED: finding})


def _leads_to_no_parameter(node: Node) -> bool:
    leaves = graph.walk([node], _MAX_NODES_PER_VARIABLE).leaves()
    return not any(issubclass(type(leaf), nn.Parameter) for leaf in leaves)


def _finding(
    carriers: Sequence[str], steps: int, nodes: int, first: _TaggedVariable | None, site: Site | None
) -> Finding:
    walks = f"each backward walks through all {count(steps, 'earlier step')}"
    if first is None:
        subject = "unknown carrier"
        message = walks
        fix = "detach the tensor that is carried from step to step"
    else:
        carriers = list(dict.fromkeys(map(carrier, carriers)))
        subject = carriers[0]
        message = f"{names(carriers)} {agree(carriers, 'carries its', 'carry their')} history along, so {walks}"
        fix = f"cut the history between steps: {detaching(first.path)}"
        if first.is_trained and first.path == subject:
            fix += ".requires_grad_()"
        if first.in_place:
            fix = f"write into a fresh tensor each step, or call {subject}.detach_() between steps"
    if not (first and first.is_trained):
        fix += "; retain_graph=True is then not needed"
    notes = [f"the graph has {count(nodes, 'node')} now, and each step is slower than the last"]
    return KIND.finding("warning", subject, message, fix=fix, site=site, notes=notes)
