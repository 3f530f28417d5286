"""Device and host memory: each step's readings, and what the memory is used for."""

from collections.abc import Mapping

import torch

from gradwatch.config import Settings
from gradwatch.guard import Guard
from gradwatch.probes.memory import breakdown, cuda, oom
from gradwatch.probes.memory.host import Host
from gradwatch.probes.memory.nvml import Nvml
from gradwatch.probes.tensors import tensors_in
from gradwatch.records import DeviceMemory, Forecast, GpuReading, HostMemory, MemoryUse, StepRecord
from gradwatch.tracking.graphs import Graphs
from gradwatch.tracking.models import Models
from gradwatch.tracking.optimizers import Optimizers
from gradwatch.tracking.outlook import DeviceOutlook, HostOutlook, Outlook


class Memory:
    """`gpus`, `forecasts` and `close` may be called from any thread; the rest belongs to the training thread."""

    def __init__(
        self, settings: Settings, guard: Guard, models: Models, optimizers: Optimizers, graphs: Graphs
    ) -> None:
        self.allocator = cuda.Allocator()
        self.history = oom.History()
        # The latest readings.
        self.devices: tuple[DeviceMemory, ...] = ()
        self.host_outlook = HostOutlook()
        # Replaced whole, so that other threads need no lock.
        self.device_outlooks: dict[str, DeviceOutlook] = {}
        self._keeps_history = settings.oom_snapshot
        self._guard, self._models, self._optimizers, self._graphs = guard, models, optimizers, graphs
        self._nvml = Nvml(guard)
        self._host = Host(settings.host_memory_limit, guard)
        self._gpus: tuple[GpuReading, ...] = ()

    def read_devices(self) -> tuple[tuple[DeviceMemory, ...], int | None]:
        """The devices in use, and pinned host bytes."""
        return (self._guard.run("cuda", self._read_allocator) if torch.cuda.is_initialized() else None) or ((), None)

    def read_host(self) -> HostMemory | None:
        if host := self._guard.run("host", self._host.read):
            self._guard.up("host")
        else:
            self._guard.off("host", "this process's memory cannot be read")
        return host

    def after_step(self, host: HostMemory | None, retained: Mapping[str, int]) -> tuple[MemoryUse, ...]:
        activations = self._graphs.last_walked.saved_bytes
        for name, outlook in self.device_outlooks.items():
            outlook.activations = activations.get(name, 0)
        in_use = {memory.device: memory.allocated_bytes for memory in self.devices}
        if host:
            in_use["cpu"] = host.process_bytes
        return self.uses(activations, retained, in_use)

    def uses(
        self, activations: Mapping[str, int], retained: Mapping[str, int], in_use: Mapping[str, int]
    ) -> tuple[MemoryUse, ...]:
        """The mappings hold bytes by device."""
        parameters = list(self._models.parameters().values())
        # Another thread's optimizer has gradients that must not be read.
        elsewhere = self._models.parameter_ids.difference(map(id, parameters))
        optimizers = [
            optimizer
            for tracked, optimizer in self._optimizers.live()
            if (tracked.owned or not self._optimizers.any_owned)
            and (not elsewhere or elsewhere.isdisjoint(map(id, tensors_in(optimizer))))
        ]
        uses = breakdown.measure(parameters, list(self._models.buffers().values()), optimizers)
        return breakdown.complete(uses, activations, retained, in_use)

    def follow(self, record: StepRecord) -> bool:
        """Adds a step to the outlooks. True if any of them has news."""
        news = False
        for memory in record.devices:
            outside = self.allocator.devices[memory.device].outside_bytes
            news |= self.device_outlooks[memory.device].add(record, memory, outside)
        if record.host and self._host.limit:
            news |= self.host_outlook.add(record, record.host, self._host.limit, self._host.surge)
        return news

    def outlooks(self) -> list[Outlook]:
        return [*self.device_outlooks.values(), self.host_outlook]

    def forecasts(self) -> tuple[Forecast, ...]:
        prospects = [(outlook.device, outlook.prospect) for outlook in self.outlooks()]
        return tuple(prospect.rise.forecast(device, prospect.limit) for device, prospect in prospects if prospect)

    def gpus(self) -> tuple[GpuReading, ...]:
        return self._nvml.readings()

    def close(self) -> None:
        self._nvml.close()
        self._host.close()

    def _read_allocator(self) -> tuple[tuple[DeviceMemory, ...], int | None]:
        if not self.allocator.has_statistics:
            self._guard.off("cuda", f"the {self.allocator.backend} allocator keeps no statistics")
        self.devices, pinned = self.allocator.read()
        known = self.allocator.devices
        if len(known) != len(self.device_outlooks):
            self._guard.up("cuda")
            if self._keeps_history:
                self._guard.run("snapshot", self.history.start)
            self.device_outlooks = {name: self.device_outlooks.get(name) or DeviceOutlook(name) for name in known}
            self._nvml.follow({name: device.uuid for name, device in known.items()})
        gpus = self._nvml.readings()
        if gpus is not self._gpus:
            self._gpus = gpus
            reserved = {memory.device: memory.reserved_bytes for memory in self.devices}
            for gpu in gpus:
                if gpu.total_bytes and gpu.used_bytes is not None and gpu.device in reserved:
                    known[gpu.device].note_free(gpu.total_bytes - gpu.used_bytes, reserved[gpu.device])
        return self.devices, pinned
