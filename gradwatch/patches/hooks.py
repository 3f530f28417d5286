"""The process-wide patches through which watchers see forward, backward and step.

Nothing is stored on a model, its class, its parameters or an optimizer, so they still copy, pickle, script and
compile. The patches go in with the first watcher and come out with the last.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from time import perf_counter
from types import CodeType, FrameType, MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradwatch.patches import (
    cuda_graphs,
    data_parallel,
    data_setter,
    module_calls,
    optimizer_hooks,
    optimizer_state,
    running_backwards,
)
from gradwatch.patches.dynamo import opaque, restore_frame, shell, skipping, wrapper
from gradwatch.patches.module_calls import SLOT, observers
from gradwatch.patches.optimizer_hooks import STEP_WRAPPER, is_inside_step
from gradwatch.patches.patch import Patch, patch
from gradwatch.patches.running_backwards import unlabelled
from gradwatch.patches.state import Finder, Stepped, Watcher, awaited_calls, members, thread
from gradwatch.patches.watchers import watchers
from gradwatch.read import frames, private
from gradwatch.read.private import graph_task, in_functorch, jit_trace
from gradwatch.support.locks import reentrant_lock

_lock = reentrant_lock()
_finder: Finder | None = None
_undo: list[Callable[[], object]] = []
_handles: list[RemovableHandle] = []
_postponed = False
_hook_locator = frames.Locator()
# The flag became a function in torch 2.14.
_fx_trace = private.find("fx._symbolic_trace._get_is_fx_tracing") or functools.partial(
    getattr, private.find("fx._symbolic_trace"), "_is_fx_tracing_flag", False
)
_skip_step_wrapper = skipping(STEP_WRAPPER) if STEP_WRAPPER else int
_MODULE_CALL: CodeType | None = private.find("nn.Module._wrapped_call_impl.__code__")


def add(watcher: Watcher) -> None:
    with _lock:
        watchers.add(watcher)
        _update_patches()


def remove(watcher: Watcher) -> None:
    with _lock:
        watchers.remove(watcher)
        for key, (owner, _) in list(members.items()):
            if owner is watcher:
                members.pop(key, None)
        _update_patches()


def cover(watcher: Watcher, module: nn.Module) -> None:
    """Sends the calls of this module to this watcher, for as long as both last."""
    key = id(module)
    members[key] = (watcher, weakref.ref(module, functools.partial(members.pop, key)))


def uncover(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        members.pop(id(module), None)


def watcher_of(module: nn.Module) -> Watcher | None:
    entry = members.get(id(module))
    return entry[0] if entry else None


def set_finder(finder: Finder | None) -> Finder | None:
    """Returns the finder that it has replaced."""
    global _finder
    with _lock:
        earlier = _finder
        _finder = finder
        _update_patches()
    return earlier


@shell
def _get_call(module: nn.Module) -> Any:
    # This runs on every module call in the process. Module.__getattr__ would mask an AttributeError from here.
    # Only Module.__call__ gets a wrapper: Dynamo's guards, scripting and getattr see the real value.
    if is_dynamo_compiling():
        return module.__dict__.get(SLOT)
    if thread.in_forward:
        if observers and module_calls.are_shown() and sys._getframe(1).f_code is _MODULE_CALL:
            return MethodType(module_calls.call, module)
        return module.__dict__.get(SLOT)
    if (journal := thread.journal) and journal.module() is module and sys._getframe(1).f_code is _MODULE_CALL:
        return journal.forward
    if id(module) not in members:
        attributes = module.__dict__
        if attributes.get("_parameters"):
            thread.other_model_ran = perf_counter()
        if not _finder and "dynamo_ctx" not in attributes:
            return attributes.get(SLOT)
    if sys._getframe(1).f_code is _MODULE_CALL:
        return MethodType(forward, module)
    return module.__dict__.get(SLOT)


@shell
def _set_call(module: nn.Module, value: object) -> None:
    module.__dict__[SLOT] = value


@opaque
def _uncompiled(event: Callable[..., None], *details: object) -> None:
    event(*details)


@wrapper
def forward(called: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    attributes = called.__dict__
    call = attributes.get(SLOT)
    if call is None:
        call = called._call_impl
    module = called
    entry = None
    # Only a real call counts: not one that is being traced, transformed or recomputed for a checkpoint.
    if not (is_compiling() or graph_task() != -1 or in_functorch() or jit_trace() or _fx_trace()):
        if "dynamo_ctx" in attributes:  # the wrapper that torch.compile(model) returns
            module = attributes["_modules"].get("_orig_mod", module)
            thread.compiled_wrapper = weakref.ref(called)
        entry = members.get(id(module))
        if entry is None and (finder := _finder) and not thread.in_unwatched_call:
            _uncompiled(finder.before_forward, module)
            entry = members.get(id(module))
    if entry is None:
        outer = thread.in_unwatched_call
        try:
            thread.in_unwatched_call = True
            return call(*args, **kwargs)
        finally:
            thread.in_unwatched_call = outer
    watcher = entry[0]
    if watcher in watchers.resting:
        watchers.wake(watcher)
    if callback := awaited_calls.pop(id(module), None):
        _uncompiled(callback, module)
    watcher.handle(watcher.before_forward, module)
    if observers:
        call = MethodType(module_calls.call, called)
    try:
        thread.in_forward = True
        output = call(*args, **kwargs)
    except Exception as error:
        tell_of_forward_error(watcher, error)
        raise
    finally:
        thread.in_forward = False
    watcher.handle(watcher.after_forward, module, output)
    return output


@opaque
def tell_of_forward_error(watcher: Watcher, error: Exception) -> None:
    was_told = thread.failure_told
    thread.failure_told = False
    if not was_told:
        watcher.handle(watcher.forward_failed, error, error)


def _wrap_engine(installed: Patch) -> Callable[..., Any]:
    run = installed.original

    @functools.wraps(run)
    @wrapper
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not installed.is_active:
            return run(roots, *args, **kwargs)
        _skip_step_wrapper()  # torch._dynamo.reset() can clear the mark
        # After the gradients, torch passes retain_graph, create_graph and the inputs by position.
        journal = thread.journal
        if not (journal and len(args) > 2 and not args[2] and journal.begin_backward(roots, args[1])):
            return _backward(run, roots, args, kwargs)
        try:
            result = run(roots, *args, **kwargs)
        except Exception as error:
            for watcher in watchers.awake:
                watcher.handle(watcher.backward_failed, roots, error)
            raise
        if stepped := journal.end_backward(roots):
            _tell_of_updates(stepped, watchers.awake, sys._getframe(1))
        return result

    return run_backward


@wrapper
def _backward(run: Callable[..., Any], roots: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a backward that no journal has taken, and tells the watchers of it."""
    # A nested backward belongs to a reentrant checkpoint, inside one that has been seen.
    if is_compiling() or in_functorch() or graph_task() != -1:
        return run(roots, *args, **kwargs)
    keeps_graph, makes_graph, inputs = args[1:4] if len(args) > 3 else (False, False, None)
    if kwargs.get("accumulate_grad"):
        inputs = None
    hearing = _hearing_backward(roots)
    owners = []
    for watcher in hearing:
        if running := watcher.handle(watcher.before_backward, roots, (keeps_graph, inputs, len(hearing) > 1)):
            owners.append((watcher, running))
    stepped: Stepped = []
    try:
        if unlabelled.setdefault(None, stepped) is not stepped:
            running_backwards.label(stepped)
        result = run(roots, *args, **kwargs)
    except Exception as error:
        for watcher in hearing:
            watcher.handle(watcher.backward_failed, roots, error)
        raise
    finally:
        if unlabelled.get(None) is stepped:
            unlabelled.clear()
        else:
            running_backwards.remove_label()
    for watcher, running in owners:
        running.end_backward()
        watcher.handle(watcher.after_backward, roots, inputs)
    if makes_graph:
        for watcher in hearing:
            watcher.handle(watcher.backward_made_graph, result)
    if stepped:
        _tell_of_updates(stepped, hearing, sys._getframe(1))
    return result


