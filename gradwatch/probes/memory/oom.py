"""What a post-mortem asks of the process: whether someone will retry, and a snapshot for PyTorch's memory viewer."""

from __future__ import annotations

import os
import pickle
from pathlib import Path

import torch

from gradwatch.probes import frames

# An event with its Python stack takes a few KiB.
_EVENTS = 5000
_BATCH_SIZE_FINDERS = ("accelerate.utils.memory", "tuner.batch_size_scaling")


def inside_batch_size_finder() -> bool:
    """Whether a caller further out is known to catch the error and try a smaller batch."""
    return any(str(frame.f_globals.get("__name__")).endswith(_BATCH_SIZE_FINDERS) for frame in frames.stack())


class History:
    """The allocator's record of events is process-wide, so one that the user started is left as it is."""

    def __init__(self) -> None:
        self._ours = False

    def start(self) -> None:
        # Where torch cannot say whether the user is recording, the snapshot goes without events.
        recording = getattr(torch._C, "_cuda_isHistoryEnabled", lambda: True)
        if has_snapshots() and not recording():
            torch.cuda.memory._record_memory_history("all", context="alloc", stacks="python", max_entries=_EVENTS)
            self._ours = True

    def stop(self) -> None:
        if self._ours:
            self._ours = False
            torch.cuda.memory._record_memory_history(None)


def has_snapshots() -> bool:
    return bool(torch.cuda.is_initialized()) and torch.cuda.get_allocator_backend() == "native"


def save_snapshot(path: Path) -> None:
    snapshot = torch.cuda.memory._snapshot()
    snapshot["device_traces"] = [events[-_EVENTS:] for events in snapshot["device_traces"]]
    path.parent.mkdir(parents=True, exist_ok=True)
    # A launcher kills the other ranks when one dies, and half a file would pass for a snapshot.
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(pickle.dumps(snapshot, protocol=4))
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
