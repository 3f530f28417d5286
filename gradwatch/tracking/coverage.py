"""Audits the optimizers against the models: what they step in vain, and what nothing steps.

A suspicion has to last for some steps, over which values are compared, before it is reported.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from gradwatch.monitors.context import Context
from gradwatch.probes import frames
from gradwatch.probes.models import ModelView
from gradwatch.probes.tensors import is_distributed, shape_of, tensors_in
from gradwatch.records import Finding
from gradwatch.rules.desync import stale_parameter, untracked_parameter
from gradwatch.tracking.master_copies import Orphans
from gradwatch.tracking.models import Subjects
from gradwatch.tracking.optimizers import Member, Roster
from gradwatch.tracking.search import Searcher
from gradwatch.tracking.step import Lane
from gradwatch.tracking.unstepped import Unstepped

# A finding, with the parameters that it is about.
_Verdict = tuple[list[str], Finding]


class Coverage:
    def __init__(self, context: Context, subjects: Subjects, roster: Roster, searcher: Searcher) -> None:
        self.share: float | None = None
        self._context = context
        self._subjects = subjects
        self._roster = roster
        self._searcher = searcher
        self._orphans: dict[Member, Orphans] = {}
        self._unstepped = Unstepped()
        self._stale: dict[Member, _Verdict] = {}
        self._untracked: dict[ModelView, _Verdict] = {}
        self._searched_for: list[str] = []

    def audit(self, lane: Lane, member: Member, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> bool:
        """Call it just before this optimizer steps, when its gradients are in place. True if it needs another look."""
        orphans = self.look_at_orphans(lane, member, optimizer)
        dead = orphans.dead(optimizer)
        uncovered = self._uncovered(parameters)
        # Most optimizers show themselves by stepping, so the search waits for a second look.
        ripe = any(name in self._unstepped for name in uncovered) or (bool(dead) and orphans.looks > 1)
        if uncovered and ripe and list(uncovered) != self._searched_for:
            self._searcher.find_optimizers(self._context.step())
            uncovered = self._uncovered(parameters)
            self._searched_for = list(uncovered)
        trainable = sum(tensor.numel() for tensor in parameters.values() if tensor.requires_grad)
        self.share = 1 - sum(tensor.numel() for tensor in uncovered.values()) / trainable if trainable else None
        self._unstepped.acquit(name for name in parameters if name not in uncovered)
        step = self._context.step() - (not lane.open)
        unsettled = self._unstepped.strike(step, uncovered, lane.walked.leaf_ids if lane.walked else ())
        if orphans.looks >= stale_parameter.STRIKES or not dead:
            self._judge_stale(member, dead, uncovered)
        self._judge_untracked(member, parameters, uncovered)
        return unsettled or (bool(dead) and orphans.looks < stale_parameter.STRIKES)

    def look_at_orphans(self, lane: Lane, member: Member, optimizer: Optimizer) -> Orphans:
        ids = Orphans.ids_in(optimizer, self._subjects.parameter_ids)
        if member not in self._orphans or self._orphans[member].ids != ids:
            self._orphans = {each: kept for each, kept in self._orphans.items() if each.reference() is not None}
            self._orphans[member] = Orphans(ids)
        self._orphans[member].look(optimizer, lane.walked.leaf_ids if lane.walked else ())
        return self._orphans[member]

    def after_repair(self) -> None:
        self._orphans, self._stale = {}, {}
        self._context.report("stale", {})

    def _uncovered(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The trainable parameters that no optimizer steps, itself or through a master copy."""
        active = self._active()
        held = {id(tensor): tensor for _, optimizer in active for tensor in tensors_in(optimizer)}
        uncovered = {name: each for name, each in parameters.items() if id(each) not in held and each.requires_grad}
        if uncovered and any(map(is_distributed, held.values())):  # the others are FSDP2's unsharded stand-ins
            uncovered = {name: each for name, each in uncovered.items() if is_distributed(each)}
        masters = Counter(
            shape_of(master)
            for member, optimizer in active
            if member in self._orphans
            for master in self._orphans[member].masters(optimizer)
        )
        for name, tensor in list(uncovered.items()) if masters else ():
            if masters[shape_of(tensor)]:
                masters[shape_of(tensor)] -= 1
                del uncovered[name]
        # A flat master, or a rank's part of one, may stand for anything.
        return {} if any(shape and len(shape) == 1 for shape in +masters) else uncovered

    def _active(self) -> list[tuple[Member, Optimizer]]:
        """An optimizer does not count if it never starts, or has long been idle while a newer one has its tensors."""
        members = list(self._roster.members())
        long_ago = self._context.step() - untracked_parameter.PATIENCE_STEPS

        def counts(member: Member, optimizer: Optimizer) -> bool:
            if member.last_step is None:
                return member.joined_step >= long_ago
            return member.last_step >= long_ago or not _is_superseded(member, optimizer, members)

        return [pair for pair in members if counts(*pair)]

    def _judge_stale(self, member: Member, dead: list[Tensor], uncovered: Mapping[str, Tensor]) -> None:
        names = [member.dropped[id(each)] for each in dead if id(each) in member.dropped]
        # Of tensors that were dropped before attach(), only the shapes tell.
        shapes = {shape_of(each) for each in dead if each.requires_grad and id(each) not in member.dropped}
        frozen_out = [
            name
            for name, tensor in uncovered.items()
            if ((names and name in self._subjects.edits) or (name in self._unstepped and shape_of(tensor) in shapes))
            and not self._unstepped.moves(name)
        ]
        wanted = [name for name in frozen_out if not self._context.settings.ignores("stale_parameter", name)]
        if not wanted and (frozen_out or not names):
            self._stale.pop(member, None)
        elif member not in self._stale or self._stale[member][0] != wanted:
            how = self._subjects.provenance(wanted or names, frames.site_at(member.position))
            self._stale[member] = wanted, stale_parameter.check(member.title, names, len(dead), wanted, how)
        # Another optimizer's finding ends once this one has taken over what it left out.
        self._stale = {
            each: (left_out, finding)
            for each, (left_out, finding) in self._stale.items()
            if each is member or (each.reference() is not None and not self._has_taken_over(member, each, left_out))
        }
        self._context.report(
            "stale", {f"{each.number} {found.severity}": found for each, (_, found) in self._stale.items()}
        )

    def _has_taken_over(self, member: Member, old: Member, left_out: list[str]) -> bool:
        optimizer, parameters = member.reference(), self._subjects.parameters()
        held = set(map(id, tensors_in(optimizer))) if optimizer else set()
        return member.number > old.number and all(id(parameters.get(name)) in held for name in left_out)

    def _judge_untracked(
        self, member: Member, parameters: Mapping[str, Tensor], uncovered: Mapping[str, Tensor]
    ) -> None:
        explained = {name for names, _ in self._stale.values() for name in names}
        self._untracked = {view: verdict for view, verdict in self._untracked.items() if view in self._subjects.views}
        for view in self._subjects.own_views():
            outside = [name for name in uncovered if name in view.slots]
            names = [
                name
                for name in self._unstepped.convicted(outside)
                if name not in explained and not self._context.settings.ignores("untracked_parameter", name)
            ]
            if not names:
                self._untracked.pop(view, None)
            elif view not in self._untracked or self._untracked[view][0] != names:
                whole = len(outside) == sum(
                    each.requires_grad for name, each in parameters.items() if name in view.slots
                )
                fixed_model = whole and not any(root.training for _, root in view.roots())
                first = id(uncovered[names[0]])
                idle = next(
                    (each.title for each, opt in self._roster.members() if first in map(id, tensors_in(opt))), None
                )
                how = self._subjects.provenance(names, frames.site_at(member.position))
                self._untracked[view] = names, untracked_parameter.check(names, idle, fixed_model, how)
        self._context.report("untracked", {view.prefix: found for view, (_, found) in self._untracked.items()})


def _is_superseded(member: Member, optimizer: Optimizer, members: list[tuple[Member, Optimizer]]) -> bool:
    own = set(map(id, tensors_in(optimizer)))
    newer = (other for each, other in members if each.joined_step > (member.last_step or 0))
    return any(not own.isdisjoint(map(id, tensors_in(other))) for other in newer)
