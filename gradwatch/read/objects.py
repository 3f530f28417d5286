"""Lists what an object refers to without running any of the user's code: no property, `__getattr__` or `__repr__`."""

from __future__ import annotations

import functools
import gc
import math
import re
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch

from gradwatch.read import frames
from gradwatch.read.frame_locals import variables
from gradwatch.read.tensors import is_exactly
from gradwatch.records import Site
from gradwatch.support.interrupts import pass_on

# How a child is reached: `.key`, `[key]`, as a closure's or a generator's variable, or in no way that code could write.
Via = Literal["root", "attribute", "item", "cell", "local", "hidden"]
# How a child is reached, its key, and the child.
Edge = tuple[Via, Any, Any]

_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# These are CPython's Py_TPFLAGS_HEAPTYPE and Py_TPFLAGS_HAVE_GC.
_HEAP_TYPE = 1 << 9
_HAS_GC = 1 << 14
# Past this length even skipping through a dict, set or deque takes too long, so only its first items are read.
_MAX_ITEMS_SCANNED = 200_000
_MAX_ATTRIBUTES = 2048
# IPython repeats each entry of `Out` as `_7`, and has three names that lead into its own shell.
_NOTEBOOK_ALIAS = re.compile(r"_+|_\d+|_oh|get_ipython|exit|quit")
LruCache = type(functools.lru_cache(lambda: None))

# These are the descriptors of `type` itself, so that no property of a metaclass runs.
bases = type.__dict__["__mro__"].__get__
_flags = type.__dict__["__flags__"].__get__
class_attributes = type.__dict__["__dict__"].__get__
class_name = type.__dict__["__name__"].__get__


@dataclass(frozen=True)
class Layout:
    """Where instances of one type keep their references."""

    # The built-in container that the type derives from, if any.
    container: Any
    # The descriptors of `__dict__`, if there is one, and of each slot.
    dictionary: Any
    slots: tuple[tuple[str, Any], ...]
    # The fields of a named tuple.
    fields: tuple[str, ...]
    # Implemented in C, so that only the collector can list its references.
    opaque: bool
    is_tensor: bool
    is_array: bool
    is_module: bool
    is_optimizer: bool
    is_class: bool
    # The type is gradwatch's own.
    is_ours: bool


def layout_of(kind: type) -> Layout:
    mro = bases(kind)
    base_ids = set(map(id, mro))
    namespaces = [class_attributes(base) for base in mro]
    dict_entries = (names.get("__dict__") for names in namespaces)
    dictionary = next((entry for entry in dict_entries if is_exactly(entry, *_DESCRIPTORS)), None)
    slots = [
        (name, member)
        for names in namespaces
        if "__slots__" in names
        for name, member in names.items()
        if type(member) is types.MemberDescriptorType
    ]
    container = next((base for base in _CONTAINERS if id(base) in base_ids), None)
    fields = next((names["_fields"] for names in namespaces if type(names.get("_fields")) is tuple), ())
    # The last base is `object`, which does not count.
    has_c_base = any(_is_written_in_c(base, names) for base, names in zip(mro[:-1], namespaces, strict=False))
    module_name = namespaces[0].get("__module__")
    return Layout(
        container,
        dictionary,
        tuple(slots),
        fields if container is tuple else (),
        opaque=has_c_base and container is None and bool(_flags(kind) & _HAS_GC),
        is_tensor=id(torch.Tensor) in base_ids,
        is_array=id(getattr(sys.modules.get("numpy"), "ndarray", None)) in base_ids,
        is_module=id(torch.nn.Module) in base_ids,
        is_optimizer=id(torch.optim.Optimizer) in base_ids,
        is_class=id(type) in base_ids,
        is_ours=type(module_name) is str and module_name.startswith("gradwatch."),
    )


def _is_written_in_c(base: type, names: Any) -> bool:
    in_c = (types.BuiltinFunctionType, types.WrapperDescriptorType)
    return not _flags(base) & _HEAP_TYPE or any(is_exactly(names.get(name), *in_c) for name in ("__new__", "__next__"))


def class_file(kind: type) -> str | None:
    module_name = class_attributes(kind).get("__module__")
    return module_file(sys.modules.get(module_name)) if type(module_name) is str else None


