"""Pieces of HTML for a notebook. Styles are inline and colours inherited, to suit any theme; all text is escaped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradwatch.support.wording import printable

_COLOURS = {"critical": "#e5484d", "warning": "#d9930d", "info": "#3b82f6", "good": "#30a46c"}


class Element(NamedTuple):
    """A piece of a picture. A notebook gets it as HTML, and the page builds it from the same data."""

    tag: str
    style: str
    children: tuple[Element | str, ...]


def html_of(element: Element | str) -> str:
    if isinstance(element, str):
        return escape(element)
    return f'<{element.tag} style="{escape(element.style)}">{"".join(map(html_of, element.children))}</{element.tag}>'


def escape(text: str) -> str:
    # Not at the top: every `import gradwatch` would load its table of entities, and only a notebook needs it.
    import html

    return html.escape(text)


def block(*parts: str) -> str:
    """Wraps the parts in an element whose classes keep MathJax away from dollar signs in source lines."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def line(text: str) -> str:
    return f"<div>{escape(printable(text))}</div>"


def card(text: str, tone: str) -> str:
    style = f"margin:8px 0;padding:4px 10px;white-space:pre-wrap;border-left:4px solid {_COLOURS[tone]}"
    return f'<pre style="{style}">{escape(text)}</pre>'


def folded(label: str, html: str) -> str:
    return f"<details><summary>{escape(printable(label))}</summary>{html}</details>"


def table(rows: Iterable[Sequence[str]]) -> str:
    """Returns a table whose first row is the heading. All columns but the first are set to the right."""
    heading, *body = rows
    body_html = "".join(_row("td", cells) for cells in body)
    return f"<table><thead>{_row('th', heading)}</thead><tbody>{body_html}</tbody></table>"


def _row(tag: str, cells: Sequence[str]) -> str:
    html = ""
    for index, cell in enumerate(cells):
        side = "left" if index == 0 else "right"
        html += f'<{tag} style="text-align:{side};white-space:pre">{escape(printable(cell))}</{tag}>'
    return f"<tr>{html}</tr>"
