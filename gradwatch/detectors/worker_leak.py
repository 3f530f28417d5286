"""The memory of DataLoader workers keeps growing. Reported as a `host_leak`."""

from __future__ import annotations

from collections.abc import Sequence

from gradwatch.records import Finding, Site
from gradwatch.rules.leaks.host_leak import RULE
from gradwatch.tracking.trend import Rise
from gradwatch.wording import count, names, size

# Workers fill their prefetch queues and import what they need in the first steps.
_LEAST_STEPS = 64
_LEAST_GROWTH = 100 * 2**20
# Under glibc, a correct worker's heap grows by about one item a batch for its first 130 batches or so.
_SETTLING_BATCHES = 256


def is_leak(rise: Rise) -> bool:
    return rise.span >= _LEAST_STEPS and rise.growth >= _LEAST_GROWTH


def check(rise: Rise, workers: int, datasets: Sequence[tuple[str, Site | None]], pressing: bool) -> Finding:
    """`pressing` says that the host is already forecast to run out."""
    settled = pressing or rise.span >= _SETTLING_BATCHES * workers
    notes = [f"the workers load from {names([name for name, _ in datasets])}"] if datasets else []
    if not settled:
        notes.append("a new worker's heap grows for a while by itself; this becomes a warning if it goes on")
    who = count(workers, "DataLoader worker" if datasets else "worker")
    return RULE.finding(
        "warning" if settled else "info",
        "DataLoader workers" if datasets else "worker processes",
        f"the memory of {who} grew by {size(rise.growth)} since step {rise.since:,}, "
        f"{size(rise.bytes_per_step)} a step",
        fix=(
            "cap any cache that the data set or collate_fn fills, since each worker has its own; and keep large "
            "indexes in arrays or tensors, since a forked worker copies each Python object that it reads"
        ),
        site=datasets[0][1] if len(datasets) == 1 else None,
        notes=notes,
    )
