"""Tells where all ranks stand from a few of them.

The ranks form a ring, and those that wait in the same way make stretches of it. Only a waiting rank at the end of a
stretch puts its place, and its neighbour's, on the job's one board. All between two ends is like them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

from gradwatch.ranks.notes import Place

# A pipeline has many stretches. The board keeps those beside a rank that does not wait, which is the likely cause.
_MOST_WRITERS = 16

# For each writer, the places of some ranks.
Board = dict[int, dict[int, Place]]


class Stretch(NamedTuple):
    """The ranks that stand alike, and the place of the first."""

    ranks: list[int]
    place: Place


def parse(text: bytes) -> Board:
    entries = json.loads(text or b"{}").items()
    return {int(writer): {int(rank): Place.parse(place) for rank, place in entry.items()} for writer, entry in entries}


def with_entry(board: Board, writer: int, entry: Mapping[int, Place]) -> Board:
    """Returns the board with a writer's entry replaced. An empty entry removes it."""
    entries = {**board, writer: dict(entry)}

    def order(rank: int) -> tuple[bool, int]:
        return all(place.collective for place in entries[rank].values()), rank

    return {rank: entries[rank] for rank in sorted(filter(entries.get, entries), key=order)[:_MOST_WRITERS]}


def stretches(board: Board, size: int) -> list[Stretch]:
    """Returns the ranks by how they stand. It leaves out any that the board does not account for."""
    places = {rank: place for entry in board.values() for rank, place in entry.items()}
    # A rank's own word is the newest.
    places |= {writer: entry[writer] for writer, entry in board.items()}
    is_full = len(board) >= _MOST_WRITERS
    known = sorted(places)
    by_way: dict[object, Stretch] = {}
    for rank, following in zip(known, [*known[1:], *known[:1]], strict=True):
        place = places[rank]
        way = place.key or (place.absence, str(place.site))
        ranks = by_way.setdefault(way, Stretch([], place)).ranks
        ranks.append(rank)
        other = places[following]
        if not is_full and way == (other.key or (other.absence, str(other.site))):
            between = (following - rank - 1) % size
            ranks += [(rank + offset) % size for offset in range(1, between + 1)]
    return [Stretch(sorted(ranks), place) for ranks, place in by_way.values()]
