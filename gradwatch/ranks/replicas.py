"""Finds a watch's DistributedDataParallel wrappers, sees how each step uses them, and has checksums taken.

All ranks must take theirs at the same moments. So these follow from counts alone, and never from a time budget.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwatch.events.details import Backward, Update
from gradwatch.events.listener import Listener, Registry
from gradwatch.events.step import Step
from gradwatch.heap import referrers
from gradwatch.model.models import Models
from gradwatch.model.optimizers import Optimizers
from gradwatch.ranks import groups
from gradwatch.ranks.checksums import digest
from gradwatch.ranks.replica import Replica, Way, inner_of
from gradwatch.read import frames
from gradwatch.read.modules import named_modules
from gradwatch.read.tensors import tensors_in
from gradwatch.read.values import why_unreadable
from gradwatch.records import Site

_MOST_REPLICAS = 8
# Past that number, a replica that has not been used for so many ticks gives way to a new one.
_TICKS_TO_BE_IDLE = 16
# Checksums are taken at a wrapper's ticks 1, 2, 4 and 8, then eight times as its age doubles, up to this far apart.
_LONGEST_INTERVAL = 64
_PER_DOUBLING = 8
# Between two of those, so many more are taken after what may have been an averaging of the weights.
_MOST_EXTRA_CHECKPOINTS = 16
# If no wrapper has been called by this step, the heap is searched once for one that the loop goes round.
_STEP_OF_SEARCH = 4
# Local SGD by way of `.module` averages its weights within so many steps, or has its finding withdrawn.
STEPS_TO_CONFIRM_BYPASS = 32


class Bypass(NamedTuple):
    """Steps that went round a wrapper, with no collective of any kind among them."""

    first_step: int
    collectives: int | None
    site: Site | None
    steps: int = 1


class Replicas(Listener):
    """`on_news` is called when there are new checksums, or a bypass has been confirmed."""

    name = "replicas"
    hears_samples = False

    def __init__(
        self, subscriptions: Registry, models: Models, optimizers: Optimizers, on_news: Callable[[], None]
    ) -> None:
        super().__init__(subscriptions)
        # These two are replaced whole, so that other threads need no lock.
        self.all: tuple[Replica, ...] = ()
        self.bypasses: dict[Replica, Bypass] = {}
        # Why the last checksums could not be taken.
        self.obstacle: str | None = None
        # More models train at once than can be compared.
        self.has_left_some_out = False
        # The tensors that an optimizer of a replica also steps, and that no replica has.
        self.unwrapped_tensors = 0
        self.steps = 0
        self.tick = 0
        self._models = models
        self._optimizers = optimizers
        self._on_news = on_news
        self._gradients = _Gradients(subscriptions, self)
        self._generation = -1
        self._names_given = 0
        self._has_searched = False
        self._wrapped_at = 0
        self._due = 1
        # The tick of the last averaged backward, and what was due after it.
        self._shared_tick = 0
        self._shared_due = 1
        self._extras_left = 0
        self._has_ticked = False
        self._is_step_new = True
        # How the pass under way goes for each replica, and how the step's last one went.
        self._pass_ways: dict[Replica, Way] = {}
        self._step_ways: dict[Replica, Way] = {}
        self._was_alone = False
        self._collectives = 0
        self._fewest_collectives: int | None = None

    def before_forward(self, step: Step, module: nn.Module) -> None:
        if not torch.is_grad_enabled():
            return
        active = (
            module if issubclass(type(module), DistributedDataParallel) else DistributedDataParallel._active_ddp_module
        )
        if active is not None:
            self._note_wrapper(active)
        if self._is_step_new:
            self._is_step_new = False
            self._before_first_forward(step)
        for replica in self.all:
            wrapper = replica.wrapper()
            if wrapper is None:
                continue
            if wrapper is active:
                replica.used_at = self.tick
                replica.is_call_seen = True
            if not wrapper.require_backward_grad_sync:
                self._pass_ways[replica] = "no_sync"
            elif wrapper is not active and id(module) in replica.module_ids:
                self._pass_ways.setdefault(replica, "bypassed")
                replica.note_bypass(step.locator.find())
            elif wrapper is active or (active is None and not replica.is_call_seen):
                self._pass_ways[replica] = "averaged"

    def before_backward(self, step: Step, backward: Backward) -> None:
        if "averaged" in self._pass_ways.values():
            self._forget_lone_ticks()
            self.tick = self._shared_tick = self.tick + 1
            self._has_ticked = True
        self._step_ways.update(self._pass_ways)
        self._pass_ways = {}
        if self.all and self.tick + (not self._has_ticked) >= self._due:
            self._gradients.join(step)

    def step_closed(self, step: Step) -> None:
        if not step.is_counted:
            return
        self.steps = step.number
        self._look_for_wrappers(step)
        if not self._has_ticked:
            self.tick += 1
        self._has_ticked = False
        self._is_step_new = True
        self._was_alone = any(way != "averaged" for way in self._step_ways.values())
        for replica, way in self._step_ways.items():
            # A GAN's critic is rightly called round its wrapper while the generator trains.
            if way == "bypassed" and step.stepped and not replica.is_held_by(step.stepped):
                continue
            replica.ways[way] += 1
            if way == "bypassed" or replica in self.bypasses:
                self._follow_bypass(step, replica, way)
        self._step_ways = {}
        if self.tick >= self._due:
            self._read_after_update(step)
        self._collect(wait=False)

    def repaired(self, step: Step) -> None:
        if self.all and self.may_read():
            for replica in self.all:
                # State that differs on purpose, as under local SGD, cannot be compared.
                if not replica.ways["no_sync"]:
                    replica.read_carried_state(self.tick, self._live_optimizers())
            self._on_news()

    def finish(self, steps: int) -> None:
        """Takes the last checksums. A rank may load other weights once it has trained, so mostly none are new."""
        if self.all and self.may_read():
            for replica in self.all:
                has_stepped_alone = replica.ways["no_sync"] or replica.ways["bypassed"] or replica.has_hook
                if has_stepped_alone and not (replica.checkpoints and replica.checkpoints[-1].is_final):
                    replica.read_before_forward(self.tick, steps, is_final=True)
                replica.end_draft()
            self._collect(wait=True)

    def may_read(self) -> bool:
        self.obstacle = why_unreadable(self._models.devices())
        return self.obstacle is None

    def _forget_lone_ticks(self) -> None:
        """One rank may have taken steps of its own, as for a probe. At an averaged backward all count alike again."""
        if self.tick != self._shared_tick:
            self.tick = self._shared_tick
            self._due = self._shared_due
            self._wrapped_at = min(self._wrapped_at, self.tick)

    def _collect(self, wait: bool) -> None:
        # A list, since every replica must be asked.
        if any([replica.collect(wait) for replica in self.all]):  # noqa: C419
            self._on_news()

    def _before_first_forward(self, step: Step) -> None:
        may_have_averaged = self._may_have_averaged()
        due = [replica for replica in self.all if may_have_averaged or replica.awaits_forward]
        if due and self.may_read():
            for replica in due:
                replica.read_before_forward(self.tick, step.number - 1)

    def _may_have_averaged(self) -> bool:
        """Returns whether ranks that step alone have just had more collectives than in their quietest step."""
        if not (self._was_alone or any(replica.has_hook for replica in self.all)):
            return False
        total = groups.all_collectives() or 0
        added = total - self._collectives
        self._collectives = total
        self._fewest_collectives = added if self._fewest_collectives is None else min(self._fewest_collectives, added)
        if added <= self._fewest_collectives or not self._extras_left:
            return False
        self._extras_left -= 1
        return True

    def _read_after_update(self, step: Step) -> None:
        age = self.tick - self._wrapped_at
        doubling = 1 << max(age.bit_length() - 1, 0)
        interval = min(max(doubling // _PER_DOUBLING, min(doubling, _PER_DOUBLING)), _LONGEST_INTERVAL)
        self._due = (self.tick // interval + 1) * interval
        if self.tick == self._shared_tick:
            self._shared_due = self._due
        self._extras_left = _MOST_EXTRA_CHECKPOINTS
        self.all = tuple(replica for replica in self.all if replica.is_alive)
        if not (self.all and self.may_read()):
            return
        tracked = next(iter(step.stepped), None)
        site = frames.site_at(tracked.position if tracked else step.backward_position)
        for replica in self.all:
            if replica.awaits_forward:  # no forward is seen, as in a compiled step
                replica.end_draft()
            if replica.wrapper() is not None:
                replica.read_after_update(self.tick, step.number, self._live_optimizers(), site)
        self.unwrapped_tensors = _unwrapped_tensors(self.all, self._live_optimizers())

    def _live_optimizers(self) -> list[Optimizer]:
        return [optimizer for tracked, optimizer in self._optimizers.live() if tracked.last_step]

    def _follow_bypass(self, step: Step, replica: Replica, way: Way) -> None:
        bypasses = dict(self.bypasses)
        known = bypasses.pop(replica, None)
        if way == "bypassed":
            collectives = groups.all_collectives()
            if known and collectives is not None and known.collectives == collectives:
                bypasses[replica] = known._replace(steps=known.steps + 1)
            else:
                bypasses[replica] = Bypass(step.number, collectives, frames.site_at(replica.bypass_position))
        self.bypasses = bypasses
        if replica in bypasses and bypasses[replica].steps == STEPS_TO_CONFIRM_BYPASS:
            self._on_news()

    def _look_for_wrappers(self, step: Step) -> None:
        if self._generation != self._models.generation:
            self._generation = self._models.generation
            for _, module in self._models.modules():
                if issubclass(type(module), DistributedDataParallel):
                    self._note_wrapper(module)
            for replica in self.all:
                replica.refresh()
        if not (self.all or self._has_searched or self._models.sharded) and step.number >= _STEP_OF_SEARCH:
            self._has_searched = True
            for wrapper in referrers.instances(DistributedDataParallel):
                if any(id(module) in self._models.view_of for _, module in named_modules(wrapper)):
                    self._note_wrapper(wrapper)

    def _note_wrapper(self, wrapper: Any) -> None:
        if any(replica.wrapper() is wrapper for replica in self.all) or "process_group" not in vars(wrapper):
            return
        if known := next((replica for replica in self.all if replica.is_of(wrapper)), None):
            known.wrap(wrapper)
        elif self._make_room():
            ranks = groups.members_of(wrapper.process_group)
            self._names_given += 1
            name = digest(
                [type(inner_of(wrapper)).__name__, ranks, groups.number_of_default_group(), self._names_given]
            )
            self.all = (*self.all, Replica(wrapper, f"{name:x}"))
            self.all[-1].used_at = self.tick
        else:
            self.has_left_some_out = True
            return
        self._wrapped_at = self.tick
        self._due = self.tick + 1
        self._shared_due = self._shared_tick + 1

    def _make_room(self) -> bool:
        if len(self.all) >= _MOST_REPLICAS:
            oldest = min(self.all, key=lambda replica: replica.used_at)
            if self.tick - oldest.used_at > _TICKS_TO_BE_IDLE:
                self.all = tuple(replica for replica in self.all if replica is not oldest)
        return len(self.all) < _MOST_REPLICAS


class _Gradients(Listener):
    """It joins only the steps that end in a checkpoint, since describing an update takes time."""

    name = "replicas"
    hears_samples = False

    def __init__(self, subscriptions: Registry, replicas: Replicas) -> None:
        super().__init__(subscriptions)
        self._replicas = replicas

    def before_update(self, step: Step, update: Update) -> None:
        if self.hears(step) and step.is_open and self._replicas.may_read():
            for replica in self._replicas.all:
                replica.read_gradients(update.optimizer)


def _unwrapped_tensors(replicas: Sequence[Replica], optimizers: Sequence[Optimizer]) -> int:
    wrapped = set().union(*(replica.wrapped_ids for replica in replicas))
    held = [{id(tensor) for tensor in tensors_in(optimizer) if tensor.requires_grad} for optimizer in optimizers]
    return sum(len(ids - wrapped) for ids in held if ids & wrapped)
