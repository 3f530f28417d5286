"""Decides which of a script's modules are its models, when nobody called attach().

A model is the outermost module around one that is called with gradients on and has something to train, or around
a parameter that an optimizer steps. That leaves out losses, metrics, frozen teachers and copies run under no_grad.
"""

from __future__ import annotations

import functools
import gc
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from gradwatch.probes.models import named_modules, unwrap_compiled

# The first models are taken on sight. A script with more is making throw-away copies, so later ones have to last.
MODELS_ON_SIGHT = 16
# How long that is, in calls or steps; also how often something that had nothing to train is looked at again.
PATIENCE = 64
# Finding a parent scans the heap. It gets this many seconds, and this share of the run.
_SEARCH_SECONDS = 5.0
_SEARCH_SHARE = 0.01
_MOST_UNOWNED = 4


@dataclass
class _Sightings:
    reference: weakref.ref[object]
    count: int = 0
    settled: bool = False


class ModelFinder:
    """`adopt` is given each model. `is_watched` says if a module is covered already, by this finder's doing or not."""

    def __init__(self, adopt: Callable[[nn.Module], None], is_watched: Callable[[nn.Module], bool]) -> None:
        self._adopt = adopt
        self._is_watched = is_watched
        self._sightings: dict[int, _Sightings] = {}
        self._models: list[weakref.ref[nn.Module]] = []
        self._searches = 0
        self._search_seconds = 0.0
        self._started = time.monotonic()

    def see(self, thing: nn.Module | Optimizer) -> None:
        is_module = isinstance(thing, nn.Module)
        if is_module and not torch.is_grad_enabled():
            return
        # By id, because a user's class may define equality, or not be hashable.
        seen = self._sightings.get(id(thing))
        if seen is None:
            forget = functools.partial(self._sightings.pop, id(thing))
            seen = self._sightings[id(thing)] = _Sightings(weakref.ref(thing, forget))
        seen.count += 1
        due = seen.count % PATIENCE == 0 or (seen.count == 1 and self._searches < MODELS_ON_SIGHT)
        if seen.settled or not due or torch.utils.data.get_worker_info() is not None:
            return
        if not isinstance(thing, nn.Module):
            seen.settled = not self._find_owners(thing)
        elif any(parameter.requires_grad for parameter in _parameters(thing)):
            self._searches += 1
            seen.settled = not self._take(self._outermost([thing]))

    def _take(self, model: nn.Module) -> bool:
        """Refuses a model of which the script watches any part itself."""
        self._models = [reference for reference in self._models if reference() is not None]
        ours = {id(module) for root in self._live_models() for _, module in named_modules(root)}
        if any(self._is_watched(module) and id(module) not in ours for _, module in named_modules(model)):
            return False
        self._adopt(model)
        self._models.append(weakref.ref(model))
        return True

    def _find_owners(self, optimizer: Optimizer) -> bool:
        """Finds the models that are never seen being called. False if looking again would be futile."""
        known = {id(parameter) for model in self._live_models() for parameter in _parameters(model)}
        misses = 0
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if id(parameter) in known or not isinstance(parameter, nn.Parameter) or parameter.grad is None:
                    continue
                self._searches += not misses
                owners = self._holders([parameter], "_parameters")
                model = self._outermost(owners) if owners else None
                if model is not None:
                    known.update(map(id, _parameters(model)))
                if model is None or self._is_watched(model) or not self._take(model):
                    misses += 1
                    if misses == _MOST_UNOWNED:
                        return False
        return not misses

    def _live_models(self) -> Iterator[nn.Module]:
        return (model for reference in self._models if (model := reference()) is not None)

    def _outermost(self, modules: list[nn.Module]) -> nn.Module:
        """The largest module around these. Nothing calls a LightningModule or a ModuleDict; only their children."""
        family = {id(module): module for module in modules}
        while modules := [parent for parent in self._holders(modules, "_modules") if id(parent) not in family]:
            family.update((id(parent), parent) for parent in modules)
        return unwrap_compiled(max(family.values(), key=lambda module: sum(1 for _ in named_modules(module))))

    def _holders(self, held: Sequence[object], store: str) -> list[nn.Module]:
        """The modules that have one of these objects in their `_modules` or `_parameters`."""
        started = time.monotonic()
        if self._search_seconds > _SEARCH_SECONDS + _SEARCH_SHARE * (started - self._started):
            return []
        # Not gc.get_objects(), which would hand us tuples that other threads are still building.
        stores = [found for found in gc.get_referrers(*held) if issubclass(type(found), dict)]
        ids = set(map(id, stores))
        holders = gc.get_referrers(*stores) if stores else []
        # A module refers to its stores through its __dict__, or from Python 3.13 on perhaps directly.
        if namespaces := [found for found in holders if type(found) is dict and id(found.get(store)) in ids]:
            holders += gc.get_referrers(*namespaces)
        self._search_seconds += time.monotonic() - started
        return [found for found in holders if _is_module(found) and id(found.__dict__.get(store)) in ids]


def _is_module(value: object) -> bool:
    # isinstance() would read `__class__`, which proxies and lazy imports answer with code of their own.
    return issubclass(type(value), nn.Module)


def _parameters(root: nn.Module) -> Iterator[nn.Parameter]:
    for _, module in named_modules(root):
        yield from (parameter for parameter in list(module._parameters.values()) if parameter is not None)
