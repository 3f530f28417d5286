"""The slowest rank of a job and the heaviest, and why.

All ranks take as long over a step, since they wait for one another. The slowest is the one that waits least.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from gradwatch.profiles import BACKWARD, DATA, FORWARD, UPDATE
from gradwatch.status import Status
from gradwatch.support.wording import duration, size

# A rank stands out once it takes this share of a step more than the others, or this share of their memory more.
_LEAST_SHARE = 0.1
# The others must be seen to wait for at least this share of that time.
_LEAST_SHARE_WAITED = 0.5
# Python and its libraries differ by this much between ranks, as when only one has loaded a tracker.
_LEAST_HOST_BYTES = 64 * 2**20
# In this order, since a rank that waits for another does so in its forward or its backward.
_DELAYS = {
    DATA: "waits {} a step for data, or works between steps",
    UPDATE: "spends {} a step in its update",
    FORWARD: "spends {} a step in its forward",
}
_USES = {"optimizer": "optimizer state", "retained": "retained graphs and tensors", "other": "other memory"}


@dataclass(frozen=True)
class Outlier:
    """`rank` is None where no rank stands out."""

    rank: int | None
    why: str

    def __str__(self) -> str:
        return self.why if self.rank is None else f"rank {self.rank} {self.why}"


def outliers(statuses: Sequence[Status]) -> dict[str, Outlier]:
    """Returns "slowest" and "heaviest", as far as several ranks have measured them."""
    # The watch with most steps stands for its rank.
    ranks = {
        status.identity.rank: status for status in sorted(statuses, key=lambda status: status.steps) if status.steps
    }
    if len(ranks) < 2:
        return {}
    found = {"slowest": _slowest(ranks), "heaviest": _heaviest(ranks)}
    return {name: outlier for name, outlier in found.items() if outlier}


def _slowest(ranks: Mapping[int, Status]) -> Outlier | None:
    # The host's clock shows a wait for the device in whichever phase happens to block.
    is_by_device = all(any(status.device_seconds) for status in ranks.values())
    phases = {
        rank: [(seconds or 0) / (1 if is_by_device else status.steps) for seconds in times]
        for rank, status in ranks.items()
        if len(times := status.device_seconds if is_by_device else status.phase_seconds) > UPDATE
    }
    if len(phases) < 2:
        return None
    step_seconds = median(map(sum, phases.values()))
    for phase, delay in _DELAYS.items():
        rank = max(phases, key=lambda rank: phases[rank][phase])
        own = phases[rank]
        usual = [median(times) for times in zip(*(phases[other] for other in phases if other != rank), strict=True)]
        excess = own[phase] - usual[phase]
        waited = sum(usual[later] - own[later] for later in (FORWARD, BACKWARD) if later != phase)
        if excess > _LEAST_SHARE * step_seconds and waited > _LEAST_SHARE_WAITED * excess:
            others = f"the others take {duration(usual[phase])}, and wait for it"
            return Outlier(rank, f"{delay.format(duration(own[phase]))}; {others}")
    return Outlier(None, "no rank is seen to hold the others up")


def _heaviest(ranks: Mapping[int, Status]) -> Outlier | None:
    records = {rank: status.current for rank, status in ranks.items() if status.current}
    is_on_device = all(record.devices for record in records.values())
    if is_on_device:
        used = {rank: sum(device.allocated_bytes for device in record.devices) for rank, record in records.items()}
    else:
        used = {rank: record.host.used_bytes for rank, record in records.items() if record.host}
    if len(used) < 2:
        return None
    rank = max(used, key=used.__getitem__)
    others = sorted((other for other in used if other != rank), key=used.__getitem__)
    typical = others[(len(others) - 1) // 2]
    where = "its device" if is_on_device else "the host"
    excess = used[rank] - used[typical]
    if excess <= max(_LEAST_SHARE * used[typical], 0 if is_on_device else _LEAST_HOST_BYTES):
        return Outlier(None, f"no rank stands out; each holds up to {size(used[rank])} on {where}")
    why = f"holds {size(used[rank])} on {where}, against {size(used[typical])} on rank {typical}"
    more = _uses(ranks[rank], is_on_device) - _uses(ranks[typical], is_on_device)
    for use, amount in more.most_common(1):
        why += f"; the largest part of that, {size(min(amount, excess))}, is {_USES.get(use, use)}"
    return Outlier(rank, why)


def _uses(status: Status, is_on_device: bool) -> Counter[str]:
    uses = Counter[str]()
    for use in (status.current.memory if status.current else None) or ():
        if (use.device != "cpu") == is_on_device:
            uses[use.category] += use.bytes
    return uses
