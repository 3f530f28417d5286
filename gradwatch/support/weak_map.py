"""A mapping that keeps none of its keys alive, for use in place of the `weakref` module's own containers.

Those run Python code when a key dies. A signal handler can run there too, and Python discards what it raises, so a
Ctrl-C would be lost. They also call the key's `__hash__` and `__eq__`, which may be the user's code.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakMap(Generic[K, V]):
    """Tells keys apart by identity. It may be read while another thread adds to it."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __setitem__(self, key: K, value: V) -> None:
        # The callback is given the dead reference, which `pop` takes as its default.
        self._entries[id(key)] = weakref.ref(key, partial(self._entries.pop, id(key))), value

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def setdefault(self, key: K, value: V) -> V:
        if entry := self._entries.get(id(key)):
            return entry[1]
        self[key] = value
        return value

    def discard(self, key: K) -> None:
        self._entries.pop(id(key), None)

    def clear(self) -> None:
        self._entries.clear()

    def living_keys(self) -> list[K]:
        return [key for reference, _ in self._entries.copy().values() if (key := reference()) is not None]

    def values(self) -> list[V]:
        return [value for _, value in self._entries.copy().values()]
