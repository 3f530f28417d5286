"""What ranks tell one another. It is plain data, and its size depends on neither the steps nor the ranks."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from gradwatch.records import Site

# Where the ranks of these differ in size, they cannot be the same collective.
_OF_ONE_SIZE = ("all_reduce", "broadcast")


class Collective(NamedTuple):
    """A collective that has not ended. Its group, number and size are known only from torch's flight recorder."""

    name: str
    group: str | None = None
    number: int | None = None
    elements: int | None = None

    @property
    def signature(self) -> tuple[str, int | None]:
        """What must be the same on all ranks."""
        return self.name, self.elements if self.name in _OF_ONE_SIZE else None

    @property
    def is_point_to_point(self) -> bool:
        return "send" in self.name or "recv" in self.name


class Place(NamedTuple):
    """Where a rank stands. With `absence`, that is all that is known of it."""

    steps: int = 0
    site: Site | None = None
    # The function of torch or of a library that the line has called.
    inside: str | None = None
    collective: Collective | None = None
    in_backward: bool = False
    # "does not answer", "has ended" or "is not watched".
    absence: str | None = None

    @property
    def key(self) -> object:
        """Equal for ranks that wait in the same way, and for any two that do not wait."""
        return (self.collective.signature, str(self.site)) if self.collective else None

    @classmethod
    def parse(cls, fields: list[Any]) -> Place:
        place = cls(*fields)
        site, collective = fields[1], fields[3]
        return place._replace(site=site and Site(*site), collective=collective and Collective(*collective))


class Count(NamedTuple):
    """A rank's totals after a step. Each later step added as much as this one did, until the next `Count`."""

    step: int
    forwards: int
    collectives: int
    forwards_per_step: int
    collectives_per_step: int


class Mark(NamedTuple):
    """Checksums over all of a replica's parameters, around one update."""

    # The backwards that were averaged, and the steps since the last. Unlike the step, it is the same on all ranks.
    tick: int
    # Either of these shows that two ranks' ticks are the same moment.
    collectives: int | None
    gradients: int | None
    after_update: int | None
    before_forward: int | None

    def is_simultaneous(self, other: Mark) -> bool:
        return _agree(self.collectives, other.collectives) or _agree(self.gradients, other.gradients)

    def has_weights_of(self, other: Mark) -> bool:
        """Either moment will do. Some optimizers share weights after the update, and some loops add noise before."""
        return _agree(self.after_update, other.after_update) or _agree(self.before_forward, other.before_forward)


class Sums(NamedTuple):
    """One parameter at a `Mark`."""

    shape: int
    gradient: int | None = None
    after_update: int | None = None
    before_forward: int | None = None
    norm: float | None = None

    def has_values_of(self, other: Sums) -> bool:
        are_equal = _agree(self.after_update, other.after_update) or _agree(self.before_forward, other.before_forward)
        return are_equal and self.shape == other.shape

    @property
    def was_written(self) -> bool:
        """Whether something other than the optimizer changed it."""
        return None not in (self.after_update, self.before_forward) and self.after_update != self.before_forward


class Details(NamedTuple):
    """What tells which parameter differs, and why. It is read only once two `Mark`s have differed."""

    tick: int
    steps: int
    # By a checksum of the parameter's name.
    sums: dict[str, Sums]
    # The numbers in the optimizers' parameter groups, such as `lr`.
    settings: dict[str, float]
    state: int | None
    # The line that most likely writes to the weights between steps.
    writer: Site | None

    @classmethod
    def parse(cls, fields: list[Any]) -> Details:
        sums = {key: Sums(*numbers) for key, numbers in fields[2].items()}
        return cls(*fields)._replace(sums=sums, writer=fields[5] and Site(*fields[5]))


class CarriedState(NamedTuple):
    """The optimizer state that resync() has left, by a checksum of each parameter's name."""

    tick: int
    # The calls of resync() so far.
    repairs: int
    sums: dict[str, int]


class Note(NamedTuple):
    """All that a rank tells its neighbours unasked. Each dict is by the name of a replica."""

    # Unix time. A store can outlast an attempt of the job, and hold the notes of the last.
    written: float = 0.0
    # Only while it stalls, or a neighbour waits.
    place: Place | None = None
    counts: tuple[Count, ...] = ()
    marks: dict[str, list[Mark]] = {}  # noqa: RUF012 (never changed)
    # The tick and the number of the last resync(), whose `CarriedState` is with the details.
    repairs: dict[str, list[int]] = {}  # noqa: RUF012
    # It is on another machine than the `gradwatch run` that started it.
    is_remote: bool = False
    # It has read all that it needs, so the rank that serves the store may exit.
    is_done: bool = False

    @classmethod
    def parse(cls, fields: list[Any]) -> Note:
        note = cls(*fields)
        return note._replace(
            place=fields[1] and Place.parse(fields[1]),
            counts=tuple(Count(*count) for count in note.counts),
            marks={name: [Mark(*mark) for mark in marks] for name, marks in note.marks.items()},
        )


def as_text(data: object) -> str:
    return json.dumps(data, separators=(",", ":"), default=lambda site: list(vars(site).values()))


def _agree(one: int | None, other: int | None) -> bool:
    return one is not None and one == other
