"""Notices backwards that reach ever further into the past, and finds the tensor that takes them there."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from gradwatch.core.findings import UNNAMED
from gradwatch.monitors.context import Context
from gradwatch.probes import frames
from gradwatch.probes.graph import Walk
from gradwatch.records import Site
from gradwatch.rules.leaks import graph_growth
from gradwatch.tracking import graph_holders
from gradwatch.tracking.search import Searcher
from gradwatch.tracking.step import Lane

_SCOPE = "graph growth"
_MOST_CANDIDATES = 64
_tag_numbers = itertools.count()


class _Candidate(NamedTuple):
    path: str
    site: Site | None
    feeds_itself: bool
    in_place: bool


class GraphGrowth:
    """When a step opens, the nodes that variables hold are tagged. Those that its backward meets are the carriers."""

    def __init__(self, context: Context, searcher: Searcher) -> None:
        self.growing = False
        self.wants_walk = False
        self.wants_tags = False
        self.carriers: list[str] = []
        self._context = context
        self._searcher = searcher
        self._reach = graph_growth.Reach()
        self._tag: str | None = None
        self._met: list[_Candidate] = []
        self._nodes = 0
        self._attempts = 0

    def tag_candidates(self) -> None:
        self.wants_tags, self._tag = False, f"gradwatch.carrier.{next(_tag_numbers)}"
        with self._searcher.search() as search:
            if not any(graph_holders.graph_tensors(search)):
                self._searcher.widen(search)
            for place in graph_holders.graph_places(search)[:_MOST_CANDIDATES]:
                for node, trail in place.graph_tensors[-8:]:
                    line = self._searcher.statement(search, trail)
                    path = search.path(trail)
                    if line and len(line.target) == 1 and line.target[0] in search.aliases.get(id(trail.value), ()):
                        path = line.target[0]
                    feeds = line is not None and line.effect in ("accumulates", "stores")
                    found = _Candidate(
                        path, line.site() if line else None, feeds, line is not None and line.effect == "stores"
                    )
                    node.metadata.setdefault(self._tag, found)

    def after_walk(self, walk: Walk) -> None:
        self._nodes = len(walk.nodes)
        if self._tag:
            self._met += filter(None, (node.metadata.get(self._tag) for node in walk.nodes))

    def after_walked_step(self, lane: Lane, this_round: int) -> None:
        reach, walked = self._reach, lane.walked
        assert walked
        reach.add(walked.earlier_steps, walked.complete)
        if reach.growing and self._tag:
            self._report(lane, this_round - (reach.oldest or this_round))
        elif self.growing and not reach.growing:
            self.carriers, self._attempts = [], 0
            self._context.report(_SCOPE, {})
        self.growing, self._tag, self._met = reach.growing, None, []
        self.wants_tags = reach.growing and not self.carriers and self._attempts < 3
        # Steps that were not walked leave no marks beneath a carried state, so suspicion needs every step.
        self.wants_walk = self.wants_tags or (not reach.growing and len(walked.earlier_steps) > 1 and reach.suspicious)

    def _report(self, lane: Lane, steps: int) -> None:
        self._attempts += 1
        # Of a chain of variables, the one nearest the old graph is where the history enters.
        chosen = [candidate for candidate in self._met if candidate.feeds_itself] or self._met[:1]
        self.carriers = list(dict.fromkeys(candidate.path for candidate in chosen))
        site = (chosen[0].site if chosen else None) or frames.site_at(lane.backward_position)
        finding = graph_growth.check(self.carriers, steps, self._nodes, bool(chosen) and chosen[0].in_place, site)
        self._context.report(_SCOPE, {self.carriers[0] if chosen else UNNAMED: finding})
