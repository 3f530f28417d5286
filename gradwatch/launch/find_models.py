"""Decides which of a script's modules are its models, when nobody called attach().

A model is the outermost module around one that is called with gradients on and has something to train, or around a
parameter that a backward reaches or an optimizer steps. That leaves out losses, metrics, frozen teachers and copies run
under no_grad. Where a backward reaches no module's parameter, its leaves are the model.

A profile must also measure an evaluation that comes before any training. There, a module that is called without
gradients counts too, if an optimizer already holds its parameters.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.heap import referrers
from gradwatch.model.parents import Parents
from gradwatch.read import graph
from gradwatch.read.gradients import gradient_of
from gradwatch.read.modules import named_modules
from gradwatch.read.tensors import tensors_in
from gradwatch.support.weak_map import WeakMap

# So many models are taken on sight, and one more for every few updates. A script with more is making throw-away
# copies, so those have to last.
MODELS_ON_SIGHT = 16
_UPDATES_PER_MODEL = 3
# How long that is, in calls or steps; also the longest pause between looks at something that had nothing to train.
PATIENCE = 64
# Each look for an optimizer scans the whole heap.
_MOST_SCANS_FOR_OPTIMIZERS = 8


class Adopter(Protocol):
    def adopt(self, model: nn.Module | list[Tensor]) -> None: ...

    def note_earlier_forwards(self) -> None:
        """The model that has just been adopted had run without gradients before."""

    def is_watched(self, thing: nn.Module | Tensor) -> bool:
        """By this finder's doing or not."""

    def is_adopted(self, module: nn.Module) -> bool: ...

    def steps(self) -> int: ...

    def note_passed_over(self, models: int) -> None: ...


@dataclass
class _Sightings:
    count: int = 0
    settled: bool = False
    passed_over: bool = False
    ran_without_gradients: bool = False


class ModelFinder:
    def __init__(self, adopter: Adopter, is_profiling: bool = False) -> None:
        self._adopter = adopter
        self._parents = Parents()
        self.registered = self._parents.note
        self._sightings = WeakMap[object, _Sightings]()
        self._taken = self._passed_over = 0
        self._scans_left = _MOST_SCANS_FOR_OPTIMIZERS if is_profiling else 0
        # In a row, that reached nothing that is watched.
        self._backwards = 0

    def start_afresh(self) -> None:
        """Takes the next models on sight, however many there have been."""
        self._taken = 0
        self._backwards = 0

    def before_forward(self, module: nn.Module) -> None:
        if not torch.is_grad_enabled():
            self._before_evaluation(module)
        elif (seen := self._due(module)) and any(parameter.requires_grad for parameter in _parameters(module)):
            if self._has_room() or seen.count >= PATIENCE:
                seen.settled, seen.count = not self._take(self._parents.outermost([module])), 0
                self._pass_over(seen, False)
            else:
                self._pass_over(seen, True)

    def before_backward(self, roots: Sequence[Any]) -> None:
        self._backwards += 1
        nodes = graph.root_nodes(roots)
        if any(map(self._adopter.is_watched, graph.walk(nodes, most=32).leaves())):
            self._backwards = 0
        elif _is_due(self._backwards) and (self._has_room() or self._backwards >= PATIENCE) and not _in_loader():
            leaves = graph.walk(nodes).leaves()
            if leaves and not any(map(self._adopter.is_watched, leaves)) and not self._take_owners(leaves):
                self._taken += 1
                self._adopter.adopt(leaves)

    def before_update(self, optimizer: Optimizer) -> None:
        """For the models of an optimizer that are never seen being called, beside one that is."""
        if (seen := self._due(optimizer)) and (self._has_room() or seen.count >= PATIENCE):
            unwatched = [each for each in tensors_in(optimizer) if not self._adopter.is_watched(each)]
            fed = [each for each in unwatched if gradient_of(each) is not None]
            seen.settled = not unwatched or (bool(fed) and not self._take_owners(fed))

    def _before_evaluation(self, module: nn.Module) -> None:
        seen = self._sightings_of(module)
        if seen.ran_without_gradients:
            return
        if self._scans_left and not self._taken and not _in_loader() and self._is_in_an_optimizer(module):
            self._take(self._parents.outermost([module]))
        seen.ran_without_gradients = True

    def _is_in_an_optimizer(self, module: nn.Module) -> bool:
        trainable = {id(parameter) for parameter in _parameters(module) if parameter.requires_grad}
        if not trainable:
            return False
        self._scans_left -= 1
        # One whose constructor has failed has no groups.
        optimizers = (found for found in referrers.instances(Optimizer) if "param_groups" in vars(found))
        return any(not trainable.isdisjoint(map(id, tensors_in(optimizer))) for optimizer in optimizers)

    def _sightings_of(self, thing: object) -> _Sightings:
        return self._sightings.get(thing) or self._sightings.setdefault(thing, _Sightings())

    def _due(self, thing: object) -> _Sightings | None:
        seen = self._sightings_of(thing)
        seen.count += 1
        return seen if not seen.settled and _is_due(seen.count) and not _in_loader() else None

    def _has_room(self) -> bool:
        return self._taken < MODELS_ON_SIGHT + self._adopter.steps() // _UPDATES_PER_MODEL

    def _pass_over(self, seen: _Sightings, passed_over: bool) -> None:
        if seen.passed_over != passed_over:
            seen.passed_over, self._passed_over = passed_over, self._passed_over + (1 if passed_over else -1)
            self._adopter.note_passed_over(self._passed_over)

    def _take_owners(self, parameters: list[Tensor]) -> bool:
        """False if no module holds any of them."""
        covered: set[int] = set()
        for owner in self._parents.owners(parameters):
            if id(owner) not in covered:
                model = self._parents.outermost([owner])
                covered.update(id(module) for _, module in named_modules(model))
                self._take(model)
        return bool(covered)

    def _take(self, model: nn.Module) -> bool:
        """Refuses a model of which the script watches any part itself."""
        adopter = self._adopter
        if any(adopter.is_watched(module) and not adopter.is_adopted(module) for _, module in named_modules(model)):
            return False
        self._taken += 1
        adopter.adopt(model)
        sightings = (self._sightings.get(module) for _, module in named_modules(model))
        if any(seen and seen.ran_without_gradients for seen in sightings):
            adopter.note_earlier_forwards()
        return True


def _is_due(count: int) -> bool:
    return not count & (count - 1) or not count % PATIENCE


def _in_loader() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _parameters(root: nn.Module) -> Iterator[nn.Parameter]:
    for _, module in named_modules(root):
        yield from (parameter for parameter in list(module._parameters.values()) if parameter is not None)
