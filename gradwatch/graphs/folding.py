"""Folds a graph into a few boxes: one for each module, in the latest step and in the earlier ones.

No record is kept of which module made a node. A node that reads a parameter is its module's. One that reads none goes
with its newest input, so an activation is counted with the layer before it, and `total += loss` with that loss's step.
What leads to no further layer, such as the loss, is outside the layers.
"""

from __future__ import annotations

import re
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product, takewhile
from typing import NamedTuple

from gradwatch.model.models import Models
from gradwatch.pictures import Box, Graph, Leaf, Tie
from gradwatch.read import gc_pause, graph, node_ages, saved_tensors, shapes
from gradwatch.read.graph import Mark, Walk
from gradwatch.read.tensors import Node, Tally, shape_of, storage_keys
from gradwatch.support.wording import printable

_OUTSIDE = "outside the layers"
_FORMS_OF_A_WEIGHT = "TBackward0", "ToCopyBackward0"
_MOST_MODULES = 5
# The numbers of "blocks.7", and then also those of "layer2".
_NUMBERS_IN_NAMES = r"(?<![^.])\d+(?![^.])", r"\d+(?![^.])"
_MOST_OPERATIONS = 3
_MOST_TIES = 2
_MOST_LEAVES = 6
# So many operations on a carried tensor are taken for the layer that it then goes into.
_MOST_LATE_NODES = 4
# Ties are looked for in so many of the latest steps.
_STEPS_SEARCHED_FOR_TIES = 2
# The walk for a finding's picture, and for one that the user has asked for: its nodes and its CPU time.
FOR_A_FINDING = 5000, 0.02
ON_REQUEST = 1_000_000, 2.0


class _Place(NamedTuple):
    step: int
    # None outside the layers.
    module: str | None


@dataclass
class _Fold:
    operations: Counter[str] = field(default_factory=Counter)
    saved_bytes: int = 0
    is_held: bool = False


class Folder:
    def __init__(self, models: Models, mark_key: str) -> None:
        self._models = models
        self._mark_key = mark_key

    def fold(
        self, holder: str, roots: Sequence[Node], starts: Sequence[int], limits: tuple[int, float] = FOR_A_FINDING
    ) -> Graph:
        """`starts` are this thread's counts of nodes at the start of its recent steps."""
        most_nodes, seconds = limits
        with gc_pause.paused():
            walk = graph.walk(roots, most_nodes, time.thread_time() + seconds)
            dates = node_ages.dates(walk) or dict.fromkeys(node_ages.operations(walk), 0)
            marks = {node: mark for node in dates if (mark := node.metadata.get(self._mark_key))}
            boundaries = _step_boundaries(dates, marks, list(starts))
            names = {id(tensor): name for name, tensor in self._models.parameters().items()}
            oldest_first = sorted(dates, key=dates.__getitem__)
            places = _places(oldest_first, dates, boundaries, _modules_of(self._readers(walk, names), oldest_first))
            short_names = _shortened(Counter(place.module for place in places.values() if place.module is not None))
            box_of = {
                node: _OUTSIDE if place.module is None else short_names[place.module] for node, place in places.items()
            }
            by_step = defaultdict[int, list[Node]](list)
            for node, place in places.items():
                by_step[place.step].append(node)
            steps = [by_step[step] for step in sorted(by_step)]
            boxes = self._boxes(steps, box_of, set(roots))
            return Graph(
                printable(holder),
                len(walk.nodes),
                len(steps),
                sum(box.saved_bytes or 0 for box in boxes) if graph.READS_SAVED else None,
                boxes,
                _ties(steps, box_of),
                _leaves(walk, names),
                is_cut_short=not walk.complete,
            )

    def _readers(self, walk: Walk, names: Mapping[int, str]) -> Iterator[tuple[Node, str]]:
        """Yields each node that reads a parameter, with its name. A frozen one shows only in what the node saved."""
        yield from ((node, names[id(leaf.variable)]) for node, leaf in walk.leaf_edges if id(leaf.variable) in names)
        parameters = self._models.parameters().items()
        frozen = {
            key: name for name, tensor in parameters if not tensor.requires_grad for key in storage_keys([tensor])
        }
        for node in graph.savers(walk.nodes) if frozen else ():
            yield from ((node, frozen[key]) for key in storage_keys(saved_tensors.kept_by(node)) if key in frozen)

    def _boxes(self, steps: Sequence[list[Node]], box_of: Mapping[Node, str], roots: set[Node]) -> tuple[Box, ...]:
        models = self._models
        tally = Tally(storage_keys([*models.parameters().values(), *models.buffers().values()]))
        folds = defaultdict[tuple[str, bool], _Fold](_Fold)
        for nodes in reversed(steps):
            for node in reversed(nodes):
                fold = folds[box_of[node], nodes is not steps[-1]]
                fold.operations[type(node).__name__] += 1
                fold.is_held |= node in roots
            for node in graph.savers(nodes):
                before = tally.bytes.total()
                for tensor in saved_tensors.kept_by(node):
                    tally.add(tensor)
                folds[box_of[node], nodes is not steps[-1]].saved_bytes += tally.bytes.total() - before
        return tuple(
            Box(
                printable(name),
                is_earlier,
                fold.operations.total(),
                fold.saved_bytes if graph.READS_SAVED else None,
                _commonest(fold.operations),
                fold.is_held,
            )
            for (name, is_earlier), fold in folds.items()
        )


