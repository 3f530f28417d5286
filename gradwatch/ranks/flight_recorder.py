"""Asks torch's flight recorder which collective has not ended.

NCCL has one recorder, and gloo another from torch 2.8 on. Their JSON has no stacks, which could deadlock on the GIL.
"""

import json
import math
from typing import Any, NamedTuple

from gradwatch.ranks.notes import Collective
from gradwatch.read.private import find
from gradwatch.read.values import graphs_under_capture

_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")


class Pending(NamedTuple):
    collective: Collective
    # The Unix time at which it was started, from which its timeout counts.
    began: float
    timeout: float | None


class FlightRecorder:
    def __init__(self) -> None:
        # Whether it records this job's collectives.
        self.is_on = False
        self._statuses: list[dict[str, Any]] = []
        self._pending: Pending | None = None

    def oldest_pending(self) -> Pending | None:
        """Returns the oldest collective that has not ended. On a device, the host may have queued many behind it."""
        # NCCL's recorder asks about CUDA events, which would spoil a capture.
        if graphs_under_capture:
            return None
        dumps = [dump for name in _DUMPS if (dump := find(f"_C._distributed_c10d.{name}"))]
        statuses = [json.loads(dump(False, False)).get("pg_status") or {} for dump in dumps]
        self.is_on = any(statuses)
        # The entries take 50 ms to read, so that is done once for each stall.
        if statuses != self._statuses:
            self._statuses = statuses
            behind = [dump for dump, status in zip(dumps, statuses, strict=True) if _is_behind(status)]
            entries = [entry for dump in behind for entry in json.loads(dump(True, True)).get("entries", ())]
            self._pending = oldest_of(entries)
        return self._pending


def _is_behind(status: dict[str, Any]) -> bool:
    return any(group["last_enqueued_collective"] != group["last_completed_collective"] for group in status.values())


def oldest_of(entries: list[dict[str, Any]]) -> Pending | None:
    # gloo never changes `state`. NCCL does, and retires an entry only when its watchdog next looks.
    unfinished = [entry for entry in entries if not entry["retired"] and entry["state"] != "completed"]
    entry = min(unfinished, key=lambda entry: entry["time_created_ns"], default=None)
    if entry is None:
        return None
    # Such as "gloo:barrier", "nccl:all_reduce_barrier", "nccl:_all_gather_base" or "nccl:send 0->1".
    name = entry["profiling_name"].partition(":")[2].partition(" ")[0].strip("_").removesuffix("_base")
    collective = Collective(
        "barrier" if name.endswith("barrier") else name,
        group=str(entry["process_group"][0]),
        number=None if entry["is_p2p"] else entry["collective_seq_id"],
        elements=sum(map(math.prod, entry["input_sizes"])),
    )
    return Pending(collective, entry["time_created_ns"] / 1e9, entry.get("timeout_ms", 0) / 1000 or None)