@opaque
def _hearing_backward(roots: Any) -> tuple[Watcher, ...]:
    _give_back_step()
    if _postponed:
        _update_patches()
    if (finder := _finder) and not any(watcher.expects_backward() for watcher in watchers.awake):
        finder.before_backward(roots)
    return watchers.hearing_backward(roots) if watchers.are_several else watchers.awake


@opaque
def _give_back_step() -> None:
    if thread.journal:
        thread.journal.give_back()


@opaque
def _tell_of_updates(stepped: Stepped, hearing: Iterable[Watcher], caller: FrameType) -> None:
    """Reports the optimizers that hooks have stepped inside a backward, unless that is a closure's."""
    _give_back_step()
    if is_inside_step(caller):
        return
    if finder := _finder:
        for optimizer, _ in stepped:
            finder.before_update(optimizer)
    for watcher in hearing:
        watcher.handle(watcher.backward_updated, stepped)


@opaque
def _find_hook() -> frames.Position | None:
    return _hook_locator.find()


@shell
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_dynamo_compiling():
        return
    frame = sys._getframe(1)
    # Hooks fire again for super().step(), and for an optimizer inside a wrapper or a closure.
    if thread.step_frame and graph_task() == -1 and is_inside_step(frame.f_back):
        return
    has_closure = (args[1] if len(args) > 1 else kwargs.get("closure")) is not None
    if (journal := thread.journal) and journal.before_update(optimizer, has_closure):
        thread.step_frame = id(frame)
        return
    if is_compiling():
        return
    if graph_task() != -1 and (stepped := running_backwards.current()) is not None:
        stepped.append((optimizer, _find_hook()))
        return
    if is_inside_step(frame.f_back):
        return
    _give_back_step()
    thread.step_frame = id(frame)
    if finder := _finder:
        _uncompiled(finder.before_update, optimizer)
    if watchers.resting:
        watchers.wake_owners_of(optimizer)
    for watcher in watchers.awake:
        watcher.handle(watcher.before_update, optimizer, has_closure)


