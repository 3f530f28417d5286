"""Owns the monitors, and runs each under the guard, so that one that fails does not blind the others."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradwatch.monitors.context import Context
from gradwatch.monitors.crashes import Crashes
from gradwatch.monitors.fit import Fit
from gradwatch.monitors.graph_growth import GraphGrowth
from gradwatch.monitors.graph_leaks import GraphLeaks
from gradwatch.monitors.hook_counts import HookCounts
from gradwatch.monitors.layers import Layers
from gradwatch.monitors.sharing import Sharing
from gradwatch.monitors.strays import Strays
from gradwatch.probes import frames, graph, private
from gradwatch.probes import temporary_hooks as traps
from gradwatch.probes.tensors import Node, collector_paused
from gradwatch.records import DeviceMemory, Finding, Holding
from gradwatch.tracking.coverage import Coverage
from gradwatch.tracking.graphs import HEALTHY_GRAPHS, Graphs
from gradwatch.tracking.holders import Census
from gradwatch.tracking.memory import Inventory, MemoryMonitor
from gradwatch.tracking.models import Subjects
from gradwatch.tracking.optimizers import Member, Roster
from gradwatch.tracking.sampling import Sampler
from gradwatch.tracking.search import Searcher
from gradwatch.tracking.sparsity import Sparsity
from gradwatch.tracking.step import Lane
from gradwatch.tracking.unmarked_graphs import SideGraphs

_SPARSITY_SHARE = 0.0005


class Inspector:
    def __init__(self, context: Context, on_module: Callable[[nn.Module], None]) -> None:
        self._context = context
        self._guard, self._run = context.guard, context.guard.run
        for probe in private.PROBES:
            if reason := private.missing(probe):
                context.guard.off(probe, reason)
            else:
                context.guard.up(probe)
        context.guard.up("parameters")
        self.sees_graphs = context.guard.probes["forward"] or context.guard.probes["backward"]
        subjects = self.subjects = Subjects(on_module)
        roster = self.roster = Roster(subjects)
        searcher = self._searcher = Searcher(subjects, roster)
        self.graphs = Graphs(reads_saved=context.guard.probes["saved_tensors"])
        self.growth = GraphGrowth(context, searcher)
        self.leaks = GraphLeaks(context, subjects, self.graphs, self.growth, searcher)
        self.side_graphs = SideGraphs(self.graphs, searcher)
        self.census = Census(context, searcher)
        self.layers = Layers(context, subjects)
        self.memory = MemoryMonitor(context, self._inventory, self._holders)
        self._hooks = HookCounts(context, subjects, roster, searcher)
        self._fit = Fit(context, subjects, roster, searcher)
        self._crashes = Crashes(context, subjects, roster, searcher)
        self._coverage = Coverage(context, subjects, roster, searcher)
        self._sharing = Sharing(context, roster)
        self._strays = Strays(context, subjects, roster, searcher)
        self._sparsity = Sparsity(context, subjects, searcher)
        self._sparsity_sampler = Sampler(context.settings.sample_every, _SPARSITY_SHARE, first_steps=2)
        self._sparsity_step = 0
        self._release_step: traps.Release | None = None
        self._fatal: BaseException | None = None

    def open_step(self, lane: Lane, changed: bool, sampler: Sampler, mean_step_seconds: float) -> None:
        """Before the step's first forward, when variables still hold the last step's graphs."""
        if self.growth.wants_tags:
            self._run("graph growth", self.growth.tag_candidates)
        if not lane.sampled or not self._sees_parameters():
            return
        step = self._context.step()
        if changed and any(edit.in_place and edit.step == step for edit in self.subjects.edits.values()):
            self.note_resizes()
            self._run("fit", self._fit.find_pinning)
        if self._strays.wants_trap:
            self._run("unregistered", self._strays.set_trap)
        sparsity, own_sampler = self._sparsity, self._sparsity_sampler
        if (
            changed
            or sparsity.wants_steps
            or own_sampler.due(step)
            or step - self._sparsity_step >= own_sampler.interval
        ):
            started, self._sparsity_step = time.perf_counter(), step
            sparsity.wants_steps = max(sparsity.wants_steps - 1, 0)
            self._run("sparsity", sparsity.read, self.subjects.parameters())
            own_sampler.spent(time.perf_counter() - started, step, mean_step_seconds)
        if sparsity.wants_steps or self._strays.unsettled:
            sampler.insist()

    def note_resizes(self) -> None:
        self._run("fit", self._fit.note_resizes)

    def inspect_graph(self, lane: Lane, roots: list[Node], inputs: Sequence[Any] | None) -> None:
        with collector_paused():
            parameters = self.subjects.parameters() if lane.sampled else {}
            resident = [*parameters.values(), *self.subjects.buffers().values()] if lane.sampled else None
            walk = self._run("walk", self.graphs.walk, lane, roots, resident)
            if walk is None:
                return
            if not walk.complete:
                self._guard.say_once(
                    "long graph", f"a graph is too long to walk whole (the limit is {graph.MOST_NODES:,} nodes)"
                )
            self._run("graph growth", self.growth.after_walk, walk)
            self._run("graph leaks", self.leaks.after_walk, walk.nodes)
            if lane.sampled and self._sees_parameters():
                self._run("fit", self._fit.before_backward, walk, parameters, inputs is None)
                if inputs is None:
                    self._run("unregistered", self._strays.after_walk, walk)
                else:
                    self._strays.note_inputs(inputs)
                if self._sparsity.tracks_pruned:
                    self._run("sparsity", self._sparsity.after_walk, walk)
                if self.layers.unchecked:
                    self._run("layers", self.layers.after_good_forward)

    def inspect_optimizer(self, lane: Lane, member: Member, optimizer: Optimizer, closure: bool) -> bool:
        """True if a suspicion needs another look at this optimizer's next step."""
        if not self._sees_parameters():
            return False
        parameters = self.subjects.parameters()
        self._run("fit", self._fit.before_step, member, optimizer, parameters, closure)
        if self._fit.wrong:
            self._release_traps()
            self._release_step = self._run("fit", traps.trap_step_error, optimizer, self._step_failed)
        if closure and not lane.backwards:
            # Its gradients come with the closure, so the audit waits for the step to return.
            lane.audit_after = member
            return False
        return self.audit(lane, member, optimizer)

    def audit(self, lane: Lane, member: Member, optimizer: Optimizer) -> bool:
        parameters = self.subjects.parameters()
        self._run("sharing", self._sharing.before_step, lane, member, optimizer, parameters)
        return bool(self._run("coverage", self._coverage.audit, lane, member, optimizer, parameters))

    def inspect_foreign(self, lane: Lane, member: Member, optimizer: Optimizer) -> None:
        if lane.open or lane.trailing:
            member.last_step = self._context.step()
            self._run("coverage", self._coverage.look_at_orphans, lane, member, optimizer)

    def close_round(self, lane: Lane) -> None:
        graphs = self.graphs
        if lane.walked:
            self._run("graph growth", self.growth.after_walked_step, lane, graphs.round)
        graphs.close_round(lane)
        if graphs.retained > 4 or self.leaks.active:
            self._run("graph leaks", self.leaks.after_step, lane)
        if self.layers.active:
            self.layers.after_step(self._context.step())
        if self._crashes.active:
            self._crashes.after_step()

    def is_settled(self) -> bool:
        """Whether no monitor needs more of an unsampled step than its marks and a look at the parameters."""
        graphs, growth = self.graphs, self.growth
        wants = graphs.wants_walk or graphs.has_waiting or growth.wants_walk or growth.wants_tags
        return self.sees_graphs and not (wants or self.leaks.calming or self.layers.active or self._crashes.active)

    def sample(self, lane: Lane, step: int, devices: tuple[DeviceMemory, ...]) -> dict[str, Any]:
        """The sampled fields of the step's record."""
        started = time.perf_counter()
        self._release_traps()
        host, uses = self._run("memory", self.memory.sample) or (None, None)
        self._run("hooks", self._hooks.sample, self.subjects.parameters())
        lane.sampling_seconds += time.perf_counter() - started
        self._run("census", self.census.observe, step, host, devices)
        tensors, sizes = self._retained()
        knows_retained = self.sees_graphs and (graph.READS_SAVED or self.graphs.retained <= HEALTHY_GRAPHS)
        walked = lane.walked if lane.sampled else None
        sized = walked is not None and walked.saved_tensors is not None
        return {
            "graph_nodes": walked.nodes if walked else None,
            "saved_tensors": walked.saved_tensors if walked else None,
            "saved_bytes": walked.saved_bytes.total() if walked and sized else None,
            "retained_tensors": tensors if knows_retained else None,
            "retained_bytes": sizes.total() if knows_retained else None,
            "parameters": self.subjects.elements,
            "optimizer_coverage": self._coverage.share if not self.subjects.sharded else None,
            "sparsity": self._sparsity.share if self._sparsity_step == step else None,
            "host": host,
            "memory": uses,
        }

    def forward_failed(self, error: Exception) -> None:
        self._run("memory", self.memory.on_error, error)
        if self._sees_parameters():
            _annotate(error, [self._run("layers", self.layers.forward_failed, error)])

    def backward_failed(self, lane: Lane, roots: Sequence[Any], error: Exception) -> None:
        self._run("memory", self.memory.on_error, error)
        explained = self._run("crashes", self._crashes.backward_failed, lane, roots, error)
        if not explained and self._sees_parameters() and self.subjects.edits:
            # The parameters may have changed after the forward, or on a step that was not walked.
            walk = graph.walk(graph.root_nodes(roots))
            self._run("fit", self._fit.before_backward, walk, self.subjects.parameters(), True)
        _annotate(error, [explained] if explained else list(self._fit.wrong.values()))

    def repaired(self) -> None:
        self._fit.forget()
        self._coverage.after_repair()

    def close(self, error: BaseException | None) -> None:
        self._release_traps()
        self._fatal = error
        try:
            self._run("memory", self.memory.close, error)
        finally:
            self._fatal = None

    def _step_failed(self, error: Exception) -> None:
        self._run("fit", _annotate, error, list(self._fit.wrong.values()))

    def _release_traps(self) -> None:
        self._strays.close()
        if self._release_step:
            self._release_step()
            self._release_step = None

    def _sees_parameters(self) -> bool:
        if self.subjects.sharded:
            self._guard.off("parameters", "they are flattened or emptied between uses, so desync rules cannot see them")
        return not self.subjects.sharded

    def _retained(self) -> tuple[int, Counter[str]]:
        tensors, sizes = self._run("graph leaks", self.leaks.retained) or (0, Counter())
        for holding in self.census.holdings:
            if holding.tensors:
                tensors += holding.tensors
                sizes.update(dict(holding.bytes_by_device))
        return tensors, sizes

    def _inventory(self) -> Inventory:
        parameters = self.subjects.parameters()
        own = set(map(id, parameters.values()))
        # Another thread's optimizer has gradients that must not be read.
        elsewhere = self.subjects.parameter_ids - own
        optimizers = [
            optimizer
            for member, optimizer in self.roster.members()
            if (member.owned or not self.roster.any_owned)
            and not (elsewhere and any(id(t) in elsewhere for group in optimizer.param_groups for t in group["params"]))
        ]
        buffers = list(self.subjects.buffers().values())
        saved = self.graphs.last_walked.saved_bytes
        return Inventory(list(parameters.values()), buffers, optimizers, saved, self._retained()[1])

    def _holders(self, search_now: bool) -> list[Holding]:
        holdings = [*self.leaks.holdings(), *self.census.holdings]
        if search_now:
            with self._searcher.search(frames.error_frames(self._fatal) if self._fatal else ()) as search:
                holdings = [*self.leaks.largest(search), *self.census.largest(search)]
        return sorted(holdings, key=lambda holding: -holding.bytes)


def _annotate(error: Exception, findings: Sequence[Finding | None]) -> None:
    if hasattr(error, "add_note"):  # Python 3.11
        for finding in filter(None, findings):
            error.add_note(str(finding))
