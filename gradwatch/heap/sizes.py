"""Estimates the host memory that one Python object takes, without running any of the user's code."""

import sys
from typing import Any

from gradwatch.read.objects import Layout

# Python's allocator rounds each block up to this, and the collector's header is as large.
_BLOCK_BYTES = 16
_POINTER_BYTES = 8
# A hash table's size jumps as it is rebuilt. This is its average for an entry, so that a steady leak grows steadily.
_HASHED_ENTRY_BYTES = 40
# The search's own frames refer to an object a few times. With more references it is shared, as None or a constant is.
_MAX_REFERENCES_IF_UNSHARED = 16
# `object.__sizeof__` would not do: it takes a pointer in a generator or a frame for a length.
_basic_size = type.__dict__["__basicsize__"].__get__


def of_leaf(value: object) -> int:
    """Returns what a number or a string adds to the object that holds it. Its type must be exactly a built-in one."""
    if sys.getrefcount(value) > _MAX_REFERENCES_IF_UNSHARED:
        return 0
    return _in_blocks(sys.getsizeof(value))


def of_object(value: Any, layout: Layout) -> int:
    """Returns the size of an object with its room for items, but without the items or an array's data."""
    size = _in_blocks(_basic_size(type(value))) + _BLOCK_BYTES
    if container := layout.container:
        entry_bytes = _HASHED_ENTRY_BYTES if container in (dict, set, frozenset) else _POINTER_BYTES
        size += entry_bytes * container.__len__(value)
    if layout.dictionary is not None or layout.is_array:
        # The values of its attributes, or an array's shape and strides, are in a block of their own.
        size += 3 * _BLOCK_BYTES
    return size


def _in_blocks(size: int) -> int:
    return size + -size % _BLOCK_BYTES
