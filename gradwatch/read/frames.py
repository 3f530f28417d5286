"""Tells the user's code from libraries, and reads frames without keeping anything alive."""

from __future__ import annotations

import functools
import importlib.util
import linecache
import os
import sys
import sysconfig
import threading
import tokenize
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, GetSetDescriptorType, MemberDescriptorType
from typing import TYPE_CHECKING, Literal

from gradwatch.read import gc_pause
from gradwatch.read.frame_locals import variables
from gradwatch.records import Site
from gradwatch.support import notebooks
from gradwatch.support.interrupts import pass_on, tolerating
from gradwatch.support.masking import mask_source

if TYPE_CHECKING:
    from torch import nn

Origin = Literal["user", "library", "plumbing"]
Position = tuple[CodeType, int]
# The positions of a thread's frames, outermost first.
Stack = tuple[Position, ...]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMOS = os.path.join(_PACKAGE, "demos", "")
# Not imported: a script may fail before torch is loaded, or in loading it.
_TORCH = os.path.dirname(getattr(importlib.util.find_spec("torch"), "origin", None) or __file__) + os.sep
_PYTHON = (os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("scripts") + os.sep)
_MAX_MEMBERS_SEARCHED = 256
_LONGEST_LINE = 200
_LONGEST_LINE_READ = 20_000
_GENERATED = ("<frozen", "<eval_with_key", "<dynamo", "<torch")


@functools.lru_cache(maxsize=8192)
def origin(file: str) -> Origin:
    """Returns whose file it is. Plumbing is gradwatch, torch and Python; a library is any other installed package."""
    if file.startswith(_DEMOS):
        return "user"
    if file.startswith((_PACKAGE, _TORCH, *_GENERATED)):
        return "plumbing"
    if "site-packages" in file or "dist-packages" in file:
        return "library"
    return "plumbing" if file.startswith(_PYTHON) else "user"


def package_of(file: str) -> str | None:
    """Returns the name of the library that a file belongs to, or None if it is no library's."""
    if origin(file) != "library":
        return None
    inside = file.rpartition("-packages" + os.sep)[2]
    return inside.partition(os.sep)[0].removesuffix(".py")


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yields this thread's frames, innermost first, without the caller's own.

    A frame that one of its own variables refers to is a cycle, which keeps every caller's tensors until a collection.
    """
    frame = frame or sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack_of(thread_id: int) -> Stack:
    """Returns where any thread stands; nothing if it has ended."""
    # Python 3.11 deadlocks if a collection begins inside this call and frees a `threading.local`.
    with gc_pause.paused():
        return _positions(sys._current_frames().get(thread_id))


def of_other_threads() -> list[FrameType]:
    """Returns the innermost frame of each other thread."""
    with gc_pause.paused():
        innermost = sys._current_frames()
    del innermost[threading.get_ident()]
    return list(innermost.values())


def _positions(innermost: FrameType | None) -> Stack:
    if innermost is None:
        return ()
    return tuple((frame.f_code, frame.f_lineno or _last_line(frame)) for frame in stack(innermost))[::-1]


def _last_line(frame: FrameType) -> int:
    """The jump at the end of a loop can have no line, and it is just there that a thread gives way to the sampler."""
    earlier = [line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti]
    return earlier[-1] if earlier else frame.f_code.co_firstlineno


def script_file() -> str | None:
    """Returns the file of `__main__`, if it is the user's."""
    file = attributes(sys.modules.get("__main__")).get("__file__")
    return file if type(file) is str and origin(file) == "user" else None


def error_frames(error: BaseException) -> list[FrameType]:
    """Returns the frames that an exception has left, innermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


class Locator:
    """Finds where the user's code is, cheaply enough for every step: it first tries the depth that was right before."""

    def __init__(self) -> None:
        self._depth = 0
        self._code: CodeType | None = None

    def find(self) -> Position | None:
        """Returns the innermost line of the user's code or, if there is none, of a library such as a trainer."""
        try:
            if self._depth and (known := sys._getframe(self._depth)).f_code is self._code:
                return known.f_code, known.f_lineno
        except ValueError as error:  # the stack is less deep
            pass_on(error)
        caller: FrameType | None = sys._getframe(1)
        depth = 1
        fallback = None
        while (frame := caller) is not None:
            whose = origin(frame.f_code.co_filename)
            if whose == "user":
                self._depth = depth
                self._code = frame.f_code
                return frame.f_code, frame.f_lineno
            if whose == "library" and fallback is None:
                fallback = frame.f_code, frame.f_lineno
            caller = frame.f_back
            depth = depth + 1
        return fallback


