"""Turns the status of watches into Prometheus text. Series are built anew each time, so stale ones vanish."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CollectorRegistry, Metric

from gradwatch.kinds import KINDS
from gradwatch.module_tree import fold
from gradwatch.profiles import PHASES
from gradwatch.records import Finding
from gradwatch.report.checks import checks_of
from gradwatch.status import Status
from gradwatch.support.wording import printable

# Fixed, because newer clients default to a version that Prometheus 2 does not name.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

MOST_NAMED_FINDINGS = 16
MOST_NAMED_MODULES = 10
# Where a watch would have more series than this, fewer findings are named, and then fewer modules.
_MOST_SERIES = 300
_FEWEST_NAMED_FINDINGS = 4
_FEWEST_NAMED_MODULES = 1
_LONGEST_LABEL = 200
_LONGEST_FIX = 500
# Process ids repeat between machines and containers, so the `process` label has this before the id.
_PROCESS_TAG = os.urandom(4).hex()

# Each name has its field of `DeviceMemory` and its help. It is a "device_" series, and on CUDA a "cuda_" series too.
_ALLOCATOR = {
    "allocated_bytes": ("allocated_bytes", "Memory that tensors occupy on the device."),
    "reserved_bytes": ("reserved_bytes", "Memory that the caching allocator holds on the device."),
    "active_bytes": ("active_bytes", "Memory in blocks that are allocated or still await a stream."),
    "requested_bytes": ("requested_bytes", "Memory that tensors asked for, before rounding."),
    "inactive_split_bytes": (
        "inactive_split_bytes",
        "Free memory in split blocks, which the allocator cannot release.",
    ),
    "peak_bytes": ("peak_bytes", "Most memory allocated since the peak was last reset."),
    "limit_bytes": ("limit_bytes", "Most memory that the allocator can get on the device."),
    "segments": ("segments", "Segments that the allocator holds."),
    "allocation_retries_total": ("retries", "Allocations that flushed the cache and tried again."),
    "ooms_total": ("ooms", "Allocations that failed, caught ones included."),
}
# Each name follows "gradwatch_". Those that end in _total are counters; the rest are gauges.
HELP = {
    "state": "1 for the state that the watch is in: running, finished, partial or failed.",
    "job_goes_on": "1 if the watch has ended and its process has not, so that the job can still fail.",
    "reports_end": "1 if the end of the run will reach Prometheus, so that silence means it was killed.",
    "start_time_seconds": "Unix time at which the watch was attached.",
    "world_size": "Ranks in the run.",
    "idle_seconds": "Time since the last forward, backward, step or replay of a CUDA graph.",
    "steps_total": "Optimizer steps.",
    "step_seconds_total": "Time spent in those steps.",
    "phase_seconds_total": "Time in each phase of the steps, by the host's clock.",
    "phase_device_seconds": "Time in each phase of the last sampled step, by the accelerator's clock.",
    "module_saved_bytes": "Size of what the modules that save most keep for backward; repeated blocks are summed.",
    "nodes_built": "Autograd nodes built in the last step.",
    "graph_nodes": "Nodes in the last walked backward graph, AccumulateGrad included.",
    "saved_tensors": "Tensors that the last walked graph saved for backward.",
    "saved_tensor_bytes": "Size of the tensors that the last walked graph saved for backward.",
    "retained_graphs": "Graphs from earlier steps or validation batches that are still alive.",
    "retained_tensors": "Tensors that retained graphs and found holders keep alive.",
    "retained_tensor_bytes": "Size of the tensors that retained graphs and found holders keep alive.",
    "parameters": "Elements in the model's parameters.",
    "parameter_shape_changes_total": "Parameters whose shape changed.",
    "parameter_shape_digest": "Checksum of parameter names and shapes, on ranks that must agree.",
    "optimizer_coverage_ratio": "Share of trainable elements that an optimizer covers.",
    "sparsity_ratio": "Share of weights that are zero.",
    "memory_bytes": "Memory in use, by device and category.",
    "peak_bytes": "Highest memory of the job in each stage that has set a record: train, evaluate or other.",
    "memory_growth_per_step_bytes": "Steady growth of a device's memory in each step.",
    "memory_time_left_seconds": "Time until a device's memory reaches its limit at the present rate.",
    "findings_active": "Open findings.",
    "finding_info": "1 for each open finding, with its fix, up to a cap.",
    "check_held": "1 if the check has held, 0 if it is broken; absent while it is unchecked.",
    "probe_up": "1 if the probe can see, 0 if it is off.",
    "overhead_seconds_total": (
        "Time that the agent has spent on the events of the training loop. It leaves out the hooks that deliver them, "
        "the agent's threads, and the slowing of torch through the processor's caches."
    ),
    "errors_total": "Errors inside the agent.",
    **{f"{prefix}_{name}": text for prefix in ("device", "cuda") for name, (_, text) in _ALLOCATOR.items()},
    "host_used_bytes": "Host memory of the process and its workers, shared pages counted once.",
    "host_process_bytes": "Host memory of the training process.",
    "host_worker_bytes": "Host memory of its worker processes.",
    "host_workers": "Worker processes.",
    "host_limit_bytes": "Most host memory that the job can get.",
    "host_others_bytes": "What other processes, such as the job's other ranks, take of that limit.",
    "device_graph_pool_bytes": "Memory that CUDA graphs keep for themselves, beyond their tensors.",
    "host_pinned_bytes": "Page-locked host memory that torch holds.",
    "gpu_memory_capacity_bytes": "Memory of the GPU, from NVML.",
    "gpu_memory_used_bytes": "Memory that all processes use on the GPU, from NVML.",
    "gpu_process_memory_bytes": "Memory that this process uses on the GPU, from NVML.",
    "gpu_utilization_ratio": "Share of time in which a kernel ran, from NVML.",
    "gpu_temperature_celsius": "Temperature of the GPU, from NVML.",
    "gpu_power_watts": "Power that the GPU draws, from NVML.",
    "gpu_reading_age_seconds": "Time since NVML last answered for the GPU.",
}

Labels = dict[str, str]
Sample = tuple[str, Labels, float | None]


def render(statuses: Sequence[Status], *, reports_end: bool) -> bytes:
    series: dict[str, dict[tuple[tuple[str, str], ...], float]] = {name: {} for name in HELP}
    # Watches repeat the series of their process: the one that stepped last comes last, and wins.
    for status in sorted(statuses, key=lambda status: status.current.time if status.current else 0):
        process = {"run": label_value(status.identity.run), "rank": str(status.identity.rank)}
        watch = {**process, "model": label_value(status.identity.model)}
        own = [*_progress(status, reports_end), *_model(status), *_phases(status)]
        own += [*_findings(status), *_checks(status)]
        machine = list(_machine(status))
        room = _MOST_SERIES - sum(value is not None for _, _, value in (*own, *machine))
        modules = list(_modules(status))[: max(room - _FEWEST_NAMED_FINDINGS, _FEWEST_NAMED_MODULES)]
        own += modules
        own += _named_findings(status, min(max(room - len(modules), _FEWEST_NAMED_FINDINGS), MOST_NAMED_FINDINGS))
        for common, samples in ((watch, own), (process, machine)):
            for name, labels, value in samples:
                if value is not None:
                    series[name][(*common.items(), *labels.items())] = value
    return generate_latest(_Families(series))


def label_value(text: str, longest: int = _LONGEST_LABEL) -> str:
    text = printable(text)
    half = longest // 2
    # A location ends with its line number, so it is the middle that is cut.
    return text if len(text) <= longest else f"{text[: half - 3]}...{text[-half:]}"


class _Families(CollectorRegistry):
    def __init__(self, series: dict[str, dict[tuple[tuple[str, str], ...], float]]) -> None:
        super().__init__()
        self._series = series

    def collect(self) -> Iterator[Metric]:
        for name, values in self._series.items():
            if values:
                kind = "counter" if name.endswith("_total") else "gauge"
                family = Metric(f"gradwatch_{name}".removesuffix("_total"), HELP[name], kind)
                for labels, value in values.items():
                    family.add_sample(f"gradwatch_{name}", dict(labels), value)
                yield family


def _progress(status: Status, reports_end: bool) -> Iterator[Sample]:
    is_partial = status.state == "finished" and bool(status.unseen)
    current_state = "partial" if is_partial else status.state
    for state in ("running", "finished", "partial", "failed"):
        yield "state", {"state": state}, state == current_state
    # A partial run raises no alert, and the rules leave out a watch that cannot report its end.
    yield "reports_end", {}, reports_end and not is_partial
    yield "job_goes_on", {"process": f"{_PROCESS_TAG}-{os.getpid()}"}, status.job_goes_on
    yield "start_time_seconds", {}, status.identity.started
    yield "world_size", {}, status.identity.world_size
    # An age, not a timestamp: this machine's clock need not agree with Prometheus's.
    yield "idle_seconds", {}, _age(status.last_activity or status.identity.started)
    yield "steps_total", {}, status.steps
    yield "step_seconds_total", {}, status.step_seconds_total
    for probe, up in status.probes:
        yield "probe_up", {"probe": probe}, up
    yield "overhead_seconds_total", {}, status.overhead_seconds
    yield "errors_total", {}, status.errors


def _model(status: Status) -> Iterator[Sample]:
    yield "retained_graphs", {}, status.retained_graphs
    yield "parameters", {}, status.parameters
    yield "parameter_shape_changes_total", {}, status.shape_changes_total
    if status.shape_digest is not None:
        # A sample is a double, which would round away the low bits of a wider number.
        yield "parameter_shape_digest", {}, status.shape_digest % 2**48
    for peak in status.peaks:
        yield "peak_bytes", {"device": peak.device, "stage": peak.stage}, peak.bytes
    for forecast in status.forecasts:
        yield "memory_growth_per_step_bytes", {"device": forecast.device}, forecast.bytes_per_step
        yield "memory_time_left_seconds", {"device": forecast.device}, forecast.seconds_left
    if record := status.current:
        yield "nodes_built", {}, record.nodes_built
        yield "graph_nodes", {}, record.graph_nodes
        yield "saved_tensors", {}, record.saved_tensors
        yield "saved_tensor_bytes", {}, record.saved_bytes
        yield "retained_tensors", {}, record.retained_tensors
        yield "retained_tensor_bytes", {}, record.retained_bytes
        yield "optimizer_coverage_ratio", {}, record.optimizer_coverage
        yield "sparsity_ratio", {}, record.sparsity
        for use in record.memory or ():
            yield "memory_bytes", {"device": use.device, "category": use.category}, use.bytes


def _phases(status: Status) -> Iterator[Sample]:
    for name, seconds in zip(PHASES, status.phase_seconds, strict=False):
        yield "phase_seconds_total", {"phase": name}, seconds
    for name, seconds in zip(PHASES, status.device_seconds, strict=False):
        yield "phase_device_seconds", {"phase": name}, seconds


def _modules(status: Status) -> Iterator[Sample]:
    if profile := status.profile:
        saved = Counter[str]()
        for _, branch in fold(profile.modules).descend():
            saved[label_value(branch.own.name)] += branch.own.saved_bytes or 0
        for name, amount in saved.most_common(MOST_NAMED_MODULES):
            if amount > 0:
                yield "module_saved_bytes", {"module": name}, amount


def _findings(status: Status) -> Iterator[Sample]:
    # A zero says "none" where an absent series would say "unknown". One for each kind is enough for that.
    counts = Counter({(kind, "warning"): 0 for kind in KINDS})
    for finding in status.findings:
        counts.setdefault((finding.kind, finding.severity), 0)
        # If it was critical before, that series must end at 0: after a job's end, alerts go by the last values.
        counts.setdefault((finding.kind, "critical"), 0)
        if finding.resolved_step is None:
            counts[finding.kind, finding.severity] += 1
    for (kind, severity), count in counts.items():
        yield "findings_active", {"kind": kind, "severity": severity}, count


def _named_findings(status: Status, most: int) -> Iterator[Sample]:
    for finding in _open_findings_in_turn(status)[:most]:
        labels = {
            "kind": finding.kind,
            "severity": finding.severity,
            "subject": label_value(finding.subject),
            "location": label_value(finding.location or ""),
            "fix": label_value(finding.fix, _LONGEST_FIX),
        }
        yield "finding_info", labels, 1


def _checks(status: Status) -> Iterator[Sample]:
    for name, check in checks_of([status]).items():
        if check.state != "unchecked":
            yield "check_held", {"check": name}, check.state == "held"


def _open_findings_in_turn(status: Status) -> list[Finding]:
    """Returns the open findings, info last. Kinds take turns, so that a flood of one cannot hide another's alert."""
    turns_taken: Counter[tuple[str, str]] = Counter()
    ranked = []
    for finding in status.findings:
        if finding.resolved_step is None:
            turn = turns_taken[finding.kind, finding.severity]
            turns_taken[finding.kind, finding.severity] += 1
            rank = (finding.severity == "info", turn, finding.severity != "critical")
            ranked.append((rank, finding))
    ranked.sort(key=lambda entry: entry[0])
    return [finding for _, finding in ranked]


