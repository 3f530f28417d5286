"""How a holder of graph-free memory grows from one search to the next."""

from dataclasses import dataclass

from gradwatch.records import Holding

WARNING_BYTES = 100 * 2**20
_INFO_BYTES = 16 * 2**20
_RISES = 2


@dataclass(frozen=True)
class Pile:
    holding: Holding
    is_tensors: bool
    grown_bytes: int
    since: int
    items: int
    # What its tensors show of the storages that they keep alive.
    shown_bytes: int
    # Its size once its known cap is reached, and the memory that there is for it.
    capped_bytes: int | None = None
    room_bytes: int | None = None
    is_cache: bool = False
    inner_variable: str | None = None


class Growth:
    """The sizes seen of one holder."""

    def __init__(self, step: int, amount: int) -> None:
        self.since = self._step = step
        self.rate = 0.0
        self._first = self._amount = amount
        self._rises = 0
        # The most that it held before it was emptied. Filling up that far again is no news.
        self._refill = 0

    def add(self, step: int, amount: int, turned_over: bool) -> None:
        """`turned_over`: something that it held last time has gone."""
        if turned_over or amount < self._amount / 2:
            self._refill = max(self._refill, self._amount)
        # Large containers are sampled, so their sizes wobble.
        if amount > self._amount * 1.02 and not turned_over and step > self.since:
            self._rises += 1
            self.rate = (amount - self._first) / (step - self.since)
        else:
            self.since, self._first, self._rises, self.rate = step, amount, 0, 0.0
        self._step, self._amount = step, amount

    @property
    def grown(self) -> int:
        """It may have grown before it was first seen, but by no more than its rate explains."""
        grown = self._amount - self._first + min(self._first, self.rate * self.since)
        return int(grown - 2 * self._refill)

    @property
    def is_pile(self) -> bool:
        return self._rises >= _RISES and self.grown >= _INFO_BYTES

    def next_look(self) -> int | None:
        """The step at which the verdict may change: it gets large enough, or it could have stopped."""
        if not self._rises:
            return None
        if self.grown >= WARNING_BYTES:
            return self._step + max((self._step - self.since) // 2, 16)
        return self._step + max(int((WARNING_BYTES * 1.03 - self.grown) / self.rate), self._step // 16, 1)
