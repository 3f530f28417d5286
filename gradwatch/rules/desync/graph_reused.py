"""Explains torch's "backward through the graph a second time"."""

import re
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Literal

from gradwatch.graphs import carriers
from gradwatch.graphs.carriers import Carrier
from gradwatch.heap import intake
from gradwatch.read import frames, graph, node_ages
from gradwatch.read.frame_locals import variables
from gradwatch.read.graph import Walk
from gradwatch.read.tensors import Node, tensors_in
from gradwatch.records import Finding, Kind, Site
from gradwatch.rules.base import Backward, Failure, Rule, Step
from gradwatch.support.wording import carrier, detaching

KIND = Kind(
    "graph_reused",
    family="desync",
    summary="A backward runs into a graph that an earlier one freed",
    meaning=(
        "Part of this graph was built before the last backward, which freed it. Often that is a state carried between "
        "steps, a tensor computed once outside the loop, or a trunk shared by two losses."
    ),
    harm=(
        'Backward fails with "Trying to backward through the graph a second time". Its advice, `retain_graph=True`, '
        "usually turns the error into a leak."
    ),
    before="output, state = model(batch, state)",
    after="output, state = model(batch, state.detach())",
    false_alarms="None: it explains an error that torch raised. The variable is a best match.",
)

_ERROR_TEXT = "backward through the graph a second time"
# This error nearly always comes in the first steps. Their backwards are remembered, to tell exactly what was freed.
_WALKS_REMEMBERED = 16
_UNKNOWN = "unknown tensor"
_AUTOGRAD_GRAD = re.compile(r"\bgrad\(")

Form = Literal[
    "carried",
    "total",
    "written",
    "listed",
    "cached",
    "data",
    "repeated",
    "masked",
    "adversary",
    "grad",
    "shared",
    "nested",
]

_CAUSE_AND_FIX: dict[Form, tuple[str, str]] = {
    "carried": (
        "carries the history of an earlier batch, whose graph has been freed",
        "cut the history after each backward: {detaching}",
    ),
    "total": (
        "still includes the loss of an earlier backward, whose graph has been freed",
        "set {path} = 0 after each backward",
    ),
    "written": (
        "is written in place each step, so it carries the history of an earlier step, whose graph has been freed",
        "write into a fresh tensor each step, or call {path}.detach_() between steps",
    ),
    "listed": (
        "still has tensors from before an earlier backward, which freed their graphs",
        "call {path}.clear() after each backward; or, if old items are meant to stay, store {detached}",
    ),
    "cached": (
        "was computed from the weights before an earlier backward, which freed its graph",
        "compute it again for each backward, inside the loop; "
        "or, if it is a fixed target, add {detaching} after this line",
    ),
    "data": (
        "was made with gradients on, by a layer or tensor that nothing trains, and a backward has freed its graph",
        "make it under `with torch.no_grad():`, or add {detaching} after this line",
    ),
    "repeated": (
        "has had its backward already, which freed its graph",
        "compute {path} again before each backward: the forward belongs inside the loop",
    ),
    "masked": (
        "still has the graph of an earlier step: pruning renews it only when its layer is called, and it is not",
        "set it to {path}_orig * {path}_mask before each forward, or mask it with torch.nn.utils.parametrize",
    ),
    "adversary": (
        "was also in the loss of another optimizer, whose backward freed its graph",
        "use {path}.detach() in the loss for {earlier}",
    ),
    "grad": (
        "went through torch.autograd.grad(), which freed its graph",
        "pass create_graph=True to {earlier} if its result is part of the loss, or else retain_graph=True",
    ),
    "shared": (
        "is shared with an earlier backward of this step, which freed its graph",
        "add the losses and call backward() once, or pass retain_graph=True to {earlier}",
    ),
    "nested": (
        "had its graph freed by a nested backward, as in a reentrant checkpoint",
        "pass {path} to the checkpoint or Function as an input, so that the inner backward stops there; or use "
        "checkpoint(..., use_reentrant=False); or pass retain_graph=True to the inner backward",
    ),
}


