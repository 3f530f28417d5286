"""A breadth-first search from the user's variables, so that each object is met by its shortest path.

A search holds live objects: use it inside one hook, and let it go.
"""

from __future__ import annotations

import array
import atexit
import gc
import io
import sys
import time
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.heap import sizes
from gradwatch.heap.places import Place, Trail
from gradwatch.heap.spelling import PathFormatter
from gradwatch.read import frames, objects
from gradwatch.read.frame_locals import variables
from gradwatch.read.modules import named_modules
from gradwatch.read.objects import Layout, Via
from gradwatch.read.tensors import is_exactly, node_of, read_base, read_grad, storage_of, version_of
from gradwatch.support.interrupts import signal_handlers, tolerating

# These sets hold the ids of types, since hashing or comparing a type would run its metaclass's code.
_SCALARS = frozenset(map(id, (type(None), bool, int, float, complex, types.CodeType, types.BuiltinFunctionType)))
_STRINGS = frozenset(map(id, (str, bytes, bytearray, array.array, io.BytesIO)))
_PLAIN_KEYS = frozenset(map(id, (str, int)))
_MAY_BE_EMPTY = frozenset(map(id, (dict, list, tuple, set, OrderedDict)))
# Larger containers are sampled, and so are the items of many containers at one place.
_ITEMS_PER_CONTAINER = 1024
_ITEMS_PER_PLACE = 2048
# Up to these lengths a container is a record, whose items each have a place of their own.
_MAX_RECORD_LENGTHS = {tuple: 8, dict: 12}
_MAX_OTHER_RECORD_LENGTH = 3
# A model is named by the user's variable if it is within this many steps of one, and otherwise by its class.
_MODEL_DEPTH = 3
# The bytes of a tensor's objects in C++.
_TENSOR_OBJECT_BYTES = 400
# A shorter string in an attribute or a record is charged to its holder, and gets no place of its own.
_MIN_STRING_BYTES = 4096
_MODULE_STORES = ("_parameters", "_buffers", "_modules")


