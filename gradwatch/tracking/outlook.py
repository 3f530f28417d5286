"""Follows each device's and the host's readings over time, and reports where they lead."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from gradwatch.detectors import worker_leak
from gradwatch.monitors.context import Context
from gradwatch.probes.memory import cuda, host
from gradwatch.probes.memory.limits import Limit
from gradwatch.records import DeviceMemory, Forecast, Holding, HostMemory, Severity, Site, StepRecord
from gradwatch.rules.memory import fragmentation, memory_exhaustion
from gradwatch.tracking.trend import Rise, Trend
from gradwatch.wording import size

Holders = Callable[[bool], Sequence[Holding]]

_LIMIT_SOURCES = {
    "stated": "GRADWATCH_HOST_MEMORY_LIMIT",
    "cgroup": "the job's cgroup",
    "machine": "the machine's memory",
}


class Outlook:
    def __init__(self, device: str, context: Context, holders: Holders) -> None:
        self.device = device
        self.trend = Trend()
        self.forecast: Forecast | None = None
        self.recent: deque[tuple[int, int]] = deque(maxlen=32)
        self._context = context
        self._holders = holders
        self._severity: Severity | None = None

    def _judge(self, rise: Rise | None, limit: int | None, limit_source: str, notes: Sequence[str] = ()) -> None:
        earlier, findings = self._severity, {}
        self.forecast = self._severity = None
        if rise and limit:
            self.forecast = memory_exhaustion.forecast(self.device, rise, limit)
            self._severity = memory_exhaustion.severity(rise, limit, earlier)
            if self._severity:
                findings[self.device] = memory_exhaustion.check(
                    self._severity, self.forecast, rise, limit_source, self._holders(False), notes
                )
        if findings or earlier:
            self._context.report(f"exhaustion {self.device}", findings)


class DeviceOutlook(Outlook):
    def __init__(self, device: str, context: Context, holders: Holders) -> None:
        super().__init__(device, context, holders)
        self.activations = 0
        self._retries = fragmentation.Retries()
        self._last: DeviceMemory | None = None
        self._step_peak: int | None = None

    def add(self, record: StepRecord, memory: DeviceMemory, outside: int) -> None:
        last, self._last = self._last, memory
        self.recent.append((record.step, memory.allocated_bytes))
        # torch's peak is a record since the last reset. It tells of this step only if it moved, and not even then
        # if the step probed for the limit. Behind an old record, the activations are the best guess.
        peak = estimate = memory.allocated_bytes + self.activations
        if last and memory.peak_bytes and memory.peak_bytes != last.peak_bytes and memory.ooms == last.ooms:
            peak = self._step_peak = memory.peak_bytes
        if self.trend.add(record.step, record.time, memory.allocated_bytes, peak, memory.limit_bytes):
            source = f"what {size(outside)} of other use leaves" if outside else "all that the allocator may take"
            self._judge(self.trend.rise, memory.limit_bytes, source)
        if self._retries.add(record.step, memory):
            findings = {}
            if self._retries.habitual:
                need = max(estimate, self._step_peak or (0 if self.activations else memory.peak_bytes or 0))
                findings[self.device] = fragmentation.check(memory, need, outside, cuda.expandable_segments())
            self._context.report(f"fragmentation {self.device}", findings)


class HostOutlook(Outlook):
    def __init__(self, context: Context, holders: Holders) -> None:
        super().__init__("cpu", context, holders)
        self._workers = Trend()
        # All that counts against the limit. Eight ranks that leak alike reach it eight times as soon.
        self._everyone = Trend()
        self._limit: Limit | None = None
        self._datasets: list[tuple[str, Site | None]] | None = None

    def add(self, record: StepRecord, memory: HostMemory, limit: Limit, surge: int) -> None:
        step, time, used = record.step, record.time, memory.used_bytes
        self.recent.append((step, used))
        if memory.worker_bytes is not None and (memory.workers or self._datasets is not None):
            self._add_workers(record, memory.worker_bytes, memory.workers or 0)
        if self._limit and (limit.source, limit.bytes) != (self._limit.source, self._limit.bytes):
            self._everyone = Trend()
        self._limit = limit
        ours = max(1, limit.bytes - limit.others)
        news = self.trend.add(step, time, used, used + surge, ours)
        if limit.source != "stated":
            news |= self._everyone.add(step, time, used + limit.others, used + limit.others + surge, limit.bytes)
        if not news:
            return
        rise, joint, source = self.trend.rise, self._everyone.rise, _LIMIT_SOURCES[limit.source]
        notes = []
        if rise and self._workers.rise and self._workers.rise.bytes_per_step > rise.bytes_per_step / 4:
            notes.append(f"worker processes account for {size(self._workers.rise.bytes_per_step)} a step")
        if rise and joint and joint.bytes_per_step > 1.2 * rise.bytes_per_step and joint.span > rise.span / 2:
            notes.append(f"this rank adds {size(rise.bytes_per_step)} a step, and other processes the rest")
            self._judge(joint, limit.bytes, source, notes)
        else:
            self._judge(
                rise, ours, f"{source}, less {size(limit.others)} of other use" if limit.others else source, notes
            )

    def _add_workers(self, record: StepRecord, used: int, workers: int) -> None:
        if not self._workers.add(record.step, record.time, used, used):
            return
        rise = self._workers.rise
        if workers and rise and worker_leak.is_leak(rise):
            if self._datasets is None:
                self._datasets = host.loader_datasets()
            finding = worker_leak.check(rise, workers, self._datasets, pressing=self._severity is not None)
            self._context.report("workers", {"workers": finding})
        elif self._datasets is not None:
            self._datasets = None
            self._context.report("workers", {})
