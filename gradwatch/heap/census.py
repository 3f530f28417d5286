"""Finds every tensor that the process's variables lead to, under the name of the variable that holds it.

Unlike the search for a leak, it counts exactly. It samples a large container only to see whether that has tensors.
"""

from __future__ import annotations

import gc
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain, compress, starmap
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradwatch.heap.places import Trail
from gradwatch.heap.spelling import PathFormatter
from gradwatch.read import frames, objects
from gradwatch.read.frame_locals import variables
from gradwatch.read.host_copies import HostCopy
from gradwatch.read.objects import Layout, Via
from gradwatch.read.tensors import read_base, read_grad, read_is_leaf, version_of

# The ids of the types that hold no tensor.
_LEAVES = frozenset(
    map(id, (type(None), bool, int, float, complex, str, bytes, types.CodeType, types.BuiltinFunctionType))
)
_ITEMS_SAMPLED = 256
_MOST_ITEMS = 2_000_000
# A dict with up to so many keys that are written in the source has a holder for each.
_MOST_KEYS_NAMED = 12
_DEEPEST_NAME = 6
_SECONDS_FOR_KNOWN_OBJECTS = 0.1


class Role(IntEnum):
    """A storage that several holders lead to is counted for the first of these."""

    PARAMETERS = 0
    GRADIENTS = 1
    BUFFERS = 2
    STATE = 3
    VARIABLE = 4


@dataclass(eq=False)
class Holding:
    """The tensors under one name. It refers to live objects, so it must not outlast its census."""

    trail: Trail
    role: Role = Role.VARIABLE
    # It was found once the user's own variables had all been followed.
    is_in_a_library: bool = False
    has_tensors: bool = False
    # Those that have not been entered in the accounts yet.
    tensors: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class _Backlog:
    """A large container, of which only a sample has been looked at."""

    visit: _Visit
    container: Any
    is_opened: bool = False


class _Visit(NamedTuple):
    trail: Trail
    # Whose the tensors here are, once the name can grow no longer; otherwise None.
    holding: Holding | None
    # The outermost module on the way here.
    module: Trail | None
    backlog: _Backlog | None
    depth: int


