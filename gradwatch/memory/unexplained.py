"""Measures the steady growth of a device or the host that no known holder accounts for."""

from dataclasses import dataclass, replace
from itertools import chain

from gradwatch.graphs.counter import Graphs
from gradwatch.heap import referrers
from gradwatch.heap.referrers import Keeper
from gradwatch.heap.searcher import Searcher
from gradwatch.memory.growth import WARNING_BYTES
from gradwatch.memory.holders import Holders, SearchTotals
from gradwatch.memory.readings import Memory
from gradwatch.memory.trend import Rise
from gradwatch.patches.threads import alone
from gradwatch.read import gc_pause
from gradwatch.read.tensors import storage_keys

_MIN_RISE_STEPS = 24
# With more retained graphs than this, the growth is left to `graph_leak`.
_MAX_GRAPHS_IGNORED = 16
# A list is moved each time that it grows by an eighth. Its old copies are freed, but can stay resident.
_OLD_COPIES_PER_BYTE_GAINED = 9


@dataclass(frozen=True)
class Remainder:
    """The part of a rise that is left when the known holders' growth is taken out."""

    device: str
    bytes: int
    rise: Rise
    # Resident memory rose, and mapped memory did not: pages of an old allocation are being written for the first time.
    fills_old_pages: bool = False
    # It is memory that has been freed, and that malloc can neither use again nor give back.
    is_fragmentation: bool = False
    search_was_complete: bool = False
    is_tensors: bool = False
    keeper: Keeper | None = None
    collector_is_off: bool = False

    @property
    def may_be_objects(self) -> bool:
        """Whether new objects may be behind it, so that a scan of the heap could find them."""
        return not (self.fills_old_pages or self.is_fragmentation)


class Unexplained:
    """Keeps the remainder of each device that has a large one."""

    def __init__(self, memory: Memory, holders: Holders, graphs: Graphs, searcher: Searcher) -> None:
        self.remainders: dict[str, Remainder] = {}
        self._memory = memory
        self._holders = holders
        self._graphs = graphs
        self._searcher = searcher

    def update(self, step: int) -> None:
        """Works out the remainders again. Call it when a trend has been fitted anew."""
        for history in self._memory.histories():
            earlier = self.remainders.pop(history.device, None)
            rise = history.trend.rise
            if rise and (remainder := self._large_remainder(history.device, rise, earlier, step)):
                self.remainders[history.device] = replace(remainder, collector_is_off=gc_pause.is_switched_off())

    def _large_remainder(self, device: str, rise: Rise, earlier: Remainder | None, step: int) -> Remainder | None:
        if rise.span < _MIN_RISE_STEPS or self._graphs.retained > _MAX_GRAPHS_IGNORED:
            return None
        # With the known holders it must add up to a warning. Half as much keeps a remainder that was there before.
        min_bytes: float = WARNING_BYTES - self._holders.uncapped_bytes
        if earlier:
            min_bytes /= 2
        min_bytes = max(min_bytes, WARNING_BYTES / 4)
        if rise.growth < min_bytes:
            return None
        remainder = self._measure(device, rise, step) or earlier
        if remainder is None or remainder.bytes < min_bytes:
            return None
        if earlier and earlier.may_be_objects:
            return replace(remainder, is_tensors=earlier.is_tensors, keeper=earlier.keeper)
        return self._scan_for_tensors(remainder) if remainder.may_be_objects else remainder

    def _measure(self, device: str, rise: Rise, step: int) -> Remainder | None:
        """Compares the first and the last search during the rise. Returns None while it waits for another search."""
        on_host = device == "cpu"
        searches = [totals for totals in self._holders.totals if totals.step >= rise.since and device in totals.levels]
        holders_rate = self._holders.rate_on(device)
        lacks_searches = len(searches) < 2 or searches[-1].step - searches[0].step < rise.span / 4
        if lacks_searches and not self._searcher.affordable():
            return Remainder(device, round(rise.growth - holders_rate * rise.span), rise, is_tensors=not on_host)
        if lacks_searches or step - searches[-1].step > rise.span / 2:
            far_enough_apart = searches[0].step + rise.span // 3 + 1 if searches else 0
            self._holders.look_at(max(step + 1, far_enough_apart))
        if lacks_searches:
            return None

        first = searches[0]
        last = searches[-1]
        steps = last.step - first.step
        gain = _gain(first, last, device)
        explained = max(last.accounted[device] - first.accounted[device], holders_rate * steps)
        unexplained = gain - explained
        is_fragmentation = on_host and _gain(first, last, "freed") > unexplained * 3 / 4
        old_copies = 0.0
        if on_host and not is_fragmentation:
            old_copies = min(last.levels["freed"], _OLD_COPIES_PER_BYTE_GAINED * holders_rate * steps)
        over_the_rise = 0
        if unexplained - old_copies > explained:
            over_the_rise = round(min(rise.growth * unexplained / gain, unexplained * rise.span / steps))
        return Remainder(
            device,
            over_the_rise,
            rise,
            fills_old_pages=on_host and _gain(first, last, "mapped") - explained < unexplained / 2,
            is_fragmentation=is_fragmentation,
            search_was_complete=last.is_complete,
            is_tensors=not on_host,
        )

    def _scan_for_tensors(self, remainder: Remainder) -> Remainder:
        """Adds what keeps the remainder alive, if most of it is tensors that no search reaches."""
        if not (alone() and referrers.can_scan()):
            return remainder
        model_storages = storage_keys(chain(*self._memory.model_tensors().values()))
        with self._searcher.search(counted=model_storages) as search:
            reached_storages = search.counted
        with self._searcher.timed():
            unreached_bytes, example = referrers.tensors(reached_storages, remainder.device)
            if unreached_bytes < remainder.bytes / 2:
                return remainder
            return replace(remainder, is_tensors=True, keeper=referrers.keeper_of(example))


def _gain(first: SearchTotals, last: SearchTotals, level: str) -> int:
    return last.levels.get(level, 0) - first.levels.get(level, 0)
