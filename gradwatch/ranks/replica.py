"""This rank's copy of the parameters of one DistributedDataParallel model, and its checksums through the run."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwatch.model.optimizers import TrackedOptimizer
from gradwatch.ranks import groups
from gradwatch.ranks.checksums import Reading, bits, can_sum, digest, key_of, norm
from gradwatch.ranks.notes import CarriedState, Details, Mark, Sums
from gradwatch.read import frames, source
from gradwatch.read.modules import join, named_modules, unwrap_compiled
from gradwatch.read.tensors import read_grad, shape_of, tensors_in
from gradwatch.read.values import some_of
from gradwatch.records import Site

# How a step's last pass went: through the wrapper, under its `no_sync()`, or round it.
Way = Literal["averaged", "no_sync", "bypassed"]

# At the quickest steps, these outlast two rounds of notes.
_CHECKPOINTS_KEPT = 64
_GROUPS_COMPARED = 8
_IN_PLACE_CALLS = ("mul_", "copy_", "zero_", "fill_", "masked_fill_", "clamp_", "add_", "sub_", "div_", "index_fill_")


@dataclass(frozen=True)
class Checkpoint:
    mark: Mark
    details: Details
    # The steps so far that went each way.
    ways: Mapping[Way, int]
    # Where the optimizer steps.
    site: Site | None
    is_final: bool


@dataclass
class _Draft:
    """A checkpoint whose readings are still being taken, or are on their way to the host."""

    readings: dict[str, Reading] = field(default_factory=dict)
    tick: int = 0
    steps: int = 0
    collectives: int | None = None
    shapes: dict[str, int] = field(default_factory=dict)
    settings: dict[str, float] = field(default_factory=dict)
    ways: dict[Way, int] = field(default_factory=dict)
    site: Site | None = None
    is_final: bool = False


class Replica:
    """It outlasts its wrapper, since a pruned model is wrapped again. Only the training thread calls its methods."""

    def __init__(self, wrapper: DistributedDataParallel, name: str) -> None:
        self.name = name
        self.title = type(inner_of(wrapper)).__name__
        self.ways = Counter[Way]()
        # A communication hook may average over fewer ranks on purpose, as that of post-local SGD does.
        self.has_hook = False
        # The tick at which its wrapper was last called.
        self.used_at = 0
        # If not, its wrapper may be called from inside any module whose forward is seen.
        self.is_call_seen = False
        # These are replaced whole, so that other threads need no lock.
        self.checkpoints: tuple[Checkpoint, ...] = ()
        self.carried: CarriedState | None = None
        self.repair_site: Site | None = None
        self.bypass_position: frames.Position | None = None
        self.names: dict[str, str] = {}
        self._module = weakref.ref(inner_of(wrapper))
        self._draft: _Draft | None = None
        self._sent: deque[_Draft] = deque(maxlen=_CHECKPOINTS_KEPT)
        self._writer: Site | None = None
        self._has_looked_for_writer = False
        self._repairs = 0
        self.wrap(wrapper)

    def wrap(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = weakref.ref(wrapper)
        self._group = weakref.ref(wrapper.process_group)
        self.ranks = groups.members_of(wrapper.process_group)
        self._ignored = {name.replace("_orig_mod.", "") for name in wrapper.parameters_to_ignore}
        self.refresh()

    def refresh(self) -> None:
        """Notes the model's modules and parameters, after a change to them."""
        root = self._module()
        modules = [module for _, module in named_modules(root)] if root is not None else []
        self.module_ids = set(map(id, modules))
        # These include the parameters that the wrapper was told to ignore.
        self.wrapped_ids = {id(tensor) for module in modules for tensor in module._parameters.values()}
        parameters = self.parameters()
        self.parameter_names = tuple(parameters)
        self._parameter_ids = set(map(id, parameters.values()))

    def note_bypass(self, position: frames.Position | None) -> None:
        self.bypass_position = position

    def is_held_by(self, optimizers: Iterable[TrackedOptimizer]) -> bool:
        return any(not tracked.held.isdisjoint(self._parameter_ids) for tracked in optimizers)

    def is_of(self, wrapper: DistributedDataParallel) -> bool:
        return self._module() is inner_of(wrapper)

    @property
    def is_alive(self) -> bool:
        return self._module() is not None

    @property
    def awaits_forward(self) -> bool:
        return self._draft is not None and "after_update" in self._draft.readings

    def parameters(self) -> dict[str, Tensor]:
        """Returns the parameters that must be equal on all ranks. Experts that the wrapper ignores need not be."""
        root = self._module()
        by_id: dict[int, tuple[str, Tensor]] = {}
        for prefix, module in named_modules(root) if root is not None else ():
            for key, tensor in module._parameters.items():
                name = join(prefix, key)
                if tensor is not None and tensor.requires_grad and name not in self._ignored and can_sum(tensor):
                    by_id.setdefault(id(tensor), (name, tensor))
        return dict(by_id.values())

    def read_gradients(self, optimizer: Optimizer) -> None:
        held_ids = set(map(id, tensors_in(optimizer)))
        gradients = {name: read_grad(tensor) for name, tensor in self.parameters().items() if id(tensor) in held_ids}
        self._draft = _Draft()
        self._draft.readings["gradient"] = Reading(
            {name: grad for name, grad in gradients.items() if can_sum(grad)}, bits
        )

    def read_after_update(self, tick: int, steps: int, optimizers: Sequence[Optimizer], site: Site | None) -> None:
        parameters = self.parameters()
        draft = self._begin(tick, steps, parameters)
        draft.site = site
        draft.readings["after_update"] = Reading(parameters, bits)
        some = dict(some_of(list(parameters.items())))
        draft.readings["state"] = Reading(_state_of(some, optimizers), bits)
        draft.settings = _settings_of(parameters, optimizers)

    def read_before_forward(self, tick: int, steps: int, is_final: bool = False) -> None:
        """Ends the checkpoint that an update has begun, or makes one of this moment alone."""
        parameters = self.parameters()
        draft = self._draft if self._draft and self.awaits_forward else self._begin(tick, steps, parameters)
        draft.readings["before_forward"] = Reading(parameters, bits)
        draft.is_final = is_final
        self.end_draft()

    def end_draft(self) -> None:
        if self._draft and "norm" in self._draft.readings:
            self._sent.append(self._draft)
        self._draft = None

    def collect(self, wait: bool = False) -> bool:
        """Makes checkpoints of the readings that have reached the host. Returns whether there were any."""
        has_news = False
        while self._sent and all(reading.has_arrived(wait) for reading in self._sent[0].readings.values()):
            self.checkpoints = (*self.checkpoints[1 - _CHECKPOINTS_KEPT :], self._checkpoint(self._sent.popleft()))
            has_news = True
        return has_news

    def read_carried_state(self, tick: int, optimizers: Sequence[Optimizer]) -> None:
        """Notes the optimizers' state after resync(). That has waited for the device already."""
        parameters = self.parameters()
        numbers = Reading(_state_of(parameters, optimizers), bits).numbers()
        by_name: dict[str, list[object]] = {}
        for (name, *_), number in sorted(numbers.items()):
            by_name.setdefault(key_of(name), []).append(number)
        self._repairs += 1
        self.names = {key_of(name): name for name in parameters}
        self.repair_site = frames.user_site()
        self.carried = CarriedState(tick, self._repairs, {key: digest(sums) for key, sums in by_name.items()})

    def _begin(self, tick: int, steps: int, parameters: Mapping[str, Tensor]) -> _Draft:
        draft = self._draft = self._draft or _Draft()
        draft.tick = tick
        draft.steps = steps
        draft.collectives = groups.collectives_of(self._group())
        draft.shapes = {name: digest([shape_of(tensor)]) % 2**16 for name, tensor in parameters.items()}
        draft.ways = dict(self.ways)
        draft.site = self.checkpoints[-1].site if self.checkpoints else None
        draft.readings["norm"] = Reading(parameters, norm)
        return draft

    def _checkpoint(self, draft: _Draft) -> Checkpoint:
        numbers = {moment: reading.numbers() for moment, reading in draft.readings.items()}
        columns = [numbers.get(moment, {}) for moment in Sums._fields[1:]]
        sums = {
            key_of(name): Sums(shape, *(column.get(name) for column in columns)) for name, shape in draft.shapes.items()
        }
        self.names = {key_of(name): name for name in draft.shapes}
        if not self._has_looked_for_writer and any(parameter.was_written for parameter in sums.values()):
            self._has_looked_for_writer = True
            self._writer = _line_that_writes_weights()

        def total(moment: str) -> int | None:
            named = sorted(numbers.get(moment, {}).items())
            return digest([*named, *sorted(draft.shapes.items())]) if named else None

        # Gradients of zeros are the same at any two moments.
        gradients = total("gradient") if any(numbers.get("gradient", {}).values()) else None
        mark = Mark(draft.tick, draft.collectives, gradients, total("after_update"), total("before_forward"))
        details = Details(draft.tick, draft.steps, sums, draft.settings, total("state"), self._writer)
        self.has_hook |= bool(getattr(self.wrapper(), "_comm_hooks", None))
        return Checkpoint(mark, details, draft.ways, draft.site, draft.is_final)