class Census:
    """`is_alone` is False while other threads train. Their gradients must not be read, so globals are left out."""

    def __init__(
        self, stack: Sequence[types.FrameType], models: Sequence[nn.Module], layer_ids: Collection[int], is_alone: bool
    ) -> None:
        self.holdings: dict[tuple[int, Role], Holding] = {}
        self.is_through_user_code = False
        self._stack = stack
        self._formatter = PathFormatter(stack, models)
        self._models = models
        self._layer_ids = layer_ids
        self._is_alone = is_alone
        self._is_in_libraries_frames = False
        self._enters_libraries = False
        self._reached: set[int] = set()
        self._layouts: dict[int, Layout] = {}
        self._queue: deque[_Visit] = deque()
        self._backlogs: deque[_Backlog] = deque()

    def through_user_code(self, optimizers: Iterable[object], deadline: float) -> None:
        """Goes from the frames and the user's modules, and then from the models and these optimizers."""
        for origin in ("user", "library"):
            self._is_in_libraries_frames = origin == "library"
            # Outermost first: the caller's name for an object outlasts the callee's.
            for frame in reversed(self._stack):
                is_readable = self._is_alone or frame.f_code.co_name != "<module>"
                if is_readable and frames.origin(frame.f_code.co_filename) == origin:
                    self._add_namespace(variables(frame))
                    if origin == "user" and self._is_alone:
                        self._add_namespace(frame.f_globals)
            if origin == "user":
                self._add_modules(lambda file: frames.origin(file) == "user")
            else:
                # A notebook or a prompt keeps the last error's frames, and with them their variables.
                self._add_root("sys.last_traceback", getattr(sys, "last_traceback", None))
            self._drain(deadline)
        self.is_through_user_code = not self._queue
        # These are named even where time has run out.
        waiting = self._queue
        self._queue = deque()
        for known in (*self._models, *optimizers):
            self._add_root(objects.class_name(type(known)), known)
        self._drain(time.thread_time() + _SECONDS_FOR_KNOWN_OBJECTS)
        self._queue += waiting

    def through_the_rest(self, deadline: float) -> bool:
        """Goes on through other threads, the large containers whose samples had no tensor, and libraries."""
        for frame in chain.from_iterable(map(frames.stack, frames.of_other_threads())):
            if frames.origin(frame.f_code.co_filename) != "plumbing":
                self._add_namespace(variables(frame))
        self._drain(deadline)
        while self._backlogs and time.thread_time() < deadline:
            self._open(self._backlogs.popleft())
            self._drain(deadline)
        self._enters_libraries = True
        self._add_modules(lambda file: frames.origin(file) == "library")
        return self._drain(deadline) and not self._backlogs

    def unfinished(self) -> Holding | None:
        """Returns the container that was being read when time ran out, if tensors had been found in it."""
        holding = self._queue[0].holding if self._queue else None
        return holding if holding and holding.has_tensors else None

    def name_of(self, holding: Holding) -> str:
        path = self._formatter.path(holding.trail)
        return path if holding.role is Role.VARIABLE else f"{path} ({holding.role.name.lower()})"

    def release(self) -> None:
        """Lets go of the user's objects, without waiting for a collection."""
        self.holdings = {}
        self._queue.clear()
        self._backlogs.clear()

    def _add_modules(self, wanted: Callable[[str], bool]) -> None:
        for name, module in list(sys.modules.items()) if self._is_alone else ():
            if (file := objects.module_file(module)) and wanted(file):
                if name == "__main__":
                    self._add_namespace(module.__dict__)
                else:
                    self._add_root(name, module)

    def _add_namespace(self, names: dict[str, Any]) -> None:
        if "__builtins__" in names:  # a module's globals
            if id(names) in self._reached:
                return
            self._reached.add(id(names))
        for name, value in objects.variables_in(names):
            self._add_root(name, value)

    def _add_root(self, name: str, value: object) -> None:
        # A layer is known by its place in the model, not by a loop variable that was left on it.
        if id(type(value)) not in _LEAVES and id(value) not in self._layer_ids:
            self._queue.append(_Visit(Trail(None, "root", name, value), None, None, None, 0))

    def _drain(self, deadline: float) -> bool:
        queue = self._queue
        visits = 0
        while queue:
            visits += 1
            if not visits % 64 and time.thread_time() > deadline:
                return False
            self._visit(queue.popleft())
        return True

    def _visit(self, visit: _Visit) -> None:
        value = visit.trail.value
        layout = self._layouts.get(id(type(value)))
        if layout is None:
            layout = self._layouts[id(type(value))] = objects.layout_of(type(value))
        if layout.is_tensor:
            self._visit_tensor(visit, layout)
        elif id(value) in self._reached or layout.is_ours:
            return
        elif layout.is_class or type(value) is types.ModuleType:
            self._visit_namespace(visit, layout.is_class)
        else:
            self._reached.add(id(value))
            self._visit_object(visit, layout)

    def _visit_tensor(self, visit: _Visit, layout: Layout) -> None:
        """Notes a tensor each time that it is met, so that a list can have the item that a loop variable is on."""
        tensor = visit.trail.value
        holding = visit.holding or self._holding(visit.trail)
        holding.tensors.append(tensor)
        holding.has_tensors = True
        if visit.backlog and not visit.backlog.is_opened:
            self._open(visit.backlog)
        # Asking a view whether it is a leaf rebuilds its node if its base was written to, and that can raise.
        may_read = self._is_alone and (read_base(tensor) is None or not version_of(tensor))
        if may_read and read_is_leaf(tensor) and (gradient := read_grad(tensor)) is not None:
            owner = self._holding(holding.trail, Role.GRADIENTS) if holding.role is Role.PARAMETERS else holding
            owner.tensors.append(gradient)
        if id(tensor) not in self._reached:
            self._reached.add(id(tensor))
            # A subclass such as DTensor keeps its memory in an attribute.
            for name, held in objects.attributes(tensor, layout):
                self._offer(visit, "attribute", name, held, holding)

    def _visit_namespace(self, visit: _Visit, is_class: bool) -> None:
        value = visit.trail.value
        file = objects.class_file(value) if is_class else objects.module_file(value)
        origin = frames.origin(file) if file else "plumbing"
        if self._is_alone and (origin == "user" or (origin == "library" and self._enters_libraries)):
            self._reached.add(id(value))
            for name, held in objects.variables_in(objects.class_attributes(value) if is_class else value.__dict__):
                is_skipped = origin == "library" and type(held) in (types.FunctionType, types.ModuleType, property)
                if not is_skipped:
                    self._offer(visit, "attribute", name, held)

    def _visit_object(self, visit: _Visit, layout: Layout) -> None:
        value = visit.trail.value
        if (edges := objects.special_edges(value)) is not None:
            for edge in edges:
                self._offer(visit, *edge)
            return
        if layout.is_module and visit.module is None:
            visit = visit._replace(module=visit.trail)
        for name, held in objects.attributes(value, layout):
            if layout.is_module and name in ("_parameters", "_buffers", "_modules") and issubclass(type(held), dict):
                self._visit_members(visit, name, held)
            elif layout.is_optimizer and name in ("state", "param_groups"):
                self._offer(visit, "attribute", name, held, self._holding(self._named(visit), Role.STATE))
            elif type(name) is str:
                self._offer(visit, "attribute", name, held)
        if layout.container:
            self._visit_items(visit, layout)
        elif layout.is_array:
            self._visit_array(visit)
        elif layout.opaque:
            holding = visit.holding or self._holding(visit.trail)
            for held in gc.get_referents(value):
                if not (type(held) is dict and "__builtins__" in held):
                    self._offer(visit, "hidden", None, held, holding)

    def _visit_members(self, visit: _Visit, store: str, members: dict[str, Any]) -> None:
        assert visit.module
        owner = visit.holding.trail if visit.holding else visit.module
        role = {"_parameters": Role.PARAMETERS, "_buffers": Role.BUFFERS}.get(store)
        for key, member in list(dict.items(members)):
            self._offer(visit, "attribute", key, member, None if role is None else self._holding(owner, role))

    def _visit_items(self, visit: _Visit, layout: Layout) -> None:
        value, container = visit.trail.value, layout.container
        length = container.__len__(value)
        if not length:
            return
        entries = objects.items(value, container, _ITEMS_SAMPLED)
        is_record = container is dict and visit.holding is None and length <= _MOST_KEYS_NAMED
        if len(entries) < length:
            backlog = _Backlog(visit, container)
            self._backlogs.append(backlog)
            visit = visit._replace(backlog=backlog)
        for key, held in entries:
            if id(type(held)) in _LEAVES and id(type(key)) in _LEAVES:
                continue
            if is_record and type(key) is str and self._is_named_key(key, held):
                self._offer(visit, "item", key, held)
            else:
                self._offer_item(visit, key, held)

    def _is_named_key(self, key: str, held: object) -> bool:
        return not (id(type(held)) in _LEAVES or self._enters_libraries) and self._formatter.is_public(key)

    def _offer_item(self, visit: _Visit, key: object, held: object) -> None:
        holding = visit.holding or self._holding(visit.trail)
        self._offer(visit, "item", None, held, holding)
        if key is not ...:
            self._offer(visit, "hidden", None, key, holding)

    def _visit_array(self, visit: _Visit) -> None:
        """An array may be a view of a tensor, or hold objects."""
        ndarray = sys.modules["numpy"].ndarray
        array = visit.trail.value
        for key, held in [(None, ndarray.base.__get__(array)), *objects.array_objects(array, ndarray, _MOST_ITEMS)[0]]:
            self._offer_item(visit, key, held)

    def _open(self, backlog: _Backlog) -> None:
        if backlog.is_opened:
            return
        backlog.is_opened = True
        visit = backlog.visit
        for key, held in objects.items(visit.trail.value, backlog.container, _MOST_ITEMS):
            self._offer_item(visit, key, held)
        if visit.backlog:
            self._open(visit.backlog)

    def _offer(self, visit: _Visit, via: Via, key: object, value: object, holding: Holding | None = None) -> None:
        if id(type(value)) in _LEAVES:
            return
        holding = holding or visit.holding
        if holding is None and visit.depth >= _DEEPEST_NAME:
            holding = self._holding(visit.trail)
        # Past its holder, the way to an object is of no interest.
        trail = Trail(None if holding else visit.trail, via, key, value)
        # A row's tensors go ahead of the next row, so that a long table is not all in vain when time runs out.
        is_in_a_row = visit.holding is not None and type(value) is Tensor
        enqueue = self._queue.appendleft if is_in_a_row else self._queue.append
        enqueue(_Visit(trail, holding, visit.module, visit.backlog, visit.depth + 1))

    def _named(self, visit: _Visit) -> Trail:
        return visit.holding.trail if visit.holding else visit.trail

    def _holding(self, trail: Trail, role: Role = Role.VARIABLE) -> Holding:
        """The holding keeps its trail alive, so the id stays that trail's."""
        holding = self.holdings.get((id(trail), role))
        if holding is None:
            holding = self.holdings[id(trail), role] = Holding(trail, role, self._is_in_libraries_frames)
        return holding


def live_tensors() -> list[Tensor]:
    """Returns all tensors that the collector knows of, but for the few values that gradwatch has copied."""
    found = _live_instances([Tensor, HostCopy])
    own = {id(value) for copy in found if type(copy) is HostCopy for value in vars(copy).values()}
    return [tensor for tensor in found if type(tensor) is not HostCopy and id(tensor) not in own]


def _live_instances(classes: list[type]) -> list[Any]:
    """Returns the instances of these classes and of their subclasses.

    No Python runs from the listing of all objects to its end, so no other thread can. That list has tuples that other
    threads are still building, and they would fail if it were held.
    """
    # The list grows as it is read, until it has every subclass.
    for known in classes:
        classes += type.__subclasses__(known)
    class_ids = set(map(id, classes))
    everything: list[Any] = []
    fill = map(everything.extend, starmap(gc.get_objects, [()]))
    pick = compress(everything, map(class_ids.__contains__, map(id, map(type, everything))))
    # The list has itself in it, so it would keep every object alive until a collection.
    empty = map(list.clear, [everything])
    return list(chain(filter(None, fill), pick, filter(None, empty)))
