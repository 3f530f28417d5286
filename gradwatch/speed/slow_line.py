"""Finds in samples of a stack the line, or the inner loop, that takes much of the time."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from gradwatch.read import frames, source
from gradwatch.read.frames import Position, Stack

# With fewer samples, a share is mostly chance.
_MIN_SAMPLES = 24
_MAX_LINES_PER_STATEMENT = 8
# These are torch's functions for a module's call and for a backward.
_RUNS_MODEL = ("_call_impl", "_engine_run_backward")
_LOOP = re.compile(r"\s*(for|while|async for)\b")
# Adding an item takes the same time however many there are.
_ADDS_ITEM = re.compile(r"[\w.\[\]'\"]+\.(append|add)\(")


@dataclass(frozen=True)
class SlowLine:
    # The calls and the loops that lead from the training loop to the line, and then the line.
    path: Stack
    share: float
    # Most of its time is spent in a module's call or in a backward.
    runs_model: bool

    @property
    def position(self) -> Position:
        """The innermost of the user's lines or, if there is none, of a library's."""
        own = [position for position in self.path if frames.origin(position[0].co_filename) == "user"]
        return (own or self.path)[-1]

    def words(self) -> set[str]:
        """Returns the names that its lines use, and those from which their local variables are made."""
        words: set[str] = set()
        for code, line in self.path:
            text = _statement_at(code.co_filename, line) + _short_body(code.co_filename, line)
            used = set(re.findall(r"\w+", _ADDS_ITEM.sub("", text)))
            words |= used
            for statement in source.statements([code.co_filename]):
                is_local = statement.function == code.co_name and len(statement.target) == 1
                if is_local and statement.effect == "assigns" and statement.target[0] in used:
                    words |= statement.uses
        return words


def find_slow_line(samples: Sequence[tuple[Stack, float]], training: Stack, min_share: float) -> SlowLine | None:
    """Returns the innermost line or loop that has this share of the time.

    `training` is the stack as a step closes. Its lines and loops hold all of the training, and so say nothing.
    """
    if len(samples) < _MIN_SAMPLES:
        return None
    by_stack: dict[Stack, float] = defaultdict(float)
    for stack, seconds in samples:
        by_stack[stack] += seconds
    outer = set(_lines_and_loops(training))
    # A line may be reached from several callers, and its time is that of all its paths.
    paths_to: dict[Position, dict[Stack, float]] = defaultdict(lambda: defaultdict(float))
    in_model: dict[Position, float] = defaultdict(float)
    for stack, seconds in by_stack.items():
        path = tuple(dict.fromkeys(position for position in _lines_and_loops(stack) if position not in outer))
        runs_model = any(code.co_name in _RUNS_MODEL and (code, line) not in training for code, line in stack)
        for depth, position in enumerate(path, start=1):
            paths_to[position][path[:depth]] += seconds
            if runs_model:
                in_model[position] += seconds
    total = sum(by_stack.values())
    lines = []
    for position, paths in paths_to.items():
        seconds = sum(paths.values())
        if seconds >= min_share * total:
            usual_path = max(paths, key=paths.__getitem__)
            lines.append(SlowLine(usual_path, seconds / total, runs_model=in_model[position] > seconds / 2))
    return max(lines, key=lambda line: (len(line.path), line.share), default=None)


def _lines_and_loops(stack: Stack) -> Iterator[Position]:
    """Yields each line outside torch and Python, after the first lines of the loops that it is in."""
    for code, line in stack:
        if frames.origin(code.co_filename) != "plumbing":
            for header in _loops_around(code.co_filename, line, code.co_firstlineno):
                yield code, header
            yield code, line


def _loops_around(file: str, line: int, first_line: int) -> list[int]:
    """Returns the lines on which the loops around a line begin, outermost first."""
    lines = frames.source_lines(file)
    if not 0 < line <= len(lines):
        return []
    headers = []
    indent = _indent(lines[line - 1])
    for number in range(line - 1, first_line - 1, -1):
        text = lines[number - 1]
        # The closing bracket of a long header stands at the header's own indent.
        if text.strip()[:1] not in ("", "#", ")", "]") and _indent(text) < indent:
            indent = _indent(text)
            if _LOOP.match(text):
                headers.append(number)
    return headers[::-1]


def _short_body(file: str, line: int) -> str:
    """Returns the body of a short loop that begins on this line. Samples land at its end, whichever line is slow."""
    lines = frames.source_lines(file)[line - 1 : line + _MAX_LINES_PER_STATEMENT]
    if not lines or not _LOOP.match(lines[0]):
        return ""
    body = list(takewhile(lambda text: _indent(text) > _indent(lines[0]), lines[1:]))
    return " ".join(text.partition("  #")[0] for text in body) if len(body) < _MAX_LINES_PER_STATEMENT else ""


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _statement_at(file: str, line: int) -> str:
    """Returns a line without its comment, and with the lines that follow until its brackets are closed."""
    text = ""
    for part in frames.source_lines(file)[line - 1 : line - 1 + _MAX_LINES_PER_STATEMENT]:
        text += part.partition("  #")[0] + " "
        if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
            break
    return text
