"""Cuts an average or a target network to match the model that it follows. New rows take the model's values."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwatch.heap import model_copies
from gradwatch.model import row_matching
from gradwatch.model.kept_rows import combined, since
from gradwatch.model.models import Models
from gradwatch.model.replacements import ModelLayout, OldParameter, spellings
from gradwatch.model.row_matching import Rows
from gradwatch.read.modules import join, named_modules
from gradwatch.read.tensors import is_tensor, read_data, write_data
from gradwatch.read.values import spread
from gradwatch.repair.members import RepairLog
from gradwatch.repair.survivors import Survivors
from gradwatch.support.interrupts import pass_on

UserCopy = nn.Module | dict[str, Tensor] | list[Tensor]

# A copy is compared with the model on at most this many elements of each tensor.
_ELEMENTS_COMPARED = 2**16
# A copy with more parameters than this is sure to share some name with its model.
_MAX_PARAMETERS_ALL_RENAMED = 16


class _Selection(NamedTuple):
    """Which of a model's tensors a dict or a list has."""

    buffers: bool
    # A tied parameter is there under each of its names.
    ties: bool
    frozen: bool


_SELECTIONS = (
    _Selection(buffers=False, ties=False, frozen=True),  # parameters()
    _Selection(buffers=False, ties=False, frozen=False),  # the trainable ones among those
    _Selection(buffers=True, ties=True, frozen=True),  # state_dict()
)


@dataclass
class _Entry:
    """One of the model's tensors, the copy's tensor for it if there is one, and the rows that lead from that to it."""

    name: str
    tensor: Tensor
    source: Tensor | None
    rows: Rows | None = None
    # The source's values, which a tied source loses when it is first cut.
    values: Tensor | None = None

    def new_values(self, like: Tensor) -> tuple[Tensor, bool]:
        """Returns the copy's new values, and whether any of its old ones are among them. It lets go of the old ones."""
        values = self.values
        self.values = None

        def models_values() -> Tensor:
            dtype = like.dtype if like.is_floating_point() == self.tensor.is_floating_point() else self.tensor.dtype
            return read_data(self.tensor).to(like.device, dtype, copy=True)

        if values is not None and self.rows:
            try:
                return row_matching.gather(values, self.rows, models_values), True
            except (RuntimeError, MemoryError) as error:  # a full device
                pass_on(error)
        elif values is not None and values.shape == self.tensor.shape:
            return values, True
        del values
        return models_values(), False


