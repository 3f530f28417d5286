"""Gives a parameter the state that its optimizer starts with. Most make it at the first step, and some when built."""

import dis
import inspect
import itertools
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.support.interrupts import pass_on
from gradwatch.support.weak_map import WeakMap

# By the optimizer's class. The answer takes a disassembly of its methods, and is needed for every parameter.
_made_when_built = WeakMap[type, bool]()


def check(optimizer: Optimizer, group: dict[str, Any], name: str) -> None:
    """Raises if the parameter of this name, once it has no state, could not be given any."""
    if _is_made_when_built(type(optimizer)):
        device = group["params"][0].device if group["params"] else "cpu"
        try:
            _build(optimizer, group, torch.ones(2, 2, device=device))
        except Exception as error:
            pass_on(error)
            raise RuntimeError(
                f"resync() cannot start the state of `{name}` afresh, as {type(optimizer).__name__} makes its state "
                "when it is built: build the optimizer again, and then call resync(). Nothing was changed"
            ) from error


def give(optimizer: Optimizer, group: dict[str, Any], tensor: Tensor) -> None:
    """Gives a parameter its first state, unless the optimizer will make that by itself at its next step."""
    if _is_made_when_built(type(optimizer)) and (state := _build(optimizer, group, tensor)):
        optimizer.state[tensor] = state


def _build(optimizer: Optimizer, group: dict[str, Any], tensor: Tensor) -> Any:
    """Builds a second optimizer of the same class, and returns the state that it makes for a tensor like this."""
    # The stand-in takes whatever hooks the constructor puts on its parameters.
    stand_in = tensor.detach().requires_grad_()
    accepted = inspect.signature(type(optimizer).__init__).parameters
    arguments = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    own_group = {key: value for key, value in group.items() if key != "param_names"} | {"params": [stand_in]}
    return type(optimizer)([own_group], **arguments).state.get(stand_in)


def _is_made_when_built(kind: type) -> bool:
    """Returns whether the class's constructor, or a method that it calls, puts a parameter into `self.state`."""
    is_made = _made_when_built.get(kind)
    if is_made is None:
        is_made = _made_when_built[kind] = any(map(_fills_state, _constructor_code(kind)))
    return is_made


def _constructor_code(kind: type) -> list[CodeType]:
    """Returns the code of `__init__` and `add_param_group` in the class and its bases, and of their callees."""
    methods = [
        (name, inspect.unwrap(method))
        for base in kind.__mro__
        if base not in (object, Optimizer)
        for name, method in vars(base).items()
        if type(method) is FunctionType
    ]
    entries = [method.__code__ for name, method in methods if name in ("__init__", "add_param_group")]
    called = [method.__code__ for name, method in methods if any(name in code.co_names for code in entries)]
    return entries + called


def _fills_state(code: CodeType) -> bool:
    """Returns whether the code has `.state[variable]`, `.state.update` or `.state.setdefault`."""
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname == "LOAD_ATTR" and instruction.argval == "state":
            loads_a_key = following.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
            if loads_a_key or following.argval in ("update", "setdefault"):
                return True
    return False