class Search:
    """One search, which may take `seconds` of CPU time in the user's code. It never enters the ids in `barred`.

    `alone` is False while other threads train. Their tensors must not be read, so globals and `.grad` are left out.
    """

    def __init__(
        self,
        stack: Sequence[types.FrameType],
        models: Sequence[nn.Module],
        parameter_ids: Collection[int],
        seconds: float,
        *,
        alone: bool = True,
        barred: Iterable[int] = (),
    ) -> None:
        self.places: list[Place] = []
        self.optimizers: list[Optimizer] = []
        # Other variables that hold an object, by its id.
        self.aliases: dict[int, list[str]] = {}
        # False once the user's own objects could not all be seen in time.
        self.complete = True
        self.stack = stack
        self.path = PathFormatter(stack, models).path
        self.on_tensor: Callable[[Tensor, Trail], None] | None = None
        self.on_object: Callable[[Trail, Layout], None] | None = None
        # The ids of objects to look out for, and the place of each that has been met.
        self.wanted: Collection[int] = ()
        self.met: list[Place] = []
        self._models = models
        module_ids = {id(module) for model in models for _, module in named_modules(model)}
        self._layer_ids = module_ids.difference(map(id, models))
        self._parameter_ids = parameter_ids
        self._seconds_left = seconds
        self._alone = alone
        self._in_libraries = False
        self._reached_ids = set(barred)
        # The storages and arrays whose size has been counted.
        self.counted: set[int] = set()
        self._layouts: dict[int, Layout] = {}
        self._queue: deque[tuple[Place, Trail]] = deque()

    def through_user_code(self) -> Search:
        """Searches from the user's frames, globals and modules, and from the models."""
        # Outermost first: the caller's name for an object outlasts the callee's.
        user_frames = [frame for frame in reversed(self.stack) if frames.origin(frame.f_code.co_filename) == "user"]
        for frame in user_frames:
            if self._alone or frame.f_code.co_name != "<module>":
                self._add_namespace(variables(frame), frame.f_code)
        if self._alone:
            namespaces = [frame.f_globals for frame in user_frames] or _script_globals()
            for names in {id(names): names for names in namespaces}.values():
                self._reached_ids.add(id(names))
                self._add_namespace(names)
        self._drain(_MODEL_DEPTH)
        for model in self._models:
            self._add_root(objects.class_name(type(model)), model, first=True)
        self._add_modules(lambda file: frames.origin(file) == "user")
        self.complete = self._drain()
        return self

    def through_libraries(self, seconds: float, turn: int) -> Search:
        """Goes on through other threads, exit handlers, trainers' frames and libraries' globals.

        Each `turn` starts at another library.
        """
        self._in_libraries = True
        self._seconds_left = max(self._seconds_left, 0) + seconds / 2
        if self._alone:
            self._add_other_threads()
            for registrar, callbacks in _registered_callbacks().items():
                self._add_root(registrar, callbacks)
        for frame in reversed(self.stack):
            if frames.origin(frame.f_code.co_filename) == "library":
                self._add_namespace(variables(frame), frame.f_code)
        if not self._drain():
            self._queue.clear()
        self._seconds_left = max(self._seconds_left, 0) + seconds / 2
        self._add_modules(lambda file: frames.origin(file) == "library", turn)
        self._drain()
        return self

    def release(self) -> None:
        """Lets go of the user's objects."""
        # Places and their parents refer to each other, and would otherwise live until the next collection.
        for place in self.places:
            place.children.clear()
        self.places = []
        self.met = []
        self.optimizers = []
        self._models = ()
        self.on_tensor = self.on_object = None
        self._queue.clear()
        del self.path

    def _add_other_threads(self) -> None:
        for frame in [frame for innermost in frames.of_other_threads() for frame in frames.stack(innermost)]:
            if frames.origin(frame.f_code.co_filename) != "plumbing":
                self._add_namespace(variables(frame), frame.f_code)

    def _add_modules(self, wanted: Callable[[str], bool], turn: int = 0) -> None:
        if not self._alone:
            return
        modules = [
            (name, module)
            for name, module in reversed(list(sys.modules.items()))
            if (file := objects.module_file(module)) and wanted(file) and id(module.__dict__) not in self._reached_ids
        ]
        if not modules:
            return
        # Time may run out before the last module, so each turn starts three eighths further on.
        start = (turn * len(modules) * 3 // 8) % len(modules)
        for name, module in modules[start:] + modules[:start]:
            self._add_root(name, module)

    def _add_namespace(self, names: dict[str, Any], scope: types.CodeType | None = None) -> None:
        for name, value in objects.variables_in(names):
            is_class = issubclass(type(value), type)
            self._add_root(objects.class_name(value) if is_class else name, value, scope)

    def _add_root(self, name: str, value: Any, scope: types.CodeType | None = None, first: bool = False) -> None:
        # A layer or a parameter is known by its place in the model, not by a loop variable that was left on it.
        if id(type(value)) in _SCALARS or id(value) in self._parameter_ids or id(value) in self._layer_ids:
            return
        if id(value) in self._reached_ids:
            self.aliases.setdefault(id(value), []).append(name)
            return
        self._reached_ids.add(id(value))
        trail = Trail(None, "root", name, value, scope)
        place = Place(None, trail)
        place.visited = 1
        self.places.append(place)
        if first:
            self._queue.appendleft((place, trail))
        else:
            self._queue.append((place, trail))

    def _drain(self, deepest: int | None = None) -> bool:
        """Visits the queued objects until time runs out or the depth is reached. Returns whether none is left."""
        # It goes by CPU time, so that a busy machine finds what an idle one does.
        deadline = time.thread_time() + self._seconds_left
        queue = self._queue
        visits = 0
        while queue and (deepest is None or queue[0][0].depth < deepest):
            visits += 1
            if visits % 8 == 0 and time.thread_time() > deadline:
                break
            self._visit(*queue.popleft())
        self._seconds_left = deadline - time.thread_time()
        return not queue

    def _offer(self, parent: Place, trail: Trail, via: Via, key: Any, value: Any, wild: bool = False) -> None:
        """Counts a child of the object at `trail` in its place, and queues the child if it is new."""
        kind = id(type(value))
        if not wild and (
            kind in _SCALARS
            or (kind in _MAY_BE_EMPTY and not value)
            or (kind in _STRINGS and sys.getsizeof(value) < _MIN_STRING_BYTES)
        ):
            parent.other_bytes += sizes.of_leaf(value)
            return
        child_trail = Trail(trail, via, key, value)
        label = via if wild else (via, key)
        place = parent.children.get(label)
        if place is None:
            place = parent.children[label] = Place(parent, child_trail, wild)
            self.places.append(place)
        place.visited += 1
        if kind in _SCALARS:
            place.other_bytes += sizes.of_leaf(value)
        elif id(value) not in self._reached_ids:
            # A parameter is known by its place in the model, not in an optimizer or a loop variable.
            if id(value) not in self._parameter_ids or self._layout(trail.value).is_module:
                self._reached_ids.add(id(value))
                self._queue.append((place, child_trail))
        else:
            place.repeats += 1
            if issubclass(type(value), Tensor) and (node := node_of(value)) is not None:
                place.graph_tensors.append((node, child_trail))

    def _layout(self, value: Any) -> Layout:
        kind = type(value)
        layout = self._layouts.get(id(kind))
        if layout is None:
            layout = self._layouts[id(kind)] = objects.layout_of(kind)
            if self._alone and self._may_enter(objects.class_file(kind)):
                self._add_root(objects.class_name(kind), kind)
        return layout

    def _may_enter(self, file: str | None) -> bool:
        """Returns whether to enter a class or a module of this file. Entering all would spend the time on torch."""
        origin = frames.origin(file) if file else "plumbing"
        return origin == "user" or (origin == "library" and self._in_libraries)

    def _visit(self, place: Place, trail: Trail) -> None:
        value = trail.value
        if id(type(value)) in _STRINGS:
            place.other_bytes += sys.getsizeof(value)
            return
        layout = self._layout(value)
        if layout.is_ours:
            return
        if layout.is_class or type(value) is types.ModuleType:
            self._visit_namespace(place, trail, layout.is_class)
            return
        if id(value) in self.wanted:
            self.met.append(place)
            return
        place.other_bytes += sizes.of_object(value, layout)
        if (edges := objects.special_edges(value)) is not None:
            for edge in edges:
                self._offer(place, trail, *edge)
            return
        if self.on_object and not layout.is_tensor:
            self.on_object(trail, layout)
        if layout.is_tensor:
            self._visit_tensor(place, trail)
        elif layout.is_array:
            self._visit_array(place, trail)
        elif layout.container:
            self._visit_items(place, trail, layout)
        if layout.is_optimizer:
            self.optimizers.append(value)
        self._visit_attributes(place, trail, layout)
        if layout.opaque and not layout.is_tensor:
            self._visit_hidden(place, trail, layout)

    def _visit_namespace(self, place: Place, trail: Trail, is_class: bool) -> None:
        value = trail.value
        file = objects.class_file(value) if is_class else objects.module_file(value)
        if not self._alone or not self._may_enter(file):
            self._reached_ids.discard(id(value))  # a later stage may enter it
            return
        namespace = objects.class_attributes(value) if is_class else value.__dict__
        for name, held in list(namespace.items()):
            if is_exactly(held, staticmethod, classmethod):
                held = held.__func__
            # Libraries have too many functions, and these seldom hold data.
            skipped = self._in_libraries and is_exactly(held, types.FunctionType, types.ModuleType, property)
            if type(name) is str and not skipped and (name[:2] != "__" or type(held) is objects.LruCache):
                self._offer(place, trail, "attribute", name, held)

    def _visit_attributes(self, place: Place, trail: Trail, layout: Layout) -> None:
        for name, held in objects.attributes(trail.value, layout):
            if type(name) is not str:
                continue
            if layout.is_module and name in _MODULE_STORES and issubclass(type(held), dict):
                members = list(dict.items(held))
                # The numbered layers of a Sequential or a ModuleList are alike, and what each holds adds up.
                wild = len(members) > _MAX_OTHER_RECORD_LENGTH and members[0][0].isdigit()
                for key, member in members:
                    if member is not None:
                        self._offer(place, trail, "attribute", key, member, wild)
            # The state of torch's own optimizers is bounded, though L-BFGS's fills slowly.
            elif not (name == "state" and type(trail.value).__module__.startswith("torch.optim")):
                self._offer(place, trail, "attribute", name, held)

    def _visit_items(self, place: Place, trail: Trail, layout: Layout) -> None:
        value = trail.value
        container = layout.container
        length = container.__len__(value)
        if container is dict and length and place.parent and trail.via == "hidden" and _is_globals(value):
            return
        if length > place.longest:
            place.longest = length
            place.trail = trail
            place.cap = objects.known_cap(value, layout)
        items_place = place.children.get("item")
        room = _ITEMS_PER_PLACE - (items_place.visited if items_place else 0)
        entries = objects.items(value, container, max(4, min(_ITEMS_PER_CONTAINER, room)))
        if layout.fields:
            for name, (_, held) in zip(layout.fields, entries, strict=False):
                self._offer(place, trail, "attribute", name, held)
            return
        wild = not _is_record(container, length, entries)
        for key, held in entries:
            self._offer(place, trail, "item", key, held, wild)
            if container is dict and id(type(key)) in _PLAIN_KEYS:
                place.other_bytes += sizes.of_leaf(key) * length // len(entries)
            elif container is dict:
                self._offer(place, trail, "hidden", None, key, wild=True)
        if wild and entries:
            place.children["item"].offered += length

    def _visit_hidden(self, place: Place, trail: Trail, layout: Layout) -> None:
        """Offers the references of an object that is written in C, which only the collector can list."""
        place.cap = objects.known_cap(trail.value, layout)
        referents = gc.get_referents(trail.value)
        for _, held in objects.items(referents, list, _ITEMS_PER_CONTAINER):
            if not self._layout(held).is_class and id(held) not in self._reached_ids:
                self._offer(place, trail, "hidden", None, held, wild=True)
        if len(referents) > _ITEMS_PER_CONTAINER and (hidden := place.children.get("hidden")):
            hidden.offered = hidden.visited * len(referents) // _ITEMS_PER_CONTAINER

    def _visit_tensor(self, place: Place, trail: Trail) -> None:
        tensor = trail.value
        if self.on_tensor:
            self.on_tensor(tensor, trail)
        if (node := node_of(tensor)) is not None:
            place.graph_tensors.append((node, trail))
            return
        is_parameter = id(tensor) in self._parameter_ids
        # Asking a view whether it is a leaf rebuilds its node if its base was written to, and that can raise.
        may_read = (self._alone or is_parameter) and (read_base(tensor) is None or not version_of(tensor))
        if may_read and tensor.is_leaf and (gradient := read_grad(tensor)) is not None:
            self._offer(place, trail, "attribute", "grad", gradient)
        place.tensors += 1
        place.other_bytes += _TENSOR_OBJECT_BYTES
        if (storage := storage_of(tensor)) is not None and self._count_once(place, storage._cdata):
            place.tensor_bytes[str(storage.device)] += storage.nbytes()
            place.shown_bytes += min(tensor.numel() * tensor.element_size(), storage.nbytes())
            place.last_payload = tensor

    def _visit_array(self, place: Place, trail: Trail) -> None:
        ndarray = sys.modules["numpy"].ndarray
        array = trail.value
        entries, length = objects.array_objects(array, ndarray, _ITEMS_PER_CONTAINER)
        for key, held in entries:
            self._offer(place, trail, "item", key, held, wild=True)
        if entries:
            place.children["item"].offered += length
            if length > place.longest:
                place.longest = length
                place.trail = trail
        # A view's memory belongs to the last array in its chain of bases.
        while issubclass(type(base := ndarray.base.__get__(array)), ndarray):
            array = base
        if base is not None:  # a tensor, bytes, or a mapped file, which counts for nothing
            self._offer(place, trail, "hidden", None, base, wild=True)
        elif self._count_once(place, id(array)):
            place.other_bytes += ndarray.nbytes.__get__(array)
            place.last_payload = array

    def _count_once(self, place: Place, memory: int) -> bool:
        """Notes a storage or an array as counted, and returns whether it was not before."""
        if memory in self.counted:
            place.repeats += 1
            return False
        self.counted.add(memory)
        return True


def _script_globals() -> list[dict[str, Any]]:
    """Returns the globals of the user's script, to which no frame leads once it has ended."""
    return [vars(sys.modules["__main__"])] if frames.script_file() else []


def _is_record(container: Any, length: int, entries: list[tuple[Any, Any]]) -> bool:
    """Returns whether a container is short and plainly keyed, so that each of its items gets a place of its own."""
    max_length = _MAX_OTHER_RECORD_LENGTH
    if container is tuple or all(type(key) is str for key, _ in entries):
        max_length = _MAX_RECORD_LENGTHS.get(container, max_length)
    return length <= max_length and all(id(type(key)) in _PLAIN_KEYS for key, _ in entries)


class _ComparisonLog:
    """Equals nothing, and notes each object with which it is compared."""

    def __init__(self) -> None:
        self.compared: list[object] = []

    def __eq__(self, other: object) -> bool:
        self.compared.append(other)
        return False

    __hash__ = object.__hash__


def _registered_callbacks() -> dict[str, list[object]]:
    """Returns the callbacks that Python keeps for later, and that no variable leads to, by what registered them."""
    # `atexit` has no way to list its functions, but compares each with one that is to be unregistered.
    log: Any = _ComparisonLog()
    with tolerating(Exception):  # a callable object with an equality of its own
        atexit.unregister(log)
    return {
        "atexit.register": log.compared,
        "weakref.finalize": list(getattr(weakref.finalize, "_registry", {}).values()),
        "signal.signal": signal_handlers(),
    }


def _is_globals(names: dict[Any, Any]) -> bool:
    first = next(iter(dict.keys(names)))
    return type(first) is str and first == "__name__"