@dataclass
class CopyPlan:
    """What it takes to make one copy fit its model."""

    user_copy: Any
    entries: dict[str, _Entry]
    # If the copy is a module, this is the module that it follows.
    original: nn.Module | None = None
    # By the names in `original`: the layers that the copy has, and empty ones for those that it lacks or that differ.
    layers: dict[str, nn.Module] = field(default_factory=dict)
    blanks: dict[str, nn.Module] = field(default_factory=dict)

    def distance(self) -> float:
        """Returns how far the copy would be from the model. Of two ways to read a copy, the right one is nearer."""
        distances = [
            _distance(entry.values, entry.rows, entry.tensor)
            for entry in self.entries.values()
            if entry.values is not None
        ]
        known = [distance for distance in distances if distance is not None]
        return sum(known) / len(known) if known else torch.inf

    def apply(self, log: RepairLog) -> None:
        tensors = self._fit_tensors(log)
        if self.original is not None:
            self._rebuild(self.original, tensors)
        elif isinstance(self.user_copy, list):
            self.user_copy[:] = tensors.values()
        else:
            _refill(self.user_copy, tensors)

    def _fit_tensors(self, log: RepairLog) -> dict[str, Tensor]:
        """Cuts the copy's tensors in place, makes those that it lacks, and returns them all by name."""
        sources = [entry.source for entry in self.entries.values() if entry.source is not None]
        copy_trains = any(source.requires_grad for source in sources)
        # By the id of the model's tensor, so that what is tied in the model is tied in the copy.
        targets: dict[int, Tensor] = {}
        used_ids: set[int] = set()
        for entry in self.entries.values():
            if id(entry.tensor) in targets:
                entry.values = None
                continue
            # Where the model has untied a parameter, only one of the parts can have the copy's old tensor.
            target = entry.source if id(entry.source) not in used_ids else None
            if target is None or entry.rows or target.shape != entry.tensor.shape:
                values, has_old_values = entry.new_values(like=sources[0] if entry.source is None else entry.source)
                log["copies_cut" if has_old_values else "copies_reset"].append(entry.name)
                if target is not None:
                    write_data(target, values)
                    target.grad = None
                else:
                    shares_old_memory = has_old_values and not entry.rows
                    target = values.clone() if shares_old_memory else values
                    if isinstance(entry.tensor, nn.Parameter) and self.original is not None:
                        target = nn.Parameter(target, requires_grad=copy_trains and entry.tensor.requires_grad)
            targets[id(entry.tensor)] = target
            used_ids.add(id(target))
        return {name: targets[id(entry.tensor)] for name, entry in self.entries.items()}

    def _rebuild(self, original: nn.Module, tensors: dict[str, Tensor]) -> None:
        """Gives a copy that is a module the original's structure, with these tensors."""
        names = {id(module): name for name, module in named_modules(original)}
        layers = self.blanks | self.layers
        for name, module in named_modules(original):
            layer = layers[name]
            if name in self.blanks:
                # The layer is changed in place, since the user may hold it.
                layer.__class__ = type(self.blanks[name])
                layer.__dict__ = vars(self.blanks[name]) | {"training": self.user_copy.training}
            _refill(layer._parameters, {key: tensors.get(join(name, key)) for key in module._parameters})
            _refill(layer._buffers, {key: tensors.get(join(name, key)) for key in module._buffers})
            # Sizes that a forward spells out, such as `out_features` or the number of heads.
            sizes = {key: value for key, value in vars(module).items() if key in vars(layer) and _is_size(value)}
            vars(layer).update(sizes)
            children = {
                key: None if child is None else layers[names[id(child)]] for key, child in module._modules.items()
            }
            _refill(layer._modules, children)


def read(given: Any) -> list[UserCopy]:
    """Checks the user's argument `copies`, which is one copy or several, and returns each copy once."""
    if given is None:
        return []
    # A list of tensors is itself one copy.
    is_several = isinstance(given, (list, tuple)) and not model_copies.as_tensor_container(given)
    user_copies = list(given) if is_several else [given]
    for user_copy in user_copies:
        if not isinstance(user_copy, nn.Module) and not model_copies.as_tensor_container(user_copy):
            raise TypeError(f"copies must be modules, or dicts or lists of tensors, not {type(user_copy).__name__}")
    return list({id(user_copy): user_copy for user_copy in user_copies}.values())


def plan(user_copy: UserCopy, watched: Sequence[tuple[Models, Survivors]]) -> CopyPlan:
    """Finds which model, at which time, this is a copy of, and returns the plan to make it fit."""
    plans_for = _plans_for_module if isinstance(user_copy, nn.Module) else _plans_for_container
    candidates = [candidate for models, survivors in watched for candidate in plans_for(user_copy, models, survivors)]
    if not candidates:
        raise ValueError(
            f"copies has a {type(user_copy).__name__} that matches no watched model, as it is now or before its "
            "last changes. Nothing was changed"
        )
    best = min(candidates, key=CopyPlan.distance) if len(candidates) > 1 else candidates[0]
    if best.original is not None:
        for name, module in named_modules(best.original):
            layer = best.layers.get(name)
            if layer is None or _outline(layer) != _outline(module):
                best.blanks[name] = _blank(module)
    return best