def module_file(module: object) -> str | None:
    if type(module) is not types.ModuleType:
        return None
    names = module.__dict__
    file = names.get("__file__") or ("<main>" if names.get("__name__") == "__main__" else None)
    return file if type(file) is str else None


def variables_in(names: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns the variables of a namespace that a user would know by their names."""
    in_notebook = "_oh" in names
    return [
        (name, value)
        for name, value in list(names.items())
        if type(name) is str and name[:2] != "__" and not (in_notebook and _NOTEBOOK_ALIAS.fullmatch(name))
    ]


def attributes(value: Any, layout: Layout) -> Iterator[tuple[str, Any]]:
    """Yields the names and the values in an object's `__dict__` and slots."""
    if layout.dictionary is not None:
        try:
            names = layout.dictionary.__get__(value)
        except (AttributeError, TypeError) as error:
            pass_on(error)
            names = None
        if issubclass(type(names), dict):
            yield from list(islice(dict.items(names), _MAX_ATTRIBUTES))
    for name, member in layout.slots:
        try:
            yield name, member.__get__(value)
        except AttributeError as error:  # an empty slot
            pass_on(error)
            continue


def items(value: Any, container: Any, most: int) -> list[tuple[Any, Any]]:
    """Returns up to about `most` keys with their items, evenly spread. The key of a set's item is `...`."""
    length = container.__len__(value)
    stride = math.ceil(length / most) or 1
    # Each copy below is one C call, so no other thread can change the container during it.
    if container in (list, tuple):
        sample = container.__getitem__(value, slice(0, None, stride))
        return list(zip(range(0, length, stride), sample, strict=False))
    iterator = iter(dict.items(value)) if container is dict else container.__iter__(value)
    if length <= _MAX_ITEMS_SCANNED:
        sample = list(islice(iterator, 0, None, stride))
        positions = range(0, length, stride)
    else:
        sample = list(islice(iterator, most))
        positions = range(most)
    if container is dict:
        return list(sample)
    if container is deque:
        return list(zip(positions, sample, strict=False))
    return [(..., item) for item in sample]


def array_objects(array: Any, ndarray: Any, most: int) -> tuple[list[tuple[Any, Any]], int]:
    """Returns what `items` does for a NumPy array of objects, and the array's size. The collector cannot list these."""
    plain = ndarray.view(array, ndarray)
    if plain.dtype.kind != "O":
        return [], 0
    positions = range(0, plain.size, math.ceil(plain.size / most) or 1)
    return [(position if plain.ndim == 1 else ..., plain.item(position)) for position in positions], plain.size


def known_cap(value: Any, layout: Layout) -> tuple[int, int] | None:
    """Returns the length and the greatest length of a container that has one."""
    if layout.container is deque:
        cap = deque.maxlen.__get__(value)
        length = deque.__len__(value)
    elif type(value) is LruCache:
        _, _, cap, length = LruCache.cache_info(value)
    else:
        return None
    return None if cap is None else (length, cap)


def definition(value: Any) -> Site | None:
    """Returns the line of a cached function, which is where its cache is asked for."""
    function = value.__dict__.get("__wrapped__") if type(value) is LruCache else None
    if type(function) is not types.FunctionType:
        return None
    return frames.site(function.__code__.co_filename, function.__code__.co_firstlineno, function.__name__)


def special_edges(value: Any) -> list[Edge] | None:
    """Returns the references of a function, method, generator or per-thread variable, and None for anything else."""
    kind = type(value)
    if kind is types.FunctionType:
        edges: list[Edge] = [("attribute", name, held) for name, held in value.__dict__.items()]
        edges += [("attribute", name, getattr(value, name)) for name in ("__defaults__", "__kwdefaults__")]
        for index, (name, cell) in enumerate(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)):
            edges += [("cell", (index, name), held) for held in gc.get_referents(cell)]
        return edges
    if kind is types.MethodType:
        return [("attribute", "__self__", value.__self__), ("attribute", "__func__", value.__func__)]
    if kind is types.GeneratorType and value.gi_frame is not None and not value.gi_running:
        return [("local", name, held) for name, held in variables(value.gi_frame).items()]
    if kind is threading.local:  # a subclass would run its __init__ on a new thread
        return [("attribute", name, held) for name, held in list(value.__dict__.items()) if type(name) is str]
    if kind is ContextVar:
        return [("hidden", None, value.get(None))]
    return None
