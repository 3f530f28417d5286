"""Finds graphs that hold themselves. Such a cycle passes through C++, so the collector cannot free it."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from types import CellType, FunctionType
from typing import Literal

from torch import Tensor

from gradwatch.heap import referrers
from gradwatch.patches.threads import alone
from gradwatch.read import frames, graph, source
from gradwatch.read.private import slot_data, slot_unpack_hook
from gradwatch.read.source import Statement
from gradwatch.read.tensors import Node, is_tensor, node_of, read_base, shape_of
from gradwatch.records import Shape, Site

# So many of the newest tensors are examined, and as many of the others.
_MAX_TENSORS_EXAMINED = 64
_MAX_NODES_PER_TENSOR = 1000
# Each step leaves the same cycle behind. A single one is no leak.
_FEWEST_ALIKE = 3

Form = Literal["context", "written", "packed", "hook"]


@dataclass(frozen=True)
class Cycle:
    form: Form
    # What holds the tensor: a custom Function, the node that saved it, or a hook.
    holder: str
    # The name of the tensor there, if it is known.
    variable: str | None
    site: Site | None
    shape: Shape | None = None


def in_context(nodes: Iterable[Node]) -> Cycle | None:
    """Returns a custom Function among the nodes whose ctx holds its own output."""
    for function, attribute in graph.self_references(nodes):
        return _context_cycle(function, attribute)
    return None


def _context_cycle(function: type, attribute: str) -> Cycle:
    store = source.best_line(source.user_files((), [function]), lambda line: line.writes_to(attribute))
    return Cycle("context", function.__name__, attribute, store.site() if store else None)


def on_heap(key: str, files: Sequence[str], with_hooks: bool) -> Cycle | None:
    """Returns a cycle that keeps old graphs with marks under `key`. It scans the whole heap, so it is a last resort.

    No variable leads to such a tensor, but its Python object lives for as long as torch holds it. The collector
    frees some cycles through hooks, so ask for those only once it has had its chance.
    """
    if not alone() or not referrers.can_scan():
        return None
    old = []
    savers = []
    for tensor in _sample_of_tensors_with_graphs():
        walk = graph.walk([node_of(tensor)], _MAX_NODES_PER_TENSOR)
        if any(mark.retired for mark in walk.marks(key)):
            old.append(tensor)
            if saver := _saver_of(tensor, walk):
                savers.append((tensor, *saver))
    if len(savers) >= _FEWEST_ALIKE:
        return _saved_cycle(*savers[0], files)
    return in_context(map(node_of, old)) or (_hook_cycle(old) if with_hooks else None)


def _sample_of_tensors_with_graphs() -> list[Tensor]:
    """Returns the newest, and an even spread of the rest. Either many old ones or many new ones may be no leak."""
    found = filter(is_tensor, gc.get_referrers(Tensor))
    dated = [(node._sequence_nr(), tensor) for tensor in found if (node := node_of(tensor)) is not None]
    tensors = [tensor for _, tensor in sorted(dated, key=itemgetter(0), reverse=True)]
    newest, rest = tensors[:_MAX_TENSORS_EXAMINED], tensors[_MAX_TENSORS_EXAMINED:]
    return newest + rest[:: len(rest) // _MAX_TENSORS_EXAMINED + 1]


def _saver_of(tensor: Tensor, walk: graph.Walk) -> tuple[Node, object] | None:
    """Returns the node of the tensor's own graph that has saved it or a view of it, and the slot's unpack hook."""
    for node in graph.savers(walk.nodes):
        for _, slot in graph.saved_slots(node):
            saved = slot_data(slot)
            if is_tensor(saved) and (saved is tensor or read_base(saved) is tensor):
                return node, slot_unpack_hook(slot)
    return None


def _saved_cycle(tensor: Tensor, saver: Node, unpack_hook: object, files: Sequence[str]) -> Cycle:
    shape = shape_of(tensor)
    if unpack_hook is not None:
        hooks = source.best_line(files, lambda line: line.ends_in("saved_tensors_hooks"))
        return Cycle("packed", saver.name(), None, hooks.site() if hooks else None, shape)
    operation = saver.name().partition("Backward")[0].lower()

    def names_operation(line: Statement) -> bool:
        return any(operation.startswith(word.rstrip("_")) for word in line.uses if len(word) > 2)

    write = source.best_line(files, _writes_what_it_reads, prefer=[names_operation, source.outside_init])
    if write is None:
        return Cycle("written", saver.name(), None, None, shape)
    return Cycle("written", saver.name(), ".".join(write.target), write.site(), shape)


def _writes_what_it_reads(line: Statement) -> bool:
    return line.in_place and bool(line.target) and line.target[-1] in line.uses


def _hook_cycle(tensors: list[Tensor]) -> Cycle | None:
    """Returns a function of which each step has left a copy whose closure holds one of the tensors."""
    cells = [cell for cell in gc.get_referrers(*tensors) if type(cell) is CellType] if tensors else []
    if len(cells) < _FEWEST_ALIKE:
        return None
    closures = [closure for closure in gc.get_referrers(*cells) if type(closure) is tuple]
    functions = [function for function in gc.get_referrers(*closures) if type(function) is FunctionType]
    cell_ids = set(map(id, cells))
    for function in functions:
        code = function.__code__
        is_repeated = sum(other.__code__ is code for other in functions) >= _FEWEST_ALIKE
        if is_repeated and _is_hook(function):
            cells_by_name = zip(code.co_freevars, function.__closure__ or (), strict=True)
            variable = next((name for name, cell in cells_by_name if id(cell) in cell_ids), None)
            site = frames.site(code.co_filename, code.co_firstlineno, code.co_name)
            return Cycle("hook", code.co_name, variable, site)
    return None


def _is_hook(function: FunctionType) -> bool:
    """Says whether the function is written in a function of the user's that registers hooks."""
    code = function.__code__
    calls = [line for line in source.statements([code.co_filename], ["hook"]) if line.effect == "calls"]
    registrations = [line for line in calls if line.ends_in("register_hook", "register_prehook")]
    is_registered = any(code.co_name in line.uses or line.line == code.co_firstlineno for line in registrations)
    return is_registered and frames.origin(code.co_filename) != "plumbing"
