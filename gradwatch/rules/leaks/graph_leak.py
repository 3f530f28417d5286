"""Graphs of past steps or validation batches stay alive."""

import gc
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gradwatch.graphs import cycles, graph_holders
from gradwatch.graphs.counter import HEALTHY_GRAPHS, Graphs
from gradwatch.graphs.rise import Rise
from gradwatch.read import frames, graph, source
from gradwatch.read.graph import Mark
from gradwatch.read.tensors import Node, Tally, storage_keys
from gradwatch.records import UNNAMED, Finding, Holding, Kind, Site
from gradwatch.rules.base import Backward, Rule, Step
from gradwatch.rules.leaks import graph_findings
from gradwatch.rules.leaks.graph_findings import LARGE_BYTES
from gradwatch.support.pacing import Backoff
from gradwatch.support.worker import is_running

KIND = Kind(
    "graph_leak",
    family="leak",
    check="graphs",
    summary="Graphs of past steps or validation batches stay alive",
    meaning="A tensor that is part of an autograd graph was summed or stored, and it keeps that whole graph alive.",
    harm=(
        "After a backward only the nodes remain, and host memory creeps up for days. Without a backward, as in "
        "validation, every activation remains too, and the device fills within minutes."
    ),
    before="total += loss",
    after="total += loss.item()",
    false_alarms=(
        "A long rollout whose graphs wait for one backward, if it runs in eval mode or across other steps. The "
        "finding resolves after that backward."
    ),
)

# A leak is reported at this many retained graphs. Twice the longest rollout that has met a backward is accepted too.
_GRAPHS_TO_REPORT = 32
_BATCHES_TO_REPORT = 16
# When a run ends, this many are enough if the count is still rising. A few outputs that are kept to be plotted are not.
_GRAPHS_AT_END = 8
# The same 8 batches of validation. The first shares its step's mark, and the last counts once another begins.
_BATCHES_AT_END = _GRAPHS_AT_END - 2
# This many batches are enough if they hold `LARGE_BYTES` between them.
_MIN_LARGE_BATCHES = 4
# Below this many graphs, those that nothing refers to may be garbage that the collector has yet to free.
_GRAPHS_WITHOUT_HOLDER = 128
# The graphs must stay gone for this many steps. A total that is reset each epoch is the same leak when it fills again.
_STEPS_TO_RESOLVE = 16
_MIN_MARKS_PER_HOLDER = 3
_MAX_NODES_SIZED = 8000


