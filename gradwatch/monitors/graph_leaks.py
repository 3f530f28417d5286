"""Decides when retained graphs are a leak, and names what holds them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from torch import Tensor

from gradwatch.core.findings import UNNAMED
from gradwatch.monitors.context import Context
from gradwatch.monitors.graph_growth import GraphGrowth
from gradwatch.probes import frames, graph
from gradwatch.probes.holders import heap, source
from gradwatch.probes.holders.search import Search
from gradwatch.probes.holders.source import Statement
from gradwatch.probes.tensors import Node, Tally, storage_keys
from gradwatch.records import Finding, Holding, Site
from gradwatch.rules.leaks import graph_leak
from gradwatch.rules.leaks.graph_leak import Leak
from gradwatch.tracking import graph_holders
from gradwatch.tracking.graph_holders import GraphHolder
from gradwatch.tracking.graphs import HEALTHY_GRAPHS, Graphs
from gradwatch.tracking.models import Subjects
from gradwatch.tracking.search import Searcher
from gradwatch.tracking.step import Lane

_SCOPE = "graph leak"
# A total that is reset each epoch is the same leak when it fills again.
_CALM_STEPS = 16
_FEWEST_MARKS = 3


class GraphLeaks:
    def __init__(
        self, context: Context, subjects: Subjects, graphs: Graphs, growth: GraphGrowth, searcher: Searcher
    ) -> None:
        self.active = False
        self._context = context
        self._subjects = subjects
        self._graphs = graphs
        self._growth = growth
        self._searcher = searcher
        self._searched_at = 0
        # A thread sees only its own variables. Those that have searched at this count, and the one that found a holder.
        self._searched_on: set[int | None] = set()
        self._finder: threading.Thread | None = None
        self._calm = 0
        self._batch_bytes = 0
        self._findings: dict[str, Finding] = {}
        self._holdings: list[Holding] = []
        self._context_cycle: tuple[str, str, Site | None] | None = None

    def after_walk(self, nodes: Sequence[Node]) -> None:
        """A ctx that holds its own output can be reached from no variable, only from a graph in use."""
        if self._graphs.retained > HEALTHY_GRAPHS and not self._context_cycle:
            for function, attribute in graph.self_references(nodes):
                found = source.statements(source.user_files((), [function]))
                stores = [each for each in found if each.target[-1:] == (attribute,) and each.effect != "calls"]
                self._context_cycle = function.__name__, attribute, stores[0].site() if stores else None
                return

    def after_validation_batch(self, lane: Lane, output: list[Tensor]) -> None:
        retained = self._graphs.retained
        if lane.batches == graph_leak.FEWEST_BATCHES + 2 and retained >= graph_leak.FEWEST_BATCHES:
            tally = Tally(storage_keys(self._subjects.parameters().values()))
            for tensor in graph.saved_tensors(graph.walk(graph.root_nodes(output)).nodes):
                tally.add(tensor)
            self._batch_bytes = tally.bytes.total()
        large = retained >= graph_leak.FEWEST_BATCHES and retained * self._batch_bytes >= graph_leak.LARGE_BYTES
        if (large or retained >= graph_leak.VALIDATION_BATCHES) and self._is_due(lane):
            self._diagnose(lane)

    def after_step(self, lane: Lane) -> None:
        retained = self._graphs.retained
        if retained >= max(graph_leak.STEPS, 2 * self._graphs.longest_rollout) and self._is_due(lane):
            self._diagnose(lane)
        elif self.active:
            self._calm = self._calm + 1 if retained <= max(HEALTHY_GRAPHS, self._searched_at // 64) + 1 else 0
            if self._calm >= _CALM_STEPS:
                self.active, self._searched_at, self._calm, self._finder = False, 0, 0, None
                self._context.report(_SCOPE, {})

    @property
    def calming(self) -> bool:
        """The graphs have gone, and the finding resolves if they stay away."""
        return self._calm > 0

    def holdings(self) -> list[Holding]:
        """As last measured, and scaled to the graphs that are alive now."""
        scale = self._graphs.retained / self._searched_at if self.active else 0
        return [_scaled(holding, scale) for holding in self._holdings if scale]

    def retained(self) -> tuple[int, Counter[str]]:
        """Tensors and bytes by device. A graph that no known variable holds is sized like the last walked one."""
        if holdings := self.holdings():
            total = sum((Counter(dict(holding.bytes_by_device)) for holding in holdings), Counter[str]())
            return sum(holding.tensors for holding in holdings), total
        graphs, walked = self._graphs, self._graphs.last_walked
        marks = [mark for mark in graphs.marks.some(64) if mark.step < graphs.round - 1 or mark.validation]
        whole = round(graphs.retained * sum(not mark.freed for mark in marks) / len(marks)) if marks else 0
        sizes = Counter({device: amount * whole for device, amount in walked.saved_bytes.items()})
        return (walked.saved_tensors or 0) * whole, sizes

    def largest(self, search: Search) -> list[Holding]:
        """Every holder of an old graph, for a post-mortem."""
        holders, _ = graph_holders.find(search, self._graphs.marks.key, 1)
        return [leak.holding for leak in self._leaks(search, holders, None)]

    def _is_due(self, lane: Lane) -> bool:
        doubled = self._graphs.retained >= 2 * self._searched_at
        if self._finder and self._finder.is_alive():
            return doubled and lane.thread is self._finder
        return doubled or (lane.thread.ident not in self._searched_on and self._searcher.affordable())

    def _diagnose(self, lane: Lane) -> None:
        graphs = self._graphs
        self.active, self._calm = True, 0
        if graphs.retained >= 2 * self._searched_at:
            self._searched_on.clear()
        self._searched_on.add(lane.thread.ident)
        scale = graphs.retained / self._searched_at if self._searched_at else 1
        known = [_scaled(holding, scale) for holding in self._holdings]
        if self._findings and not self._searcher.affordable():
            self._holdings = known
        else:
            findings = self._search(lane)
            if known and not graphs.marks.is_exact:
                # Marks are now too far apart to show a holder, or its end, but the count has doubled again.
                paths = {holding.path for holding in known}
                self._holdings = known + [holding for holding in self._holdings if holding.path not in paths]
                findings = {cause: found for cause, found in (findings | self._findings).items() if cause != UNNAMED}
            self._findings, self._finder = findings, lane.thread if self._holdings else None
        self._searched_at = graphs.retained
        self._context.report(_SCOPE, self._findings)

    def _search(self, lane: Lane) -> dict[str, Finding]:
        graphs = self._graphs
        here = frames.site_at(lane.backward_position) if not lane.batch_mark else frames.user_site()
        fewest = max(_FEWEST_MARKS, min(graphs.retained, graph_leak.STEPS) // 4)
        with self._searcher.search() as search:
            holders, finished = graph_holders.find(search, graphs.marks.key, fewest)
            if not holders and finished and not self._context_cycle:
                self._searcher.widen(search)
                holders, finished = graph_holders.find(search, graphs.marks.key, fewest)
            leaks = self._leaks(search, holders, here)
            cut_short, any_holder = not (finished and search.complete), bool(holders)
            del holders
        self._holdings = [leak.holding for leak in leaks]
        findings = {leak.holding.path: graph_leak.check(leak) for leak in leaks}
        if self._context_cycle:
            function, attribute, site = self._context_cycle
            findings[function] = graph_leak.check_context(function, attribute, graphs.retained, site or here)
        if findings or any_holder or self._growth.growing:
            return findings
        if line := source.collecting(frames.stack()):
            validation = lane.batch_mark is not None and lane.batch_mark.validation
            variable = ".".join(line.target) or None
            finding = graph_leak.check_comprehension(variable, graphs.retained, validation, cut_short, line.site())
            return {variable or "comprehension": finding}
        if cut_short and UNNAMED not in self._findings and self._findings:
            return self._findings
        if cut_short or graphs.retained >= graph_leak.STEPS_WITHOUT_HOLDER:
            return {UNNAMED: graph_leak.check_unnamed(graphs.retained, cut_short, here)}
        return {}

    def _leaks(self, search: Search, holders: list[GraphHolder], here: Site | None) -> list[Leak]:
        """One for each line that adds to holders."""
        holders = holders[:32]
        lines = [None if _is_gradient(each) else self._searcher.statement(search, each.trail) for each in holders]
        adders = [each for each, line in zip(holders, lines, strict=True) if _adds(each, line)]
        groups: dict[object, list[tuple[GraphHolder, Statement | None]]] = {}
        for holder, line in zip(holders, lines, strict=True):
            if holder.example is None and not _adds(holder, line):
                # `mean = total / count` holds the same graphs as `total`, and is not the cause.
                upstream = [each for each in adders or holders if each is not holder and each.roots != holder.roots]
                if self._growth.growing or any(not each.roots.isdisjoint(holder.nodes) for each in upstream):
                    continue
            if search.path(holder.trail) not in self._growth.carriers:
                cause = "gradient" if _is_gradient(holder) else line or search.path(holder.trail)
                groups.setdefault(cause, []).append((holder, line))
        return [self._leak(search, [holder for holder, _ in group], group[0][1], here) for group in groups.values()]

    def _leak(self, search: Search, holders: list[GraphHolder], line: Statement | None, here: Site | None) -> Leak:
        holders = sorted(holders, key=lambda holder: search.path(holder.trail))
        first, subjects = holders[0], self._subjects
        graphs = first.graphs(self._graphs.retained)
        walked = max(sum(mark.weight for mark in first.marks), 1)
        live = storage_keys([*subjects.parameters().values(), *subjects.buffers().values()])
        tensors, sizes, dead = first.size(subjects.parameter_ids, live)
        holding = Holding(
            search.path(first.trail),
            graphs,
            round(tensors * graphs / walked),
            tuple((device, round(amount * graphs / walked)) for device, amount in sorted(sizes.items())),
            sizes.total() / walked,
            heap.definition(first.trail.value) or (line.site() if line else here),
        )
        form: Literal["sum", "container", "gradient"] = "container" if first.example else "sum"
        added = line.uses.difference(line.target) if line else frozenset()
        deeper = first.example is not None and len(first.example.steps()) > len(first.trail.steps()) + 1
        return Leak(
            holding,
            tuple(dict.fromkeys(search.path(holder.trail) for holder in holders)),
            "gradient" if _is_gradient(first) else form,
            validation=2 * sum(mark.weight for mark in first.marks if mark.validation) > walked,
            nodes_per_graph=len(first.nodes) / walked,
            dead_parameters=dead,
            example=search.path(first.example) if first.example and deeper else None,
            inner_variable=first.trail.inner_variable(),
            cap=first.cap,
            added=next(iter(added)) if len(added) == 1 else None,
            sized=graph.READS_SAVED,
        )


def _is_gradient(holder: GraphHolder) -> bool:
    return holder.trail.via == "attribute" and holder.trail.key == "grad"


def _adds(holder: GraphHolder, line: Statement | None) -> bool:
    return _is_gradient(holder) or (line is not None and line.effect in ("adds", "accumulates", "stores"))


def _scaled(holding: Holding, scale: float) -> Holding:
    sizes = tuple((device, round(amount * scale)) for device, amount in holding.bytes_by_device)
    graphs, tensors = round(holding.graphs * scale), round(holding.tensors * scale)
    return replace(holding, graphs=graphs, tensors=tensors, bytes_by_device=sizes)
