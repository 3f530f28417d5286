"""Finds the size of a batch in the arguments that a model and its layers are called with."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from gradwatch.read.tensors import is_exactly, is_tensor

MAX_ARGUMENTS = 64


@dataclass
class Batch:
    """The batch is the first dimension of the first input, unless a sequence layer says that it is the second.

    A list of samples, such as a detector's images, shows in a layer that gets them stacked.
    """

    size: int | None = None
    # The shape of the first input that had one.
    shape: tuple[int, ...] = ()
    # The length of the list that it came in, if it did.
    _listed_inputs: int = 0

    def entered(self, module: nn.Module, is_compiled: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = tensors_among((args, kwargs))
        if not tensors:
            return
        with torch._C.DisableTorchFunction():
            shape = () if tensors[0].is_nested else tuple(tensors[0].shape)
        if not self.shape and shape:
            self.shape = shape
            self.size = shape[0]
            self._listed_inputs = len(args[0]) if args and is_exactly(args[0], list, tuple) else 0
        is_cell = isinstance(module, nn.RNNCellBase) and len(shape) == 2 and shape[0] in self.shape[:2]
        is_stack = len(shape) == len(self.shape) + 1 and shape[:2] == (self._listed_inputs, *self.shape[:1])
        if module.__dict__.get("batch_first") is False and len(shape) == 3 and shape[1] in self.shape[:2]:
            self.size = shape[1]
        elif is_cell or is_stack:
            self.size = shape[0]


def tensors_among(value: Any, depth: int = 3) -> list[torch.Tensor]:
    """Returns the tensors in a call's arguments or its result, and runs none of the user's code."""
    if is_tensor(value):
        return [value]
    if issubclass(type(value), dict):
        value = list(dict.values(value))
    elif issubclass(type(value), tuple):
        value = list(tuple.__iter__(value))
    if not depth or not is_exactly(value, list):
        return []
    return list(chain.from_iterable(tensors_among(part, depth - 1) for part in value[:MAX_ARGUMENTS]))
