"""The process-wide patches through which observers see forward, backward and step.

Nothing is stored on a model, its class, its parameters or an optimizer, so they still copy, pickle, script and
compile. The patches go in with the first observer and come out with the last.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, MethodType
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import Optimizer

from gradwatch.probes import private
from gradwatch.probes.dynamo import opaque, restore_frame, shell, skip_frame, wrapper

_SLOT = "_compiled_call_impl"


class Observer(Protocol):
    """Events arrive through `handle`, on the thread that caused them. An observer keeps nothing that it is handed."""

    stepped_in_backward: bool

    def handle(self, event: str, *details: Any) -> None: ...

    def expects_backward(self) -> bool: ...


class Shortcut(Protocol):
    """Is offered its thread's events first, and returns True for those that no observer needs."""

    def before_forward(self, module: nn.Module) -> bool: ...

    def after_forward(self, output: Any) -> bool: ...

    def before_backward(self, roots: Any, keeps_graph: bool) -> bool: ...

    def before_step(self, optimizer: Optimizer, caller: FrameType | None) -> bool: ...

    def after_step(self) -> bool: ...


class _Thread(threading.local):
    shortcut: Shortcut | None = None
    in_forward = False
    in_scouted_call = False
    # An observer is at work, and whatever it calls (a user's on_finding) is not training.
    busy = False
    # The id of the frame that runs the outermost optimizer step. It goes stale when that step raises.
    step_frame = 0


_thread = _Thread()
_lock = threading.RLock()
_observers: tuple[Observer, ...] = ()
_members: dict[int, tuple[Observer, weakref.ref[nn.Module]]] = {}
_scout: Callable[[nn.Module | Optimizer], None] | None = None
_undo: list[Callable[[], object]] = []
_graph_task = private.find("_C._current_graph_task_id", lambda: -1)
_in_functorch = private.find("_C._are_functorch_transforms_active")
_jit_trace = private.find("_C._get_tracing_state")
# The flag became a function in torch 2.14.
_fx_trace = private.find("fx._symbolic_trace._get_is_fx_tracing") or functools.partial(
    getattr, private.find("fx._symbolic_trace"), "_is_fx_tracing_flag", False
)
_MODULE_CALL: CodeType | None = private.find("nn.Module._wrapped_call_impl.__code__")
STEP_WRAPPER: CodeType | None = next(
    (
        constant
        for constant in private.find("optim.Optimizer.profile_hook_step.__code__.co_consts", ())
        if isinstance(constant, CodeType)
    ),
    None,
)


def add(observer: Observer) -> None:
    global _observers
    with _lock:
        _observers = (*_observers, observer)
        _update_patches()


def remove(observer: Observer) -> None:
    global _observers
    with _lock:
        _observers = tuple(other for other in _observers if other is not observer)
        for key, (owner, _) in list(_members.items()):
            if owner is observer:
                _members.pop(key, None)
        _update_patches()


def cover(observer: Observer, module: nn.Module) -> None:
    """Calls of this module go to this observer, for as long as both last."""
    key = id(module)
    _members[key] = (observer, weakref.ref(module, functools.partial(_members.pop, key)))


def watcher_of(module: nn.Module) -> Observer | None:
    entry = _members.get(id(module))
    return entry[0] if entry else None


def set_scout(scout: Callable[[nn.Module | Optimizer], None] | None) -> None:
    """`scout` is shown each uncovered module before an outermost call of it, and each optimizer before its step."""
    global _scout
    with _lock:
        _scout = scout
        _update_patches()


def set_shortcut(shortcut: Shortcut) -> None:
    _thread.shortcut = shortcut


def drop_shortcut(shortcut: Shortcut) -> bool:
    """False if it is another thread's."""
    ours = _thread.shortcut is shortcut
    if ours:
        _thread.shortcut = None
    return ours


def in_backward() -> bool:
    return bool(_graph_task() != -1)


@opaque
def deliver(observer: Observer, event: str, *details: Any) -> None:
    if not _thread.busy:
        try:
            _thread.busy = True
            observer.handle(event, *details)
        finally:
            _thread.busy = False


def _get_call(module: nn.Module) -> Any:
    # Runs on every module call in the process. Module.__getattr__ would mask an AttributeError from here.
    attributes = module.__dict__
    if is_dynamo_compiling() or _thread.in_forward:
        return attributes.get(_SLOT)
    # Only Module.__call__ gets the wrapper: Dynamo's guards, scripting and getattr see the real value.
    if (id(module) in _members or "dynamo_ctx" in attributes or _scout) and sys._getframe(1).f_code is _MODULE_CALL:
        return MethodType(_forward, module)
    return attributes.get(_SLOT)


@shell
def _set_call(module: nn.Module, value: object) -> None:
    module.__dict__[_SLOT] = value


@opaque
def _observer_of(module: nn.Module) -> tuple[Observer | None, nn.Module]:
    """The observer of a real call: not one that is being traced, transformed or recomputed for a checkpoint."""
    if is_compiling() or _graph_task() != -1 or _in_functorch() or _jit_trace() or _fx_trace():
        return None, module
    if "dynamo_ctx" in module.__dict__:  # the wrapper that torch.compile(model) returns
        module = module.__dict__["_modules"].get("_orig_mod", module)
    if _scout and id(module) not in _members and not (_thread.in_scouted_call or _thread.busy):
        _scout(module)
    return watcher_of(module), module


