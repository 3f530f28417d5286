"""Times the phases of profiled steps by the device's clock. The device gets through a step later than the host does."""

from collections.abc import Sequence

import torch

from gradwatch.profiles import PHASES
from gradwatch.profiling.trace import Stretch, Trace
from gradwatch.read import device_events


class DeviceTimes:
    def __init__(self) -> None:
        # The phases of the last profiled step that the device has got through.
        self.seconds: tuple[float | None, ...] = ()
        # The stretches of the latest step, until the device has got through them.
        self._latest: Sequence[Stretch] = ()
        # Those of an earlier one. Where each step is profiled, the device may never be through the latest.
        self._overdue: Sequence[Stretch] = ()

    @property
    def are_pending(self) -> bool:
        return bool(self._latest or self._overdue)

    def add(self, trace: Trace) -> None:
        is_timed = not trace.has_gaps and all(part.start.event and part.end.event for part in trace.stretches)
        self._overdue = self._overdue or self._latest
        self._latest = trace.stretches if is_timed else ()

    def read(self, device: torch.device, wait: bool) -> bool:
        """Brings `seconds` up to date, and returns whether they have just become those of the latest step."""
        if self._overdue and device_events.has_passed(self._overdue[-1].end.event, device, wait):
            self.seconds = _seconds_by_phase(self._overdue)
            self._overdue = ()
        if not self._latest or not device_events.has_passed(self._latest[-1].end.event, device, wait):
            return False
        self.seconds = _seconds_by_phase(self._latest)
        self._latest = self._overdue = ()
        return True


def _seconds_by_phase(stretches: Sequence[Stretch]) -> tuple[float | None, ...]:
    """Returns the time of each phase, or nothing if the backend's events keep no time."""
    sums: dict[int, float] = {}
    for stretch in stretches:
        if (seconds := device_events.seconds_between(stretch.start.event, stretch.end.event)) is None:
            return ()
        sums[stretch.phase] = sums.get(stretch.phase, 0.0) + seconds
    return tuple(map(sums.get, range(len(PHASES))))
