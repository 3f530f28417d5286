"""Describes what has been done to a parameter or buffer, and where."""

from dataclasses import dataclass, replace

from gradwatch.records import Shape, Site

# A parameter that is replaced again with the same shape within this many steps is in the same round of changes.
_SAME_ROUND_STEPS = 32


@dataclass(frozen=True)
class Edit:
    """The latest change to a parameter or buffer, which was first seen in `step`."""

    name: str
    old_shape: Shape | None
    new_shape: Shape | None
    step: int
    in_place: bool
    # The line that made the change, if a hook saw it.
    site: Site | None
    # The step at which this round of changes began.
    round: int

    def after(self, last: "Edit | None", repaired_at: int) -> "Edit":
        """Returns this edit, put in the same round as the last one if it follows that closely with no repair between.

        Thus changes that come in every step, as when a forward assigns a parameter, are one round.
        """
        if last is None or last.step <= repaired_at:
            return self
        max_gap = _SAME_ROUND_STEPS if self.old_shape == self.new_shape else 1
        return replace(self, round=last.round) if self.step - last.step <= max_gap else self

    def __str__(self) -> str:
        if self.old_shape is None:
            what = "added"
        elif self.new_shape is None:
            what = "removed"
        elif self.old_shape == self.new_shape:
            what = "replaced"
        elif self.in_place:
            what = f"resized from {self.old_shape} to {self.new_shape}"
        else:
            what = f"replaced, going from {self.old_shape} to {self.new_shape}"
        when = "before the first step" if self.step == 1 else f"after step {self.step - 1}"
        return f"`{self.name}` was {what} {when}"


@dataclass(frozen=True)
class Provenance:
    """What is known of how some parameters came to change, and where the trouble shows."""

    edits: tuple[Edit, ...] = ()
    edit_site: Site | None = None
    seen_at: Site | None = None

    @property
    def site(self) -> Site | None:
        return self.edit_site or self.seen_at

    def notes(self) -> list[str]:
        notes = [str(edit) for edit in self.edits[:3]]
        if self.edit_site and self.seen_at and self.edit_site != self.seen_at:
            notes.append(f"it was noticed at {self.seen_at}: {self.seen_at.source}")
        return notes
