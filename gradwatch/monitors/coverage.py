"""Audits the optimizers against the models: who steps what, and what nothing steps.

A suspicion has to last for some steps, over which values are compared, before it is reported.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from gradwatch.detectors import stale_parameter, untracked_parameter
from gradwatch.monitors.context import Context
from gradwatch.monitors.lane import Lane
from gradwatch.monitors.roster import Member, Roster
from gradwatch.monitors.searcher import Searcher
from gradwatch.monitors.subjects import Subjects
from gradwatch.probes import frames
from gradwatch.probes.tensors import checksum, is_distributed, is_zero, read_grad, shape_of, tensors_in, version_of
from gradwatch.records import Finding

# Values are compared for this many tensors of a kind. More would only cost time.
_TENSORS_COMPARED = 16


@dataclass
class _Orphans:
    """An optimizer's tensors that are in no watched model."""

    ids: frozenset[int]
    looks: int = 0
    gradients: dict[int, object] = field(default_factory=dict)
    # They keep getting new gradients: master copies, or tensors that the loss uses directly.
    fed: set[int] = field(default_factory=set)
    in_graph: set[int] = field(default_factory=set)


@dataclass
class _Suspect:
    """A parameter with a gradient and no optimizer."""

    identity: int
    values: object
    gradient: object
    strikes: int = 1
    fed: bool = False
    moves: bool = False


