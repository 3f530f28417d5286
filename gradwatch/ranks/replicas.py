"""Finds a watch's DistributedDataParallel wrappers, sees how each step uses them, and has checksums taken.

All ranks must take theirs at the same moments. So these follow from counts alone, and never from a time budget.
"""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwatch.events.details import Backward, Update
from gradwatch.events.listener import Listener, Registry
from gradwatch.events.step import Step
from gradwatch.model.models import Models
from gradwatch.model.optimizers import Optimizers
from gradwatch.ranks import groups
from gradwatch.ranks.checksums import digest
from gradwatch.ranks.replica import Replica, Way, inner_of
from gradwatch.read import frames
from gradwatch.read.modules import named_modules
from gradwatch.read.values import why_unreadable
from gradwatch.records import Site

_MOST_REPLICAS = 8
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
            if not wrapper.require_backward_grad_sync:
                self._pass_ways[replica] = "no_sync"
            elif wrapper is not active and id(module) in replica.module_ids:
                self._pass_ways.setdefault(replica, "bypassed")
                replica.note_bypass(step.locator.find())
            elif wrapper is active or active is None:
                self._pass_ways[replica] = "averaged"

    def before_backward(self, step: Step, backward: Backward) -> None:
        if "averaged" in self._pass_ways.values():
            self.tick += 1
            self._has_ticked = True
        self._step_ways.update(self._pass_ways)
        self._pass_ways = {}
        if self.all and self.tick + (not self._has_ticked) >= self._due:
            self._gradients.join(step)

    def step_closed(self, step: Step) -> None:
        if not step.is_counted:
            return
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
            for wrapper in _live_wrappers():
                if any(id(module) in self._models.view_of for _, module in named_modules(wrapper)):
                    self._note_wrapper(wrapper)

    def _note_wrapper(self, wrapper: Any) -> None:
        if any(replica.wrapper() is wrapper for replica in self.all) or "process_group" not in vars(wrapper):
            return
        if known := next((replica for replica in self.all if replica.is_of(wrapper)), None):
            known.wrap(wrapper)
        elif len(self.all) < _MOST_REPLICAS:
            ranks = groups.members_of(wrapper.process_group)
            self._names_given += 1
            name = digest([type(inner_of(wrapper)).__name__, ranks, self._names_given])
            self.all = (*self.all, Replica(wrapper, f"{name:x}"))
        else:
            return
        self._wrapped_at = self.tick
        self._due = self.tick + 1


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


def _live_wrappers() -> list[nn.Module]:
    # An instance refers to its class.
    classes = (DistributedDataParallel, *DistributedDataParallel.__subclasses__())
    return [instance for instance in gc.get_referrers(*classes) if issubclass(type(instance), DistributedDataParallel)]
