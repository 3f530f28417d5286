"""Sums the bits of tensors, so that ranks can compare them exactly. On a device, no sum is waited for."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradwatch.read.host_copies import HostCopy
from gradwatch.read.tensors import is_tensor, storage_of
from gradwatch.read.values import spread, to_python

# A sum of integers wraps around, so it is the same in any order, and needs no copy in a wider type.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The CPU copies a tensor to take its norm in a wider type.
_MOST_ELEMENTS_COPIED = 2**18


class Reading:
    """One number for each of some tensors, on its way to the host. Make one only where `may_read` allows it."""

    def __init__(self, tensors: Mapping[Any, Tensor], measure: Callable[[Tensor], Tensor]) -> None:
        alike = defaultdict[object, dict[Any, Tensor]](dict)
        for key, tensor in tensors.items():
            number = measure(tensor.detach())
            alike[number.device, number.dtype][key] = number
        self._copies = [(list(numbers), HostCopy(torch.stack(list(numbers.values())))) for numbers in alike.values()]

    def has_arrived(self, wait: bool) -> bool:
        return all(copy.has_arrived(wait) for _, copy in self._copies)

    def numbers(self) -> dict[Any, Any]:
        return {
            key: number
            for keys, copy in self._copies
            for key, number in zip(keys, to_python(copy.values()), strict=True)
        }


def can_sum(value: object) -> bool:
    if not is_tensor(value) or value.layout is not torch.strided or value.is_nested or value.is_quantized:
        return False
    return storage_of(value) is not None and value.element_size() in _INTEGERS and not value.is_complex()


def bits(tensor: Tensor) -> Tensor:
    integer = _INTEGERS[tensor.element_size()]
    return tensor.view(integer).sum(dtype=integer)


def norm(tensor: Tensor) -> Tensor:
    result: Tensor
    if tensor.element_size() >= 4:
        result = torch.linalg.vector_norm(tensor)
    elif tensor.is_cpu or tensor.element_size() == 1:
        result = torch.linalg.vector_norm(spread(tensor, _MOST_ELEMENTS_COPIED).float())
    else:
        result = torch.linalg.vector_norm(tensor, dtype=torch.float32)
    return result


def digest(parts: Iterable[object]) -> int:
    """Returns a checksum of plain data that is the same in every process."""
    return zlib.crc32(ascii(list(parts)).encode())


def key_of(name: str) -> str:
    """Returns what stands for a parameter's name in a note."""
    return f"{digest([name]):x}"
