"""A graph that has been folded by module and by step, as plain data, as text, for Graphviz and as a picture."""

from __future__ import annotations

import json
from dataclasses import dataclass

from gradwatch.support import markup
from gradwatch.support.markup import Element
from gradwatch.support.wording import count, printable, size, table

_RED = "#e5484d"
_BLUE = "#3b82f6"
_GREY = "#8b95a3"
_SMALL = "font-size:12px;opacity:.8"


@dataclass(frozen=True)
class Box:
    """The nodes that one module has made in the latest step, or in all the earlier ones."""

    name: str
    is_earlier: bool
    nodes: int
    # None where torch does not show what is saved.
    saved_bytes: int | None
    # The commonest kinds of node, such as "Addmm".
    operations: tuple[str, ...] = ()
    # The holder refers to one of these nodes.
    is_held: bool = False

    @property
    def facts(self) -> str:
        saved = (
            "" if self.saved_bytes is None else f", {size(self.saved_bytes) if self.saved_bytes else 'nothing'} saved"
        )
        return count(self.nodes, "node") + saved


@dataclass(frozen=True)
class Tie:
    """An edge from one step into the step before: the boxes at its two ends, and the kinds of node there."""

    source: str
    target: str
    source_operation: str
    target_operation: str

    def __str__(self) -> str:
        earlier = f"{self.target_operation} ({self.target})"
        return f"{self.source_operation} ({self.source}) takes in the result of the last step's {earlier}"


@dataclass(frozen=True)
class Leaf:
    """A parameter, or a number of them. `problem` says what is wrong with it."""

    name: str
    problem: str | None = None

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}" if self.problem else self.name


