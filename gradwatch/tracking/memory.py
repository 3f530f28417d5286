"""Device and host memory: the readings for each step, their trends, and the post-mortem."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from gradwatch.interrupts import pass_on
from gradwatch.monitors.context import Context
from gradwatch.probes import frames
from gradwatch.probes.memory import breakdown, cuda, oom
from gradwatch.probes.memory.host import Host
from gradwatch.probes.memory.nvml import Nvml
from gradwatch.records import DeviceMemory, Forecast, GpuReading, HostMemory, MemoryUse, StepRecord
from gradwatch.rules.memory import out_of_memory
from gradwatch.rules.memory.out_of_memory import Failure, Scene
from gradwatch.tracking.outlook import DeviceOutlook, Holders, HostOutlook


@dataclass(frozen=True)
class Inventory:
    """Live objects, lent for one call. The mappings hold bytes by device, and are empty if unknown."""

    parameters: Sequence[torch.Tensor]
    buffers: Sequence[torch.Tensor]
    optimizers: Sequence[torch.optim.Optimizer]
    activations: Mapping[str, int]
    retained: Mapping[str, int]


class MemoryMonitor:
    """`gpus` and `forecasts` may be called from any thread; the rest belongs to the training thread."""

    def __init__(self, context: Context, inventory: Callable[[], Inventory], holders: Holders) -> None:
        self._context = context
        self._inventory = inventory
        self._holders = holders
        self._allocator = cuda.Allocator()
        self._nvml = Nvml(context.guard)
        self._host = Host(context.settings.host_memory_limit, context.guard)
        self._history = oom.History()
        self._host_outlook = HostOutlook(context, holders)
        # Replaced whole, so that other threads need no lock.
        self._outlooks: dict[str, DeviceOutlook] = {}
        self._devices: tuple[DeviceMemory, ...] = ()
        self._gpus: tuple[GpuReading, ...] = ()
        # An out-of-memory error that the user may yet survive, and the step that it broke.
        self._unsettled: tuple[int, Failure, Scene] | None = None

    def allocator(self) -> tuple[tuple[DeviceMemory, ...], int | None]:
        if not torch.cuda.is_initialized():
            return (), None
        # In a part of its own, so that a CUDA failure leaves the host's figures running.
        return self._context.guard.run("cuda", self._read_allocator) or ((), None)

    def sample(self) -> tuple[HostMemory | None, tuple[MemoryUse, ...]]:
        guard = self._context.guard
        host = guard.run("host", self._host.read)
        if host:
            guard.up("host")
        else:
            guard.off("host", "this process's memory cannot be read")
        in_use = {memory.device: memory.allocated_bytes for memory in self._devices}
        if host:
            in_use["cpu"] = host.process_bytes
        return host, guard.run("breakdown", self._breakdown, in_use) or ()

    def observe(self, record: StepRecord) -> None:
        for memory in record.devices:
            outside = self._allocator.devices[memory.device].outside_bytes
            self._outlooks[memory.device].add(record, memory, outside)
        if record.host and self._host.limit:
            self._host_outlook.add(record, record.host, self._host.limit, self._host.surge)

    def on_error(self, error: BaseException) -> None:
        # The holder search waits for close(): some loops skip a batch that does not fit many times an hour.
        if found := _out_of_memory_in(error):
            self._unsettled = (self._context.step(), *self._examine(*found))

    def close(self, error: BaseException | None) -> None:
        try:
            self._post_mortem(error)
        finally:
            self._nvml.close()
            self._host.close()
            self._history.stop()

    def gpus(self) -> tuple[GpuReading, ...]:
        return self._nvml.readings()

    def forecasts(self) -> tuple[Forecast, ...]:
        forecasts = [outlook.forecast for outlook in (*self._outlooks.values(), self._host_outlook)]
        return tuple(forecast for forecast in forecasts if forecast)

    def _read_allocator(self) -> tuple[tuple[DeviceMemory, ...], int | None]:
        if not self._allocator.has_statistics:
            self._context.guard.off("cuda", f"the {self._allocator.backend} allocator keeps no statistics")
        self._devices, pinned = self._allocator.read()
        known = self._allocator.devices
        if len(known) != len(self._outlooks):
            self._context.guard.up("cuda")
            if self._context.settings.oom_snapshot:
                self._context.guard.run("snapshot", self._history.start)
            self._outlooks = {
                name: self._outlooks.get(name) or DeviceOutlook(name, self._context, self._holders) for name in known
            }
            self._nvml.follow({name: device.uuid for name, device in known.items()})
        gpus = self._nvml.readings()
        if gpus is not self._gpus:
            self._gpus = gpus
            reserved = {memory.device: memory.reserved_bytes for memory in self._devices}
            for gpu in gpus:
                if gpu.total_bytes and gpu.used_bytes is not None and gpu.device in reserved:
                    known[gpu.device].note_free(gpu.total_bytes - gpu.used_bytes, reserved[gpu.device])
        return self._devices, pinned

    def _breakdown(self, in_use: Mapping[str, int], mid_step: bool = False) -> tuple[MemoryUse, ...]:
        inventory = self._inventory()
        for name, outlook in self._outlooks.items():
            outlook.activations = inventory.activations.get(name, 0)
        uses = breakdown.measure(inventory.parameters, inventory.buffers, inventory.optimizers)
        # The last step's activations say nothing of a step that broke off; its own are part of `other`.
        return breakdown.complete(uses, {} if mid_step else inventory.activations, inventory.retained, in_use)

    def _examine(self, error: BaseException, failure: Failure) -> tuple[Failure, Scene]:
        guard = self._context.guard
        guard.run("cuda", self._allocator.survey)
        devices = {memory.device: memory for memory in self.allocator()[0]}
        if failure.device == "cuda" and devices:
            failure = replace(failure, device=max(devices.values(), key=lambda memory: memory.reserved_bytes).device)
        used = limit = None
        outside = 0
        if memory := devices.get(failure.device):
            used, limit = failure.allocated or memory.allocated_bytes, memory.limit_bytes
            device = self._allocator.devices[failure.device]
            outside = device.outside_bytes
            if failure.free is not None and failure.cached is not None:
                outside = max(0, device.total_bytes - failure.free - failure.cached - used)
        elif failure.device == "cpu" and (host := guard.run("host", self._host.read)):
            used, limit = host.process_bytes, host.limit_bytes
        outlook = self._host_outlook if failure.device == "cpu" else self._outlooks.get(failure.device)
        recent = list(outlook.recent) if outlook else []
        return failure, Scene(
            site=frames.error_site(error) or frames.user_site(),
            used=used,
            limit=limit,
            outside=outside,
            expandable=cuda.expandable_segments(),
            uses=guard.run("breakdown", self._breakdown, {failure.device: used} if used else {}, True) or (),
            holders=(),
            rise=outlook.trend.rise if outlook else None,
            recent=recent[:1] + recent[1:][-1:],
        )

    def _post_mortem(self, error: BaseException | None) -> None:
        # torch.multiprocessing.spawn, and many scripts, catch the error and call sys.exit(1).
        leaving = sys.exc_info()[1]
        if error is None and isinstance(leaving, SystemExit) and leaving.code:
            error = leaving
        unsettled, self._unsettled = self._unsettled, None
        if oom.inside_batch_size_finder():
            return
        found = _out_of_memory_in(error)
        # detach() in a `finally` block cannot be told from one in an `except` block that goes on to retry.
        if seen := found or _out_of_memory_in(leaving):
            failure, scene = self._examine(*seen)
        elif unsettled and unsettled[0] == self._context.step() and (error or not threading.main_thread().is_alive()):
            # The process is ending, and whoever caught the error took no further step.
            _, failure, scene = unsettled
        else:
            return
        # The search is cut short on a large heap, and may then miss a holder that is already known.
        searched = self._context.guard.run("post-mortem", self._holders, True) or ()
        holders = list({holder.path: holder for holder in (*self._holders(False), *searched)}.values())
        finding = out_of_memory.check(failure, replace(scene, holders=holders), fatal=found is not None)
        if found and self._context.settings.oom_snapshot and failure.device.startswith("cuda"):
            note = self._context.guard.run("snapshot", self._save_snapshot) or "snapshot: not saved"
            finding = replace(finding, notes=(*finding.notes, note))
        self._context.report("out of memory", {failure.device: finding})

    def _save_snapshot(self) -> str:
        if not oom.has_snapshots():
            return "snapshot: not saved, as only the native allocator makes them"
        identity = self._context.identity
        name = re.sub(r"[^\w.-]+", "_", identity.run)[:100] + f"-rank{identity.rank}-{os.getpid()}-oom.pickle"
        path = (self._context.settings.log_dir or Path("gradwatch-logs").absolute()) / name
        try:
            oom.save_snapshot(path)
        except OSError as error:
            pass_on(error)
            return f"snapshot: not saved to {path} ({error.strerror})"
        return f"snapshot: {path}, which opens at https://pytorch.org/memory_viz"


def _out_of_memory_in(error: BaseException | None) -> tuple[BaseException, Failure] | None:
    """Trainers wrap the error in their own, and clean-up code may fail on top of it."""
    for _ in range(8):
        if error is None:
            break
        if failure := out_of_memory.recognise(error):
            return error, failure
        # Ctrl-C during a retry with a smaller batch is no death by memory.
        error = None if isinstance(error, KeyboardInterrupt) else error.__cause__ or error.__context__
    return None
