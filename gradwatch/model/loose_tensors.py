"""Trainable tensors that are in no module, such as a factorisation's, seen as one model."""

import weakref
from collections.abc import Iterator, Mapping
from itertools import compress, count, repeat
from operator import is_not
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.model.snapshot import ModelView, Slot, changes_between
from gradwatch.patches import swap_tensors
from gradwatch.read import frames
from gradwatch.read.tensors import is_distributed, read_shape, shape_of, tensors_in
from gradwatch.records import ShapeChange
from gradwatch.support.weak_map import WeakMap

_MAX_NAMES_LOOKED_UP = 64
_dereference = weakref.ref.__call__


class LooseView(ModelView):
    def __init__(self) -> None:
        # Nothing but a weak reference can lead to such a tensor.
        self._references = swap_tensors.new_store()
        self._optimizers = WeakMap[Optimizer, None]()
        # The user has said that they train. One that was only found in a graph may be an input.
        self.declared = False
        super().__init__(nn.Module(), "", lambda module: None)
        self.title = "tensors"
        self.kind = "tensors"

    def close(self) -> None:
        swap_tensors.close_store(self._references)

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        self._references.update({name: weakref.ref(tensor) for name, tensor in tensors.items()})

    def name(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        """Returns the tensors by name: their variable's where they have one, and else a number."""
        named = {}
        taken = {name for name, _ in self.parameters()}
        numbered = (name for number in count() if (name := f"tensor {number}") not in taken)
        for index, tensor in enumerate(tensors):
            variable = frames.variable_name(tensor) if index < _MAX_NAMES_LOOKED_UP else None
            if variable and variable not in taken and variable not in named:
                named[variable] = tensor
            else:
                named[next(numbered)] = tensor
        return named

    def follow(self, optimizer: Optimizer) -> None:
        """Follows an optimizer, so that a tensor which takes a dead tensor's place in it does so here too."""
        self._optimizers[optimizer] = None

    def is_alive(self) -> bool:
        return bool(self.tensors() or self._optimizers)

    def roots(self) -> list[tuple[str, nn.Module]]:
        return []

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name, reference in list(self._references.items()):
            if (tensor := reference()) is not None:
                yield name, tensor

    def tensors(self) -> list[Tensor]:
        # This returns the tensors that are alive, without running Python code for each.
        tensors: list[Any] = list(map(_dereference, list(self._references.values())))
        return list(compress(tensors, map(is_not, tensors, repeat(None))))

    def unchanged(self) -> bool:
        tensors = self.tensors()
        return list(map(id, tensors)) == self._ids and list(map(read_shape, tensors)) == self._shapes

    def _replace_dead_tensors(self) -> None:
        """Gives the names of tensors that have died to the new tensors of the followed optimizers."""
        dead_names = [name for name, reference in self._references.items() if reference() is None]
        if not dead_names:
            return
        known = set(map(id, self.tensors()))
        optimizers = self._optimizers.living_keys()
        new = (tensor for optimizer in optimizers for tensor in tensors_in(optimizer) if id(tensor) not in known)
        for name in dead_names:
            del self._references[name]
        self.add(dict(zip(dead_names, new, strict=False)))

    def rescan(self) -> list[tuple[ShapeChange, Slot | None]]:
        self._replace_dead_tensors()
        before = self.slots
        named = dict(self.parameters())
        self.slots = {
            name: Slot(id(tensor), shape_of(tensor), False, is_distributed(tensor)) for name, tensor in named.items()
        }
        self._ids = list(map(id, named.values()))
        self._shapes = list(map(read_shape, named.values()))
        self.parameter_ids = set(self._ids)
        self.elements = sum(tensor.numel() for tensor in named.values())
        changes = changes_between(before, self.slots)
        return [(change, slot) for change, slot in changes if change.change in ("resized", "replaced")]
