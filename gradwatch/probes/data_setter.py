"""Hears of `parameter.data = ...` when it changes the shape, with the old values and the new side by side."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.probes.dynamo import opaque, wrapper
from gradwatch.probes.tensors import is_tensor, read_data, read_shape, storage_of, write_data
from gradwatch.probes.values import dispatch_modes

_without_overrides = torch._C.DisableTorchFunction


def patch(on_resize: Callable[[Tensor, Tensor], None]) -> Callable[[], None]:
    """`on_resize` gets the parameter and its old values. Returns what undoes the patch."""
    if "data" in vars(nn.Parameter):  # someone else's
        return lambda: None
    tell = opaque(on_resize)

    @wrapper
    def set_data(parameter: Tensor, value: Any) -> None:
        old = _values_if_resized(parameter, value)
        write_data(parameter, value)
        if old is not None:
            tell(parameter, old)

    ours = nn.Parameter.data = property(read_data, set_data)  # type: ignore[assignment]

    def restore() -> None:
        if vars(nn.Parameter).get("data") is ours:
            del nn.Parameter.data

    return restore


@opaque
def _values_if_resized(parameter: Tensor, value: object) -> Tensor | None:
    """Reading `.data` is an operator, which a dispatch mode or a tracer would see."""
    with _without_overrides():
        if not is_tensor(value) or value.is_nested or parameter.is_nested or nn.parameter.is_lazy(parameter):
            return None
        if read_shape(value) == read_shape(parameter):
            return None
        is_plain = storage_of(value) is not None or not value.numel()
        return read_data(parameter) if is_plain and not dispatch_modes() else None
