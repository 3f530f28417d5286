"""An old graph still expects a parameter's old shape."""

from collections.abc import Sequence
from dataclasses import replace

from gradwatch.graphs import graph_holders
from gradwatch.heap.places import Trail
from gradwatch.model.edits import Provenance
from gradwatch.pictures import Graph
from gradwatch.read import graph, shapes
from gradwatch.read.objects import Layout
from gradwatch.read.shapes import Misfit
from gradwatch.records import Finding, Kind
from gradwatch.rules.base import Backward, Failure, Step
from gradwatch.rules.desync.misfits import MisfitRule, names_of
from gradwatch.support.wording import agree, names

KIND = Kind(
    "stale_graph",
    family="desync",
    summary="An old graph still expects a parameter's old shape",
    meaning=(
        "A parameter was resized through `.data` while a graph that uses it was alive, often the last step's loss. "
        "Autograd keeps one node for each parameter while any graph needs it, and that node remembers the old shape."
    ),
    harm='The next backward fails with "returned an invalid gradient at index 1", which names no parameter.',
    before="layer.weight.data = layer.weight.data[keep]  # `loss` is still alive",
    after="layer.weight.data = layer.weight.data[keep]\ngradwatch.resync()",
    false_alarms="None known.",
)

_MAX_NODES_WALKED = 10_000


class StaleGraph(MisfitRule):
    kind = KIND

    def start(self) -> None:
        super().start()
        self._pinning: list[str] = []
        self._picture: Graph | None = None

    def step_opened(self, step: Step, changed: bool) -> None:
        if changed and any(edit.in_place and edit.step == step.number for edit in self.run.models.edits.values()):
            self._note_resizes(step)
            self._find_pinning(step)

    def graph_walked(self, step: Step, backward: Backward) -> None:
        name_of = {id(tensor): name for name, tensor in backward.parameters.items()}
        pinned = {}
        for node in backward.walk.accumulators:
            old_shape = shapes.pinned_shape(node)
            if old_shape is not None and id(node.variable) in name_of:
                name = name_of[id(node.variable)]
                pinned[name] = Misfit(name, tuple(node.variable.shape), old_shape)
        misfits = self.not_ignored(pinned[name] for name in backward.parameters if name in pinned)
        replicated = self.run.models.wrapper_is_stale
        finding = _finding(misfits, self._pinning, replicated, self.provenance(misfits)) if misfits else None
        if finding:
            finding = replace(finding, graph=self._picture or self.draw(step, "this backward", backward.nodes))
        self.set_finding("", finding)
        if misfits:
            backward.expect_error()

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        if failure.backward and failure.after_change:
            self._note_resizes(step)
        return super().failed(step, failure)

    def _note_resizes(self, step: Step) -> None:
        """Records the old shapes of this step's resized parameters. Call it only if no forward has run since."""
        edits = self.run.models.edits
        for name, tensor in self.run.models.parameters().items():
            if (edit := edits.get(name)) and edit.in_place and edit.step == step.number and edit.old_shape is not None:
                shapes.note_resize(tensor, edit.old_shape)

    def _find_pinning(self, step: Step) -> None:
        """Finds the variables whose graphs pin an old shape.

        Call it before the forward that follows a resize: by the backward, `loss` has been assigned again.
        """
        self._pinning = []
        self._picture = None
        # A tracer keeps nodes, and no tensors.
        node_holders: list[Trail] = []

        def note_node(trail: Trail, layout: Layout) -> None:
            is_wanted = not node_holders and graph.is_node(trail.value)
            if is_wanted and _pins_old_shape(graph.walk([trail.value], _MAX_NODES_WALKED)):
                node_holders.append(trail.parent if trail.parent and trail.via == "item" else trail)

        if self.run.search.affordable():
            with self.run.search.search(on_object=note_node) as search:
                pinning = graph_holders.variables_holding(
                    search, _pins_old_shape, most_nodes=_MAX_NODES_WALKED, most_variables=32, most_tensors=8
                )
                for place, _ in pinning:
                    holder = max(place.up_to_root(), key=lambda outer: outer.longest) if place.wild else place
                    self._pinning.append(search.path(holder.spellable().trail))
                    roots = [node for node, _ in place.graph_tensors]
                    self._picture = self._picture or self.draw(step, self._pinning[0], roots)
                self._pinning += map(search.path, node_holders)
                node_holders.clear()


def _pins_old_shape(walk: graph.Walk) -> bool:
    return any(shapes.pinned_shape(node) is not None for node in walk.accumulators)


def _finding(misfits: Sequence[Misfit], holders: Sequence[str], replicated: bool, provenance: Provenance) -> Finding:
    first = misfits[0]
    parameters = names_of(misfits)
    notes = [f"autograd expects {first.other_shape} for `{first.name}`, which is now {first.shape}"]
    fix = "call gradwatch.resync() after resizing, or drop every old loss and output before the next forward"
    if replicated:
        notes.append("DistributedDataParallel keeps the old shapes")
        fix = "delete the DistributedDataParallel wrapper, call gradwatch.resync(), and wrap the model again"
    elif holders:
        fix = f"call gradwatch.resync() after resizing, or `del {', '.join(holders[:6])}` before the next forward"
    kept = f", kept alive by {names(holders)}," if holders and not replicated else ""
    message = f"an old graph{kept} still expects the old {agree(parameters, 'shape', 'shapes')} of {names(parameters)}"
    notes += provenance.notes()
    return KIND.finding("critical", first.name, message, fix=fix, site=provenance.site, notes=notes)
