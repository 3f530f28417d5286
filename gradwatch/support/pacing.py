"""Decides when costly work is done again, so that it stays a small part of a run of any length."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Both are in steps.
_SHORTEST_PAUSE = 8
_LONGEST_PAUSE = 4096
_LONGEST_INTERVAL = 1024

# A short run has few steps in which to show its faults. So a schedule stays dense, whatever its share, until it has had
# both these steps and this much CPU time.
_SHORT_RUN_STEPS = 64
_SHORT_RUN_SECONDS = 1.0

# A job has stalled once it has been idle for this long, and for as long as so many of its steps take.
STALLED_SECONDS = 15.0
_STALLED_STEPS = 10


class _Waits(threading.local):
    seconds = 0.0


_waits = _Waits()


def work_time() -> float:
    """Returns this thread's CPU time, less what it has spent in `waiting` blocks."""
    return time.thread_time() - _waits.seconds


@contextmanager
def waiting() -> Iterator[None]:
    """Marks a wait for a device. CUDA spins while it waits, which turns the job's own kernels into our CPU time."""
    started = work_time()
    try:
        yield
    finally:
        _waits.seconds += work_time() - started


def stalled_seconds(step_seconds: float) -> float:
    """Returns how long a job with steps of this length must be idle to have stalled."""
    return max(STALLED_SECONDS, _STALLED_STEPS * step_seconds)


def is_power_of_two(count: int) -> bool:
    return count.bit_count() == 1


class Backoff:
    """Keeps a suspicion that a correct loop always arouses from costing more than a little."""

    def __init__(self, shortest: int = _SHORTEST_PAUSE, longest: int = _LONGEST_PAUSE, first: int = 0) -> None:
        self._shortest = shortest
        self._longest = longest
        self._next = first

    def is_due(self, count: int) -> bool:
        return count >= self._next

    def pause(self, count: int) -> None:
        """Waits until the count, which is usually the step, has doubled."""
        self._next = count + min(max(count, self._shortest), self._longest)


class Budget:
    """So many seconds of CPU time, plus a share of the time since it was made.

    By the wall clock, one pause of the process would spend a short run's whole budget.
    """

    def __init__(self, seconds: float, share: float) -> None:
        self.spent = 0.0
        self._seconds = seconds
        self._share = share
        self._started = time.monotonic()
        self._is_charging = False

    def has_left(self, reserve: float = 0.0) -> bool:
        return self.spent + reserve < self._seconds + self._share * (time.monotonic() - self._started)

    def charge(self, seconds: float) -> None:
        self.spent += seconds

    @contextmanager
    def charging(self) -> Iterator[None]:
        """Charges this thread's CPU time in the block. A block inside another is not charged twice."""
        if self._is_charging:
            yield
            return
        started = work_time()
        try:
            self._is_charging = True
            yield
        finally:
            self._is_charging = False
            self.spent += work_time() - started


class Schedule:
    """The steps on which some work is due: every `every`th if that is given, or else as many as `share` pays for.

    In a short run it is due `per_doubling` times whenever the run doubles in length.
    The interval is a power of two, so a rank that does the work seldom does it on steps that the others use too.
    """

    def __init__(self, every: int | None, share: float, per_doubling: int) -> None:
        self.interval = every or 1
        self._is_fixed = every is not None
        self._share = share
        self._per_doubling = per_doubling
        self._spent = 0.0
        # The wall clock and the process's CPU clock when it was first asked.
        self._started: tuple[float, float] | None = None

    def is_due(self, step: int) -> bool:
        return self.next_due(step) == step

    def next_due(self, step: int) -> int:
        """Returns the first step from this one on that is due."""
        self._started = self._started or (time.monotonic(), time.process_time())
        if self._is_fixed and step <= self._per_doubling:
            return step
        return step + -step % self.interval

    def charge(self, seconds: float, step: int) -> None:
        """Sets the interval from what the work has cost in this step."""
        if self._is_fixed:
            return
        self._spent += seconds
        steps_to_pay = seconds / max(self._share * self.run_seconds() / max(step, 1), 1e-9)
        self.interval = min(2 ** math.ceil(math.log2(max(steps_to_pay, 1))), _LONGEST_INTERVAL)
        if step < _SHORT_RUN_STEPS or self._spent < _SHORT_RUN_SECONDS:
            dense_interval = 1 << max((step // self._per_doubling).bit_length() - 1, 0)
            self.interval = min(self.interval, dense_interval)

    def set_density(self, per_doubling: int) -> None:
        if not self._is_fixed:
            self._per_doubling = per_doubling

    def run_seconds(self) -> float:
        """Returns the time since it was first asked, less any spent waiting for data or for a shared core."""
        if self._started is None:
            return 0.0
        wall, cpu = self._started
        return min(time.monotonic() - wall, time.process_time() - cpu)
