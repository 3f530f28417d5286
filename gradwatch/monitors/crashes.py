"""Explains the two errors that autograd raises about saved tensors: overwritten, and freed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradwatch.monitors.context import Context
from gradwatch.probes import frames, graph
from gradwatch.probes.graph import Walk
from gradwatch.probes.holders import source
from gradwatch.probes.holders.places import Trail
from gradwatch.probes.tensors import Node, shape_of, storage_keys, tensors_in
from gradwatch.records import Finding, Site
from gradwatch.rules.desync import graph_reused, inplace_modified
from gradwatch.tracking import graph_holders
from gradwatch.tracking.models import Subjects
from gradwatch.tracking.optimizers import Roster
from gradwatch.tracking.search import Searcher
from gradwatch.tracking.step import Lane

_SCOPE = "backward error"
_MOST_CANDIDATES = 64
_UNRATED = (False, False, False, False, -1)


class Crashes:
    def __init__(self, context: Context, subjects: Subjects, roster: Roster, searcher: Searcher) -> None:
        self.active = False
        self._context = context
        self._subjects = subjects
        self._roster = roster
        self._searcher = searcher

    def backward_failed(self, lane: Lane, roots: Sequence[Any], error: Exception) -> Finding | None:
        text = error.args[0] if error.args and type(error.args[0]) is str else ""
        if inplace_modified.SIGN in text:
            finding = self._overwritten(graph.walk(graph.root_nodes(roots)), text)
        elif graph_reused.SIGN in text:
            finding = self._reused(lane, graph.walk(graph.root_nodes(roots)))
        else:
            return None
        self.active = True
        self._context.report(_SCOPE, {f"{finding.kind} {finding.subject}": finding})
        return finding

    def after_step(self) -> None:
        self.active = False
        self._context.report(_SCOPE, {})

    def _overwritten(self, walk: Walk, text: str) -> Finding:
        backward = frames.user_site()
        match = re.search(r"\[[\w.]+ \[([\d, ]*)\]\]", text)
        shape = tuple(map(int, re.findall(r"\d+", match[1]))) if match else None
        refused = [found for found in graph.unpack_errors(walk.nodes) if inplace_modified.SIGN in found[2]]
        if not graph.READS_SAVED:
            # The leaves of that size stand in. A linear layer saves its weight transposed.
            edges = ((node, leaf.variable) for node, leaf in walk.leaf_edges)
            refused = [(node, leaf, text) for node, leaf in edges if shape and sorted(leaf.shape) == sorted(shape)]
        saved = [tensor for _, tensor, _ in refused if tensor is not None]
        storages = storage_keys(saved)
        known = {**self._subjects.parameters(), **self._subjects.buffers()}
        named = {name: tensor for name, tensor in known.items() if storage_keys([tensor]) & storages}
        holders = [
            (member, held)
            for member, optimizer in self._roster.members()
            if (held := _names_in(named, tensors_in(optimizer)))
        ]
        stepped = [pair for pair in holders if any(graph.made_before(node, pair[0].sequence) for node, *_ in refused)]
        if stepped:
            member, held = max(stepped, key=lambda pair: pair[0].sequence)
            twin = next((other.title for other, _ in holders if other is not member), None)
            return inplace_modified.check_stepped(held, member.title, twin, frames.site_at(member.position), backward)
        names, write = list(named), None
        if not names:
            names, write = self._variables(storages)
        shape = shape or (shape_of(saved[0]) if saved else None)
        saver = refused[0][0].name() if refused and graph.READS_SAVED else "an operation"
        return inplace_modified.check_written(names, shape, saver, write or self._likely_write(names), backward)

    def _variables(self, storages: set[int]) -> tuple[list[str], Site | None]:
        trails: list[Trail] = []

        def note(tensor: Tensor, trail: Trail) -> None:
            if storage_keys([tensor]) & storages:
                trails.append(trail)

        with self._searcher.search(on_tensor=note) as search:
            line = self._searcher.statement(search, trails[0]) if trails else None
            paths = [search.path(trail) for trail in trails[:3]]
            trails.clear()
        return paths, line.site() if line and line.in_place else None

    def _likely_write(self, names: list[str]) -> Site | None:
        """A line that writes in place: to something of that name or, for a tensor with no name, in a forward."""
        words = {word for name in names for word in re.findall(r"\w+", name)[-1:]}
        statements = list(source.statements(self._searcher.files()))
        writes = [each for each in statements if each.in_place and each.function != "__init__" and each.uses]
        writes += [each for each in statements if each.in_place and not each.uses and each.target[:1] != ("self",)]
        if names:
            found = [each for each in writes if words.intersection(each.target)]
        else:
            found = [each for each in writes if each.function == "forward"]
            found = found or [each for each in statements if "inplace" in each.uses]
        return found[0].site() if found else None

    def _reused(self, lane: Lane, walk: Walk) -> Finding:
        backward, earlier = frames.user_site(), frames.site_at(lane.earlier_backward_position)
        # Where the graph of this step meets that of an earlier one.
        old = {node for node in walk.nodes if graph.made_before(node, lane.sequence or 0)}
        frontier = {child for node in walk.nodes if node not in old for child, _ in node.next_functions if child in old}
        frontier.update(old.intersection(walk.nodes[:1]))
        order = {node: index for index, node in enumerate(walk.nodes)}
        looks = {(node.name(), graph.output_shape(node)) for node in frontier}
        with self._searcher.search() as search:
            held = list(graph_holders.graph_tensors(search))[:_MOST_CANDIDATES]
            rated = []
            for node, trail in held:
                if node in frontier or _reaches(node, old):
                    line = self._searcher.statement(search, trail)
                    feeds = line is not None and line.effect in ("accumulates", "stores") and bool(old)
                    # By now a carried variable holds this step's value, which was made the same way as the last.
                    alike = (node.name(), graph.output_shape(node)) in looks
                    rating = node in frontier, feeds and alike, feeds and node in order, alike, order.get(node, -1)
                    rated.append((rating, search.path(trail), _is_masked(trail), line))
            held.clear()
        rating, path, masked, line = max(rated, key=lambda each: each[0], default=(_UNRATED, None, False, None))
        form: graph_reused.Form = "carried"
        if not old:
            form = "shared"
        elif masked:
            form, line = "masked", None
        elif line and line.effect == "stores":
            form = "written"
        elif rating[0] and (line is None or line.effect != "accumulates"):
            form = "cached"
        return graph_reused.check(path, form, line.site() if line else None, earlier, backward)


def _names_in(named: dict[str, Tensor], tensors: list[Tensor]) -> list[str]:
    held = set(map(id, tensors))
    return [name for name, tensor in named.items() if id(tensor) in held]


def _reaches(node: Node, old: set[Node]) -> bool:
    return not old or not old.isdisjoint(graph.walk([node], most=5000).nodes)


def _is_masked(trail: Trail) -> bool:
    owner = trail.parent.value if trail.parent else None
    return hasattr(type(owner), "register_buffer") and f"{trail.key}_mask" in owner.__dict__["_buffers"]
