"""Explains torch's "backward through the graph a second time"."""

from collections.abc import Sequence
from typing import Literal

from gradwatch.probes import frames, graph, node_ages
from gradwatch.probes.graph import Walk
from gradwatch.probes.holders.places import Trail
from gradwatch.probes.tensors import Node
from gradwatch.records import Finding, Kind, Site
from gradwatch.rules.base import Failure, Rule, Step
from gradwatch.tracking import graph_holders
from gradwatch.wording import carrier, detaching

KIND = Kind(
    "graph_reused",
    family="desync",
    summary="A backward runs into a graph that an earlier one freed",
    meaning=(
        "Part of this graph was built before the last backward, which freed it: a state carried between steps, a "
        "tensor computed once outside the loop, or a trunk shared by two losses."
    ),
    harm=(
        'Backward fails with "Trying to backward through the graph a second time". Its advice, `retain_graph=True`, '
        "usually turns the error into a leak."
    ),
    before="output, state = model(batch, state)",
    after="output, state = model(batch, state.detach())",
    false_alarms="None: it explains an error that torch raised. The variable is a best match.",
)

_SIGN = "backward through the graph a second time"
_MOST_CANDIDATES = 64
_UNRATED = (False, False, False, False, -1)
Form = Literal["carried", "written", "cached", "masked", "shared"]

_WHY: dict[Form, tuple[str, str]] = {
    "carried": (
        "carries the history of an earlier step",
        "cut the history between steps: {1}",
    ),
    "written": (
        "is written in place each step, so it carries the history of an earlier step",
        "write into a fresh tensor each step, or call {0}.detach_() between steps",
    ),
    "cached": (
        "was computed before an earlier backward",
        "compute it again for each backward, or use its .detach() wherever no gradient should flow through it",
    ),
    "masked": (
        "is masked only when its layer is called, and the layer is not: it dates from before an earlier backward",
        "set it to {0}_orig * {0}_mask before each forward, or mask it with torch.nn.utils.parametrize",
    ),
    "shared": (
        "is shared with an earlier backward of this step",
        "add the losses and call backward() once, or pass retain_graph=True to the first backward",
    ),
}


class GraphReused(Rule):
    kind = KIND

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        if not failure.backward or _SIGN not in failure.text:
            return ()
        finding, failure.explained = self._explain(step, failure.backward.walk), True
        self.report({finding.subject: finding})
        self.wake()
        return [finding]

    def step_closed(self, step: Step) -> None:
        self.report({})

    def _explain(self, step: Step, walk: Walk) -> Finding:
        backward, earlier = frames.user_site(), frames.site_at(step.earlier_backward_position)
        # Where the graph of this step meets that of an earlier one.
        old = {node for node, date in node_ages.dates(walk).items() if date < step.nodes.starts[-1]}
        frontier = {child for node in walk.nodes if node not in old for child, _ in node.next_functions if child in old}
        frontier.update(old.intersection(walk.nodes[:1]))
        order = {node: index for index, node in enumerate(walk.nodes)}
        looks = {(node.name(), graph.output_shape(node)) for node in frontier}
        with self.run.search.search() as search:
            held = list(graph_holders.graph_tensors(search))[:_MOST_CANDIDATES]
            rated = []
            for node, trail in held:
                if node in frontier or _reaches(node, old):
                    line = self.run.search.statement(search, trail)
                    feeds = line is not None and line.effect in ("accumulates", "stores") and bool(old)
                    # By now a carried variable holds this step's value, which was made the same way as the last.
                    alike = (node.name(), graph.output_shape(node)) in looks
                    rating = node in frontier, feeds and alike, feeds and node in order, alike, order.get(node, -1)
                    rated.append((rating, search.path(trail), _is_masked(trail), line))
            held.clear()
        rating, path, masked, line = max(rated, key=lambda each: each[0], default=(_UNRATED, None, False, None))
        form: Form = "carried"
        if not old:
            form = "shared"
        elif masked:
            form, line = "masked", None
        elif line and line.effect == "stores":
            form = "written"
        elif rating[0] and (line is None or line.effect != "accumulates"):
            form = "cached"
        return _finding(path, form, line.site() if line else None, earlier, backward)


def _reaches(node: Node, old: set[Node]) -> bool:
    return not old or not old.isdisjoint(graph.walk([node], most=5000).nodes)


def _is_masked(trail: Trail) -> bool:
    owner = trail.parent.value if trail.parent else None
    return hasattr(type(owner), "register_buffer") and f"{trail.key}_mask" in owner.__dict__["_buffers"]


def _finding(path: str | None, form: Form, site: Site | None, earlier: Site | None, backward: Site | None) -> Finding:
    why, fix = _WHY[form]
    subject = path and (carrier(path) if form == "carried" else path)
    notes = [f"the backward at {earlier} freed it"] if earlier else []
    if backward and site:
        notes.append(f"backward fails at {backward}: {backward.source}")
    message = f"{f'`{subject}`' if subject else 'a tensor in this graph'} {why}, whose graph has been freed"
    fix = fix.format(path or "state", detaching(path or "state"))
    return KIND.finding("critical", subject or "unknown tensor", message, fix=fix, site=site or backward, notes=notes)