@dataclass(frozen=True)
class Graph:
    """What a tensor keeps alive through autograd. It prints as text, and is drawn in a notebook."""

    holder: str
    # AccumulateGrad nodes included.
    nodes: int
    # The steps, or batches of validation, that made them.
    steps: int
    saved_bytes: int | None
    # From the holder's end down.
    boxes: tuple[Box, ...] = ()
    ties: tuple[Tie, ...] = ()
    leaves: tuple[Leaf, ...] = ()
    # The nodes and bytes are then those of the part that was walked.
    is_cut_short: bool = False
    # The variable that ties each step to the last, where a finding has named one.
    carrier: str | None = None

    @property
    def title(self) -> str:
        if not self.nodes:
            return "nothing is watched, so no graph was read" if self.is_cut_short else f"{self.holder} has no graph"
        more = "at least " if self.is_cut_short else ""
        saved = f", and {size(self.saved_bytes)} that they saved" if self.saved_bytes else ""
        return f"{self.holder} keeps {more}{count(self.nodes, 'node')} of {count(self.steps, 'step')} alive{saved}"

    def heading(self, is_earlier: bool) -> str:
        if is_earlier:
            return "the step before" if self.steps == 2 else f"the {self.steps - 1:,} steps before"
        return "its latest step" if self.steps > 1 else "one step"

    @property
    def repetition(self) -> str:
        """Words such as `the same step 10,000 times, each tied to the last`."""
        through = f" by {self.carrier}" if self.carrier else ""
        if self.steps == 2:
            return f"the latest step is tied to the one before{through}" if self.ties else "two steps, not tied"
        tied = f"each tied to the last{through}" if self.ties else "none tied to another"
        return f"the same step {self.steps:,} times, {tied}"

    def __str__(self) -> str:
        lines = [f"gradwatch: {self.title}"]
        rows = iter(table([(box.name, box.facts, ", ".join(box.operations)) for box in self._in_order()], (0, 1, 2)))
        for is_earlier in (False, True):
            if boxes := [box for box in self.boxes if box.is_earlier == is_earlier]:
                lines += [f"  {self.heading(is_earlier)}:", *(f"    {next(rows)}" for _ in boxes)]
        if self.steps > 1:
            lines += [f"  {self.repetition}", *(f"    {tie}" for tie in self.ties)]
        if self.leaves:
            lines.append(f"  parameters: {', '.join(map(str, self.leaves))}")
        return "\n".join(map(printable, lines))

    @property
    def dot(self) -> str:
        """The picture as Graphviz text."""

        def quoted(*lines: str) -> str:
            return json.dumps("\n".join(map(printable, filter(None, lines))), ensure_ascii=False)

        ids = {(box.name, box.is_earlier): f"box{index}" for index, box in enumerate(self.boxes)}
        lines = [f"label={quoted(self.title)}", "node [shape=box]", f"holder [label={quoted(self.holder)}, shape=oval]"]
        lines += [f"holder -> {ids[box.name, box.is_earlier]}" for box in self.boxes if box.is_held]
        if self.leaves:
            lines.append(f"parameters [label={quoted(*map(str, self.leaves))}, shape=note]")
        for is_earlier in (False, True):
            boxes = {ids[box.name, is_earlier]: box for box in self.boxes if box.is_earlier == is_earlier}
            nodes = [
                f"{key} [label={quoted(box.name, ', '.join(box.operations), box.facts)}]" for key, box in boxes.items()
            ]
            if boxes:
                lines.append(
                    f"subgraph cluster{is_earlier:d} {{ label={quoted(self.heading(is_earlier))}; {'; '.join(nodes)} }}"
                )
                lines.append(" -> ".join([*boxes, *(["parameters"] if self.leaves else [])]))
        for tie in self.ties:
            if (tie.source, False) in ids and (tie.target, True) in ids:
                label = quoted(f"{self.steps:,} times", tie.source_operation)
                lines.append(f"{ids[tie.source, False]} -> {ids[tie.target, True]} [color=red, label={label}]")
        return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"

    def picture(self) -> Element:
        """Returns a grid with a row for each module: the latest step, the ties, and the earlier steps."""
        names = list(dict.fromkeys(box.name for box in self._in_order()))
        has_earlier = any(box.is_earlier for box in self.boxes)
        last_row = len(names) + 3
        cells = [_cell(1, "1/-1", f"{_frame(_BLUE)};font-weight:600;font-family:monospace", self.holder)]
        for is_earlier in (False, True) if has_earlier else (False,):
            column = 3 if is_earlier else 1
            boxes = [box for box in self.boxes if box.is_earlier == is_earlier]
            arrow = "▼ " if any(box.is_held for box in boxes) else ""
            cells.append(_cell(2, column, "font-size:13px;font-weight:600", arrow + self.heading(is_earlier)))
            cells += [_cell(names.index(box.name) + 3, column, *self._drawn(box)) for box in boxes]
            if self.leaves:
                cells.append(_cell(last_row, column, f"color:{_GREY};line-height:1", "▼"))
        for source in dict.fromkeys(tie.source for tie in self.ties if tie.source in names):
            style = f"color:{_RED};font-size:22px;line-height:1;align-self:center"
            cells.append(
                _cell(names.index(source) + 3, 2, style, _line("font:600 12px monospace", self.carrier or ""), "━▶")
            )
        if self.leaves:
            cells.append(_cell(last_row + 1, "1/-1", _frame(_GREY), *self._drawn_leaves()))
        columns = "minmax(0,1fr) auto minmax(0,1fr)" if has_earlier else "minmax(0,1fr)"
        grid = (
            f"display:grid;grid-template-columns:{columns};gap:7px 8px;text-align:center;margin:8px 0;padding-right:6px"
        )
        notes = [_line("font-size:13px;font-weight:600", self.repetition)] if self.steps > 1 else []
        notes += [_line(f"color:{_RED};font-size:13px", f"━▶ {tie}") for tie in self.ties]
        style = f"max-width:{620 if has_earlier else 440}px;overflow-wrap:anywhere;line-height:1.35"
        return Element("div", style, (_line("font-size:13px", self.title), Element("div", grid, tuple(cells)), *notes))

    def _repr_html_(self) -> str:
        return markup.block(markup.html_of(self.picture()))

    def _in_order(self) -> list[Box]:
        return sorted(self.boxes, key=lambda box: box.is_earlier)

    def _drawn(self, box: Box) -> tuple[str, Element, Element, Element]:
        is_tied = any(box.name == (tie.target if box.is_earlier else tie.source) for tie in self.ties)
        colour = _RED if is_tied else _GREY
        # Its share of all that is saved fills the box from the left.
        share = 100 * (box.saved_bytes or 0) / (self.saved_bytes or 1)
        style = f"{_frame(colour)};background:linear-gradient(90deg,{_BLUE}33 {share:.0f}%,transparent 0)"
        if box.is_earlier and self.steps > 2:
            style += f";box-shadow:3px 3px 0 {colour}88,6px 6px 0 {colour}44;margin-bottom:4px"
        name = _line("font-weight:600;font-size:14px", box.name)
        return style, name, _line(_SMALL, ", ".join(box.operations)), _line(_SMALL, box.facts)

    def _drawn_leaves(self) -> list[Element]:
        wrong = [
            _line(f"color:{_RED};font-weight:600;font-size:13px", str(leaf)) for leaf in self.leaves if leaf.problem
        ]
        sound = ", ".join(leaf.name for leaf in self.leaves if not leaf.problem)
        return [_line("font-weight:600;font-size:14px", "parameters"), *wrong, _line(_SMALL, sound)]


def _frame(colour: str) -> str:
    return f"border:1.5px solid {colour};border-radius:6px;padding:4px 6px"


def _line(style: str, text: str) -> Element:
    return Element("div", style, (printable(text),))


def _cell(row: int, column: int | str, style: str, *children: Element | str) -> Element:
    return Element("div", f"grid-row:{row};grid-column:{column};{style}", children)
