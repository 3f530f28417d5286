"""What is alive in a job, who holds it, and where its threads stand, as plain data."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from gradwatch.records import Site
from gradwatch.support import markup
from gradwatch.support.wording import printable, size, table

# The holder of the tensors to which no variable was found to lead.
NO_VARIABLE = "(no variable found)"
_HOLDERS_SHOWN = 20
_FIGURES = "bytes", "tensors", "graphs"


@dataclass(frozen=True)
class Holder:
    """A variable, with the memory that it keeps alive on one device. That includes what its graphs have saved."""

    name: str
    device: str
    bytes: int
    # Storages, so a tensor and its views are one.
    tensors: int
    graphs: int = 0


@dataclass(frozen=True)
class Storage:
    """A large storage. It has the same serial in every snapshot."""

    serial: int
    holder: str
    device: str
    bytes: int


@dataclass(frozen=True)
class Snapshot:
    """All tensor memory by holder, largest first. Each storage counts once. `later - earlier` is what grew."""

    # The steps that had been taken; None in a job that is not watched.
    step: int | None
    holders: tuple[Holder, ...]
    # What the devices' allocators have handed out beyond the holders' bytes. None where there is no such device.
    unattributed_bytes: int | None = None
    # Why some memory may be missing or unnamed, or None if all was seen.
    cut_short: str | None = None
    # In a difference, the step of the earlier snapshot.
    since_step: int | None = None
    # By these, a difference tells memory that has changed its holder from memory that is new.
    storages: tuple[Storage, ...] = field(default=(), repr=False, compare=False)

    def __sub__(self, earlier: Snapshot) -> Snapshot:
        if not isinstance(earlier, Snapshot):
            return NotImplemented
        old_bytes, old_tensors, old_graphs = (
            Counter({(holder.name, holder.device): getattr(holder, figure) for holder in earlier.holders})
            for figure in _FIGURES
        )
        # A storage that both snapshots have is taken to have had its later holder all along.
        later_holders = {storage.serial: storage.holder for storage in self.storages}
        for storage in earlier.storages:
            for name, sign in (storage.holder, -1), (later_holders.get(storage.serial, storage.holder), 1):
                old_bytes[name, storage.device] += sign * storage.bytes
                old_tensors[name, storage.device] += sign
        grown = []
        for holder in self.holders:
            key = holder.name, holder.device
            change = Holder(
                *key, holder.bytes - old_bytes[key], holder.tensors - old_tensors[key], holder.graphs - old_graphs[key]
            )
            if change.bytes > 0 or (change.bytes == 0 and change.graphs > 0):
                grown.append(change)
        unattributed = self.unattributed_bytes
        if unattributed is not None:
            unattributed -= earlier.unattributed_bytes or 0
        cut_short = self.cut_short or earlier.cut_short
        return Snapshot(self.step, largest_first(grown), unattributed, cut_short, since_step=earlier.step or 0)

    def as_json(self) -> dict[str, Any]:
        """Returns the fields that mean something outside this process."""
        fields = asdict(replace(self, storages=()))
        del fields["storages"]
        return fields

    @property
    def title(self) -> str:
        totals: dict[str, int] = {}
        for holder in self.holders:
            totals[holder.device] = totals.get(holder.device, 0) + holder.bytes
        amounts = ", ".join(f"{size(amount)} on {device}" for device, amount in totals.items())
        if self.since_step is not None:
            return f"what grew from step {self.since_step:,} to step {self.step or 0:,}: {amounts or 'nothing'}"
        when = "now" if self.step is None else f"after step {self.step:,}"
        return f"tensors alive {when}: {amounts or 'none'}"

    def rows(self) -> list[tuple[str, ...]]:
        """Returns the table, with its heading, in which the smallest holders share a row. It is empty for no holder."""
        shown = list(self.holders[:_HOLDERS_SHOWN])
        rest = self.holders[_HOLDERS_SHOWN:]
        for device in dict.fromkeys(holder.device for holder in rest):
            small = [holder for holder in rest if holder.device == device]
            sums = (sum(getattr(holder, figure) for holder in small) for figure in _FIGURES)
            shown.append(Holder(f"({len(small):,} more)", device, *sums))
        rows: list[tuple[str, ...]] = [
            (holder.name, holder.device, size(holder.bytes), f"{holder.tensors:,}", f"{holder.graphs:,}")
            for holder in shown
        ]
        return [("holder", "device", "memory", "tensors", "graphs"), *rows] if rows else []

    def notes(self) -> list[str]:
        notes = [f"cut short: {self.cut_short}"] if self.cut_short else []
        if self.unattributed_bytes:
            what = "the allocator's rounding, workspaces, and tensors that only C++ holds"
            notes.insert(0, f"{size(self.unattributed_bytes)} on the devices belongs to no variable: {what}")
        return notes

    def __str__(self) -> str:
        return "\n".join([f"gradwatch: {self.title}", *table(self.rows(), words=(0, 1)), *self.notes()])

    def _repr_html_(self) -> str:
        rows = self.rows()
        return markup.block(
            markup.line(self.title), markup.table(rows) if rows else "", *map(markup.line, self.notes())
        )


@dataclass(frozen=True)
class ThreadStack:
    """Where one thread stands, outermost frame first. It holds no value of any variable."""

    name: str
    is_training: bool
    frames: tuple[Site, ...]

    def __str__(self) -> str:
        lines = [f"thread {self.name}{', which trains' if self.is_training else ''}:"]
        for site in self.frames:
            lines.append(f"  {site} in {site.function}")
            if site.source:
                lines.append(f"      {site.source}")
        return "\n".join(map(printable, lines))


def largest_first(holders: list[Holder]) -> tuple[Holder, ...]:
    return tuple(sorted(holders, key=lambda holder: (-holder.bytes, -holder.graphs, holder.name)))
