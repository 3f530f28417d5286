"""How sizes, counts and lists of names are written in diagnoses."""

from __future__ import annotations

import re
import textwrap
import time
from collections.abc import Container, Iterable, Sequence

# Control characters, line separators, marks that reorder text, and the surrogates of undecodable file names.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns one line that cannot drive a terminal. Names come from data files, and logs from other people."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def size(byte_count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if round(abs(byte_count)) < 1024:
            decimals = 0 if unit == "B" or abs(byte_count) >= 99.95 else 1
            return f"{byte_count:.{decimals}f} {unit}"
        byte_count /= 1024
    return f"{byte_count:.1f} TiB"


def duration(seconds: float) -> str:
    if seconds >= 10:
        return f"{seconds:,.1f} s"
    decimals = 0 if seconds >= 0.1 else 2
    return f"{1000 * seconds:,.{decimals}f} ms"


def span(seconds: float) -> str:
    """Returns a long time in whole units, such as `3 hours`."""
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return count(seconds // length, unit)
    return count(seconds // 1, "second")


def date(moment: float) -> str:
    """Returns a Unix time in the reader's time zone. It takes any number, as a damaged log can have."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(min(max(moment, 0), 2**32)))


def table(rows: Iterable[Sequence[str]], words: Container[int] = (0,)) -> list[str]:
    """Returns aligned lines. The columns whose indices are in `words` are set to the left, and others to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [f"{'<' if index in words else '>'}{width}" for index, width in enumerate(widths)]
    return ["  ".join(map(format, row, forms)).rstrip() for row in cells]


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}" + ("" if round(number) == 1 else "s")


def names(items: Sequence[str], most: int = 6) -> str:
    """Returns "`a`, `b` and `c`". Those past `most` are only counted."""
    quoted = [f"`{printable(item)}`" for item in items[:most]]
    if len(items) > most:
        quoted.append(f"{len(items) - most} more")
    return listed(quoted)


def wrapped(label: str, text: str) -> list[str]:
    """Returns the text in lines for a terminal, indented under its label."""
    return textwrap.wrap(text, 110, initial_indent=label, subsequent_indent=" " * len(label))


def listed(items: Sequence[str]) -> str:
    """Returns "a, b and c"."""
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def rank_list(ranks: Sequence[int]) -> str:
    """Returns `rank 3`, or `ranks 0-2, 7`."""
    present = set(ranks)
    starts = [rank for rank in ranks if rank - 1 not in present]
    ends = [rank for rank in ranks if rank + 1 not in present]
    spans = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    return ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(spans)


def carrier(path: str) -> str:
    """Returns `state` for `state[0]`, since the parts of a recurrent state are carried together."""
    return re.sub(r"\[[0-3]\]$", "", path)


def detaching(path: str) -> str:
    """Returns the statement that cuts a carried tensor's history."""
    whole = carrier(path)
    return f"{path} = {path}.detach()" if whole == path else f"{whole} = tuple(part.detach() for part in {whole})"


def agree(items: Sequence[object], one: str, many: str) -> str:
    """Returns the singular or the plural wording, to agree with the number of items."""
    return one if len(items) == 1 else many
