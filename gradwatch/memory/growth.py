"""Follows how a holder grows from one heap search to the next. A holder is a variable with memory outside any graph."""

import math
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradwatch.records import Holding

# The growth at which a holder gets a warning, and at which it is mentioned at all.
WARNING_BYTES = 100 * 2**20
INFO_BYTES = 16 * 2**20
_MIN_GROWTH_BYTES = 2**21
# These count consecutive searches at which the holder was larger. A cache that fills once has only one.
_RISES_TO_CONFIRM = 2
_RISES_TO_BE_STEADY = 4
# Large containers are sampled, so a size that is constant can seem to change by this share.
_SAMPLING_ERROR = 0.02
_MAX_VANISHED_HOLDERS = 64

Form = Literal["list", "dict", "cache", "other"]


class Moment(NamedTuple):
    """When a search is made."""

    step: int
    # In validation, the number of batches in all validations so far. It is 0 as a step closes.
    batch: int = 0


@dataclass(frozen=True)
class Pile:
    """A holder that keeps growing."""

    holding: Holding
    is_tensors: bool
    grown_bytes: int
    since: int
    items: int
    # The bytes that its tensors show. A view shows less than the storage that it keeps alive.
    shown_bytes: int
    # Its size once it reaches its known cap, such as a deque's `maxlen`, and the memory that there is for it.
    capped_bytes: int | None = None
    room_bytes: int | None = None
    form: Form = "other"
    # The name of the closure's or generator's variable that it is in.
    inner_variable: str | None = None
    # It grows in validation, and its rate is for a batch.
    per_batch: bool = False
    # Other holders that grow beside it, and count in `grown_bytes`.
    companions: tuple[Holding, ...] = ()

    @property
    def fits(self) -> bool:
        """Whether it has a cap, and will reach that before memory runs out."""
        return self.capped_bytes is not None and self.room_bytes is not None and self.capped_bytes < self.room_bytes


class Growth:
    """The sizes of one holder, in bytes. In validation, a batch stands for a step."""

    def __init__(self, step: int, size: int) -> None:
        # The step at which the present run of rises began, and the bytes a step since then.
        self.since = step
        self.rate = 0.0
        self._first_size = size
        self._last_step = step
        self._last_size = size
        self._rises = 0
        # It was no larger at the last search, which may have come between two of its rises.
        self._is_pausing = False
        # The most that it held before it was emptied. Filling up that far again is no sign of a leak.
        self._size_before_emptied = 0

    def add(self, step: int, size: int, lost_an_item: bool) -> None:
        """Adds the size at one search. `lost_an_item` means that something which it held at the last has been freed."""
        if lost_an_item or size < self._last_size / 2:
            self._size_before_emptied = max(self._size_before_emptied, self._last_size)
        elif self._is_too_soon_to_tell(step, size):
            return
        elif self._rises and size == self._last_size and step < self._step_of_next_rise():
            self._is_pausing = True
            return
        self._is_pausing = False
        if size > self._last_size * (1 + _SAMPLING_ERROR) and not lost_an_item and step > self.since:
            self._rises += 1
            self.rate = (size - self._first_size) / (step - self.since)
        else:
            self.since = step
            self.rate = 0.0
            self._first_size = size
            self._rises = 0
        self._last_step = step
        self._last_size = size

    @property
    def size(self) -> int:
        return self._last_size

    @property
    def grown(self) -> int:
        """The bytes that it has gained, less twice what it held when it was emptied."""
        # It may have grown before it was first seen, but by no more than its rate explains.
        before_first_search = min(self._first_size, self.rate * self.since)
        return int(self._last_size - self._first_size + before_first_search - 2 * self._size_before_emptied)

    @property
    def keeps_growing(self) -> bool:
        return self._rises >= _RISES_TO_CONFIRM and self.grown >= _MIN_GROWTH_BYTES

    @property
    def is_large_and_steady(self) -> bool:
        return self._rises >= _RISES_TO_BE_STEADY and self.grown >= WARNING_BYTES

    @property
    def has_filled(self) -> bool:
        return bool(self._rises or self._size_before_emptied)

    def next_look(self) -> int | None:
        """Returns the step at which the verdict may change: the holder gets large enough, or could have stopped."""
        if not self._rises:
            return None
        if self._is_pausing:
            return self._step_of_next_rise()
        if self.grown >= WARNING_BYTES:
            return self._last_step + max((self._last_step - self.since) // 2, 16)
        return step_of_warning(self._last_step, self.grown, self.rate)

    def _step_of_next_rise(self) -> int:
        """A holder may grow only now and then, as once an epoch. It gets as long as its rises have taken so far."""
        return self._last_step + math.ceil((self._last_step - self.since) / self._rises)

    def _is_too_soon_to_tell(self, step: int, size: int) -> bool:
        """Returns whether the growth to be expected since the last search is within the error of sampling."""
        expected = self.rate * (step - self._last_step)
        return self._rises > 0 and expected < self._last_size * _SAMPLING_ERROR and size < 2 * self._last_size


class Growths:
    """The growth of each holder, by a key that stays the same from one search to the next."""

    def __init__(self) -> None:
        self.by_key: dict[object, Growth] = {}
        self._item_refs: dict[object, weakref.ref[object] | None] = {}

    def add(self, key: object, step: int, size: int, item_ref: weakref.ref[object] | None) -> Growth:
        """Adds a holder's size. `item_ref` refers to something that it holds now, to show later if it was emptied."""
        earlier_ref = self._item_refs.get(key)
        self._item_refs[key] = item_ref
        if key in self.by_key:
            self.by_key[key].add(step, size, lost_an_item=earlier_ref is not None and earlier_ref() is None)
        else:
            self.by_key[key] = Growth(step, size)
        return self.by_key[key]

    def has_large_newcomer(self, known_keys: Collection[object]) -> bool:
        return any(key not in known_keys and growth.size >= INFO_BYTES for key, growth in self.by_key.items())

    def keep(self, present: Collection[object], step: int, search_was_complete: bool) -> None:
        """Forgets the holders that a search did not meet, except some that had filled, which count as emptied.

        A function's list vanishes when the function returns, and comes back at the next call.
        """
        vanished = []
        if search_was_complete:
            vanished = [key for key, growth in self.by_key.items() if key not in present and growth.has_filled]
        for key in vanished:
            self.add(key, step, 0, None)
        self.by_key = {key: self.by_key[key] for key in (*present, *vanished[:_MAX_VANISHED_HOLDERS])}
        self._item_refs = {key: self._item_refs[key] for key in self.by_key}


def step_of_warning(step: int, grown_bytes: int, bytes_per_step: float) -> int:
    """Returns the step at which a growth will be just past `WARNING_BYTES`. It will have gained a sixteenth."""
    bytes_left = max(WARNING_BYTES * 1.03 - grown_bytes, grown_bytes / 16)
    return step + max(int(bytes_left / bytes_per_step), 1)
