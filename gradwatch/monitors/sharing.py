"""Notices two optimizers that step one parameter on the same gradient."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from gradwatch.monitors.context import Context
from gradwatch.probes import frames
from gradwatch.probes.tensors import checksum, is_zero, read_grad, tensors_in
from gradwatch.records import Finding
from gradwatch.rules.desync import shared_parameter
from gradwatch.tracking.optimizers import Member, Roster
from gradwatch.tracking.step import Lane

_COMPARED = 4


class Sharing:
    def __init__(self, context: Context, roster: Roster) -> None:
        self._context = context
        self._roster = roster
        # The gradients that each optimizer last stepped on, of parameters that another holds too.
        self._gradients: dict[Member, tuple[int, dict[str, object]]] = {}
        self._findings: dict[tuple[Member, Member], Finding] = {}

    def before_step(self, lane: Lane, member: Member, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        others = {each: other for each, other in self._roster.members() if each is not member}
        if not others and not self._findings:
            return
        own = set(map(id, tensors_in(optimizer)))
        self._gradients = {each: kept for each, kept in self._gradients.items() if each in others}
        findings = {pair: found for pair, found in self._findings.items() if pair[0] in others and pair[1] in others}
        findings.update(
            {pair: found for pair, found in self._findings.items() if pair[0] is member and pair[1] in others}
        )
        sums: dict[str, object] = {}
        for first, other in others.items():
            both = own.intersection(map(id, tensors_in(other)))
            shared = (
                [name for name, each in parameters.items() if id(each) in both and read_grad(each) is not None]
                if both
                else []
            )
            now = {name: checksum(read_grad(parameters[name])) for name in shared[:_COMPARED]}
            sums.update(now)
            backwards, before = self._gradients.get(first, (None, {}))
            same = any(
                value is not None and before.get(name) == value and not is_zero(value) for name, value in now.items()
            )
            shared = [name for name in shared if not self._context.settings.ignores("shared_parameter", name)]
            if first in lane.stepped and backwards == member.backwards and same and shared:
                sites = frames.site_at(first.position), frames.site_at(member.position)
                findings[first, member] = shared_parameter.check(shared, first.title, member.title, *sites)
        self._gradients[member] = member.backwards, sums
        self._findings = findings
        self._context.report("shared", {f"{a.number} {b.number}": found for (a, b), found in findings.items()})