def inner_of(wrapper: nn.Module) -> nn.Module:
    return unwrap_compiled(wrapper._modules["module"] or wrapper)


def _state_of(parameters: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> dict[tuple[str, int, str], Tensor]:
    return {
        (name, index, str(key)): value
        for index, optimizer in enumerate(optimizers)
        for name, tensor in parameters.items()
        if isinstance(state := optimizer.state.get(tensor), dict)
        for key, value in state.items()
        if can_sum(value)
    }


def _settings_of(parameters: Mapping[str, Tensor], optimizers: Sequence[Optimizer]) -> dict[str, float]:
    ids = set(map(id, parameters.values()))
    every_group = (group for optimizer in optimizers for group in optimizer.param_groups)
    own_groups = [group for group in every_group if not ids.isdisjoint(map(id, group["params"]))][:_GROUPS_COMPARED]
    return {
        f"`{key}` of group {index}" if len(own_groups) > 1 else f"`{key}`": float(value)
        for index, group in enumerate(own_groups)
        for key, value in group.items()
        if isinstance(value, (int, float))
    }


def _line_that_writes_weights() -> Site | None:
    def writes_a_weight(line: source.Statement) -> bool:
        is_write = line.in_place or line.ends_in("data", *_IN_PLACE_CALLS)
        is_of_weight = not {"weight", "bias", "data"}.isdisjoint(line.target) and "grad" not in line.target
        return is_write and is_of_weight and source.outside_init(line)

    prefer: list[source.Preference] = [lambda line: line.loops > 0, source.in_running_function()]
    best = source.best_line(source.user_files(frames.stack()), writes_a_weight, prefer)
    return best.site() if best else None
