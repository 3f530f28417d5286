"""When the process grows, sizes what each variable holds, and compares that with the last search."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from gradwatch.heap.places import Place
from gradwatch.heap.search import Search
from gradwatch.heap.searcher import Searcher
from gradwatch.memory import malloc
from gradwatch.memory.growth import INFO_BYTES, WARNING_BYTES, Form, Growth, Growths, Moment, Pile, step_of_warning
from gradwatch.memory.host import mapped_bytes
from gradwatch.memory.joins import builds_on_itself
from gradwatch.memory.search_triggers import DeviceTrigger, HostTrigger
from gradwatch.read import objects
from gradwatch.read.tensors import storage_ref
from gradwatch.records import DeviceMemory, Holding, HostMemory
from gradwatch.support.explained import Explained

_MIN_HOLDER_BYTES = 2**20
# A place with no tensors, and at most this much else, is not counted.
_NEGLIGIBLE_BYTES = 256
_MAX_HOLDERS = 64
_MAX_HOLDERS_IN_POST_MORTEM = 8
# The first steps make gradients and optimizer state.
_WARM_UP_STEPS = 2
# A container with at most this many items, such as a batch of inputs and labels, is taken for a single value.
_MAX_ITEMS_IF_SINGLE = 3
_MAX_TOTALS_KEPT = 32
# After the early steps, memory is read so seldom that the run may end first. So a large new holder is followed up.
_EARLY_STEPS = 128
_STEPS_TO_FOLLOW_UP = 16


@dataclass(frozen=True)
class SearchTotals:
    """The memory that was in use at one search, and how much of it was accounted for."""

    step: int
    # Bytes by device, and the host's other figures under "malloc", "mapped" and "freed".
    levels: Mapping[str, int]
    # By device, the bytes in the user's variables and those that no holder is charged with.
    accounted: Counter[str]
    is_complete: bool


@dataclass
class _Holder:
    """What one variable holds. It refers to live objects, so it must not outlive its search."""

    place: Place
    tensors: float = 0
    tensor_bytes: Counter[str] = field(default_factory=Counter)
    shown_bytes: float = 0
    other_bytes: float = 0
    # A tensor or an array from the largest place in it, and that place's size.
    example: object = None
    largest_place_bytes: float = 0

    def add(self, place: Place) -> None:
        scale = place.scale()
        self.tensors += place.tensors * scale
        self.shown_bytes += place.shown_bytes * scale
        self.other_bytes += place.other_bytes * scale
        for device, size in place.tensor_bytes.items():
            self.tensor_bytes[device] += round(size * scale)
        place_bytes = (place.tensor_bytes.total() + place.other_bytes) * scale
        if place.last_payload is not None and place_bytes > self.largest_place_bytes:
            self.example = place.last_payload
            self.largest_place_bytes = place_bytes

    @property
    def bytes(self) -> int:
        return round(self.tensor_bytes.total() + self.other_bytes)

    @property
    def is_tensors(self) -> bool:
        # A tensor of one number is a few hundred bytes of bookkeeping.
        return self.tensor_bytes.total() + 1000 * self.tensors >= self.other_bytes

    @property
    def is_container(self) -> bool:
        return self.place.longest > _MAX_ITEMS_IF_SINGLE


class Holders:
    """Finds the variables that keep growing.

    `beyond_the_search` returns the bytes by device that no holder is charged with, such as the optimizer's state.
    """

    def __init__(self, searcher: Searcher, beyond_the_search: Callable[[], Counter[str]], explained: Explained) -> None:
        self.totals: list[SearchTotals] = []
        # The holders that keep growing.
        self.holdings: list[Holding] = []
        # What the holders with no cap that fits have gained between them.
        self.uncapped_bytes = 0
        # The step at which to search again, even if no level has risen.
        self.next_look: int | None = None
        self._beyond_the_search = beyond_the_search
        self._searcher = searcher
        self._explained = explained
        self._heap = malloc.Heap()
        self._triggers: dict[str, HostTrigger | DeviceTrigger] = {}
        self._free_bytes: dict[str, int] = {}
        self._by_step = Growths()
        self._by_batch = Growths()
        self._piles: dict[str, Pile] = {}
        self._grows_in_libraries = False
        self._forgot_highs_at = 0

    def observe(self, at: Moment, host: HostMemory | None, devices: tuple[DeviceMemory, ...]) -> dict[str, Pile] | None:
        """Searches the heap if that is due, and then returns the holders that keep growing, by a stable key."""
        levels = self._read_levels(host, devices)
        has_risen = self._update_triggers(at, levels, devices)
        is_scheduled = not at.batch and self.next_look is not None and at.step >= self.next_look
        if not (has_risen or is_scheduled):
            return None
        process_growth = max((level - self._triggers[name].lowest for name, level in levels.items()), default=0)
        is_affordable = self._searcher.affordable()
        saw_growth = False
        if is_affordable:
            known_keys = set(self._by_step.by_key)
            saw_growth = self._search(at, process_growth, levels)
            if has_risen and at.step > _EARLY_STEPS and self._by_step.has_large_newcomer(known_keys):
                self.look_at(at.step + _STEPS_TO_FOLLOW_UP)
        elif self.next_look is not None:
            self.next_look = at.step + at.step // 8
        for name, level in levels.items():
            self._triggers[name].note_outcome(level, is_affordable, saw_growth)
        return self._piles if is_affordable else None

    def look_at(self, step: int) -> None:
        """Asks for a search at this step, or sooner."""
        self.next_look = min(self.next_look or step, step)

    def has_risen(self, devices: tuple[DeviceMemory, ...]) -> bool:
        """Returns whether a device has risen enough to call `observe` on a step that is not sampled."""
        has_risen = False
        # No early return: each trigger must see its level, to follow the floor.
        for memory in devices:
            trigger = self._triggers.get(memory.device)
            has_risen |= trigger is None or trigger.is_due(memory.allocated_bytes, False)
        return has_risen

    def bytes_on(self, device: str) -> int:
        """Returns the bytes that the growing holders have on one device."""
        return sum(dict(holding.bytes_by_device).get(device, 0) for holding in self.holdings)

    def rate_on(self, device: str) -> float:
        """Returns the bytes a step that the growing holders gain on one device."""
        return sum(
            (holding.bytes_per_step or 0) * dict(holding.bytes_by_device).get(device, 0) / max(holding.bytes, 1)
            for holding in self.holdings
        )

    def largest(self, search: Search) -> list[Holding]:
        """Returns the largest holders, growing or not, for a post-mortem."""
        growing_by_step = {key: growth for key, growth in self._by_step.by_key.items() if growth.rate}
        growths = self._by_batch.by_key | growing_by_step
        holdings = []
        for key, holder in list(_largest_holders(search).items())[:_MAX_HOLDERS_IN_POST_MORTEM]:
            # A single batch that was larger than the last has a rate too, which means nothing.
            growth = growths.get(key) if holder.is_container else None
            holdings.append(self._holding(search, holder, growth))
        return holdings

    def _read_levels(self, host: HostMemory | None, devices: tuple[DeviceMemory, ...]) -> dict[str, int]:
        """Returns the bytes in use by device, and notes how many are free."""
        levels = {}
        for memory in devices:
            levels[memory.device] = memory.allocated_bytes
            if memory.limit_bytes:
                self._free_bytes[memory.device] = memory.limit_bytes - memory.allocated_bytes
        if host:
            levels["cpu"] = host.process_bytes
            self._free_bytes["cpu"] = (host.limit_bytes or 0) - host.used_bytes
            # The resident size stands still while a leak fills memory that was freed earlier.
            if (in_use := self._heap.bytes_in_use()) is not None:
                levels["malloc"] = in_use
        return levels

    def _update_triggers(self, at: Moment, levels: Mapping[str, int], devices: tuple[DeviceMemory, ...]) -> bool:
        """Shows each level to its trigger, and returns whether any of them asks for a search."""
        # An old high would hide a leak beneath it, but forgetting it at once would mean searches in every epoch.
        forget_highs = at.step > _WARM_UP_STEPS and at.step >= 2 * self._forgot_highs_at
        if forget_highs:
            self._forgot_highs_at = at.step
        is_warming_up = at.step <= _WARM_UP_STEPS and not at.batch
        limits = {memory.device: memory.limit_bytes for memory in devices}
        is_due = False
        for name, level in levels.items():
            if name not in self._triggers or is_warming_up:
                self._triggers[name] = DeviceTrigger(level, limits[name]) if name in limits else HostTrigger(level)
            is_due |= self._triggers[name].is_due(level, forget_highs)
        return is_due

    def _search(self, at: Moment, process_growth: int, levels: Mapping[str, int]) -> bool:
        """Sizes the holders and updates the piles. Returns whether any container is new or has grown."""
        in_validation = bool(at.batch)
        growths = self._by_batch if in_validation else self._by_step
        now = at.batch if in_validation else at.step
        piles = {}
        if in_validation:
            piles = {key: pile for key, pile in self._piles.items() if not pile.per_batch}
        saw_growth = False
        with self._searcher.search() as search:
            holders = _largest_holders(search)
            if not in_validation:
                self._note_totals(at.step, levels, search)
            is_mostly_elsewhere = sum(holder.bytes for holder in holders.values()) < process_growth / 2
            if self._grows_in_libraries or is_mostly_elsewhere:
                self._searcher.widen(search)
                holders = _largest_holders(search)
            for key, holder in holders.items():
                is_new = key not in growths.by_key
                # A single tensor that grows by torch.cat is a new one each time, and must not count as emptied.
                item_ref = storage_ref(holder.example) if holder.is_container else None
                growth = growths.add(key, now, holder.bytes, item_ref)
                if holder.is_container and (is_new or (growth.rate > 0 and growth.grown > 0)):
                    saw_growth = True
                # Views and shared memory can be counted wrongly, but the process's own growth cannot.
                is_pile = growth.keeps_growing and growth.grown < 4 * process_growth
                if is_pile and (pile := self._as_pile(search, holder, growth, per_batch=in_validation)):
                    piles.setdefault(repr(key), pile)
            self._grows_in_libraries = bool(piles) and is_mostly_elsewhere
            growths.keep(holders, now, search.complete)
            holders.clear()

        self._combine_uncapped(piles)
        self._piles = {key: pile for key, pile in piles.items() if pile.grown_bytes >= INFO_BYTES}
        self.holdings = [holding for pile in self._piles.values() for holding in (pile.holding, *pile.companions)]
        if not in_validation:
            self._schedule_search(at.step)
        elif self._piles:
            self.next_look = at.step
        return saw_growth or bool(self._piles)

    def _schedule_search(self, step: int) -> None:
        """Sets `next_look` to when the verdict on one holder, or on all of them together, may change."""
        growths = self._by_step.by_key.values()
        self.next_look = min(filter(None, map(Growth.next_look, growths)), default=None)
        joint_rate = sum(growth.rate for growth in growths)
        if joint_rate and 0 < self.uncapped_bytes < WARNING_BYTES:
            self.look_at(step_of_warning(step, self.uncapped_bytes, joint_rate))

    def _note_totals(self, step: int, levels: Mapping[str, int], search: Search) -> None:
        accounted = self._beyond_the_search()
        for place in search.places:
            if place.tensor_bytes or place.other_bytes > _NEGLIGIBLE_BYTES:
                scale = place.scale()
                accounted["cpu"] += round(place.other_bytes * scale)
                accounted.update({device: round(size * scale) for device, size in place.tensor_bytes.items()})
        if len(self.totals) == _MAX_TOTALS_KEPT:
            self.totals = self.totals[::2]
        levels = {**levels, "mapped": mapped_bytes(), "freed": malloc.bytes_free()}
        self.totals.append(SearchTotals(step, levels, accounted, search.complete))

    def _combine_uncapped(self, piles: dict[str, Pile]) -> None:
        """Sums the piles with no cap that fits. Where only their sum is large, the largest takes in the others."""
        uncapped = [key for key, pile in piles.items() if not pile.fits]
        uncapped.sort(key=lambda key: -piles[key].grown_bytes)
        self.uncapped_bytes = sum(piles[key].grown_bytes for key in uncapped)
        if self.uncapped_bytes < WARNING_BYTES:
            return
        # The pile that stood for the others last time goes on doing so, so that there is one finding.
        leader = next((key for key in uncapped if key in self._piles and self._piles[key].companions), None)
        if leader is None:
            leader = uncapped[0]
            if piles[leader].grown_bytes >= WARNING_BYTES:
                return
        companions = tuple(piles.pop(key).holding for key in uncapped if key != leader)
        piles[leader] = replace(piles[leader], companions=companions, grown_bytes=self.uncapped_bytes)

    def _as_pile(self, search: Search, holder: _Holder, growth: Growth, per_batch: bool) -> Pile | None:
        """Describes a growing holder. Returns None if it is only a value that got larger, or is explained already."""
        place = holder.place
        holding = self._holding(search, holder, growth)
        is_cache = type(place.trail.value) is objects.LruCache
        is_single = not (holder.is_container or is_cache or place.children.get("hidden"))
        if is_single and (holder.is_tensors or not growth.is_large_and_steady):
            # A batch or a model may get larger too. A leak has a line that builds on the variable's old value.
            line = self._searcher.statement(search, place.trail)
            if line is None or not builds_on_itself(line):
                return None
        if self._explained.has("model_leak", holding.path):
            return None
        capped_bytes = None
        if place.cap:
            length, max_length = place.cap
            capped_bytes = holder.bytes * max_length // max(length, 1)
        device, _ = max(holding.bytes_by_device, key=lambda pair: pair[1])
        return Pile(
            holding,
            holder.is_tensors,
            growth.grown,
            growth.since,
            place.longest,
            round(holder.shown_bytes),
            capped_bytes=capped_bytes,
            room_bytes=self._free_bytes[device] + holder.bytes if device in self._free_bytes else None,
            form="cache" if is_cache else _form(place.trail.value),
            per_batch=per_batch,
            inner_variable=place.trail.inner_variable(),
        )

    def _holding(self, search: Search, holder: _Holder, growth: Growth | None) -> Holding:
        sizes = holder.tensor_bytes + Counter(cpu=round(holder.other_bytes))
        if holder.is_tensors and holder.other_bytes * 16 < holder.bytes:
            sizes = holder.tensor_bytes
        trail = holder.place.trail
        line = self._searcher.statement(search, trail)
        return Holding(
            search.path(trail),
            graphs=0,
            tensors=round(holder.tensors),
            bytes_by_device=tuple((device, round(size)) for device, size in sorted(sizes.items())),
            bytes_per_step=growth.rate if growth and growth.rate else None,
            site=objects.definition(trail.value) or (line.site() if line else None),
        )


def _largest_holders(search: Search) -> dict[object, _Holder]:
    """Returns the largest holders, largest first, by a key that stays the same from one search to the next."""
    holders: dict[int, _Holder] = {}
    # By a place's id, the place that its memory is charged to. Places come after their parents.
    owners: dict[int, Place] = {}
    for place in search.places:
        owner = _owner_of(place, owners.get(id(place.parent)))
        owners[id(place)] = owner
        if place.trail.via == "hidden":
            owner.longest = max(owner.longest, place.longest)
        if place.tensors or place.other_bytes > _NEGLIGIBLE_BYTES:
            holders.setdefault(id(owner), _Holder(owner)).add(place)
    large = [holder for holder in holders.values() if holder.bytes >= _MIN_HOLDER_BYTES]
    large.sort(key=lambda holder: -holder.bytes)
    return {stable_key(holder.place): holder for holder in large[:_MAX_HOLDERS]}


def _owner_of(place: Place, parents_owner: Place | None) -> Place:
    """Returns the longest container above the place, or else the nearest place that has a path."""
    if parents_owner is not None:
        is_in_container = parents_owner.longest > _MAX_ITEMS_IF_SINGLE and parents_owner.longest >= place.longest
        if is_in_container or place.trail.via == "hidden":
            return parents_owner
    return place.spellable()


def stable_key(place: Place) -> tuple[str, ...]:
    """Returns a key for the place that stays the same from one search to the next."""
    return tuple(
        "*" if outer.wild or outer.trail.is_handle() else f"{outer.trail.via} {outer.trail.key!r}"
        for outer in place.up_to_root()
    )


def _form(container: object) -> Form:
    if issubclass(type(container), list):
        return "list"
    if issubclass(type(container), (dict, set)):
        return "dict"
    return "other"
