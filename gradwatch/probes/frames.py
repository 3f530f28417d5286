"""Tells the user's code from libraries, and reads frames without keeping anything alive."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Literal

import torch

from gradwatch.records import Site

Origin = Literal["user", "library", "plumbing"]
Position = tuple[CodeType, int]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMOS = os.path.join(_PACKAGE, "demos", "")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYTHON = (os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("scripts") + os.sep)
_GENERATED = ("<frozen", "<eval_with_key", "<dynamo", "<torch")


@functools.lru_cache(maxsize=8192)
def origin(file: str) -> Origin:
    """Plumbing is gradwatch, torch and Python itself; a library is any other installed package."""
    if file.startswith(_DEMOS):
        return "user"
    if file.startswith((_PACKAGE, _TORCH, *_GENERATED)):
        return "plumbing"
    if "site-packages" in file or "dist-packages" in file:
        return "library"
    return "plumbing" if file.startswith(_PYTHON) else "user"


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """This thread's frames, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def error_frames(error: BaseException) -> list[FrameType]:
    """The frames that an exception has left, innermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


def user_position(frame: FrameType | None = None) -> Position | None:
    """Where the user's code is now: cheap enough for every step. An installed trainer stands in for a missing user."""
    frame, fallback = frame or sys._getframe(1), None
    while frame is not None:
        whose = origin(frame.f_code.co_filename)
        if whose == "user":
            return frame.f_code, frame.f_lineno
        if whose == "library" and fallback is None:
            fallback = frame.f_code, frame.f_lineno
        frame = frame.f_back
    return fallback


def in_functional_call() -> bool:
    """`torch.func.functional_call` puts other tensors in a module's place for the length of one call."""
    return any(frame.f_code.co_name == "_functional_call" for frame in stack())


def user_site() -> Site | None:
    return site_at(user_position())


def error_site(error: BaseException) -> Site | None:
    """The innermost line of the user's code in a traceback, or else on the stack."""
    lines = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return site_at(next((at for at in reversed(lines) if origin(at[0].co_filename) == "user"), None)) or user_site()


def site_at(position: Position | None) -> Site | None:
    return site(position[0].co_filename, position[1] or 0, position[0].co_name) if position else None


def site(file: str, line: int, function: str) -> Site:
    return Site(_shorten(file), line, function, linecache.getline(file, line).strip()[:200])


def _shorten(file: str) -> str:
    try:
        return file.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:  # the working directory was deleted
        return file


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables."""
    view = frame.f_locals
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(view) if type(view) is dict else {}
    copy = dict(view)
    # Before Python 3.13 that read left a snapshot on the frame, which would keep the user's tensors alive. Leave it
    # only where someone else uses it: the user, through locals(), or a debugger, which writes it back.
    if type(view) is dict and sys.getrefcount(view) <= 3 and type(frame.f_trace) not in (FunctionType, MethodType):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
    return copy


def selves(frames: Iterable[FrameType]) -> Iterator[torch.nn.Module]:
    """The modules whose methods these frames run."""
    for frame in frames:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = variables(frame).get("self")
            if issubclass(type(owner), torch.nn.Module):
                yield owner  # type: ignore[misc]


def variable_name(value: object) -> str | None:
    """What the user calls this object. A caller's name says more than that of a function's argument."""
    for frame in reversed(list(stack())):
        if origin(frame.f_code.co_filename) == "user":
            for name, held in variables(frame).items():
                if held is value and name != "self" and name[0] != "_":
                    return name
    return None