class GraphLeak(Rule):
    kind = KIND
    hears_every_walk = True

    def start(self) -> None:
        # A thread sees only its own variables. These threads have searched at the present count of graphs.
        self._searched_on: set[int | None] = set()
        self._holder_thread: threading.Thread | None = None
        self._steps_without_leak = 0
        self._batch_bytes = 0
        # The round and the bytes of the last batch in training mode that was sized.
        self._last_waiting_batch = 0, 0
        self._sizings = Backoff()
        self._findings: dict[str, Finding] = {}
        self._cycle: cycles.Cycle | None = None
        self._rise = Rise()
        # What to say if the run ends before there are enough graphs to report.
        self._early_findings: dict[str, Finding] = {}
        # The count at the last search, and how many of those graphs it found no holder for.
        self._searched_at = 0
        self._unnamed_graphs = 0
        self._is_held_by_user = False
        # Batches in training mode that may be a rollout or a validation: some of their marks, and what to say then.
        self._waiting_batches: tuple[list[weakref.ref[Mark]], dict[str, Finding]] | None = None
        self._unused_until: int | None = None
        # The round of the last validation, and the fewest graphs that were retained during it.
        self._validation_start = -1, 0
        # The graphs that a validation had added when it was last searched beside a known leak.
        self._validation_searched_at = 0
        self._listen_for_change()

    def batch_waits(self, step: Step, outputs: Sequence[Node]) -> None:
        graphs = self.run.graphs
        self._settle_waiting_batches(is_final=False)
        if self._waiting_batches or not self.run.search.affordable():
            return
        marks = self.run.batches.waiting_from_this_round()
        if len(marks) >= _MIN_LARGE_BATCHES and len(marks) * self._waiting_batch_bytes(outputs) >= LARGE_BYTES:
            with self.run.search.search() as search:
                holders, _ = graph_holders.find(search, graphs.marks.key, _MIN_MARKS_PER_HOLDER, waiting=True)
                leaks = self.run.retained.leaks(search, holders, frames.user_site(), partial(self.draw, step))
                del holders
            findings = {
                leak.holding.path: graph_findings.of_holder(KIND, replace(leak, validation=True), in_training_mode=True)
                for leak in leaks
            }
            self._waiting_batches = list(map(weakref.ref, marks[:_MIN_LARGE_BATCHES])), findings
            self.join(step)

    def closed(self, step: Step, error: BaseException | None) -> None:
        self._settle_waiting_batches(is_final=error is None)
        if error is None and not self._has_warned and not self.run.retained.is_growing:
            self._report_rise(step)

    def _report_rise(self, step: Step) -> None:
        """Reports a leak that the end of the run has cut short."""
        graphs = self.run.graphs
        self._follow_rise(step)
        gain = self._rise.gain(graphs.retained, graphs.round)
        # A library that keeps a graph for each of a few epochs has done no harm, and the user cannot mend it.
        if gain < self._fewest_at_end(step) or (self._rise.is_slow and not self._is_held_by_user):
            return
        findings = self._early_findings
        if not findings and self._unnamed_graphs >= _GRAPHS_TO_REPORT and _outlive_collection(graphs):
            site = frames.site_at(step.backward_position)
            findings = self._cycle_findings(site, with_hooks=True)
            findings = findings or {UNNAMED: graph_findings.unnamed(KIND, graphs.retained, False, site)}
        note = f"the run ended with {graphs.retained:,} graphs retained, and their number was still rising"
        noted = {cause: replace(finding, notes=(*finding.notes, note)) for cause, finding in findings.items()}
        self.report(noted, "end")

    def _follow_rise(self, step: Step) -> None:
        """Names the holders of a count that is too low to report. By the end, the loop's variables may have gone."""
        retained = self.run.graphs.retained
        if retained <= self._rise.highest or self._has_warned:
            return
        self._rise.note_high(retained, self.run.graphs.round)
        base = self._rise.base
        is_due = retained - base >= max(self._fewest_at_end(step), 2 * (self._searched_at - base))
        if is_due and self.run.search.affordable():
            findings, _ = self._search(step)
            findings.pop(UNNAMED, None)
            self._early_findings = _warnings(findings)

    @property
    def _has_warned(self) -> bool:
        is_open = self.run.retained.measured_at > 0
        return is_open and bool(_warnings(self._findings))

    def _fewest_at_end(self, step: Step) -> int:
        batch_mark = self.run.batches.of(step).mark
        return self._fewest(_BATCHES_AT_END if batch_mark and batch_mark.validation else _GRAPHS_AT_END)

    def _fewest(self, graphs: int) -> int:
        return max(graphs, 2 * self.run.walks.longest_rollout)

    def _settle_waiting_batches(self, is_final: bool) -> None:
        """Reports the waiting batches if they have died with no backward. A rollout's graphs meet one."""
        if not self._waiting_batches:
            return
        references, findings = self._waiting_batches
        marks = [reference() for reference in references]
        if any(mark and (mark.used or mark.retired) for mark in marks):
            self._waiting_batches = None
        elif is_final or not any(marks):
            self._waiting_batches = None
            self._unused_until = self.run.graphs.round + _STEPS_TO_RESOLVE
            self.report(findings, "unused")

    def _waiting_batch_bytes(self, outputs: Sequence[Node]) -> int:
        """Sizes the first batch of a round that is asked about. Under a carried state, later ones take long walks."""
        round_, size = self._last_waiting_batch
        if round_ != self.run.graphs.round and self._sizings.is_due(self.run.graphs.round):
            size = self._saved_bytes(outputs)
            self._last_waiting_batch = self.run.graphs.round, size
        return size

    def _saved_bytes(self, outputs: Sequence[Node]) -> int:
        """Returns the bytes that one batch has saved, without the earlier ones that a carried state leads to."""
        with self.run.search.timed():
            walk = graph.walk(outputs, _MAX_NODES_SIZED)
            if not walk.complete:
                self._sizings.pause(self.run.graphs.round)
            return self._size_batch(walk)

    def _size_batch(self, walk: graph.Walk) -> int:
        batches = max(len(walk.marks(self.run.graphs.marks.key)), 1)
        if not graph.READS_SAVED:
            return graph.estimate_saved_bytes(walk.nodes) // batches
        tally = Tally(storage_keys(self.run.models.parameters().values()))
        for tensor in graph.saved_tensors(walk.nodes):
            tally.add(tensor)
        return tally.bytes.total() // batches

    def graph_walked(self, step: Step, backward: Backward) -> None:
        """Looks for a ctx that holds its own output. No variable leads to that; only a graph in use does."""
        self._settle_waiting_batches(is_final=False)
        if self.run.graphs.retained > HEALTHY_GRAPHS and not self._cycle:
            self._cycle = cycles.in_context(backward.walk.nodes)

    def validation_batch(self, step: Step, outputs: Sequence[Node]) -> None:
        retained = self.run.graphs.retained
        if self.run.batches.of(step).batches == _MIN_LARGE_BATCHES + 2 and retained >= _MIN_LARGE_BATCHES:
            self._batch_bytes = self._saved_bytes(outputs)
        added = self._added_by_validation()
        if self._are_many_batches(retained) and self._is_due(step):
            self._diagnose(step)
            self._validation_searched_at = added
        elif self._are_many_batches(added) and added >= 2 * self._validation_searched_at:
            self._search_validation(step, added)
        self._follow_rise(step)
        self._listen_for_change()

    def _are_many_batches(self, graphs: int) -> bool:
        are_large = graphs >= _MIN_LARGE_BATCHES and graphs * self._batch_bytes >= LARGE_BYTES
        return are_large or graphs >= _BATCHES_TO_REPORT

    def _added_by_validation(self) -> int:
        graphs = self.run.graphs
        round_, fewest = self._validation_start
        fewest = min(fewest, graphs.retained) if round_ == graphs.round else graphs.retained
        self._validation_start = graphs.round, fewest
        return graphs.retained - fewest

    def _search_validation(self, step: Step, added: int) -> None:
        """A known leak is searched again only when the count doubles. A validation's leak must not wait for that."""
        if not self.run.search.affordable():
            return
        self._validation_searched_at = added
        with self.run.search.search() as search:
            holders, _ = graph_holders.find(search, self.run.graphs.marks.key, max(_MIN_MARKS_PER_HOLDER, added // 4))
            leaks = self.run.retained.leaks(search, holders, frames.user_site(), partial(self.draw, step))
            del holders
        findings = {leak.holding.path: graph_findings.of_holder(KIND, leak) for leak in leaks if leak.validation}
        self._findings = findings | self._findings
        self.report(self._findings)

    def step_closed(self, step: Step) -> None:
        graphs = self.run.graphs
        if self._waiting_batches and not step.backwards:  # its backward may be one that cannot be seen
            self._waiting_batches = None
        self._settle_waiting_batches(is_final=False)
        if self._unused_until is not None and graphs.round > self._unused_until:
            self._unused_until = None
            self.report({}, "unused")
        if graphs.retained >= self._fewest(_GRAPHS_TO_REPORT) and self._is_due(step):
            self._diagnose(step)
        else:
            self._resolve_if_over()
        self._follow_rise(step)
        self._listen_for_change()

    def _resolve_if_over(self) -> None:
        if self.run.graphs.retained > self._healthy_count():
            self._steps_without_leak = 0
            return
        self._steps_without_leak += 1
        if self._steps_without_leak >= _STEPS_TO_RESOLVE:
            self.run.retained.note_leak_over()
            self._steps_without_leak = 0
            self._holder_thread = None
            self.report({})

    def _listen_for_change(self) -> None:
        """Asks for the step at which the retained graphs have risen or gone, and for the next if it is needed."""
        doubled = 2 * self.run.retained.measured_at if self._holder_thread else 0
        next_count = max(_GRAPHS_TO_REPORT, doubled)
        if not self._has_warned:
            next_count = min(next_count, self._rise.highest + 1)
        self.listen_for_graphs(self._healthy_count(), next_count)
        if self._steps_without_leak or self._waiting_batches or self._unused_until:
            self.listen()

    def _healthy_count(self) -> int:
        """Returns the count of graphs at or below which the leak is over, or -1 while there is no leak."""
        searched_at = self.run.retained.measured_at
        return max(HEALTHY_GRAPHS, searched_at // 64) + 1 if searched_at else -1

    def _is_due(self, step: Step) -> bool:
        """Says whether this thread should search for the holders now."""
        doubled = self.run.graphs.retained >= 2 * self.run.retained.measured_at
        if self._holder_thread and is_running(self._holder_thread):
            return doubled and step.thread is self._holder_thread
        return doubled or (step.thread.ident not in self._searched_on and self.run.search.affordable())

    def _diagnose(self, step: Step) -> None:
        graphs = self.run.graphs
        retained = self.run.retained
        self._steps_without_leak = 0
        self._validation_searched_at = 0
        if graphs.retained >= 2 * retained.measured_at:
            self._searched_on.clear()
        self._searched_on.add(step.thread.ident)
        known = retained.last_known()
        if self._findings and not self.run.search.affordable():
            holdings = known
        else:
            findings, holdings = self._search(step)
            if known and not graphs.marks.is_exact:
                # Marks are now too far apart to show a holder, or its end, but the count has doubled again.
                paths = {holding.path for holding in known}
                holdings = known + [holding for holding in holdings if holding.path not in paths]
                findings = {
                    cause: finding for cause, finding in (findings | self._findings).items() if cause != UNNAMED
                }
            self._findings = findings
            self._early_findings = {}
            self._holder_thread = step.thread if holdings else None
        retained.note_holdings(holdings)
        self.report(self._findings)

    def _search(self, step: Step) -> tuple[dict[str, Finding], list[Holding]]:
        graphs = self.run.graphs
        self._searched_at = graphs.retained
        batch_mark = self.run.batches.of(step).mark
        here = frames.user_site() if batch_mark else frames.site_at(step.backward_position)
        fewest = max(_MIN_MARKS_PER_HOLDER, min(graphs.retained, _GRAPHS_TO_REPORT) // 4)
        with self.run.search.search() as search:
            holders, finished = graph_holders.find(search, graphs.marks.key, fewest)
            if not holders and finished and not self._cycle:
                self.run.search.widen(search)
                holders, finished = graph_holders.find(search, graphs.marks.key, fewest)
            leaks = self.run.retained.leaks(search, holders, here, partial(self.draw, step))
            cut_short = not (finished and search.complete)
            del holders
        findings = {leak.holding.path: graph_findings.of_holder(KIND, leak) for leak in leaks}
        self._unnamed_graphs = graphs.retained - sum(leak.holding.graphs for leak in leaks)
        self._is_held_by_user = any(leak.is_added_to and not leak.library for leak in leaks)
        # A harmless window must not stand for the graphs that something else keeps.
        is_unexplained = self._unnamed_graphs >= _GRAPHS_WITHOUT_HOLDER and not _warnings(findings)
        if self._cycle:
            findings[self._cycle.holder] = graph_findings.of_cycle(KIND, self._cycle, graphs.retained, here)
        elif (is_unexplained or not findings) and not self.run.retained.is_growing:
            findings |= self._findings_without_holder(step, cut_short, here)
        return findings, [leak.holding for leak in leaks]

    def _findings_without_holder(self, step: Step, cut_short: bool, here: Site | None) -> dict[str, Finding]:
        graphs = self.run.graphs
        if line := source.collecting(frames.stack()):
            batch_mark = self.run.batches.of(step).mark
            validation = batch_mark is not None and batch_mark.validation
            variable = ".".join(line.target) or None
            finding = graph_findings.of_comprehension(
                KIND, variable, graphs.retained, validation, cut_short, line.site()
            )
            return {variable or "comprehension": finding}
        if findings := self._cycle_findings(here, with_hooks=graphs.retained >= _GRAPHS_WITHOUT_HOLDER):
            return findings
        if cut_short and UNNAMED not in self._findings and self._findings:
            return self._findings
        if cut_short or graphs.retained >= _GRAPHS_WITHOUT_HOLDER:
            return {UNNAMED: graph_findings.unnamed(KIND, graphs.retained, cut_short, here)}
        return {}

    def _cycle_findings(self, here: Site | None, with_hooks: bool) -> dict[str, Finding]:
        graphs = self.run.graphs
        with self.run.search.timed():
            cycle = cycles.on_heap(graphs.marks.key, self.run.search.files(), with_hooks)
        return {cycle.holder: graph_findings.of_cycle(KIND, cycle, graphs.retained, here)} if cycle else {}


def _warnings(findings: dict[str, Finding]) -> dict[str, Finding]:
    return {cause: finding for cause, finding in findings.items() if finding.severity != "info"}


def _outlive_collection(graphs: Graphs) -> bool:
    """Says whether the retained graphs are more than garbage that Python would have freed in its own time."""
    if gc.isenabled():
        gc.collect()
    return graphs.marks.count() >= _GRAPHS_TO_REPORT
