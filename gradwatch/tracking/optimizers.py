"""The optimizers that belong to a watch: those given to it, and those that turn out to hold its parameters."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.optim import Optimizer

from gradwatch.probes import frames
from gradwatch.probes.tensors import tensors_in
from gradwatch.tracking.models import Subjects


@dataclass(eq=False)
class Member:
    reference: weakref.ref[Optimizer]
    number: int
    title: str
    # It was given, or has held a parameter of a watched model. Others matter only if they hold master copies.
    owned: bool
    joined_step: int
    last_step: int | None = None
    # Where its step() was last called, with the watch's count of backwards and autograd's of nodes at the time.
    position: frames.Position | None = None
    backwards: int = 0
    sequence: int = 0
    # The step and the models' generation at its last audit.
    audited_step: int = 0
    audited_generation: int = -1
    layout: list[int] = field(default_factory=list)
    # The names that its tensors had before the model dropped them, by id. It keeps them alive, so the ids hold.
    dropped: dict[int, str] = field(default_factory=dict)


def layout_of(optimizer: Optimizer) -> list[int]:
    """Cheap enough for every step. It changes when a group is added or resized, or a checkpoint is loaded."""
    return [id(optimizer.state), *[len(group["params"]) for group in optimizer.param_groups]]


class Roster:
    def __init__(self, subjects: Subjects) -> None:
        self.any_owned = False
        self._subjects = subjects
        self._members: dict[int, Member] = {}
        self._joined = 0

    def get(self, optimizer: Optimizer) -> Member | None:
        member = self._members.get(id(optimizer))
        return member if member and member.reference() is optimizer else None

    def join(self, optimizer: Optimizer, step: int, given: bool = False) -> Member:
        member = self.get(optimizer)
        if member is None:
            self._members = {id(live): each for each, live in self.members()}
            self._joined += 1
            kind = type(optimizer).__name__
            # Thousands of optimizers, one for each parameter, have no names worth looking up.
            name = frames.variable_name(optimizer) if len(self._members) < 16 else None
            title = f"`{name}` ({kind})" if name else f"the {kind} optimizer"
            member = Member(weakref.ref(optimizer), self._joined, title, given, step)
            self._members[id(optimizer)] = member
        member.layout = layout_of(optimizer)
        self._refresh(member, optimizer)
        return member

    def members(self) -> Iterator[tuple[Member, Optimizer]]:
        for member in list(self._members.values()):
            if (optimizer := member.reference()) is not None:
                yield member, optimizer

    def note_model_change(self) -> None:
        for member, optimizer in self.members():
            self._refresh(member, optimizer)

    def _refresh(self, member: Member, optimizer: Optimizer) -> None:
        held, live = set(map(id, tensors_in(optimizer))), self._subjects.parameter_ids
        names = {**self._subjects.dropped, **member.dropped}
        member.dropped = {key: name for key, name in names.items() if key in held and key not in live}
        member.owned = member.owned or bool(member.dropped) or not held.isdisjoint(live)
        self.any_owned |= member.owned
