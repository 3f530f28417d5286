"""Works upwards from objects that the search did not reach. Each level scans the whole heap, so it is a last resort."""

import gc
import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from gradwatch.read import frames, objects
from gradwatch.read.tensors import is_tensor, storage_of
from gradwatch.records import Site

T = TypeVar("T")

# A scan takes too long on a heap with more of Python's allocated blocks than this.
_MAX_HEAP_BLOCKS = 4_000_000
_MAX_LEVELS = 8
_MAX_OBJECTS_PER_LEVEL = 24
# Python 3.12 freezes a few hundred objects of its own.
_MAX_FROZEN_BY_PYTHON = 2000


@dataclass(frozen=True)
class Keeper:
    """What keeps an object alive: a global, an uncollected cycle, or something outside Python."""

    form: Literal["global", "cycle", "outside"]
    # The global's name, or else that of a function or a class on the way to the object.
    name: str | None
    site: Site | None = None


def can_scan() -> bool:
    return sys.getallocatedblocks() < _MAX_HEAP_BLOCKS


def instances(base: type[T]) -> list[T]:
    """Returns the objects of a class and of its subclasses, except those that `gc.freeze()` has hidden."""
    classes: list[type] = [base]
    # The list grows as it is read, until it has every subclass.
    for known in classes:
        classes += type.__subclasses__(known)
    # An instance refers to its class.
    return [found for found in gc.get_referrers(*classes) if issubclass(type(found), base)]


def tensors(counted: Collection[int], device: str) -> tuple[int, list[Any]]:
    """Returns the bytes of the device's tensors that are on none of these storages, and a list with one example.

    The example has the size of storage that takes the most memory in all.
    """
    by_size: dict[int, dict[int, Tensor]] = {}
    # Not gc.get_objects(), which would hand us tuples that other threads are still building.
    for tensor in filter(is_tensor, gc.get_referrers(Tensor, nn.Parameter)):
        storage = storage_of(tensor)
        if storage is not None and storage._cdata not in counted and str(storage.device) == device:
            by_size.setdefault(storage.nbytes(), {})[storage._cdata] = tensor
    if not by_size:
        return 0, []
    totals = {size: size * len(by_storage) for size, by_storage in by_size.items()}
    commonest = list(by_size[max(totals, key=totals.__getitem__)].values())
    return sum(totals.values()), [commonest[len(commonest) // 2]]


def keeper_of(level: list[Any]) -> Keeper | None:
    """Returns what keeps the objects in a list alive, or None if the way to it is too long, or hidden.

    It empties the list. That must be the caller's only reference to the objects, since their references are counted.
    """
    visited = {id(start): start for start in level}
    for _ in range(_MAX_LEVELS):
        level[:] = _new_referrers(level, visited)[:_MAX_OBJECTS_PER_LEVEL]
        if not level:
            keeper = _keeper_of_closed_set(visited)
            # The scan does not see what gc.freeze() has set aside, so that may be the holder.
            return None if keeper.form == "outside" and gc.get_freeze_count() > _MAX_FROZEN_BY_PYTHON else keeper
        if named := next(filter(None, (_as_global(referrer, visited) for referrer in level)), None):
            level.clear()
            return named
        visited.update(zip(map(id, level), level, strict=True))
    level.clear()
    return None


def _new_referrers(level: list[Any], visited: dict[int, Any]) -> list[Any]:
    """Returns the objects that refer to these, except frames, visited objects and this scan's own containers."""
    # Python 3.13 counts the call's tuple of arguments among them, so it must be one that we know.
    arguments = tuple(level)
    known = {id(arguments), id(level), id(visited), *visited}
    return [
        holder for holder in gc.get_referrers(*arguments) if id(holder) not in known and type(holder) is not FrameType
    ]


def _as_global(holder: Any, visited: Collection[int]) -> Keeper | None:
    """Names the variable that holds a visited object, if `holder` is a module's globals or a class."""
    home = None
    namespace = holder
    if type(holder) is dict and "__spec__" in holder:
        home = holder.get("__name__")
    elif issubclass(type(holder), type):
        home = objects.class_name(holder)
        namespace = objects.class_attributes(holder)
    if type(home) is not str:
        return None
    name = next((name for name, value in list(namespace.items()) if id(value) in visited and type(name) is str), None)
    return Keeper("global", f"{home}.{name}" if name else home)


def _keeper_of_closed_set(visited: dict[int, Any]) -> Keeper:
    """Describes objects to which no other Python object refers, by a function or a class among them."""
    form: Literal["cycle", "outside"] = "cycle" if _is_garbage(visited) else "outside"
    for value in visited.values():
        if type(value) is FunctionType and frames.origin((code := value.__code__).co_filename) != "plumbing":
            return Keeper(form, code.co_name, frames.site(code.co_filename, code.co_firstlineno, code.co_name))
    for kind in map(type, reversed(visited.values())):
        if (file := objects.class_file(kind)) and frames.origin(file) != "plumbing":
            init = getattr(objects.class_attributes(kind).get("__init__"), "__code__", None)
            site = frames.site(file, init.co_firstlineno, init.co_name) if init else None
            return Keeper(form, objects.class_name(kind), site)
    return Keeper(form, None)


def _is_garbage(visited: dict[int, Any]) -> bool:
    """Returns whether these objects account for all of each other's references."""
    from_each_other = Counter(map(id, gc.get_referents(*visited.values())))
    # A new object shows how many references the counting itself adds. A loop's variable would add more to some.
    visited[0] = object()
    refcounts = dict(zip(visited, map(sys.getrefcount, visited.values()), strict=True))
    our_references = refcounts.pop(0)
    return all(refcount - our_references <= from_each_other[key] for key, refcount in refcounts.items())
