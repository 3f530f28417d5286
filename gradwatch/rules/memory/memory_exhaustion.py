"""At this rate, a device or the host runs out of memory."""

from collections.abc import Sequence

from gradwatch.memory.forecast import Projection
from gradwatch.memory.trend import Rise
from gradwatch.records import Finding, Holding, Kind, Severity
from gradwatch.rules.base import Rule, Step
from gradwatch.rules.memory.advice import place, stop_growing
from gradwatch.support.wording import count, size

KIND = Kind(
    "memory_exhaustion",
    family="memory",
    check="memory",
    summary="At this rate the device or the host runs out of memory",
    meaning=(
        "The memory in use between steps has risen steadily, and has taken over a third of the room that was free. "
        "The finding gives the step at which it will run out."
    ),
    harm="The run dies: with an out-of-memory error on a GPU, and on the host usually by SIGKILL, with no traceback.",
    before="outputs.append(logits.detach())  # one more tensor on the GPU every step",
    after="correct += (logits.argmax(1) == labels).sum().item()  # keep the number",
    false_alarms="A large buffer or cache that fills at a steady rate. The finding resolves once it is full.",
)

# Growth must have taken this share of the room that it started with. A filling buffer cannot be told from a
# leak until it stops, so the share is as high as still leaves more than half of the time to act.
_WARNING_SHARE = 0.38
# A few step changes in a row can pass for a ragged rise, so that has more to prove.
_RAGGED_WARNING_SHARE = 0.44
_CRITICAL_SHARE = 0.6
# With little room to begin with, any drift takes a large share of it.
_MIN_SHARE_OF_LIMIT = 0.01


class MemoryExhaustion(Rule):
    kind = KIND

    def start(self) -> None:
        self._findings: dict[str, Finding] = {}

    def memory_changed(self, step: Step) -> None:
        for history in self.run.memory.histories():
            earlier = self._findings.pop(history.device, None)
            projection = history.projection
            if projection is None:
                continue
            if level := severity(projection.rise, projection.limit, earlier.severity if earlier else None):
                self._findings[history.device] = _finding(level, history.device, projection, self.run.holdings())
        self.run.explained.replace(KIND.name, self._findings)
        self.report(self._findings)


def severity(rise: Rise, limit: int, earlier: Severity | None = None) -> Severity | None:
    """Returns how severe a rise is, or None if it is harmless.

    `earlier` is the open finding's severity. That needs only half the share to stay, so that it does not flap.
    """
    if rise.growth < _MIN_SHARE_OF_LIMIT * limit:
        return None
    share = rise.growth / (rise.growth + rise.room(limit))
    critical_share = _CRITICAL_SHARE / 2 if earlier == "critical" else _CRITICAL_SHARE
    if share >= critical_share:
        return "critical"
    warning_share = _RAGGED_WARNING_SHARE if rise.ragged else _WARNING_SHARE
    if earlier:
        warning_share /= 2
    return "warning" if share >= warning_share else None


def _finding(level: Severity, device: str, projection: Projection, holders: Sequence[Holding]) -> Finding:
    rise, limit, limit_source, notes = projection
    forecast = rise.forecast(device, limit)
    growing = [holder for holder in holders if dict(holder.bytes_by_device).get(device)]
    growing.sort(key=lambda holder: -dict(holder.bytes_by_device)[device])
    fix = "save a checkpoint, then "
    if growing:
        fix += stop_growing(growing[0].path)
    else:
        fix += "look for what is kept from every step; a leak finding, if there is one, names it"
    message = (
        f"{place(device)} runs out in about {count(forecast.steps_left, 'step')} ({duration(forecast.seconds_left)}): "
        f"it grows by {size(forecast.bytes_per_step)} a step"
    )
    notes = [
        f"memory in use between steps rose by {size(rise.growth)} since step {rise.since:,}, to {size(rise.floor)}",
        f"a step's peak adds {size(rise.peak_above_floor)}, "
        f"and the limit is {size(forecast.limit_bytes)} ({limit_source})",
        *(f"`{holder.path}` grows, and holds {size(dict(holder.bytes_by_device)[device])}" for holder in growing[:3]),
        *notes,
    ]
    return KIND.finding(level, device, message, fix=fix, site=growing[0].site if growing else None, notes=notes)


def duration(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return count(seconds / length, unit)
    return count(seconds, "second")
