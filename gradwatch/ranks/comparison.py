"""Compares a replica's checksums with those of the next ranks, and works out how they differ."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gradwatch.ranks.exchange import Exchange
from gradwatch.ranks.notes import Details, Mark
from gradwatch.ranks.replica import Checkpoint, Replica, Way
from gradwatch.ranks.replicas import STEPS_TO_CONFIRM_BYPASS
from gradwatch.read import frames
from gradwatch.records import Site

# Ranks that step alone on purpose are given this many steps to average their weights. DiLoCo takes 500.
_STEPS_OF_LOCAL_SGD = 1024
_MARKS_TO_CONFIRM = 2
# The next rank but one is waited for while it lacks no more than so many of the latest checkpoints.
_MOST_MARKS_AWAITED = 4
# Devices of different kinds round differently. That touches many parameters, and leaves their norms this close.
_ROUNDING = 1e-5
_LEAST_SHARE_IF_ROUNDING = 1 / 3


class Difference(NamedTuple):
    """This rank's details and another's, of one moment."""

    own: Details
    other: Details

    @property
    def keys(self) -> list[str]:
        """The parameters that differ."""
        own, other = self.own.sums, self.other.sums
        return [key for key in own if key not in other or not own[key].has_values_of(other[key])]

    @property
    def is_rounding(self) -> bool:
        own, other = self.own, self.other
        keys = self.keys
        if own.sums.keys() != other.sums.keys() or (own.steps, own.settings) != (other.steps, other.settings):
            return False
        pairs = [(own.sums[key], other.sums[key]) for key in keys]
        is_widespread = len(keys) > max(1, _LEAST_SHARE_IF_ROUNDING * len(own.sums))
        is_slight = all(math.isclose(one.norm or 0, two.norm or 0, rel_tol=_ROUNDING) for one, two in pairs)
        return is_widespread and is_slight and all(one.was_written == two.was_written for one, two in pairs)


@dataclass(frozen=True)
class Drift:
    """Weights that have differed for longer than any correct way of training explains."""

    other_rank: int
    # The rank after that has the same weights as it, so this rank is the odd one.
    third_rank: int | None
    equal_step: int | None
    first_step: int
    # The steps that went each way since the weights were last equal.
    ways: Mapping[Way, int]
    is_local_sgd: bool
    # Where the optimizer steps, and where a forward last bypassed the wrapper.
    site: Site | None
    bypass_site: Site | None
    difference: Difference | None


class SplitState(NamedTuple):
    """Optimizer state that resync() has left different on two ranks."""

    other_rank: int
    keys: list[str]
    tick: int


class Comparison:
    """Only the exchange's thread calls `update`. Other threads may read the public fields."""

    def __init__(self, replica: Replica, rank: int) -> None:
        self.replica = replica
        self.drift: Drift | None = None
        self.split_state: SplitState | None = None
        # The last checkpoints that were compared, that were found equal, and the first since then that was not.
        self.compared: Checkpoint | None = None
        self.equal: Checkpoint | None = None
        self.first_unequal: Checkpoint | None = None
        # The rank that it was last found equal to.
        self.equal_rank: int | None = None
        self.repairs_compared = 0
        self._rank = rank
        self._unequal_marks = 0
        self._longest_mended = 0
        self._third_rank: int | None = None
        self._were_gradients_equal = True

    @property
    def peers(self) -> list[int]:
        """The next two ranks that hold this replica. Two tell whether this rank or the next is the odd one."""
        ranks = self.replica.ranks
        if self._rank not in ranks:
            return []
        index = ranks.index(self._rank)
        return [ranks[(index + offset) % len(ranks)] for offset in range(1, min(len(ranks), 3))]

    @property
    def is_up_to_date(self) -> bool:
        replica = self.replica
        is_repair_open = replica.carried is not None and replica.carried.repairs > self.repairs_compared
        return not is_repair_open and (not replica.checkpoints or self.compared is replica.checkpoints[-1])

    @property
    def is_between_averages(self) -> bool:
        """Whether the ranks have been apart for about as long before, and were made equal again."""
        return self.compared is not None and self._steps_apart() <= 2 * self._longest_mended

    def update(self, exchange: Exchange, name: str, is_ending: bool) -> None:
        notes = exchange.notes
        peers = [rank for rank in self.peers if rank in notes]
        if not peers:
            return
        marks = {rank: {mark.tick: mark for mark in notes[rank].marks.get(name, ())} for rank in peers}
        self._compare_carried_state(exchange, name, peers[0])
        checkpoints = self.replica.checkpoints
        first = next((index + 1 for index, known in enumerate(checkpoints) if known is self.compared), 0)
        for index in range(first, len(checkpoints)):
            theirs = {rank: _counterpart(checkpoints[index].mark, marks[rank]) for rank in peers}
            is_third_late = not all(theirs.values()) and len(checkpoints) - index <= _MOST_MARKS_AWAITED
            if (next_mark := theirs[peers[0]]) is None:
                continue
            if is_third_late and not checkpoints[index].mark.has_weights_of(next_mark):
                break
            self._compare(checkpoints[index], theirs)
        if self._is_confirmed(is_ending) and not self._is_explained():
            self._note_drift(exchange, name, peers[0], is_ending)

    def _compare(self, checkpoint: Checkpoint, theirs: Mapping[int, Mark | None]) -> None:
        self.compared = checkpoint
        alike = [rank for rank, mark in theirs.items() if mark and checkpoint.mark.has_weights_of(mark)]
        if not alike:
            self.first_unequal = self.first_unequal or checkpoint
            self._unequal_marks += 1
            (_, second), *rest = theirs.items()
            if second and checkpoint.mark.gradients is not None:
                self._were_gradients_equal = second.gradients == checkpoint.mark.gradients
            agreeing = (rank for rank, mark in rest if mark and second and mark.has_weights_of(second))
            self._third_rank = next(agreeing, None)
            return
        # Where only the next rank differs, it finds that out itself.
        if self.first_unequal:
            self._longest_mended = max(self._longest_mended, self._steps_apart())
        if self.split_state and checkpoint.mark.tick > self.split_state.tick:
            self.split_state = None
        self.equal = checkpoint
        self.equal_rank = alike[0]
        self.first_unequal = None
        self._unequal_marks = 0
        self.drift = None

    def _steps_apart(self) -> int:
        assert self.compared
        return self.compared.details.steps - (self.equal.details.steps if self.equal else 0)

    def _ways(self) -> dict[Way, int]:
        assert self.compared
        before = self.equal.ways if self.equal else {}
        return {way: steps - before.get(way, 0) for way, steps in self.compared.ways.items()}

    def _is_local_sgd(self) -> bool:
        return bool(self._ways().get("no_sync")) or (self.replica.has_hook and not self._were_gradients_equal)

    def _is_confirmed(self, is_ending: bool) -> bool:
        if not (self.first_unequal and self.compared) or self.is_between_averages:
            return False
        # A last checkpoint alone may have been taken after one rank has loaded other weights.
        is_last_update = is_ending and self.compared.mark.after_update is not None
        if self._unequal_marks < _MARKS_TO_CONFIRM and not is_last_update:
            return False
        if self._is_local_sgd() and not self.compared.is_final:
            return self._steps_apart() >= _STEPS_OF_LOCAL_SGD
        has_stepped_alone = self._is_local_sgd() or self._ways().get("bypassed")
        return not has_stepped_alone or self._steps_apart() >= STEPS_TO_CONFIRM_BYPASS

    def _is_explained(self) -> bool:
        """What may be rounding is looked at again, since it may grow."""
        return bool(self.drift and self.drift.difference and not self.drift.difference.is_rounding)

    def _note_drift(self, exchange: Exchange, name: str, other_rank: int, is_ending: bool) -> None:
        assert self.first_unequal and self.compared
        other, _ = exchange.details_of(other_rank, name)
        checkpoints = (checkpoint.details for checkpoint in reversed(self.replica.checkpoints))
        own = next((details for details in checkpoints if other and details.tick == other.tick), None)
        difference = Difference(own, other) if own and other else None
        if not (difference and difference.keys):
            # The other rank is a checkpoint ahead, and the next round will tell.
            if self.drift or not (is_ending or self._unequal_marks > _MOST_MARKS_AWAITED * _MARKS_TO_CONFIRM):
                return
            difference = None
        self.drift = Drift(
            other_rank,
            self._third_rank,
            self.equal.details.steps if self.equal else None,
            self.first_unequal.details.steps,
            self._ways(),
            self._is_local_sgd(),
            self.compared.site,
            frames.site_at(self.replica.bypass_position),
            difference,
        )

    def _compare_carried_state(self, exchange: Exchange, name: str, other_rank: int) -> None:
        own = self.replica.carried
        if own is None or own.repairs <= self.repairs_compared:
            return
        if exchange.notes[other_rank].repairs.get(name) != [own.tick, own.repairs]:
            if self.compared and self.compared.mark.tick > own.tick:  # the other rank has trained on without one
                self.repairs_compared = own.repairs
            return
        _, other = exchange.details_of(other_rank, name)
        if other and other[:2] == own[:2]:
            shared = own.sums.keys() & other.sums.keys()
            keys = [key for key in self.replica.names if key in shared and own.sums[key] != other.sums[key]]
            self.split_state = SplitState(other_rank, keys, own.tick) if keys else None
        self.repairs_compared = own.repairs


def _counterpart(own: Mark, marks: Mapping[int, Mark]) -> Mark | None:
    other = marks.get(own.tick)
    return other if other and own.is_simultaneous(other) else None
