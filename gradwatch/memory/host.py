"""Host memory of this process and its workers.

On Linux, pages mapped from files are left out. The kernel drops them at will, and a memory-mapped data set
would otherwise look like a leak for a whole epoch.
"""

from __future__ import annotations

import gc
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

from gradwatch.memory.limits import Limit, Limits
from gradwatch.read import frames
from gradwatch.records import HostMemory, Site
from gradwatch.support.guard import Guard
from gradwatch.support.interrupts import pass_on
from gradwatch.support.worker import Worker

_SECONDS_BETWEEN_LIMITS = 0.5
# Working out which pages are shared walks page tables, so that thread rests this many times as long as it works.
_REST_FACTOR = 30
# Until it has worked this long it hardly rests, so that a short run has a curve too.
_ALLOWANCE_SECONDS = 1.0
_CLOSE_SECONDS = 1.0
_STATUS = re.compile(rb"(VmHWM|VmRSS|RssAnon|RssShmem):\s+(\d+)")
_ROLLUP = re.compile(rb"(Anonymous|Pss_Anon|Pss_Shmem):\s+(\d+)")


class _Resident(NamedTuple):
    """A process's resident memory, in bytes."""

    # Without the pages that are mapped from files, which the kernel can drop.
    held: int
    total: int
    # The highest total so far, or 0 where the system does not tell.
    high_water: int


class Host:
    """Reads the memory of this process and its workers. The fields describe the last reading."""

    def __init__(self, stated_limit: int | None, guard: Guard) -> None:
        self.limit: Limit | None = None
        # If the process set a new record since the reading before: the bytes by which that peak was above this one.
        self.peak_above_reading = 0
        # Bytes that the present workers once shared, and have since had to copy.
        self.copied = 0
        # The reading leaves out the workers, whose first measurement is still under way.
        self.is_partial = False
        self._first_shared: dict[int, int] = {}
        self._stated_limit = stated_limit
        self._limits: Limits | None = None
        self._limit_time = 0.0
        self._high_water: int | None = None
        self._sharing = _Sharing(guard)

    def read(self) -> HostMemory | None:
        own = _resident(os.getpid())
        if own is None:
            return None
        self._note_peak(own)
        workers = _held_by_workers()
        measured = self._sharing.latest(list(workers))
        self.is_partial = bool(workers) and measured is None
        shared = {pid: amount for pid, amount in (measured or {}).items() if pid in workers}
        self._note_copying(shared)
        added_by_workers = sum(max(0, workers[pid] - amount) for pid, amount in shared.items())
        used = own.held + added_by_workers
        limit = self._tightest_limit(used)
        worker_bytes = None if workers and not shared else added_by_workers
        return HostMemory(used, own.held, worker_bytes, len(workers), limit.bytes, limit.source, limit.others)

    def _note_peak(self, own: _Resident) -> None:
        is_record = self._high_water is not None and own.high_water > self._high_water
        self.peak_above_reading = own.high_water - own.total if is_record else 0
        self._high_water = own.high_water

    def _note_copying(self, shared: dict[int, int]) -> None:
        self._first_shared = {pid: self._first_shared.get(pid, amount) for pid, amount in shared.items()}
        self.copied = max(0, sum(self._first_shared.values()) - sum(shared.values()))

    def _tightest_limit(self, used: int) -> Limit:
        if self.limit is None or time.monotonic() - self._limit_time > _SECONDS_BETWEEN_LIMITS:
            self._limits = self._limits or Limits(self._stated_limit)
            self.limit = self._limits.tightest(used)
            self._limit_time = time.monotonic()
        return self.limit

    def close(self) -> None:
        self._sharing.close()