def user_position() -> Position | None:
    return Locator().find()


def user_lines() -> tuple[Position, ...]:
    """Returns each line of the user's that this thread is in, so that two callers of one function differ."""
    return tuple((frame.f_code, frame.f_lineno) for frame in stack() if origin(frame.f_code.co_filename) == "user")


def in_functional_call() -> bool:
    """Says whether `torch.func.functional_call` is running. It swaps a module's tensors for one call."""
    return any(frame.f_code.co_name == "_functional_call" for frame in stack())


def user_site() -> Site | None:
    return site_at(user_position())


def error_site(error: BaseException) -> Site | None:
    """Returns the innermost line of the user's code in a traceback, or else on the stack."""
    return raising_site(error) or user_site()


def raising_site(error: BaseException) -> Site | None:
    positions = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    for code, line in reversed(positions):
        if origin(code.co_filename) == "user":
            return site_at((code, line))
    return None


def site_at(position: Position | None) -> Site | None:
    if position is None:
        return None
    code, line = position
    return site(code.co_filename, line or 0, code.co_name)


def site(file: str, line: int, function: str) -> Site:
    """Returns a line with its source. All source enters the records here.

    The text is masked before it is cut, since a cut can hide a secret from the mask.
    """
    text = "".join(source_lines(file)[line - 1 : line]).strip()[:_LONGEST_LINE_READ]
    return Site(notebooks.cell_of(file) or _shorten(file), line, function, mask_source(text)[:_LONGEST_LINE])


def source_lines(file: str) -> list[str]:
    """Returns the lines of a file or of a notebook's cell.

    Notebooks put their cells in linecache. For a real file, linecache would swallow a signal handler's TimeoutError.
    """
    return linecache.getlines(file) if file in linecache.cache else _read_lines(file)


@functools.lru_cache(maxsize=256)
def _read_lines(file: str) -> list[str]:
    with tolerating(OSError, SyntaxError, ValueError), tokenize.open(file) as source:
        return source.readlines()
    return []


def _shorten(file: str) -> str:
    try:
        return file.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError as error:  # the working directory was deleted
        pass_on(error)
        return file


def selves(frames: Iterable[FrameType]) -> Iterator[nn.Module]:
    """Yields the modules whose methods these frames run."""
    for frame in frames:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = variables(frame).get("self")
            if issubclass(type(owner), sys.modules["torch"].nn.Module):
                yield owner  # type: ignore[misc]


def variable_name(value: object) -> str | None:
    """Returns the name of the user's variable that holds this object."""
    variable = variable_of(value)
    return variable[1] if variable else None


def variable_of(value: object) -> tuple[str, str] | None:
    """Returns the function and the name of the user's outermost variable that holds this object.

    A caller's name says more than that of a function's argument.
    """
    for frame in reversed(list(stack())):
        if origin(frame.f_code.co_filename) == "user":
            for name, held in variables(frame).items():
                if held is value and name != "self" and name[0] != "_":
                    return frame.f_code.co_name, name
    return None


def member_name(value: object) -> str | None:
    """Returns the attribute or the key under which a variable of the user's holds this. It may come from data."""
    for frame in stack():
        if origin(frame.f_code.co_filename) != "user":
            continue
        for held in variables(frame).values():
            store = held if type(held) is dict else attributes(held)
            if len(store) > _MAX_MEMBERS_SEARCHED:
                continue
            for key, member in list(store.items()):
                if member is value and type(key) is str and key.isidentifier():
                    return key
    return None


def attributes(held: object) -> dict[str, object]:
    """Returns an object's `__dict__`, through Python's own descriptor so that none of the user's code runs."""
    for kind in type.__dict__["__mro__"].__get__(type(held)):
        descriptor = type.__dict__["__dict__"].__get__(kind).get("__dict__")
        if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType):
            namespace = descriptor.__get__(held)
            return namespace if type(namespace) is dict else {}
    return {}


def value_of(function: str, name: str) -> object:
    """Returns what a function's variable holds now. Each cell of a notebook is a new `<module>`."""
    own = (frame for frame in stack() if frame.f_code.co_name == function)
    return next((variables(frame).get(name) for frame in own if origin(frame.f_code.co_filename) == "user"), None)