class GraphReused(Rule):
    kind = KIND

    def start(self) -> None:
        self._walks = 0
        # The numbers of the nodes of the backward under way, and of the last one that freed its graph.
        self._running: Set[int] = frozenset()
        self._freed: Set[int] = frozenset()

    def graph_walked(self, step: Step, backward: Backward) -> None:
        self._walks += 1
        if self._walks > _WALKS_REMEMBERED:
            self._freed = frozenset()
        elif step.mark and step.mark.freed:
            self._running = {node._sequence_nr() for node in node_ages.operations(backward.walk)}

    def after_backward(self, step: Step, backward: Backward) -> None:
        if self._running:
            self._freed = self._running
            self._running = frozenset()

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        if not failure.backward or _ERROR_TEXT not in failure.text:
            return ()
        if inner_roots := _inner_roots(failure.error):
            finding = self._explain_nested(graph.walk(inner_roots), failure.backward.walk)
        else:
            finding = self._explain(step, failure.backward.walk)
        carrier_name = None if finding.subject == _UNKNOWN else finding.subject
        picture = replace(self.draw(step, "the loss", failure.backward.nodes), carrier=carrier_name)
        finding = replace(finding, graph=picture)
        failure.mark_explained()
        self.report({finding.subject: finding})
        self.join(step)
        self.listen()
        return [finding]

    def step_closed(self, step: Step) -> None:
        self.report({})

    def _explain_nested(self, inner: Walk, outer: Walk) -> Finding:
        """The inner backward made its own nodes after the outer one began. The rest of its graph is the shared part."""
        began = max(node_ages.dates(outer).values(), default=0)
        old_nodes = {node for node, date in node_ages.dates(inner).items() if date <= began}
        return _finding(carriers.find(self.run.search, inner, old_nodes), "nested", None)

    def _explain(self, step: Step, walk: Walk) -> Finding:
        dates = node_ages.dates(walk)
        old_nodes = {node for node in dates if node._sequence_nr() in self._freed and not step.nodes.on_other_threads}
        old_nodes.update(node for node, date in dates.items() if date < step.nodes.starts[-1])
        variable = carriers.find(self.run.search, walk, old_nodes)
        earlier = frames.site_at(step.earlier_backward_position)
        if not old_nodes and step.backwards == 1 and any(map(graph.is_custom, walk.nodes)):
            return _finding(variable, "nested", None)
        form: Form = "carried" if old_nodes else "shared"
        if variable:
            form = self._form_of(variable, step, walk, dates.get(variable.node, 0), bool(old_nodes))
        if form == "shared" and earlier and _AUTOGRAD_GRAD.search(earlier.source):
            form = "grad"
        return _finding(variable, form, earlier)

    def _form_of(self, variable: Carrier, step: Step, walk: Walk, date: int, knows_old: bool) -> Form:
        """Says how a variable, which was made at `date`, brings a freed graph into this one."""
        if not knows_old:
            return "shared"
        if variable.is_masked:
            return "masked"
        is_root = variable.node is walk.nodes[0]
        effect = variable.line.effect if variable.line else None
        if variable.container:
            return "listed"
        if not variable.is_old and effect == "stores":
            return "written"
        if not variable.is_old:
            return "total" if is_root and variable.line and variable.line.in_place else "carried"
        if is_root and step.backward_position == step.earlier_backward_position:
            return "repeated"
        return self._form_of_old(variable, step, date)

    def _form_of_old(self, variable: Carrier, step: Step, date: int) -> Form:
        """Tells a tensor that was computed once by what trains its sources, and by what has stepped since."""
        leaf_ids = set(map(id, graph.walk([variable.node]).leaves()))
        self.run.search.find_optimizers(step.number)
        optimizers = list(self.run.optimizers.live())
        training = {tracked for tracked, optimizer in optimizers if leaf_ids & set(map(id, tensors_in(optimizer)))}
        stepped = {tracked for tracked, _ in optimizers if (tracked.sequence or 0) > date}
        if not training and (optimizers or leaf_ids.isdisjoint(self.run.models.parameter_ids)):
            return "data"
        if stepped and stepped.isdisjoint(training) and step.backward_position != step.earlier_backward_position:
            return "adversary"
        if date >= step.nodes.starts[-1]:
            return "shared"
        return "cached"


def _inner_roots(error: BaseException) -> list[Node]:
    """Returns the roots of the backward that raised the error, if that one ran inside another."""
    calls = [frame for frame in frames.error_frames(error) if frame.f_code.co_name == "_engine_run_backward"]
    return graph.root_nodes(variables(calls[0]).get("t_outputs", ())) if len(calls) > 1 else []


def _finding(variable: Carrier | None, form: Form, earlier: Site | None) -> Finding:
    cause, fix = _CAUSE_AND_FIX[form]
    backward = frames.user_site()
    notes = [f"the backward at {earlier} freed it"] if earlier else []
    first = f"the call at {earlier}" if earlier else "the first backward"
    if variable is None:
        fix = fix.format(path="that tensor", detaching="its .detach()", earlier=first)
        message = f"a tensor in this graph {cause}"
        notes.append("no variable leads to that tensor")
        return KIND.finding("critical", _UNKNOWN, message, fix=fix, site=backward, notes=notes)
    path = variable.container or variable.path
    subject = carrier(path) if form == "carried" else path
    site = variable.line.site() if variable.line and form != "masked" else None
    if backward and site:
        notes.append(f"backward fails at {backward}: {backward.source}")
    stored = intake.of(variable.line, ()) if variable.line and form == "listed" else None
    detached = f"{stored.expressions[0]}.detach()" if stored and stored.form != "container" else "their .detach()"
    fix = fix.format(path=path, detaching=detaching(path), earlier=first, detached=detached)
    return KIND.finding("critical", subject, f"`{subject}` {cause}", fix=fix, site=site or backward, notes=notes)
