"""Walks autograd graphs. Results hold live nodes: a kept AccumulateGrad node would itself pin an old shape."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradwatch.read.private import find, missing, slot_data, slot_unpack_hook
from gradwatch.read.safe_free import SHARE, chance, fuse
from gradwatch.read.tensors import Node, is_exactly, is_tensor, node_of, read_node
from gradwatch.records import Shape
from gradwatch.support.interrupts import pass_on

ACCUMULATE_GRAD = find("_C._functions.AccumulateGrad")
_FUNCTIONS = find("_C._functions")
READS_SAVED = not missing("saved_tensors")
MOST_NODES = 24_000
_OUTPUTS_MARKED = 16
_OUTPUT_DEPTH = 3
_NODES_AT_END = 3
_has_attributes = type.__dict__["__dictoffset__"].__get__
_SAVED = "_raw_saved_"
_saved_names: dict[type, tuple[str, ...]] = {}


class Mark:
    """Shared by the marked nodes of one step, or of one validation batch."""

    step: int
    validation: bool
    # How many graphs it stands for.
    weight = 1
    # Once only some graphs are marked, its graph's number among those made since. Otherwise 0.
    serial = 0
    # A backward has run without retain_graph, so the saved tensors are gone.
    freed = False
    retired = False
    # A walk has met it on the way of a backward.
    used = False
    # It was put on a graph that a search came upon.
    found_late = False


@dataclass(frozen=True)
class Walk:
    """The nodes under some roots, nearest first."""

    nodes: list[Node]
    accumulators: list[Node]
    # Each operation that reads a leaf directly, with that leaf's AccumulateGrad.
    leaf_edges: list[tuple[Node, Node]]
    complete: bool

    def leaves(self) -> list[Tensor]:
        return [node.variable for node in self.accumulators]

    def marks(self, key: str) -> set[Mark]:
        found = {node.metadata.get(key) for node in self.nodes}
        found.discard(None)
        return found


def output_nodes(output: Any) -> list[Node]:
    """The nodes of what a forward returned: a tensor, or containers and records of them."""
    nodes = []
    pending = [(output, _OUTPUT_DEPTH)]
    for value, depth in pending:
        kind = type(value)
        parts: Iterable[Any] = ()
        try:
            if issubclass(kind, Tensor):
                if (node := read_node(value)) is not None:
                    nodes.append(node)
                    if chance() < SHARE:
                        fuse(node)
                continue
            if issubclass(kind, (tuple, list)):
                parts = (tuple if issubclass(kind, tuple) else list).__iter__(value)
            elif issubclass(kind, dict):
                parts = dict.values(value)
            elif _has_attributes(kind):  # a dataclass or a distribution
                parts = object.__getattribute__(value, "__dict__").values()
        except (AttributeError, RuntimeError) as error:  # a view that was modified in place raises only if it is used
            pass_on(error)
        if depth:
            pending += zip(itertools.islice(parts, _OUTPUTS_MARKED), itertools.repeat(depth - 1))
    return nodes


def root_nodes(roots: Iterable[Any]) -> list[Node]:
    """A root is a tensor or a GradientEdge. AccumulateGrad is shared between steps, and never counts as one."""
    nodes = []
    for root in roots:
        node = read_node(root) if issubclass(type(root), Tensor) else getattr(root, "node", None)
        if node is not None and type(node) is not ACCUMULATE_GRAD:
            nodes.append(node)
            if chance() < SHARE:
                fuse(node)
    return nodes


def walk(
    roots: Iterable[Node], most: int = MOST_NODES, deadline: float | None = None, without: Container[Node] = ()
) -> Walk:
    """Stops past `most` nodes, or at a deadline on `time.thread_time()`. It does not enter the nodes of `without`."""
    nodes = list(dict.fromkeys(roots))
    seen = set(nodes)
    accumulators: list[Node] = []
    leaf_edges: list[tuple[Node, Node]] = []
    for index, node in enumerate(nodes):
        if index >= most or (deadline and not index & 1023 and index and time.thread_time() > deadline):
            return Walk(nodes[:index], accumulators, leaf_edges, complete=False)
        for child, _ in node.next_functions:
            if child is None:
                continue
            is_leaf = type(child) is ACCUMULATE_GRAD
            if is_leaf:
                leaf_edges.append((node, child))
            if child not in seen and child not in without:
                seen.add(child)
                nodes.append(child)
                if is_leaf:
                    accumulators.append(child)
                elif chance() < SHARE:
                    fuse(child)
    return Walk(nodes, accumulators, leaf_edges, complete=True)


def is_node(value: object) -> bool:
    """Says whether this is one of torch's own nodes, and runs none of the user's code."""
    kind = type(value)
    return type(kind) is type and getattr(_FUNCTIONS, kind.__name__, None) is kind


def leaf_of(node: Node) -> Tensor | None:
    return node.variable if type(node) is ACCUMULATE_GRAD else None


def is_custom(node: Node) -> bool:
    """Says whether the node is that of an `autograd.Function`."""
    return issubclass(type(node), BackwardCFunction)


def saved_slots(node: Node) -> Iterator[tuple[str, Any]]:
    """A node's SavedTensor handles by name. Reading these, unlike `_saved_*`, never recomputes a checkpoint."""
    kind = type(node)
    names = _saved_names.get(kind)
    if names is None:
        if issubclass(kind, BackwardCFunction):  # not cached: torch.compile makes such classes without end
            names = (_SAVED + "tensors",)
        else:
            names = _saved_names[kind] = tuple(name for name in dir(kind) if name.startswith(_SAVED))
    for name in names:
        try:
            slots = getattr(node, name)
        except RuntimeError as error:  # a freed list of tensors
            pass_on(error)
            continue
        for slot in slots if type(slots) is tuple else (slots,):
            if slot is not None:
                yield name.removeprefix(_SAVED), slot


