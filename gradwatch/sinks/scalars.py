"""A watch's latest figures as flat names and floats, which every experiment tracker takes."""

from collections import Counter

from gradwatch.profiles import PHASES
from gradwatch.status import Status

_STEP_FIELDS = (
    "nodes_built",
    "graph_nodes",
    "saved_tensors",
    "saved_bytes",
    "retained_tensors",
    "retained_bytes",
    "optimizer_coverage",
    "sparsity",
)


def scalars(status: Status) -> dict[str, float]:
    """Returns the figures that are known. Names have no colon, which MLflow refuses on some systems."""
    findings = Counter(finding.severity for finding in status.findings if finding.resolved_step is None)
    figures: dict[str, float | None] = {"step": status.steps, "parameters": status.parameters}
    # Before the first step, a count of 0 would claim a health that has not been checked.
    if status.steps or findings:
        figures |= {f"findings_{severity}": findings[severity] for severity in ("warning", "critical")}
    if record := status.current:
        figures |= {"step_seconds": record.seconds, "retained_graphs": status.retained_graphs}
        # By the host's clock, a loss.item() after the update puts all of a GPU's work under `data`.
        phase_seconds = status.device_seconds or record.phase_seconds
        figures |= {f"{name}_seconds": seconds for name, seconds in zip(PHASES, phase_seconds, strict=False)}
        figures |= {name: getattr(record, name) for name in _STEP_FIELDS}
        figures["host_bytes"] = record.host.used_bytes if record.host else None
        for memory in record.devices:
            for name in ("allocated_bytes", "reserved_bytes", "peak_bytes"):
                figures[f"{memory.device.replace(':', '_')}/{name}"] = getattr(memory, name)
    figures["memory_seconds_left"] = min((forecast.seconds_left for forecast in status.forecasts), default=None)
    return {f"gradwatch/{name}": float(value) for name, value in figures.items() if value is not None}
