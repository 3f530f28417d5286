"""Which variables keep old graphs alive, and how much memory that is."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gradwatch.graphs import graph_holders
from gradwatch.graphs.counter import Graphs
from gradwatch.graphs.graph_holders import GraphHolder
from gradwatch.graphs.walks import Walks
from gradwatch.heap import intake
from gradwatch.heap.intake import Intake
from gradwatch.heap.search import Search
from gradwatch.heap.searcher import Searcher
from gradwatch.model.models import Models
from gradwatch.pictures import Graph
from gradwatch.read import frames, objects
from gradwatch.read.source import Statement
from gradwatch.read.tensors import Node, storage_keys
from gradwatch.records import Holding, Site

LeakForm = Literal["sum", "carried", "container", "gradient"]

# It folds the graph under some nodes, given the name of their holder.
Draw = Callable[[str, Sequence[Node]], Graph]

_MAX_HOLDERS = 32
_MOST_PICTURES = 2


@dataclass(frozen=True)
class Leak:
    """One line, or one variable, that keeps graphs."""

    holding: Holding
    paths: tuple[str, ...]
    form: LeakForm
    validation: bool
    nodes_per_graph: float
    dead_parameters: int = 0
    # An item of the container, where the path to it says more than the container's.
    example: str | None = None
    # The name of a closure's or a generator's variable.
    inner_variable: str | None = None
    cap: int | None = None
    # What brings the graphs into the line that keeps them.
    intake: Intake | None = None
    is_added_to: bool = False
    # The class whose code keeps the graphs, if that is in a library.
    library: str | None = None
    picture: Graph | None = None


class Retained:
    def __init__(self, models: Models, graphs: Graphs, walks: Walks, searcher: Searcher) -> None:
        # What a search found when there were so many graphs; 0 while there is no leak.
        self._measured: list[Holding] = []
        self.measured_at = 0
        # Each backward reaches further into the past, through these variables. They are no leaks of their own.
        self.is_growing = False
        self._carriers: list[str] = []
        self._models = models
        self._graphs = graphs
        self._walks = walks
        self._searcher = searcher

    def note_holdings(self, holdings: Sequence[Holding]) -> None:
        """Records what the variables hold at the present count of graphs."""
        self._measured = list(holdings)
        self.measured_at = self._graphs.retained

    def note_leak_over(self) -> None:
        self.measured_at = 0

    def note_growth(self, is_growing: bool, carriers: Sequence[str]) -> None:
        """Records whether each backward reaches further into the past, and through which variables."""
        self.is_growing = is_growing
        self._carriers = list(carriers)

    def last_known(self) -> list[Holding]:
        """Returns the present holdings or, once the leak is over, those that were last measured."""
        return self.holdings() or self._measured

    def holdings(self) -> list[Holding]:
        """Returns the holdings as last measured, scaled to the graphs that are alive now."""
        if not self.measured_at or not self._graphs.retained:
            return []
        scale = self._graphs.retained / self.measured_at
        return [_scaled(holding, scale) for holding in self._measured]

    def size(self) -> tuple[int, Counter[str]]:
        """Returns the retained tensors, and their bytes by device.

        A graph that no known variable holds is sized like the last walked one.
        """
        if holdings := self.holdings():
            total = sum((Counter(dict(holding.bytes_by_device)) for holding in holdings), Counter[str]())
            return sum(holding.tensors for holding in holdings), total
        graphs = self._graphs
        walked = self._walks.last_sample
        marks = [mark for mark in graphs.marks.some(64) if mark.step < graphs.round - 1 or mark.validation]
        unfreed_graphs = round(graphs.retained * sum(not mark.freed for mark in marks) / len(marks)) if marks else 0
        sizes = Counter({device: amount * unfreed_graphs for device, amount in walked.saved_bytes.items()})
        return (walked.saved_tensors or 0) * unfreed_graphs, sizes

    def largest(self, search: Search) -> list[Leak]:
        """Returns every holder of an old graph, for a post-mortem."""
        holders, _ = graph_holders.find(search, self._graphs.marks.key, 1)
        return self.leaks(search, holders, None)

    def leaks(
        self, search: Search, holders: list[GraphHolder], here: Site | None, draw: Draw | None = None
    ) -> list[Leak]:
        """Returns a leak for each line that adds to holders. With `draw`, the first few get a picture."""
        holders = holders[:_MAX_HOLDERS]
        lines = [None if _is_gradient(holder) else self._searcher.statement(search, holder.trail) for holder in holders]
        holders = list(map(_widen_to_list, holders, lines))
        adders = [holder for holder, line in zip(holders, lines, strict=True) if _is_added_to(holder, line)]
        groups: dict[object, list[tuple[GraphHolder, Statement | None]]] = {}
        for holder, line in zip(holders, lines, strict=True):
            if holder.example is None and not _is_added_to(holder, line):
                # `mean = total / count` holds the same graphs as `total`, and is not the cause.
                upstream = [other for other in adders or holders if other is not holder and other.roots != holder.roots]
                if self.is_growing or any(not other.roots.isdisjoint(holder.nodes) for other in upstream):
                    continue
            if search.path(holder.trail) not in self._carriers:
                cause = "gradient" if _is_gradient(holder) else line or search.path(holder.trail)
                groups.setdefault(cause, []).append((holder, line))
        leaks: list[Leak] = []
        for group in groups.values():
            leak = self._leak(search, [holder for holder, _ in group], group[0][1], here)
            if draw and len(leaks) < _MOST_PICTURES:
                leak = replace(
                    leak, picture=_picture(draw, leak, {root for holder, _ in group for root in holder.roots})
                )
            leaks.append(leak)
        return leaks

    def _leak(self, search: Search, holders: list[GraphHolder], line: Statement | None, here: Site | None) -> Leak:
        holders = sorted(holders, key=lambda holder: search.path(holder.trail))
        first = holders[0]
        models = self._models
        graphs = first.graphs(self._graphs.retained)
        walked = max(sum(mark.weight for mark in first.marks), 1)
        live = storage_keys([*models.parameters().values(), *models.buffers().values()])
        tensors, sizes, dead = first.size(models.parameter_ids, live)
        holding = Holding(
            search.path(first.trail),
            graphs,
            round(tensors * graphs / walked),
            tuple((device, round(amount * graphs / walked)) for device, amount in sorted(sizes.items())),
            sizes.total() / walked,
            objects.definition(first.trail.value) or (line.site() if line else here),
        )
        deeper = first.example is not None and len(first.example.steps()) > len(first.trail.steps()) + 1
        return Leak(
            holding,
            tuple(dict.fromkeys(search.path(holder.trail) for holder in holders)),
            _form_of(first, line),
            validation=2 * sum(mark.weight for mark in first.marks if mark.validation) > walked,
            nodes_per_graph=len(first.nodes) / walked,
            dead_parameters=dead,
            example=search.path(first.example) if first.example and deeper else None,
            inner_variable=first.trail.inner_variable(),
            cap=first.cap,
            intake=intake.of(line, self._searcher.files(search.stack)) if line else None,
            is_added_to=_is_added_to(first, line),
            library=_owning_class(first) if line and frames.origin(line.file) == "library" else None,
        )


def _picture(draw: Draw, leak: Leak, roots: set[Node]) -> Graph:
    """Only a sample of many graphs is walked, so their number is taken from the leak."""
    newest = sorted(roots, key=lambda node: -node._sequence_nr())
    picture = draw(", ".join(leak.paths[:_MOST_PICTURES]), newest)
    is_sample = picture.is_cut_short or leak.holding.graphs > picture.steps
    return replace(picture, steps=max(picture.steps, leak.holding.graphs), is_cut_short=is_sample)


def _form_of(holder: GraphHolder, line: Statement | None) -> LeakForm:
    if _is_gradient(holder):
        return "gradient"
    if holder.example:
        return "container"
    if line is not None and line.is_result and line.effect == "accumulates" and "torch" not in line.uses:
        return "carried"
    return "sum"


def _widen_to_list(holder: GraphHolder, line: Statement | None) -> GraphHolder:
    """Returns the list in place of its item, if the line appends to that list.

    Large batches fill a device while their list is still too short for the search to take it for one place.
    """
    trail = holder.trail
    if line and line.effect == "adds" and type(trail.key) is int and trail.parent and holder.example is None:
        return replace(holder, trail=trail.parent, example=trail) if type(trail.parent.value) is list else holder
    return holder


def _owning_class(holder: GraphHolder) -> str | None:
    owners = (step.parent.value for step in reversed(holder.trail.steps()) if step.via == "attribute" and step.parent)
    return next(map(objects.class_name, map(type, owners)), None)


def _is_gradient(holder: GraphHolder) -> bool:
    return holder.trail.via == "attribute" and holder.trail.key == "grad"


def _is_added_to(holder: GraphHolder, line: Statement | None) -> bool:
    return _is_gradient(holder) or (line is not None and line.effect in ("adds", "accumulates", "stores"))


def _scaled(holding: Holding, scale: float) -> Holding:
    sizes = tuple((device, round(amount * scale)) for device, amount in holding.bytes_by_device)
    graphs = round(holding.graphs * scale)
    tensors = round(holding.tensors * scale)
    return replace(holding, graphs=graphs, tensors=tensors, bytes_by_device=sizes)
