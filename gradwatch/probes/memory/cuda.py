"""Reads the CUDA allocator's counters. They live on the host, so a read makes no context and waits for no kernel."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from gradwatch.interrupts import pass_on
from gradwatch.records import DeviceMemory

_STEPS_BETWEEN_SURVEYS = 16


@dataclass
class Device:
    """A device on which this process has reserved memory."""

    index: int
    name: str
    uuid: str | None
    total_bytes: int
    fraction: float = 1.0
    outside_readings: deque[int] = field(default_factory=lambda: deque(maxlen=3))
    # Memory that the allocator cannot have: other processes, the CUDA context, NCCL.
    outside_bytes: int = 0

    def note_free(self, free: int, reserved: int) -> None:
        """Works from what is free, as NVML's total and used bytes include a reserve that CUDA's total leaves out."""
        # The driver and the allocator are read at different moments, so one high reading means little.
        self.outside_readings.append(max(0, self.total_bytes - free - reserved))
        self.outside_bytes = min(self.outside_readings)


class Allocator:
    def __init__(self) -> None:
        self.devices: dict[str, Device] = {}
        self._expandable = expandable_segments()
        self._reads = 0

    @cached_property
    def backend(self) -> str:
        """Ask only once CUDA is initialised: a CPU build has no answer, and until then the user may swap it."""
        return torch.cuda.get_allocator_backend()

    @property
    def has_statistics(self) -> bool:
        return self.backend in ("native", "cudaMallocAsync")

    def read(self) -> tuple[tuple[DeviceMemory, ...], int | None]:
        """The devices in use, and pinned host bytes."""
        if not torch.cuda.is_initialized() or not self.has_statistics:
            return (), None
        # cudaMallocAsync asks the driver for its figures, which a graph capture may not allow.
        if self.backend != "native" and self._capturing():
            return (), None
        self._reads += 1
        if self._reads <= 4 or self._reads % _STEPS_BETWEEN_SURVEYS == 0:
            self.survey()
        return tuple([self._read_device(device) for device in self.devices.values()]), _pinned_bytes()

    def survey(self) -> None:
        """Finds devices that came into use, and the user's cap on them."""
        if not torch.cuda.is_initialized() or not self.has_statistics or self._capturing():
            return
        for index in range(torch.cuda.device_count()):
            name = f"cuda:{index}"
            if name not in self.devices:
                stats = torch.cuda.memory_stats_as_nested_dict(index)
                if _stat(stats, "reserved_bytes") or _stat(stats, "reserved_bytes", "peak"):
                    properties = torch.cuda.get_device_properties(index)
                    uuid = getattr(properties, "uuid", None)
                    self.devices[name] = Device(index, name, str(uuid) if uuid else None, properties.total_memory)
        # Some releases switch to the device that they are asked about, so only the current one is.
        current = self.devices.get(f"cuda:{torch.cuda.current_device()}")
        if current and self.backend == "native" and hasattr(torch.cuda, "get_per_process_memory_fraction"):
            current.fraction = torch.cuda.get_per_process_memory_fraction(current.index)

    def _capturing(self) -> bool:
        # Asking about the stream of a device that is not in use could make a context there.
        return f"cuda:{torch.cuda.current_device()}" in self.devices and torch.cuda.is_current_stream_capturing()

    def _read_device(self, device: Device) -> DeviceMemory:
        stats = torch.cuda.memory_stats_as_nested_dict(device.index)
        reserved = _stat(stats, "reserved_bytes") or 0
        limit = min(int(device.total_bytes * device.fraction), device.total_bytes - device.outside_bytes)
        # cudaMallocAsync reports 0 for all that it does not track.
        detail = stats if self.backend == "native" else {}
        split = _stat(detail, "inactive_split_bytes")
        return DeviceMemory(
            device.name,
            allocated_bytes=_stat(stats, "allocated_bytes") or 0,
            reserved_bytes=reserved,
            active_bytes=_stat(stats, "active_bytes"),
            requested_bytes=_stat(detail, "requested_bytes"),
            # The free parts of expandable segments are not counted, so 0 would claim too much.
            inactive_split_bytes=None if self._expandable and not split else split,
            peak_bytes=_stat(stats, "allocated_bytes", "peak"),
            segments=_stat(detail, "segment"),
            retries=detail.get("num_alloc_retries"),
            ooms=detail.get("num_ooms"),
            limit_bytes=max(limit, reserved),
        )


def _pinned_bytes() -> int | None:
    if not hasattr(torch.cuda, "host_memory_stats_as_nested_dict"):
        return None
    stats = torch.cuda.host_memory_stats_as_nested_dict()
    # Older releases call the pool's size `reserved_bytes`, and the part in use `allocated_bytes`.
    amount: int | None = (stats.get("reserved_bytes") or stats.get("allocated_bytes") or {}).get("current")
    return amount


def _stat(stats: Mapping[str, Any], family: str, which: str = "current") -> int | None:
    try:
        value: int = stats[family]["all"][which]
    except KeyError as error:
        pass_on(error)
        return None
    return value


def expandable_segments() -> bool:
    settings = ",".join(os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    return re.search(r"expandable_segments\s*:\s*True", settings) is not None
