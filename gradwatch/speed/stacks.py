"""Samples one thread's stack from another, to see where its CPU time goes."""

from __future__ import annotations

import os
import random
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from gradwatch.read.frames import Stack, stack_of
from gradwatch.support.interrupts import tolerating
from gradwatch.support.worker import Worker

# The sampling ends by itself, since training may pause or stop in the middle of it.
_MAX_SAMPLES = 2048
# A thread that wants the GIL waits for Python's switch interval, 5 ms, or for the next torch operation to release it.
# Every sample of a quick step would then land on a torch operation, and none on the Python code before it.
_SWITCH_SECONDS = 5e-5
_SECONDS_TO_STOP = 0.1
_SHORTEST_PAUSE_SHARE = 0.05


class _SwitchInterval:
    """Python's switch interval belongs to the whole process, so one sampler at a time may shorten it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The interval as it was, and as it has been set.
        self._intervals: tuple[float, float] | None = None

    def shorten(self) -> bool:
        """Returns False if another sampler has done so."""
        if not self._lock.acquire(blocking=False):
            return False
        original = sys.getswitchinterval()
        sys.setswitchinterval(min(original, _SWITCH_SECONDS))
        self._intervals = original, sys.getswitchinterval()
        return True

    def restore(self) -> None:
        if self._intervals is None:
            return
        original, shortened = self._intervals
        self._intervals = None
        if sys.getswitchinterval() == shortened:  # else the user has set it since
            # Python cuts it down to whole microseconds.
            sys.setswitchinterval(original + 1e-7)
        self._lock.release()


_switch_interval = _SwitchInterval()


class StackSampler:
    """Samples the thread that makes it, about once in `pause` seconds, except while `is_own_work` returns True.

    It takes no samples if another sampler is running.
    """

    def __init__(self, pause: float, is_own_work: Callable[[], bool]) -> None:
        self._pause = pause
        self._is_own_work = is_own_work
        self._thread_id = threading.get_ident()
        # Where one thread cannot read another's clock, the process's stands in.
        self._clock: Callable[[], float] = time.process_time
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = partial(time.clock_gettime, time.pthread_getcpuclockid(self._thread_id))
        self._samples: list[tuple[Stack, float]] = []
        self._worker = Worker("gradwatch-stacks")
        if _switch_interval.shorten():
            self._worker.start(self._run)
            if not self._worker.has_thread:
                _switch_interval.restore()

    def stop(self) -> list[tuple[Stack, float]]:
        """Returns each sample, with the CPU seconds that it stands for."""
        self._worker.stop(_SECONDS_TO_STOP)
        return self._samples[:]

    def _run(self) -> None:
        try:
            with tolerating(OSError):  # the thread has ended, and its clock with it
                self._sample()
        finally:
            _switch_interval.restore()

    def _sample(self) -> None:
        # An even pause would keep time with the steps. The generator is not the one that the user has seeded.
        chance = random.Random(0)
        used = self._clock()
        for _ in range(_MAX_SAMPLES):
            pause = self._pause * (chance.expovariate(1) + _SHORTEST_PAUSE_SHARE)
            self._worker.pause(pause)
            if self._worker.is_stopping:
                return
            stack = stack_of(self._thread_id)
            is_own_work = self._is_own_work()
            used_before = used
            used = self._clock()
            if stack and not is_own_work and used > used_before:
                self._samples.append((stack, self._weight(used - used_before, pause)))

    def _weight(self, seconds: float, pause: float) -> float:
        """Returns the CPU time that a sample stands for, from that since the last.

        A pause of any length counts as the usual one. Any time beyond it went to the call that kept the GIL.
        """
        return self._pause * min(seconds / pause, 1) + max(seconds - pause, 0)


if hasattr(os, "register_at_fork"):
    # The sampler's thread does not exist in the child.
    os.register_at_fork(after_in_child=_switch_interval.restore)