def divisor_of_loss(roots: list[Node]) -> float:
    """Returns the largest plain number that a loss is divided by at its very end, or 1. Call it before the backward."""
    divisors = [1.0]
    for node in walk(roots, _NODES_AT_END).nodes:
        if node.name() in ("DivBackward0", "MulBackward0"):
            number = dict(saved_slots(node)).get("other") if READS_SAVED else None
            value = None if number is None else slot_data(number)
            is_number = type(value) is Tensor and value.is_cpu and not value.dim() and not value.is_complex()
            if value is not None and is_number and (factor := float(value.tolist())) > 0:
                divisors.append(factor if node.name() == "DivBackward0" else 1 / factor)
    return max(divisors)


def savers(nodes: Iterable[Node]) -> list[Node]:
    """Without those of a kind that is known to save nothing."""
    return [node for node in nodes if _saved_names.get(type(node), True)] if READS_SAVED else []


def saved_tensors(nodes: Iterable[Node]) -> Iterator[Tensor]:
    for node in savers(nodes):
        for _, slot in saved_slots(node):
            if is_tensor(data := slot_data(slot)):
                yield data


def estimate_saved_bytes(nodes: Iterable[Node]) -> int:
    """Where saved tensors cannot be read: an operation that saves any is taken to save as much as it makes."""
    savers = (node for node in nodes if any(saved_slots(node)))
    return sum(
        math.prod(shape) * node._input_metadata[0].dtype.itemsize for node in savers if (shape := output_shape(node))
    )


def unpack_errors(nodes: Iterable[Node]) -> Iterator[tuple[Node, Tensor | None, str]]:
    """Each saved tensor that a backward would refuse, with torch's reason. The tensor is None once it is freed."""
    for node in nodes if READS_SAVED else ():
        custom = is_custom(node)
        slots = dict(saved_slots(node))
        # Unpacking would run the user's code.
        if any(slot_unpack_hook(slot) is not None for slot in slots.values()):
            continue
        for name in ("tensors",) if custom else (name.removeprefix(_SAVED) for name in _saved_names[type(node)]):
            try:
                getattr(node, "saved_tensors" if custom else f"_saved_{name}")
            except RuntimeError as error:
                pass_on(error)
                yield node, slot_data(slots[name]) if name in slots else None, str(error)


def context_tensors(node: Node) -> Iterator[tuple[str, Tensor]]:
    """The tensors that a custom Function keeps as attributes of its ctx, which is the node itself."""
    if is_custom(node):
        for name, value in node.__dict__.items():
            parts = value.values() if type(value) is dict else value if is_exactly(value, tuple, list) else (value,)
            yield from ((name, part) for part in parts if is_tensor(part))


def self_references(nodes: Iterable[Node]) -> Iterator[tuple[type, str]]:
    """Custom Functions whose ctx holds their own output, each with the attribute that does."""
    for node in nodes:
        for name, tensor in context_tensors(node):
            if node_of(tensor) is node:
                yield type(node)._forward_cls, name  # type: ignore[union-attr]


def output_shape(node: Node) -> Shape | None:
    """The shape that autograd expects of the gradient for a node's first output."""
    try:
        return tuple(node._input_metadata[0].shape)
    except (AttributeError, IndexError, RuntimeError) as error:
        pass_on(error)
        return None
