"""Shows an observer each layer that runs inside a watched forward, on one thread and with no hook on any module."""

import sys
import threading
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.compiler import is_compiling

from gradwatch.probes.dynamo import opaque, wrapper

# "checkpointed": a reentrant checkpoint has turned gradients off, and will run the layer again if backward gets there.
Mode = Literal["gradients", "checkpointed", "no_grad"]
Observer = Callable[[nn.Module, Mode, Any], None]

SLOT = "_compiled_call_impl"
_FRAMES_TO_CHECKPOINT = 8

# By thread, and then by who asked. Every call of a module in the process looks whether it is empty.
observers: dict[int, dict[object, Observer]] = {}


class _Calls(threading.local):
    mode: Mode = "gradients"
    is_compiled = False


_calls = _Calls()


def observe(key: object, observer: Observer) -> None:
    observers.setdefault(threading.get_ident(), {})[key] = observer


def release(key: object) -> None:
    for thread, own in list(observers.items()):
        if own.pop(key, None) and not own:
            observers.pop(thread, None)


@wrapper
def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    compiled = module.__dict__.get(SLOT)
    run = module._call_impl if compiled is None else compiled
    if is_compiling() or _calls.is_compiled:
        return run(*args, **kwargs)
    outer = _calls.mode
    try:
        mode = _calls.mode = _mode(outer)
        _calls.is_compiled = compiled is not None or "dynamo_ctx" in module.__dict__
        output = run(*args, **kwargs)
    finally:
        _calls.mode, _calls.is_compiled = outer, False
    _show(module, mode, output)
    return output


@opaque
def _mode(outer: Mode) -> Mode:
    if torch.is_grad_enabled():
        return "gradients"
    frame: Any = sys._getframe(1)
    for _ in range(_FRAMES_TO_CHECKPOINT if outer == "gradients" else 0):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name == "forward" and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return "checkpointed"
    return "no_grad" if outer == "gradients" else outer


@opaque
def _show(module: nn.Module, mode: Mode, output: Any) -> None:
    for observer in list(observers.get(threading.get_ident(), {}).values()):
        observer(module, mode, output)