def _plans_for_module(user_copy: Any, models: Models, survivors: Survivors) -> Iterator[CopyPlan]:
    """Yields a plan for each module and each recent layout in which that module had the copy's parameter names."""
    own_ids = {id(module) for _, module in named_modules(user_copy)}
    model_classes = {type(module) for _, module in models.modules() if id(module) not in own_ids}
    # AveragedModel and its like keep the copy as their one child.
    while type(user_copy) not in model_classes and len(user_copy._modules) == 1:
        (user_copy,) = user_copy._modules.values()
    copy_names = model_copies.parameters_of(user_copy).keys()
    if not copy_names:
        return
    history = models.replacements
    for prefix, original in models.modules():
        # A parametrization gives its layer a class of its own, named after the old one.
        if id(original) in own_ids or not type(original).__name__.endswith(type(user_copy).__name__):
            continue
        is_large = len(copy_names) > _MAX_PARAMETERS_ALL_RENAMED
        if is_large and copy_names.isdisjoint(model_copies.parameters_of(original)):
            continue
        for layout in (history.now, *reversed(history.earlier)):
            old_prefix = layout.name_of(original)
            if old_prefix is None:
                old_prefix = prefix
            if layout.parameters_under(old_prefix).keys() != copy_names:
                continue
            # The copy's layers, by the present names of the model's layers that they were copied from.
            layers = {
                present_name: layer
                for name, layer in named_modules(user_copy)
                if (present_name := history.present_module_name(join(old_prefix, name), layout)) is not None
            }
            yield _pair_layers(user_copy, layers, original, prefix, models, survivors)


def _pair_layers(
    user_copy: nn.Module,
    layers: dict[str, nn.Module],
    original: nn.Module,
    prefix: str,
    models: Models,
    survivors: Survivors,
) -> CopyPlan:
    """Pairs each layer and tensor of `original`, whose name is `prefix`, with that of the copy."""
    copy_plan = CopyPlan(user_copy, {}, original)
    for name, module in named_modules(original):
        layer = layers.get(join(prefix, name)) if name else user_copy
        held = {}
        if layer is not None:
            copy_plan.layers[name] = layer
            held = {**layer._buffers, **layer._parameters}
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                source = next((held[spelling] for spelling in spellings(key) if held.get(spelling) is not None), None)
                copy_plan.entries[join(name, key)] = _entry(join(prefix, name, key), tensor, source, models, survivors)
    return copy_plan


def _plans_for_container(user_copy: Any, models: Models, survivors: Survivors) -> Iterator[CopyPlan]:
    """Yields a plan for each model and each recent layout that has the keys of a dict, or the length of a list."""
    held = user_copy.values() if isinstance(user_copy, dict) else user_copy
    if not models.parameter_ids.isdisjoint(map(id, held)):
        return  # it has the model's own parameters, and is no copy
    history = models.replacements
    present = models.by_every_name() | models.buffers()
    for layout in (history.now, *reversed(history.earlier)):
        for prefix in [view.prefix for view in models.views]:
            for selection in _SELECTIONS:
                old_names = _select(layout, prefix, selection)
                new_names = _select(history.now, prefix, selection)
                renamed = {name: _present_name(name, layout, models) for name in old_names.values()}
                if not selection.frozen:
                    frozen = {name for name, tensor in present.items() if not tensor.requires_grad}
                    old_names = {key: name for key, name in old_names.items() if renamed[name] not in frozen}
                    new_names = {key: name for key, name in new_names.items() if name not in frozen}
                by_key = _keyed(user_copy, old_names)
                if by_key is None:
                    continue
                sources = {renamed[name]: by_key[key] for key, name in old_names.items()}
                entries = {
                    key: _entry(name, present[name], sources.get(name), models, survivors)
                    for key, name in new_names.items()
                    if name in present
                }
                if any(entry.source is not None for entry in entries.values()):
                    yield CopyPlan(user_copy, entries)
                break