@shell
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_dynamo_compiling() and thread.step_frame == id(sys._getframe(1)):
        thread.step_frame = 0
        if (journal := thread.journal) and journal.after_update(optimizer):
            return
        for watcher in watchers.awake:
            watcher.handle(watcher.after_update, optimizer)


@shell
def _registered(module: nn.Module, name: str, value: object) -> None:
    if is_compiling():
        return
    if finder := _finder:
        _uncompiled(finder.registered, module, value)
    if entry := members.get(id(module)):
        watcher = entry[0]
        watchers.wake(watcher)
        watcher.handle(watcher.edits.registered, module, (name, value))


@shell
def _buffer_registered(module: nn.Module, name: str, value: object) -> None:
    # A buffer that is only assigned anew shows in every step's look at the shapes.
    if not is_compiling() and (entry := members.get(id(module))) and name not in module._buffers:
        watcher = entry[0]
        watcher.handle(watcher.edits.buffer_added, module)


@opaque
def _update_patches() -> None:
    global _postponed
    with _lock:
        wanted = bool(watchers.all or _finder)
        # attach() or detach() may be called from inside one of the user's own hooks. The next backward tries again.
        _postponed = wanted != bool(_handles) and not optimizer_hooks.may_change(len(_handles))
        if wanted and not _undo:
            _install_patches()
        if _postponed:
            return
        if wanted and not _handles:
            _register_hooks()
        while _handles and not wanted:
            _handles.pop().remove()
        while _undo and not wanted:
            _undo.pop()()


def _install_patches() -> None:
    patches = [*data_setter.install(), *optimizer_state.install(), *cuda_graphs.install()]
    if not private.missing("forward"):
        # jit.unused: TorchScript otherwise tries to compile every property of a module.
        getter: object = torch.jit.unused(property(_get_call, _set_call))  # type: ignore[arg-type]
        patches += [patch(nn.Module, SLOT, lambda _: getter), *data_parallel.install()]
    if not private.missing("backward"):
        patches.append(patch(torch.autograd, "_engine_run_backward", _wrap_engine))
    _undo.extend(installed.undo for installed in patches)
    _undo.append(data_setter.trust_no_line)
    if STEP_WRAPPER and not private.missing("step"):
        # With torch's hook-calling wrapper left in Python, the hooks also fire around a compiled step.
        _skip_step_wrapper()
        _undo.append(functools.partial(restore_frame, STEP_WRAPPER))


def _register_hooks() -> None:
    _handles.append(nn.modules.module.register_module_parameter_registration_hook(_registered))
    _handles.append(nn.modules.module.register_module_module_registration_hook(_registered))
    _handles.append(nn.modules.module.register_module_buffer_registration_hook(_buffer_registered))
    if not private.missing("step"):
        _handles.append(private.find("optim.optimizer.register_optimizer_step_pre_hook")(_before_step))
        _handles.append(private.find("optim.optimizer.register_optimizer_step_post_hook")(_after_step))


def _forget_in_child() -> None:
    """A forked DataLoader worker is not the training process, and may have inherited a held lock."""
    global _finder, _lock
    _finder = None
    _lock = reentrant_lock()
    thread.journal = None
    members.clear()
    observers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