def _machine(status: Status) -> Iterator[Sample]:
    for gpu in status.gpus:
        device = {"device": gpu.device}
        yield "gpu_memory_capacity_bytes", device, gpu.total_bytes
        yield "gpu_memory_used_bytes", device, gpu.used_bytes
        yield "gpu_process_memory_bytes", device, gpu.process_bytes
        yield "gpu_utilization_ratio", device, gpu.utilization
        yield "gpu_temperature_celsius", device, gpu.temperature_celsius
        yield "gpu_power_watts", device, gpu.power_watts
        yield "gpu_reading_age_seconds", device, _age(gpu.time)
    if status.current is None:
        return
    for memory in status.current.devices:
        device = {"device": memory.device}
        for name, (field, _) in _ALLOCATOR.items():
            yield f"device_{name}", device, getattr(memory, field)
            if memory.device.startswith("cuda:"):
                yield f"cuda_{name}", device, getattr(memory, field)
        yield "device_graph_pool_bytes", device, memory.graph_pool_bytes
    yield "host_pinned_bytes", {}, status.current.pinned_bytes
    if host := status.current.host:
        yield "host_used_bytes", {}, host.used_bytes
        yield "host_process_bytes", {}, host.process_bytes
        yield "host_worker_bytes", {}, host.worker_bytes
        yield "host_workers", {}, host.workers
        yield "host_limit_bytes", {}, host.limit_bytes
        yield "host_others_bytes", {}, host.others_bytes


def _age(moment: float) -> float:
    return max(0.0, time.time() - moment)