def _keyed(container: dict[str, Tensor] | list[Tensor], names: dict[str, str]) -> dict[str, Tensor] | None:
    """Returns the container's tensors under the keys of `names`, or None if it has other keys or another length."""
    if isinstance(container, dict):
        return container if container.keys() == names.keys() else None
    return dict(zip(names, container, strict=True)) if len(container) == len(names) else None


def _select(layout: ModelLayout, prefix: str, selection: _Selection) -> dict[str, str]:
    """Returns the full name of each selected tensor of one model, by its name within that model."""
    start = f"{prefix}." if prefix else ""
    first_names = {slot.identity: name for name, slot in reversed(layout.slots.items())}
    return {
        name.removeprefix(start): name
        for name, slot in layout.slots.items()
        if name.startswith(start)
        and (selection.buffers or not slot.is_buffer)
        and (selection.ties or first_names[slot.identity] == name)
    }


def _present_name(name: str, layout: ModelLayout, models: Models) -> str | None:
    if not layout.slots[name].is_buffer:
        return next(iter(models.replacements.of(OldParameter((name,), 0, None, layout))), None)
    layer, _, key = name.rpartition(".")
    present_layer = models.replacements.present_module_name(layer, layout)
    return None if present_layer is None else join(present_layer, key)


def _entry(name: str, tensor: Tensor, source: Tensor | None, models: Models, survivors: Survivors) -> _Entry:
    if source is None:
        return _Entry(name, tensor, None)
    shape = tuple(source.shape)
    rows = survivors.for_copy(name, tensor, shape)
    layer_name, _, _ = name.rpartition(".")
    layer = models.replacements.now.module(layer_name)
    if shape == tensor.shape and rows:
        # The copy may have the new order already.
        if_reordered = _distance(source, rows, tensor) or 0
        as_it_is = _distance(source, None, tensor) or 0
        rows = rows if if_reordered < as_it_is else None
    elif shape != tensor.shape and id(tensor) not in models.parameter_ids and layer is not None:
        # No hook sees a buffer's cut. Statistics and masks follow the layer's parameter of their shape.
        siblings = [other for other in layer._parameters.values() if other is not None and other.shape == tensor.shape]
        rows = combined(since(models.cuts.of(siblings[0]), shape)) if siblings else None
    return _Entry(name, tensor, source, rows, read_data(source))


def _distance(values: Tensor, rows: Rows | None, tensor: Tensor) -> float | None:
    """Returns the mean difference between a copy's values, cut to these rows, and the model's tensor."""
    if rows and (values.shape == tensor.shape or values.numel() <= _ELEMENTS_COMPARED):
        values = row_matching.gather(values, rows, lambda: read_data(tensor).to(values, copy=True))
    if values.shape != tensor.shape or not values.numel() or not values.is_floating_point():
        return None
    return float((_sample(values) - _sample(tensor)).abs().mean())


def _sample(tensor: Tensor) -> Tensor:
    return spread(read_data(tensor).contiguous(), _ELEMENTS_COMPARED).cpu().double()


def _outline(module: nn.Module) -> object:
    return type(module).__name__, module._parameters.keys(), module._buffers.keys()


def _blank(module: nn.Module) -> nn.Module:
    """Returns a copy of one layer, for which its tensors and children are not copied."""
    # deepcopy takes whatever its memo has under an object's id for the copy of that object.
    members = (*module._parameters.values(), *module._buffers.values(), *module._modules.values())
    memo: dict[int, Any] = {id(member): member for member in members}
    # deepcopy refuses a tensor that is no leaf, such as the weight that a mask computes.
    memo |= {id(value): value.detach() for value in vars(module).values() if is_tensor(value) and not value.is_leaf}
    return copy.deepcopy(module, memo)


def _is_size(value: object) -> bool:
    parts = value if type(value) is tuple else (value,)
    return all(type(part) is int for part in parts)


def _refill(store: Any, contents: dict[str, Any]) -> None:
    store.clear()
    store.update(contents)
