"""What `tensor_leak` and `host_leak` say alike of a holder that keeps growing."""

from gradwatch.records import Severity
from gradwatch.tracking.growth import WARNING_BYTES, Pile
from gradwatch.wording import size


def severity(pile: Pile) -> Severity:
    fits = pile.capped_bytes is not None and pile.room_bytes is not None and pile.capped_bytes < pile.room_bytes
    return "info" if fits or pile.grown_bytes < WARNING_BYTES else "warning"


def growth_notes(pile: Pile) -> list[str]:
    when = "a batch, while no step was taken" if pile.per_batch else f"a step since step {pile.since}"
    notes = [f"it has grown by {size(pile.holding.bytes_per_step or 0)} {when}"]
    if pile.inner_variable:
        notes.append(f"that is the variable `{pile.inner_variable}`")
    if pile.capped_bytes is not None:
        notes.append(f"it stops at about {size(pile.capped_bytes)}")
    return notes
