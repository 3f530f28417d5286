"""A watch's latest figures as flat names and floats, which every experiment tracker takes."""

from collections import Counter

from gradwatch.profiles import PHASES
from gradwatch.records import Status

_OF_THE_STEP = (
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
    """What is unknown is left out. Names have no colon, which MLflow refuses on some systems."""
    findings = Counter(each.severity for each in status.findings if each.resolved_step is None)
    figures: dict[str, float | None] = {"step": status.steps, "parameters": status.parameters}
    # Before a step has been seen, no findings would be a claim about nothing.
    if status.steps or findings:
        figures |= {f"findings_{severity}": findings[severity] for severity in ("warning", "critical")}
    if record := status.current:
        figures |= {"step_seconds": record.seconds, "retained_graphs": status.retained_graphs}
        figures |= {f"{name}_seconds": seconds for name, seconds in zip(PHASES, record.phase_seconds, strict=False)}
        figures |= {name: getattr(record, name) for name in _OF_THE_STEP}
        figures["host_bytes"] = record.host.used_bytes if record.host else None
        for memory in record.devices:
            for name in ("allocated_bytes", "reserved_bytes", "peak_bytes"):
                figures[f"{memory.device.replace(':', '_')}/{name}"] = getattr(memory, name)
    figures["memory_seconds_left"] = min((each.seconds_left for each in status.forecasts), default=None)
    return {f"gradwatch/{name}": float(value) for name, value in figures.items() if value is not None}