def _step_boundaries(dates: Mapping[Node, int], marks: Mapping[Node, Mark], starts: list[int]) -> list[int]:
    """Returns the dates at which steps began. Only recent starts are known, so marks stand in for the rest."""
    anchors: dict[object, tuple[int, Mark]] = {}
    for node in sorted(marks, key=dates.__getitem__):
        mark = marks[node]
        anchors.setdefault(mark if mark.validation else mark.step, (dates[node], mark))
    if not anchors:
        return starts
    ordered = list(anchors.values())
    # A mark is on the model's output, which is about as far into each step as into the first.
    lead = ordered[0][0] - min(dates.values())
    recent = [
        date - starts[bisect_right(starts, date) - 1]
        for date, mark in ordered
        if date >= starts[0] and not mark.validation
    ]
    old = [(date, mark) for date, mark in ordered if date < starts[0] or mark.validation]
    lead = recent[0] if recent else lead
    boundaries = [date - lead for date, _ in old]
    # Of very many graphs only some are marked, and the steps between two marks are taken to be alike.
    known = [(date - lead, mark) for date, mark in ordered if not mark.validation]
    for (start, first), (end, second) in pairwise(known):
        steps = second.step - first.step
        if second.weight > 1 and start < starts[0]:
            between = (start + (end - start) * index // steps for index in range(1, steps))
            boundaries += [date for date in between if date < starts[0]]
    if len(known) > 1 and known[-1][1].weight > 1 and known[-1][0] < starts[0]:
        (start, first), (end, last) = known[0], known[-1]
        boundaries += range(end, starts[0], max(round((end - start) / (last.step - first.step)), 1))
    sampled_batches = [(date - lead, mark) for date, mark in ordered if mark.validation and mark.serial]
    return sorted({*starts, *boundaries, *_between_batches(sampled_batches, max(dates.values()))})


def _between_batches(anchors: Sequence[tuple[int, Mark]], newest_date: int) -> Iterator[int]:
    """Yields the dates at which the unmarked batches of each validation began, if they are all alike."""
    for (start, first), (end, second) in pairwise(anchors):
        if first.step == second.step and second.serial > first.serial:
            nodes_per_batch = max((end - start) // (second.serial - first.serial), 1)
            yield from range(start, newest_date + 1 if second is anchors[-1][1] else end, nodes_per_batch)


def _modules_of(readers: Iterable[tuple[Node, str]], oldest_first: Sequence[Node]) -> dict[Node, str]:
    """Returns the module of each node that reads a parameter, as it is or transposed or cast.

    A node that reads those of several, as compiled code does, belongs to the module that has them all.
    """
    paths = defaultdict[Node, list[list[str]]](list)
    for node, parameter in readers:
        paths[node].append(parameter.split(".")[:-1])
    modules = {node: _common_parent(own) for node, own in paths.items()}
    for node in oldest_first:
        for child, _ in node.next_functions:
            if child in modules and type(child).__name__ in _FORMS_OF_A_WEIGHT:
                modules.setdefault(node, modules[child])
    return modules


def _common_parent(paths: Sequence[Sequence[str]]) -> str:
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return ".".join(names[0] for names in shared)


def _leading_to_a_layer(oldest_first: Sequence[Node], modules: Mapping[Node, str]) -> set[Node]:
    leading: set[Node] = set()
    for node in reversed(oldest_first):
        if node in modules or node in leading:
            leading.update(child for child, _ in node.next_functions if child is not None)
    return leading


def _places(
    oldest_first: Sequence[Node], dates: Mapping[Node, int], boundaries: Sequence[int], modules: Mapping[Node, str]
) -> dict[Node, _Place]:
    """Returns each node's step and module, oldest node first."""
    places: dict[Node, _Place] = {}
    leading = _leading_to_a_layer(oldest_first, modules)
    # A module, and a kind of node by which it hands a state on. The latest step's state has not reached a layer yet.
    states: set[tuple[str | None, type]] = set()
    # The nodes that were made in a later step than their inputs, as is the first look at a carried state.
    late: dict[Node, list[Node]] = {}
    for node in oldest_first:
        step = bisect_right(boundaries, dates[node])
        inputs = [child for child, _ in node.next_functions if child in places]
        newest = max(inputs, key=lambda child: (places[child].step, dates[child]), default=None)
        place = _Place(step, modules.get(node))
        if node not in modules and newest is not None:
            source = places[newest]
            is_inside = node in leading or (source.module, type(node)) in states
            place = _Place(source.step, source.module if is_inside else None)
            if source.step < step:
                chain = [node, *(earlier for child in inputs for earlier in late.get(child, ()))]
                late[node] = chain[:_MOST_LATE_NODES]
        if node in leading or node in modules:
            states.update((places[child].module, type(child)) for child in inputs if places[child].step < step)
        if place.module is not None and place.step == step:
            # What leads from an earlier step into a layer is that layer's.
            for earlier in (earlier for child in inputs for earlier in late.pop(child, ())):
                places[earlier] = place
        places[node] = place
    return places


def _shortened(nodes_by_module: Counter[str]) -> dict[str, str]:
    """Returns a name for each module's box. Where there are many, like modules and then whole parts share one."""
    short = {name: name for name in nodes_by_module}
    deepest = max((name.count(".") + 1 for name in short), default=0)
    for depth, pattern in product(range(deepest, 0, -1), _NUMBERS_IN_NAMES):
        if len(set(short.values())) <= _MOST_MODULES:
            break
        short = _alike_together({name: ".".join(name.split(".")[:depth]) for name in short}, pattern)
    nodes_by_box = Counter[str]()
    for name, box in short.items():
        nodes_by_box[box] += nodes_by_module[name]
    if len(nodes_by_box) > _MOST_MODULES:
        largest = dict(nodes_by_box.most_common(_MOST_MODULES - 1))
        others = f"{len(nodes_by_box) - len(largest):,} other parts"
        short = {name: box if box in largest else others for name, box in short.items()}
    titles = {"": "the model", "*": "the numbered layers"}
    return {
        name: titles.get(folded, f"layer {folded}" if folded.isdecimal() else folded) for name, folded in short.items()
    }


def _alike_together(boxes: Mapping[str, str], pattern: str) -> dict[str, str]:
    """Gives one name to the boxes that differ only where the pattern matches. `layer*.*` is written `layer*`."""
    starred = {box: re.sub(r"\*(\.\*)+$", "*", re.sub(pattern, "*", box)) for box in boxes.values()}
    alike = Counter(starred.values())
    return {name: starred[box] if alike[starred[box]] > 1 else box for name, box in boxes.items()}


def _ties(steps: Sequence[list[Node]], box_of: Mapping[Node, str]) -> tuple[Tie, ...]:
    ties: dict[tuple[str, str], Tie] = {}
    for nodes in reversed(steps[-_STEPS_SEARCHED_FOR_TIES:]):
        own = set(nodes)
        for node in nodes:
            for child, _ in node.next_functions:
                if child in box_of and child not in own:
                    source, target = printable(box_of[node]), printable(box_of[child])
                    kinds = (_plain(type(end).__name__) for end in (node, child))
                    ties.setdefault((source, target), Tie(source, target, *kinds))
        if ties:
            break
    return tuple(ties.values())[:_MOST_TIES]


def _leaves(walk: Walk, names: Mapping[int, str]) -> tuple[Leaf, ...]:
    by_id = {id(node.variable): node for node in walk.accumulators}
    leaves = []
    for key, name in names.items():
        if (node := by_id.get(key)) is not None:
            old_shape = shapes.pinned_shape(node)
            problem = f"{old_shape} in this graph, and {shape_of(node.variable)} now" if old_shape is not None else None
            leaves.append(Leaf(printable(name), problem))
    leaves.sort(key=lambda leaf: leaf.problem is None)
    if len(leaves) > _MOST_LEAVES:
        leaves[_MOST_LEAVES - 1 :] = [Leaf(f"{len(leaves) - _MOST_LEAVES + 1:,} more")]
    if others := len(by_id.keys() - names.keys()):
        leaves.append(Leaf(f"{others:,} of no watched model"))
    return tuple(leaves)


def _commonest(operations: Counter[str]) -> tuple[str, ...]:
    # The transpose of a weight says nothing.
    kinds = [kind for kind, _ in operations.most_common() if kind != "TBackward0"] or list(operations)
    return tuple(dict.fromkeys(map(_plain, kinds)))[:_MOST_OPERATIONS]


def _plain(kind: str) -> str:
    return printable(re.sub(r"Backward\d*$", "", kind))
