"""One watch among the ranks of its job: what it tells the others, and what it has learnt from them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Protocol

from gradwatch.events.listener import EVERY_STEP, Listener, Registry
from gradwatch.events.step import Step
from gradwatch.model.models import Models
from gradwatch.model.optimizers import Optimizers
from gradwatch.ranks import groups, monitor
from gradwatch.ranks.comparison import Comparison
from gradwatch.ranks.counts import Counts
from gradwatch.ranks.exchange import Exchange
from gradwatch.ranks.monitor import Activity, Monitor, Stall
from gradwatch.ranks.notes import Count
from gradwatch.ranks.replica import Replica
from gradwatch.ranks.replicas import Replicas
from gradwatch.ranks.sharing import Sharing
from gradwatch.read.tensors import is_distributed
from gradwatch.records import ONE_RANK, Check
from gradwatch.status import Identity
from gradwatch.support.guard import Guard
from gradwatch.support.wording import count, listed

# A rank that has written no note by then, though it takes part in each step, is not watched.
_SECONDS_FOR_FIRST_NOTE = 30.0
# The check holds while no more than so many checkpoints await their comparison: in the run, and at its end.
_MOST_UNCOMPARED = 32
_MOST_UNCOMPARED_AT_END = 1
_FEWEST_STEPS = 8


class Owner(Protocol):
    """The agent. The monitor's threads call all but the last."""

    def activity(self) -> Activity | None: ...

    def step_seconds(self) -> float: ...

    def tell_news(self) -> None: ...

    def compare_last(self, error: BaseException | None) -> None: ...


