"""One rank's side of the notes: it posts its own, and reads those of a few neighbours, whatever the job's size."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping
from typing import Any

from gradwatch.ranks import board
from gradwatch.ranks.board import Board
from gradwatch.ranks.notes import CarriedState, Details, Note, Place, as_text
from gradwatch.ranks.store import Store

_BOARD = "board"
# Up to so many ranks each has a round a second while the job stalls. Past it, the store's load stays level.
_RANKS_PER_SECOND = 256
_TRAINING_ROUND_SECONDS = 2.0
# A young job has quicker rounds, since it may be a short one: they are this share of its age.
_SHARE_OF_AGE = 1 / 8
_QUICKEST_ROUND_SECONDS = 0.05
# A neighbour answers a waiting rank within this many rounds while it trains, if it can answer at all.
_ROUNDS_TO_ANSWER = 2.5
_TRIES_TO_WRITE_BOARD = 3

Secondary = dict[str, tuple[Details | None, CarriedState | None]]


class Exchange:
    def __init__(self, store: Store, rank: int, size: int, born: float = 0.0) -> None:
        """Notes from before the Unix time `born` are an earlier job's."""
        self.store = store
        self.rank = rank
        self.size = size
        self.previous = (rank - 1) % size
        self.next = (rank + 1) % size
        # Replaced whole, so that other threads need no lock. A rank that never wrote has no note.
        self.notes: dict[int, Note] = {}
        # The place that this rank waits in, and the board once both its neighbours have answered or have failed to.
        self._board: tuple[Place, Board] | None = None
        self._born = born
        self._began = time.monotonic()
        self._posted: Note | None = None
        self._posted_details: Secondary = {}
        self._waiting_since: float | None = None
        self._is_on_board = False

    @property
    def is_asked(self) -> bool:
        """Whether a neighbour waits, and so needs to know where this rank stands."""
        notes = self.notes
        places = (notes[rank].place for rank in (self.previous, self.next) if rank in notes)
        return any(place and place.collective for place in places)

    def round_seconds(self, is_stalled: bool) -> float:
        by_age = max((time.monotonic() - self._began) * _SHARE_OF_AGE, _QUICKEST_ROUND_SECONDS)
        seconds = min(by_age, _TRAINING_ROUND_SECONDS / 2 if is_stalled else _TRAINING_ROUND_SECONDS)
        return max(seconds * self._crowding, self.shortest_round_seconds)

    @property
    def shortest_round_seconds(self) -> float:
        return self.size / _RANKS_PER_SECOND / 2

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    @property
    def _crowding(self) -> float:
        return max(self.size / _RANKS_PER_SECOND, 1)

    def post(self, note: Note, details: Secondary) -> None:
        """Writes what has changed. The details go first, since they are looked for once the note has been read."""
        if details != self._posted_details:
            self.store.write(f"{self.rank}/details", as_text(details))
            self._posted_details = details
        if note != self._posted:
            self.store.write(str(self.rank), as_text(note._replace(written=time.time())))
            self._posted = note

    def read(self, others: Iterable[int] = ()) -> None:
        """Reads the notes of the two neighbours, and of these ranks."""
        ranks = sorted({self.previous, self.next, *others} - {self.rank})
        texts = self.store.read(list(map(str, ranks)))
        notes = {int(key): Note.parse(json.loads(text)) for key, text in texts.items()}
        self.notes = {rank: note if note.written >= self._born else Note() for rank, note in notes.items()}

    def details_of(self, rank: int, replica: str) -> tuple[Details | None, CarriedState | None]:
        key = f"{rank}/details"
        fields: Any = json.loads(self.store.read([key]).get(key, b"{}")).get(replica, (None, None))
        return fields[0] and Details.parse(fields[0]), fields[1] and CarriedState(*fields[1])

    def update_board(self, place: Place | None) -> None:
        """Keeps this rank's entry true, and reads the others' while it waits."""
        if not (place and place.collective):
            self._waiting_since = None
            self._board = None
            if self._is_on_board:
                self._write_entry({})
            return
        self._waiting_since = self._waiting_since or time.monotonic()
        neighbours = {rank: self._place_of(rank, self._waiting_since) for rank in (self.previous, self.next)}
        unlike = {rank: other for rank, other in neighbours.items() if other and other.key != place.key}
        current = self._write_entry({self.rank: place, **unlike} if unlike else {})
        self._board = (place, current) if all(neighbours.values()) else None

    def board_for(self, place: Place) -> Board | None:
        """Returns the board if it was read while this rank waited in that place."""
        known = self._board
        return known[1] if known and known[0].collective == place.collective else None

    def _place_of(self, rank: int, asked_at: float) -> Place | None:
        """Returns None while the rank may still answer."""
        note = self.notes.get(rank)
        if note and note.place:
            return note.place
        if time.monotonic() - asked_at < _ROUNDS_TO_ANSWER * _TRAINING_ROUND_SECONDS * self._crowding:
            return None
        if note is None:
            return Place(absence="is not watched")
        return Place(absence="has ended" if note.is_done else "does not answer")

    def _write_entry(self, entry: Mapping[int, Place]) -> Board:
        text = self.store.read([_BOARD]).get(_BOARD, b"")
        current = board.parse(text)
        for _ in range(_TRIES_TO_WRITE_BOARD):
            wanted = board.with_entry(current, self.rank, entry)
            if wanted == current:
                break
            text = self.store.swap(_BOARD, text, as_text(wanted))
            current = board.parse(text)
        self._is_on_board = self.rank in current
        return current
