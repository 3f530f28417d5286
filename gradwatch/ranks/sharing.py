"""The thread that talks to the store. A store that is slow or has gone holds up this thread, and nothing else."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import psutil

from gradwatch.ranks.comparison import Comparison
from gradwatch.ranks.exchange import Exchange, Secondary
from gradwatch.ranks.notes import Count, Note, Place
from gradwatch.ranks.store import GONE, Store, StoreLostError
from gradwatch.support.guard import Guard
from gradwatch.support.worker import Worker

# The end of a watch and resync() wait this long at most for the next rank's checksums.
_CATCH_UP_SECONDS = 2.0
_CATCH_UP_ROUND_SECONDS = 0.02
_SLOW_STORE_SECONDS = 10.0
# A request that takes this long while the training thread waits is held up by that thread's own.
_LOCKED_CLIENT_SECONDS = 1.5
_STOP_SECONDS = 1.0
# A file store keeps all that was ever written. So checksums go there ever more seldom: after this share of the run.
_SHARE_BETWEEN_FILE_WRITES = 1 / 16


class Sharer(Protocol):
    """A watch, as the exchange sees it."""

    def comparisons(self) -> dict[str, Comparison]:
        """Returns them by a name that is the same on all ranks."""

    def notes_arrived(self, exchange: Exchange, is_ending: bool) -> None: ...


class Sharing:
    """It lasts as long as one default process group."""

    def __init__(
        self,
        rank: int,
        size: int,
        sharers: Callable[[], Sequence[Sharer]],
        is_remote: bool,
        connect: Callable[[bool], Store] = Store.of_job,
    ) -> None:
        self.rank = rank
        self.size = size
        self.exchange: Exchange | None = None
        self._sharers = sharers
        self._is_remote = is_remote
        self._connect = connect
        self._place: Place | None = None
        self._counts: tuple[Count, ...] = ()
        self._failure: str | None = None
        self._round_began: float | None = None
        # The note without its place, its details, and the exchange's age when they were gathered.
        self._checksums: tuple[Note, Secondary, float] = Note(), {}, 0.0
        self._is_done = False
        # While someone waits for a comparison: the event to set, and whether the watch is ending.
        self._awaited: tuple[threading.Event, bool] | None = None
        self._guard = Guard()
        self._has_own_client = False
        self._has_missed_a_wait = False
        self._start_thread()

    @property
    def trouble(self) -> str | None:
        """Why the other ranks cannot be heard now."""
        is_slow = self._has_missed_a_wait or self._round_seconds() > _SLOW_STORE_SECONDS
        return self._failure or ("the job's store does not answer" if is_slow else None)

    def tell_place(self, place: Place | None, counts: tuple[Count, ...]) -> None:
        is_news = place != self._place
        self._place = place
        self._counts = counts if place else ()
        if is_news:
            self._worker.wake()
        is_locked_out = self._round_seconds() > _LOCKED_CLIENT_SECONDS
        if place and place.collective and is_locked_out and not self._has_own_client and self._worker.is_open:
            self._has_own_client = True
            self._worker.stop(0)
            self._start_thread()

    def note_progress(self) -> None:
        self._is_done = False

    def catch_up(self, is_ending: bool) -> None:
        """Waits, for a bounded time, until the latest checksums have been compared."""
        if self.trouble or not self._worker.is_alive():
            return
        done = threading.Event()
        self._awaited = done, is_ending
        self._worker.wake()
        try:
            if not done.wait(_CATCH_UP_SECONDS):
                self._has_missed_a_wait = self._round_seconds() > _CATCH_UP_SECONDS / 2
        finally:
            self._awaited = None

    def stop(self, wait: bool) -> None:
        self._worker.stop(_STOP_SECONDS if wait and not self.trouble else 0)

    def _round_seconds(self) -> float:
        """Returns how long the round under way has taken, or 0 between rounds."""
        began = self._round_began
        return 0.0 if began is None else time.monotonic() - began

    def _start_thread(self) -> None:
        self._worker = Worker("gradwatch-ranks")
        self._worker.start(functools.partial(self._run, self._worker))

    def _run(self, worker: Worker) -> None:
        try:
            store = self._connect(self._has_own_client)
            exchange = self.exchange = Exchange(store, self.rank, self.size, born=psutil.Process().create_time())
            while not worker.is_stopping:
                with worker.round():
                    self._round_began = time.monotonic()
                    self._round(exchange, self._awaited)
                    self._round_began = None
                    self._has_missed_a_wait = False
                worker.wait(self._pause(exchange))
        except StoreLostError as error:
            self._give_up(str(error))
        except (RuntimeError, OSError):
            self._give_up(GONE)
        except Exception as error:
            self._give_up("the ranks' notes could not be read")
            if self._guard.failed("notes of the ranks", error):
                raise

    def _give_up(self, reason: str) -> None:
        self._failure = reason
        self.exchange = None
        if awaited := self._awaited:
            awaited[0].set()

    def _pause(self, exchange: Exchange) -> float:
        if (awaited := self._awaited) and not awaited[0].is_set():
            return max(_CATCH_UP_ROUND_SECONDS, exchange.shortest_round_seconds)
        return exchange.round_seconds(is_stalled=self._place is not None)

    def _round(self, exchange: Exchange, awaited: tuple[threading.Event, bool] | None) -> None:
        sharers = self._sharers()
        comparisons = {name: comparison for sharer in sharers for name, comparison in sharer.comparisons().items()}
        place = self._place
        self._gather_checksums(exchange, comparisons, is_urgent=awaited is not None)
        self._post(exchange, place)
        exchange.read(rank for comparison in comparisons.values() for rank in comparison.peers)
        exchange.update_board(place)
        is_ending = bool(awaited and awaited[1])
        for name, comparison in comparisons.items():
            comparison.update(exchange, name, is_ending)
        for sharer in sharers:
            sharer.notes_arrived(exchange, is_ending)
        if awaited and exchange.next in exchange.notes and all(item.is_up_to_date for item in comparisons.values()):
            self._is_done = is_ending
            self._post(exchange, place)
            if not (is_ending and self._is_needed_by_previous(exchange)):
                awaited[0].set()

    def _gather_checksums(self, exchange: Exchange, comparisons: dict[str, Comparison], is_urgent: bool) -> None:
        is_due = exchange.age >= self._checksums[2] * (1 + _SHARE_BETWEEN_FILE_WRITES)
        if exchange.store.is_file and not (is_urgent or is_due):
            return
        note = Note(marks={}, repairs={}, is_remote=self._is_remote)
        details: Secondary = {}
        for name, comparison in comparisons.items():
            checkpoints, carried = comparison.replica.checkpoints, comparison.replica.carried
            note.marks[name] = [checkpoint.mark for checkpoint in checkpoints]
            details[name] = checkpoints[-1].details if checkpoints else None, carried
            if carried:
                note.repairs[name] = [carried.tick, carried.repairs]
        self._checksums = note, details, exchange.age

    def _post(self, exchange: Exchange, place: Place | None) -> None:
        note, details, _ = self._checksums
        exchange.post(note._replace(place=place, counts=self._counts, is_done=self._is_done), details)

    def _is_needed_by_previous(self, exchange: Exchange) -> bool:
        """Without torchrun, the store is a thread of rank 0, and goes with it."""
        serves_store = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        previous = exchange.notes.get(exchange.previous)
        return serves_store and not exchange.store.is_file and previous is not None and not previous.is_done