class Peers(Listener):
    """Its callbacks are for the rules, and come on other threads than the training's."""

    name = "ranks"

    def __init__(
        self, subscriptions: Registry, identity: Identity, guard: Guard, models: Models, optimizers: Optimizers
    ) -> None:
        super().__init__(subscriptions)
        self.on_stall: list[Callable[[Stall | None], None]] = []
        self.on_comparison: list[Callable[[], None]] = []
        # What keeps this watch's verdict from speaking for the next rank, as a sentence.
        self._unseen_rank: tuple[str, ...] = ()
        self.has_heard_next_rank = False
        self._counts = Counts(subscriptions)
        self.replicas = Replicas(subscriptions, models, optimizers, self._note_progress)
        self._identity = identity
        self._guard = guard
        self._monitor_guard = Guard()
        self._models = models
        self._owner: Owner | None = None
        self._monitor: Monitor | None = None
        self._stopped_monitor: Monitor | None = None
        # That of the last group in which it has trained.
        self._sharing: Sharing | None = None
        self._comparisons: dict[Replica, Comparison] = {}
        self._is_listening = False
        self._is_sharded = False
        self._has_ended = False

    @property
    def counts(self) -> tuple[Count, ...]:
        return self._counts.counts

    @property
    def rank(self) -> int:
        return self._sharing.rank if self._sharing else 0

    @property
    def monitor_errors(self) -> int:
        return self._monitor_guard.errors

    @property
    def unseen(self) -> tuple[str, ...]:
        return (*self._unseen_rank, *self._monitor_guard.unseen)

    def start(self, owner: Owner) -> None:
        self._owner = owner
        self._monitor = monitor.join(self)
        self._monitor_guard = self._monitor.guard

    def step_opened(self, step: Step, changed: bool) -> None:
        """Has every step heard while the job has several ranks, since the step at fault looks like any other."""
        if self._monitor is None or not (self._is_listening or groups.default_group()):
            return
        self._monitor.follow_group()
        sharing = self._monitor.sharing
        self._sharing = sharing or self._sharing
        if self._is_listening == (sharing is not None):
            return
        self._is_listening = sharing is not None
        self._is_sharded = self._models.sharded or any(map(is_distributed, self._models.tensors()))
        self._counts.restart()
        for listener in (self._counts, self.replicas):
            if self._is_listening:
                listener.listen(EVERY_STEP)
                listener.join(step)
            else:
                listener.stop_listening()

    def catch_up(self, is_ending: bool) -> None:
        """Waits briefly for the comparison of what has been read. A step never calls it."""
        if self._sharing and (is_ending or any(replica.carried for replica in self.replicas.all)):
            self._sharing.catch_up(is_ending)

    def closed(self, step: Step, error: BaseException | None) -> None:
        self._has_ended = True
        self._compared()
        if self._monitor and monitor.leave(self._monitor, self):
            self._stopped_monitor = self._monitor
        self._monitor = self._owner = None

    def wait_until_stopped(self) -> None:
        if self._stopped_monitor:
            self._stopped_monitor.stop(wait=True)

    def check(self) -> Check:
        """Returns how far the replicas have been shown to be equal. A finding is what breaks the check."""
        if self._sharing is None:
            return Check(
                "unchecked", ONE_RANK if self._identity.world_size == 1 else "no step has run in a process group"
            )
        comparisons = list(self._comparisons.values())
        if not self.replicas.all and not comparisons:
            return Check("unchecked", "the parameters are sharded" if self._is_sharded else "no DDP wrapper was seen")
        if self.replicas.obstacle:
            return Check("unchecked", f"values may not be read: {self.replicas.obstacle}")
        if self.replicas.has_left_some_out:
            return Check("unchecked", "more wrapped models train at once than are compared")
        reasons = [self._doubt_of(comparison, self._sharing) for comparison in comparisons] or [
            self._sharing.trouble or "too few steps"
        ]
        if reason := next(filter(None, reasons), None):
            return Check("unchecked", reason)
        parameters = count(sum(len(comparison.replica.names) for comparison in comparisons), "parameter")
        others = listed(sorted({f"rank {comparison.equal_rank}" for comparison in comparisons}))
        step = min(comparison.equal.details.steps for comparison in comparisons if comparison.equal)
        detail = f"{parameters} had the same bits as on {others}, as of step {step:,}"
        if unwrapped := self.replicas.unwrapped_tensors:
            return Check(
                "unchecked", f"the optimizer also steps {count(unwrapped, 'tensor')} that DDP does not; {detail}"
            )
        return Check("held", detail)

    # These are the monitor's.

    def activity(self) -> Activity | None:
        return owner.activity() if (owner := self._owner) else None

    def step_seconds(self) -> float:
        return owner.step_seconds() if (owner := self._owner) else 0.0

    def looked_at(self, stall: Stall | None) -> None:
        for callback in self.on_stall:
            self._guard.run("hang", callback, stall)
        if owner := self._owner:
            owner.tell_news()

    def group_ending(self) -> None:
        if owner := self._owner:
            owner.compare_last(sys.exc_info()[1])

    def comparisons(self) -> dict[str, Comparison]:
        known = self._comparisons
        # One whose model has gone stays until another takes its place, since the check rests on it.
        self._comparisons = {
            replica: known.get(replica) or Comparison(replica, self.rank) for replica in self.replicas.all
        } or known
        return {f"{self._identity.model} {replica.name}": item for replica, item in self._comparisons.items()}

    def all_comparisons(self) -> list[Comparison]:
        return list(self._comparisons.values())

    def notes_arrived(self, exchange: Exchange, is_ending: bool) -> None:
        note = exchange.notes.get(exchange.next)
        self.has_heard_next_rank |= note is not None
        is_overdue = is_ending or exchange.age > _SECONDS_FOR_FIRST_NOTE
        if note is None and is_overdue and self._counts.has_stepped_together:
            self._unseen_rank = (f"rank {exchange.next} was not watched",)
        elif note and note.is_remote and not monitor.is_remote:
            self._unseen_rank = (f"rank {exchange.next} is on another machine; start `gradwatch run` on each",)
        elif note:
            self._unseen_rank = ()
        self._compared()
        if owner := self._owner:
            owner.tell_news()

    def _compared(self) -> None:
        for callback in self.on_comparison:
            self._guard.run("replica_drift", callback)

    def _note_progress(self) -> None:
        if self._sharing:
            self._sharing.note_progress()
        # One rank alone can see that a wrapper is bypassed.
        if self.replicas.bypasses:
            self._compared()

    def _doubt_of(self, comparison: Comparison, sharing: Sharing) -> str | None:
        checkpoints = comparison.replica.checkpoints
        if not comparison.peers:
            return "one rank: no other holds this model"
        if not checkpoints or checkpoints[-1].details.steps < _FEWEST_STEPS:
            return f"too few steps: it takes {_FEWEST_STEPS}"
        compared_step = comparison.compared.details.steps if comparison.compared else -1
        uncompared = sum(checkpoint.details.steps > compared_step for checkpoint in checkpoints)
        most = _MOST_UNCOMPARED_AT_END if self._has_ended or sharing.trouble else _MOST_UNCOMPARED
        if comparison.compared is None or uncompared > most:
            return sharing.trouble or "the next rank has no checksums of the same steps"
        if comparison.first_unequal and not comparison.is_between_averages:
            return f"too early to tell: the weights have differed since step {comparison.first_unequal.details.steps:,}"
        return None
