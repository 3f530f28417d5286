"""Checks that gradients, optimizer state and autograd's own records have their parameters' shapes."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from gradwatch.monitors.context import Context
from gradwatch.probes import frames, graph, shapes
from gradwatch.probes.graph import Walk
from gradwatch.records import Finding
from gradwatch.rules.desync import grad_mismatch, stale_graph, state_mismatch
from gradwatch.tracking import graph_holders
from gradwatch.tracking.edits import Misfit, Provenance, names_of
from gradwatch.tracking.models import Subjects
from gradwatch.tracking.optimizers import Member, Roster
from gradwatch.tracking.search import Searcher


class Fit:
    def __init__(self, context: Context, subjects: Subjects, roster: Roster, searcher: Searcher) -> None:
        # What is wrong now, by scope. The error that it is about to cause gets it as a note.
        self.wrong: dict[str, Finding] = {}
        self._context = context
        self._subjects = subjects
        self._roster = roster
        self._searcher = searcher
        self._pinning: list[str] = []

    def note_resizes(self) -> None:
        """Call it only if no forward has run since they were made."""
        edits, step = self._subjects.edits, self._context.step()
        for name, tensor in self._subjects.parameters().items():
            if (edit := edits.get(name)) and edit.in_place and edit.step == step and edit.old_shape is not None:
                shapes.note_resize(tensor, edit.old_shape)

    def find_pinning(self) -> None:
        """Call it before the forward that follows a resize: by the backward, `loss` has been assigned again."""
        self._pinning = []
        if self._searcher.affordable():
            with self._searcher.search() as search:
                for place in graph_holders.graph_places(search)[:32]:
                    walk = graph.walk([node for node, _ in place.graph_tensors[:8]], most=10_000)
                    if any(shapes.pinned_shape(node) is not None for node in walk.accumulators):
                        holder = max(place.lineage(), key=lambda outer: outer.longest) if place.wild else place
                        self._pinning.append(search.path(holder.spellable().trail))

    def before_backward(self, walk: Walk, parameters: Mapping[str, Tensor], accumulates: bool) -> None:
        names = {id(tensor): name for name, tensor in parameters.items()}
        pinned = {
            names[key]: Misfit(names[key], tuple(node.variable.shape), shape)
            for node in walk.accumulators
            if (shape := shapes.pinned_shape(node)) is not None and (key := id(node.variable)) in names
        }
        misfits = [pinned[name] for name in parameters if name in pinned]
        stale = self._subjects.wrapper_is_stale
        self._set("graph", stale_graph.check(misfits, self._pinning, stale, self._how(misfits)) if misfits else None)
        if accumulates:
            used = set(map(id, walk.leaves()))
            self._check_gradients(
                {name: tensor for name, tensor in parameters.items() if id(tensor) in used}, "backward"
            )
        if "graph" in self.wrong or "backward" in self.wrong:
            # Once this error is out of the way the next one waits, so the user should hear of them together.
            for member, optimizer in self._roster.members():
                if member.last_step is not None and member.last_step >= self._context.step() - 2:
                    self._check_state(member, optimizer, parameters)

    def before_step(
        self, member: Member, optimizer: Optimizer, parameters: Mapping[str, Tensor], closure: bool
    ) -> None:
        held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        own = {name: tensor for name, tensor in parameters.items() if id(tensor) in held}
        # A closure may yet drop the gradients.
        if not closure and "backward" not in self.wrong:
            self._check_gradients(own, f"gradients {member.number}")
        # An optimizer that has been replaced by this one will not trip over its state again.
        for scope, finding in list(self.wrong.items()):
            if scope.startswith("state") and finding.subject in own and scope != f"state {member.number}":
                self._set(scope, None)
        self._check_state(member, optimizer, own)

    def forget(self) -> None:
        """After a step that went through, or a repair. What is still wrong is found again by the next check."""
        for scope in list(self.wrong):
            self._set(scope, None)

    def _check_gradients(self, parameters: Mapping[str, Tensor], scope: str) -> None:
        misfits = list(shapes.gradient_misfits(parameters))
        self._set(scope, grad_mismatch.check(misfits, self._how(misfits)) if misfits else None)

    def _check_state(self, member: Member, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        trainable = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        misfits = list(shapes.state_misfits(optimizer, trainable, self._subjects.former_shapes))
        finding = state_mismatch.check(misfits, member.title, self._how(misfits)) if misfits else None
        self._set(f"state {member.number}", finding)

    def _how(self, misfits: list[Misfit]) -> Provenance:
        return self._subjects.provenance(names_of(misfits), frames.user_site())

    def _set(self, scope: str, finding: Finding | None) -> None:
        if finding:
            self.wrong[scope] = finding
        else:
            self.wrong.pop(scope, None)
        self._context.report(f"fit {scope}", {finding.subject: finding} if finding else {})