class _Sharing:
    """Measures how much of each worker's memory is counted elsewhere. That is too slow for the training thread."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._pids: Sequence[int] = ()
        self._shared: dict[int, int] | None = None
        self._worker = Worker("gradwatch-host")

    def latest(self, pids: Sequence[int]) -> dict[int, int] | None:
        """Returns the last measurement, if there has been one, and asks for another."""
        if pids:
            self._pids = pids
            self._worker.start(self._measure_until_closed)
            self._worker.wake()
        return self._shared

    def close(self) -> None:
        self._worker.stop(_CLOSE_SECONDS)

    def _measure_until_closed(self) -> None:
        while not self._worker.is_stopping:
            started = time.thread_time()
            with self._worker.round():
                self._shared = self._guard.run("workers", _measure_sharing, self._pids) or {}
            worked_in_all = time.thread_time()
            rest = worked_in_all - started
            if worked_in_all > _ALLOWANCE_SECONDS:
                rest *= _REST_FACTOR
            self._worker.pause(rest)
            self._worker.wait()


def _measure_sharing(pids: Sequence[int]) -> dict[int, int]:
    overlaps = {pid: overlap for pid in pids if (overlap := _overlap(pid)) is not None}
    if not overlaps:
        return _not_private(pids)
    # The main process is counted whole, so the part of it that the workers are charged comes off them.
    of_main = (_overlap(os.getpid()) or 0) // len(overlaps)
    return {pid: overlap + of_main for pid, overlap in overlaps.items()}


def _overlap(pid: int) -> int | None:
    """Returns a process's resident bytes less its proportional share, in which a page of n processes counts 1/n."""
    rollup = _figures(f"/proc/{pid}/smaps_rollup", _ROLLUP)
    status = _figures(f"/proc/{pid}/status", _STATUS)
    if len(rollup) < 3 or b"RssShmem" not in status:
        return None
    # Both anonymous figures come from the rollup, since a worker allocates between the reads of two files.
    return max(0, rollup[b"Anonymous"] - rollup[b"Pss_Anon"] + status[b"RssShmem"] - rollup[b"Pss_Shmem"])


def _not_private(pids: Sequence[int]) -> dict[int, int]:
    """Returns the bytes that each worker does not have to itself. It serves where there are no proportional shares."""
    shared = {}
    for pid in pids:
        try:
            private = psutil.Process(pid).memory_full_info().uss
        except (psutil.Error, OSError) as error:
            pass_on(error)
            continue
        if resident := _resident(pid):
            shared[pid] = max(0, resident.held - private)
    return shared


def _held_by_workers() -> dict[int, int]:
    held = {}
    for pid in _worker_pids():
        resident = _resident(pid)
        if resident and resident.held:
            held[pid] = resident.held
    return held


def _resident(pid: int) -> _Resident | None:
    """Returns None if the process is gone."""
    # psutil lumps shared memory, in which loaders pass batches, together with mapped files.
    status = _figures(f"/proc/{pid}/status", _STATUS)
    if len(status) == 4:
        return _Resident(status[b"RssAnon"] + status[b"RssShmem"], status[b"VmRSS"], status[b"VmHWM"])
    try:
        resident = psutil.Process(pid).memory_info().rss
    except (psutil.Error, OSError) as error:
        pass_on(error)
        return None
    return _Resident(resident, resident, high_water=0)


def high_water_reader() -> Callable[[], int]:
    """Returns a function that gives this process's highest resident memory so far."""
    if sys.platform == "win32":
        return lambda: int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024

    def by_usage() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def by_status() -> int:
        return _figures("/proc/self/status", _STATUS).get(b"VmHWM", 0)

    # The first is ten times as quick, but begins at the figure of the process that started this one.
    return by_status if by_usage() > by_status() > 0 else by_usage


def mapped_bytes() -> int:
    """Returns all the memory that the process has asked for, written to or not."""
    return int(psutil.Process().memory_info().vms)


def _figures(path: str, pattern: re.Pattern[bytes]) -> dict[bytes, int]:
    try:
        with open(path, "rb", buffering=0) as file:
            return {name: int(kibibytes) * 1024 for name, kibibytes in pattern.findall(file.read())}
    except OSError as error:
        pass_on(error)
        return {}


def _worker_pids() -> list[int]:
    # active_children() would reap them, and psutil's children() reads every process on the machine.
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    return [popen.pid for child in children if (popen := child._popen) and popen.returncode is None]


def loader_datasets() -> list[tuple[str, Site | None]]:
    """Returns the data set class of each loader that has workers, and where it makes an item. It walks the heap."""
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as LoaderIterator

    sites: dict[str, Site | None] = {}
    for holder in gc.get_referrers(LoaderIterator):
        if type(holder) is LoaderIterator and not getattr(holder, "_shutdown", True):
            dataset = holder._dataset
            while type(dataset).__name__ == "Subset" and "dataset" in vars(dataset):
                dataset = vars(dataset)["dataset"]
            sites[type(dataset).__name__] = _item_site(type(dataset))
    return list(sites.items())


def _item_site(dataset_class: type) -> Site | None:
    """Returns the first line of the method that makes an item, unless that is a library's."""
    method = getattr(dataset_class, "__iter__", None) or getattr(dataset_class, "__getitem__", None)
    code = getattr(method, "__code__", None)
    if code is None or "site-packages" in code.co_filename:
        return None
    return frames.site(code.co_filename, code.co_firstlineno, code.co_name)