class Coverage:
    def __init__(self, context: Context, subjects: Subjects, roster: Roster, searcher: Searcher) -> None:
        self.share: float | None = None
        self.unsettled = False
        self._context = context
        self._subjects = subjects
        self._roster = roster
        self._searcher = searcher
        self._orphans: dict[int, _Orphans] = {}
        self._suspects: dict[str, _Suspect] = {}
        self._stale: dict[int, tuple[object, Finding]] = {}
        self._untracked: dict[int, dict[str, Finding]] = {}
        self._searched: object = None
        self._struck_step = 0

    def audit(self, lane: Lane, member: Member, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        """Call it just before this optimizer steps, when its gradients are in place."""
        self.unsettled = False
        orphans = self.look_at_orphans(lane, member, optimizer)
        uncovered = self._uncovered(parameters)
        suspects = [name for name, tensor in uncovered.items() if tensor.is_leaf and read_grad(tensor) is not None]
        lost = [name for name in uncovered if name in self._subjects.edits] if member.dropped else []
        if (suspects or lost) and self._searched != (key := (suspects, lost)) and self._is_ripe(suspects, orphans):
            self._searched = key
            self._find_optimizers()
            uncovered = self._uncovered(parameters)
        trainable = sum(tensor.numel() for tensor in parameters.values() if tensor.requires_grad)
        self.share = 1 - sum(tensor.numel() for tensor in uncovered.values()) / trainable if trainable else None
        self._strike(lane, {name: uncovered[name] for name in suspects if name in uncovered}, parameters)
        self._report_stale(member, optimizer, orphans, uncovered)
        self._report_untracked(lane, member, parameters, uncovered)

    def forget(self) -> None:
        self._orphans, self._suspects, self._stale, self._untracked = {}, {}, {}, {}
        self._context.report("stale", {})
        self._context.report("untracked", {})

    def look_at_orphans(self, lane: Lane, member: Member, optimizer: Optimizer) -> _Orphans:
        live = self._subjects.parameter_ids
        # FSDP2 takes its shards out of the model while it computes.
        tensors = [each for each in tensors_in(optimizer) if id(each) not in live and not is_distributed(each)]
        ids = frozenset(map(id, tensors))
        orphans = self._orphans.get(member.number)
        if orphans is None or orphans.ids != ids:
            numbers = {each.number for each, _ in self._roster.members()}
            self._orphans = {number: kept for number, kept in self._orphans.items() if number in numbers}
            orphans = self._orphans[member.number] = _Orphans(ids)
        orphans.looks += 1
        if lane.walked:
            orphans.in_graph |= ids & lane.walked.leaf_ids
        open_question = [each for each in tensors if id(each) not in orphans.fed and id(each) not in orphans.in_graph]
        with_gradient = [each for each in open_question if each.is_leaf and read_grad(each) is not None]
        compared = _spaced(with_gradient)
        now = {id(each): checksum(read_grad(each)) for each in compared}
        # Unreadable values get the benefit of the doubt. A gradient that was zeroed since last time is not new.
        if any(
            orphans.gradients.get(key, value) != value and not is_zero(value) or value is None
            for key, value in now.items()
        ):
            orphans.fed.update(map(id, with_gradient))
        orphans.gradients = now
        self.unsettled |= bool(open_question) and orphans.looks < stale_parameter.STRIKES
        return orphans

    def _uncovered(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The trainable parameters that no optimizer steps, itself or through a master copy."""
        held: set[int] = set()
        masters: list[Tensor] = []
        sharded = False
        for member, optimizer in self._active():
            tensors = tensors_in(optimizer)
            held.update(map(id, tensors))
            sharded = sharded or any(map(is_distributed, tensors))
            if orphans := self._orphans.get(member.number):
                copies = orphans.fed - orphans.in_graph
                masters += [each for each in tensors if id(each) in copies]
        uncovered = {
            name: tensor
            for name, tensor in parameters.items()
            if tensor.requires_grad and id(tensor) not in held and (not sharded or is_distributed(tensor))
        }
        spare = Counter(map(shape_of, masters))
        for name, tensor in list(uncovered.items()) if masters else ():
            if spare[shape_of(tensor)]:
                spare[shape_of(tensor)] -= 1
                del uncovered[name]
        # A flat master, or a rank's part of one, may stand for anything.
        return {} if any(shape and len(shape) == 1 for shape in +spare) else uncovered

    def _active(self) -> list[tuple[Member, Optimizer]]:
        """An optimizer does not count if it never starts, or has long been idle while a newer one has its tensors."""
        members = list(self._roster.members())
        long_ago = self._context.step() - untracked_parameter.PATIENCE_STEPS
        active = []
        for member, optimizer in members:
            if (member.last_step or member.joined_step) < long_ago:
                own = set(map(id, tensors_in(optimizer)))
                newer = (other for each, other in members if each.joined_step > (member.last_step or 0))
                if member.last_step is None or any(own.intersection(map(id, tensors_in(other))) for other in newer):
                    continue
            active.append((member, optimizer))
        return active

    def _is_ripe(self, suspects: Sequence[str], orphans: _Orphans) -> bool:
        """Most optimizers show themselves by stepping, which saves the search."""
        return any(name in self._suspects for name in suspects) or (bool(orphans.ids) and orphans.looks > 1)

    def _find_optimizers(self) -> None:
        if self._searcher.affordable():
            with self._searcher.search() as search:
                for optimizer in search.optimizers:
                    # A wrapper shares its groups with the optimizer that does the stepping.
                    if "param_groups" in optimizer.__dict__ and not any(
                        optimizer.param_groups is known.param_groups for _, known in self._roster.members()
                    ):
                        self._roster.join(optimizer, self._context.step())

    def _strike(self, lane: Lane, suspects: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> None:
        step = self._context.step() - (not lane.open)
        new_step, self._struck_step = step != self._struck_step, step
        kept = {name: old for name, old in self._suspects.items() if name not in parameters}
        compared = set(_spaced([name for name in suspects if self._is_open(name)]))
        in_graph = lane.walked.leaf_ids if lane.walked else set()
        for name, tensor in suspects.items():
            suspect = self._suspects.get(name)
            if suspect is None or suspect.identity != id(tensor):
                suspect = _Suspect(id(tensor), *(_values(tensor) if name in compared else (None, None)))
            elif new_step:
                suspect.strikes += 1
                if name in compared:
                    values, gradient = _values(tensor)
                    suspect.moves |= suspect.values not in (None, values)
                    suspect.fed |= suspect.gradient not in (None, gradient) and not is_zero(gradient)
                    suspect.values, suspect.gradient = values, gradient
            suspect.fed |= id(tensor) in in_graph
            kept[name] = suspect
            self.unsettled |= suspect.strikes < untracked_parameter.STRIKES
        # In a GAN the other network's gradients may be cleared just now.
        for name, old in self._suspects.items():
            if name not in kept and old.identity == id(parameters[name]) and parameters[name].requires_grad:
                kept[name] = old
        self._suspects = kept

    def _is_open(self, name: str) -> bool:
        return name not in self._suspects or not self._suspects[name].moves

    def _report_stale(
        self, member: Member, optimizer: Optimizer, orphans: _Orphans, uncovered: Mapping[str, Tensor]
    ) -> None:
        dead = (
            [each for each in tensors_in(optimizer) if id(each) in orphans.ids - orphans.fed - orphans.in_graph]
            if orphans.ids
            else []
        )
        names = [member.dropped[id(each)] for each in dead if id(each) in member.dropped]
        shapes = {shape_of(each) for each in dead if each.requires_grad and id(each) not in member.dropped}
        frozen_out = [
            name
            for name, tensor in uncovered.items()
            if self._is_open(name)
            and ((names and name in self._subjects.edits) or (name in self._suspects and shape_of(tensor) in shapes))
        ]
        frozen_out = [name for name in frozen_out if not self._context.settings.ignores("stale_parameter", name)]
        step = self._context.step()
        # An optimizer that has stopped stepping does no harm.
        current = {
            each.number for each, _ in self._roster.members() if (each.last_step or 0) >= step - 2 or each is member
        }
        newest = max((each.number for each, _ in self._roster.members() if each.last_step), default=0)
        self._stale = {number: kept for number, kept in self._stale.items() if number in current or number >= newest}
        if not (names or frozen_out):
            self._stale.pop(member.number, None)
        elif orphans.looks >= stale_parameter.STRIKES and self._stale.get(member.number, (None,))[0] != frozen_out:
            how = self._subjects.provenance(frozen_out or names, frames.site_at(member.position))
            finding = stale_parameter.check(member.title, names, len(dead), frozen_out, how)
            self._stale[member.number] = frozen_out, finding
        self._context.report(
            "stale", {f"{number} {found.severity}": found for number, (_, found) in self._stale.items()}
        )

    def _report_untracked(
        self, lane: Lane, member: Member, parameters: Mapping[str, Tensor], uncovered: Mapping[str, Tensor]
    ) -> None:
        explained = {name for names, _ in self._stale.values() for name in names}  # type: ignore[attr-defined]
        for view in self._subjects.own_views():
            own = [name for name in uncovered if name in view.slots]
            suspects = {name: self._suspects[name] for name in own if name in self._suspects}
            compared = [each for each in suspects.values() if each.values is not None]
            # The parameters that were not compared are taken to behave like most of those that were.
            by_hand = 2 * sum(each.moves for each in compared) > len(compared)
            fed = any(each.fed for each in compared)
            names = [
                name
                for name, each in suspects.items()
                if each.strikes >= untracked_parameter.STRIKES
                and (each.fed or (fed and each.values is None))
                and not (each.moves or (by_hand and each.values is None))
                and name not in explained
                and not self._context.settings.ignores("untracked_parameter", name)
            ]
            known = self._untracked.pop(id(view), {})
            if names:
                cause = f"{view.prefix} {names[0]}"
                if cause not in known or names[-1] not in known[cause].message and len(names) <= 6:
                    fixed = len(own) == sum(t.requires_grad for n, t in parameters.items() if n in view.slots)
                    fixed = fixed and not any(root.training for _, root in view.roots())
                    site = frames.site_at(member.position or lane.backward_position)
                    how = self._subjects.provenance(names, site)
                    known = {
                        cause: untracked_parameter.check(names, self._idle_holder(uncovered[names[0]]), fixed, how)
                    }
                self._untracked[id(view)] = {cause: known[cause]}
        findings = {cause: found for each in self._untracked.values() for cause, found in each.items()}
        self._context.report("untracked", findings)

    def _idle_holder(self, tensor: Tensor) -> str | None:
        members = self._roster.members()
        return next((each.title for each, held in members if id(tensor) in map(id, tensors_in(held))), None)


def _spaced(items: Sequence[object]) -> Iterable[object]:
    return items[:: -(-len(items) // _TENSORS_COMPARED) or 1]


def _values(tensor: Tensor) -> tuple[object, object]:
    return checksum(tensor) or version_of(tensor), checksum(read_grad(tensor))
