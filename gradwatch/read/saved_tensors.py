"""Lists the memory that a graph has saved for its backward. It needs no pack hook, which would hide in-place errors."""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.read import graph
from gradwatch.read.private import slot_data, slot_unpack_hook
from gradwatch.read.tensors import Node, dense_parts, is_tensor, node_of, storage_keys, storage_of

_CAST_NODE = "ToCopyBackward0"
# A cast of a weight is looked for among this many nodes above the weight's own.
_MAX_NODES_IN_CAST = 4
_HALF_DTYPES = (torch.bfloat16, torch.float16)


@dataclass
class Saved:
    """One storage that a graph has saved. Nodes are given by their dates, as in node_ages.py."""

    device: str
    address: int
    bytes: int
    # The first and the last node that saved it.
    first: int
    last: int
    # It is in float32, or is a kernel's own bytes, as the workspace of a recurrent layer is.
    is_full_precision: bool
    # It is a weight's copy in half precision, such as autocast makes.
    is_cast: bool
    # The storage, if the graph has only a small part of it that needs no gradient.
    # If it then outlives the backward, it is a data set.
    slice_of: weakref.ref[Any] | None
    # The side of a square matrix, such as the similarity of each sample to each. Otherwise 0.
    square: int = 0
    # For the input of a checkpoint, the last node that the checkpoint covers.
    covers: int | None = None


@dataclass
class Savings:
    """All that one graph has saved."""

    storages: list[Saved] = field(default_factory=list)
    # The graph has a checkpoint.
    checkpointed: bool = False
    # Some tensors were handed to the user's pack hooks, which returned something that is no tensor.
    packed: bool = False


def read(dates: Mapping[Node, int], resident: Iterable[Tensor], leaves: Iterable[Tensor]) -> Savings:
    """Returns what these nodes have saved, without the memory of `resident` or of any parameter among `leaves`."""
    resident = [*resident, *(leaf for leaf in leaves if issubclass(type(leaf), nn.Parameter))]
    excluded = storage_keys(part for tensor in resident for part in dense_parts(tensor))
    frozen_shapes = {
        _sorted_shape(tensor) for tensor in resident if tensor.dtype is torch.float32 and not tensor.requires_grad
    }
    savings = Savings()
    by_storage: dict[int, Saved] = {}
    for node in sorted(graph.savers(dates), key=dates.__getitem__):
        date = dates[node]
        for tensor, is_checkpoint_input in _kept_by(node, savings):
            for part in dense_parts(tensor):
                storage = storage_of(part)
                if storage is None or storage._cdata in excluded:
                    continue
                saved = by_storage.get(storage._cdata)
                if saved is None:
                    saved = by_storage[storage._cdata] = _describe(part, storage, date, frozen_shapes)
                    saved.covers = date if is_checkpoint_input else None
                elif is_checkpoint_input and saved.covers is not None:
                    saved.covers = date
                saved.last = date
    savings.storages = list(by_storage.values())
    return savings


def kept_by(node: Node) -> Iterator[Tensor]:
    """Yields what a node keeps alive: what it has saved, a checkpoint's inputs, and a custom Function's attributes."""
    yield from (tensor for tensor, _ in _kept_by(node, Savings()))
    yield from (tensor for _, tensor in graph.context_tensors(node))


def is_slice(tensor: Tensor, storage: torch.UntypedStorage) -> bool:
    """Returns whether the tensor is a small part of its storage and needs no gradient, like a batch of a data set."""
    return not tensor.requires_grad and not shows_most(tensor, storage.nbytes())


def shows_most(tensor: Tensor, storage_bytes: int) -> bool:
    """Returns whether the tensor's elements take more than half of a storage of this size."""
    return 2 * tensor.numel() * tensor.element_size() > storage_bytes


def _kept_by(node: Node, savings: Savings) -> Iterator[tuple[Tensor, bool]]:
    """Yields each tensor that a node keeps, with whether it is a checkpoint's input, and sets the flags of `savings`.

    A checkpoint keeps its inputs in place of what its nodes would save.
    """
    if type(node).__name__ == "CheckpointFunctionBackward":
        savings.checkpointed = True
    for _, slot in graph.saved_slots(node):
        data = slot_data(slot)
        if data is None:
            continue
        if is_tensor(data):
            yield data, False
        elif (inputs := _checkpoint_inputs(slot_unpack_hook(slot))) is not None:
            savings.checkpointed = True
            yield from ((tensor, True) for tensor in inputs)
        else:
            savings.packed = True


def _checkpoint_inputs(unpack: object) -> list[Tensor] | None:
    """Returns the inputs of the non-reentrant checkpoint that this unpack hook belongs to, if it belongs to one."""
    if type(unpack) is not FunctionType or unpack.__module__ != "torch.utils.checkpoint":
        return None
    cells = dict(zip(unpack.__code__.co_freevars, unpack.__closure__ or (), strict=True))
    frame = cells["frame"].cell_contents if "frame" in cells else None
    # Older releases keep them in a node of their own.
    if (saver := getattr(frame, "input_saver", None)) is not None:
        node = node_of(saver)
        return list(graph.saved_tensors([node])) if node else []
    slots: list[Any] = [slot for slot in getattr(frame, "saved_args", ()) if type(slot).__name__ == "SavedTensor"]
    return list(filter(is_tensor, map(slot_data, slots)))


def _describe(tensor: Tensor, storage: torch.UntypedStorage, date: int, frozen_shapes: Collection[object]) -> Saved:
    shape = _sorted_shape(tensor)
    is_cast = False
    if tensor.dtype in _HALF_DTYPES:
        # The cast of a frozen weight has no node, so only its shape tells.
        is_cast = _is_cast_of_parameter(tensor) if tensor.requires_grad else shape in frozen_shapes
    return Saved(
        str(storage.device),
        storage.data_ptr(),
        storage.nbytes(),
        first=date,
        last=date,
        is_full_precision=tensor.dtype in (torch.float32, torch.uint8),
        is_cast=is_cast,
        slice_of=weakref.ref(storage) if is_slice(tensor, storage) else None,
        square=shape[0] if shape and len(shape) == 2 and shape[0] == shape[1] else 0,
    )


def _is_cast_of_parameter(tensor: Tensor) -> bool:
    # A weight may be sliced or transposed on either side of its cast.
    node = node_of(tensor)
    has_cast = False
    for _ in range(_MAX_NODES_IN_CAST):
        if node is None or len(edges := node.next_functions) != 1:
            return False
        has_cast |= type(node).__name__ == _CAST_NODE
        node, _ = edges[0]
        if (leaf := graph.leaf_of(node)) is not None:
            return has_cast and issubclass(type(leaf), nn.Parameter)
    return False


def _sorted_shape(tensor: Tensor) -> tuple[int, ...] | None:
    """Returns the sizes in order, which are the same for a matrix and its transpose."""
    return None if tensor.is_nested else tuple(sorted(tensor.shape))