@wrapper
def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    call = module.__dict__.get(_SLOT)
    if call is None:
        call = module._call_impl
    observer, watched = _observer_of(module)
    if observer is None:
        outer, _thread.in_scouted_call = _thread.in_scouted_call, True
        try:
            return call(*args, **kwargs)
        finally:
            _thread.in_scouted_call = outer
    if not ((shortcut := _thread.shortcut) and shortcut.before_forward(watched)):
        deliver(observer, "before_forward", watched)
    try:
        _thread.in_forward = True
        output = call(*args, **kwargs)
    except Exception as error:
        deliver(observer, "forward_failed", error)
        raise
    finally:
        _thread.in_forward = False
    if not ((shortcut := _thread.shortcut) and shortcut.after_forward(output)):
        deliver(observer, "after_forward", watched, output)
    return output


@opaque
def _backward_observers() -> tuple[Observer, ...]:
    # A nested backward belongs to a reentrant checkpoint, inside one that has been seen.
    if _in_functorch() or _graph_task() != -1:
        return ()
    if STEP_WRAPPER and _observers:
        skip_frame(STEP_WRAPPER)  # torch._dynamo.reset() can clear the mark
    if len(_observers) < 2:
        return _observers
    return tuple(observer for observer in _observers if observer.expects_backward()) or _observers


def _wrap_engine(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    @wrapper
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return run(roots, *args, **kwargs)
        # torch passes the gradients, retain_graph, create_graph and inputs by position.
        keeps_graph = len(args) > 1 and bool(args[1])
        if (shortcut := _thread.shortcut) and shortcut.before_backward(roots, keeps_graph):
            observers = _observers
        else:
            observers = _backward_observers()
            inputs = None if kwargs.get("accumulate_grad") or len(args) < 4 else args[3]
            for observer in observers:
                deliver(observer, "before_backward", roots, keeps_graph, inputs)
        try:
            result = run(roots, *args, **kwargs)
        except Exception as error:
            for observer in observers:
                deliver(observer, "backward_failed", roots, error)
            raise
        for observer in observers:
            if observer.stepped_in_backward:
                deliver(observer, "after_backward")
        return result

    return run_backward


@opaque
def _begin_step(optimizer: Optimizer, frame: FrameType, has_closure: bool) -> None:
    # Hooks fire again for super().step() and for the optimizer inside a wrapper.
    outer = frame.f_back if _thread.step_frame else None
    while outer is not None:
        if outer.f_code is STEP_WRAPPER:
            return
        outer = outer.f_back
    _thread.step_frame = id(frame)
    if (shortcut := _thread.shortcut) and not has_closure and shortcut.before_step(optimizer, frame.f_back):
        return
    if _scout and not _thread.busy:
        _scout(optimizer)
    for observer in _observers:
        deliver(observer, "before_step", optimizer, has_closure)


@shell
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_compiling():
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        _begin_step(optimizer, sys._getframe(1), closure is not None)


@shell
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_compiling() and _thread.step_frame == id(sys._getframe(1)):
        _thread.step_frame = 0
        if not ((shortcut := _thread.shortcut) and shortcut.after_step()):
            for observer in _observers:
                deliver(observer, "after_step", optimizer)


@opaque
def _note_registration(module: nn.Module, name: str) -> None:
    if observer := watcher_of(module):
        deliver(observer, "registered", module, name)


@shell
def _registered(module: nn.Module, name: str, value: object) -> None:
    if not is_compiling():
        _note_registration(module, name)


def _update_patches() -> None:
    if not _observers and not _scout:
        while _undo:
            _undo.pop()()
    elif not _undo:
        for probe, install in (("forward", _patch_forward), ("backward", _patch_backward), ("step", _patch_step)):
            if not private.missing(probe):
                install()
        _undo.append(nn.modules.module.register_module_parameter_registration_hook(_registered).remove)
        _undo.append(nn.modules.module.register_module_module_registration_hook(_registered).remove)


def _patch_forward() -> None:
    original = nn.Module.__dict__[_SLOT]
    # jit.unused: TorchScript otherwise tries to compile every property of a module.
    setattr(nn.Module, _SLOT, torch.jit.unused(property(shell(_get_call), _set_call)))  # type: ignore[arg-type]
    _undo.append(lambda: setattr(nn.Module, _SLOT, original))


def _patch_backward() -> None:
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward
    # A wrapper of ours that someone else wrapped in turn could not be taken out, and still reports.
    if _buried.count(original):
        return
    ours = autograd._engine_run_backward = _wrap_engine(original)

    def restore() -> None:
        if autograd._engine_run_backward is ours:
            autograd._engine_run_backward = original
        else:
            _buried.append(autograd._engine_run_backward)

    _undo.append(restore)


_buried: list[Callable[..., Any]] = []


def _patch_step() -> None:
    # With torch's hook-calling wrapper left in Python, the hooks also fire around a compiled step.
    if STEP_WRAPPER:
        skip_frame(STEP_WRAPPER)
        _undo.append(functools.partial(restore_frame, STEP_WRAPPER))
    _undo.append(private.find("optim.optimizer.register_optimizer_step_pre_hook")(_before_step).remove)
    _undo.append(private.find("optim.optimizer.register_optimizer_step_post_hook")(_after_step).remove)


def _forget_in_child() -> None:
    """A forked DataLoader worker is not the training process, and may have inherited a held lock."""
    global _observers, _scout, _lock
    _observers, _scout, _lock = (), None, threading.RLock()
    _members.clear()
    _thread.shortcut = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
