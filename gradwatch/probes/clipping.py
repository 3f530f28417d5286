"""For a few steps after a change, shows which tensors torch's gradient clipping is given."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from gradwatch.probes.dynamo import opaque, wrapper
from gradwatch.probes.private import find
from gradwatch.probes.tensors import is_exactly
from gradwatch.probes.variables import variables

Observer = Callable[[Sequence[Tensor]], None]

# The public functions may have been imported by name, so these, which they call, are wrapped.
_HELPERS = ("_clip_grads_with_norm_", "_group_tensors_by_device_and_dtype")
_CALLERS = ("clip_grad_norm_", "clip_grad_value_")

_observers: dict[object, tuple[int, Observer]] = {}
_wrapped: dict[str, tuple[Any, Any]] = {}
_lock = threading.RLock()


def observe(key: object, observer: Observer) -> None:
    """On this thread."""
    module = find("nn.utils.clip_grad")
    with _lock:
        _observers[key] = threading.get_ident(), observer
        for name in _HELPERS:
            if name not in _wrapped and (original := getattr(module, name, None)):
                _wrapped[name] = original, _wrap(original)
                setattr(module, name, _wrapped[name][1])


def release(key: object) -> None:
    module = find("nn.utils.clip_grad")
    with _lock:
        _observers.pop(key, None)
        for name, (original, ours) in () if _observers else list(_wrapped.items()):
            if getattr(module, name) is ours:
                setattr(module, name, original)
                del _wrapped[name]


def _wrap(helper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(helper)
    @wrapper
    def shown(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            _show()
        return helper(*args, **kwargs)

    return shown


@opaque
def _show() -> None:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("gradwatch."):
        frame = frame.f_back
    given = variables(frame).get("parameters") if frame.f_code.co_name in _CALLERS else None
    for thread, observer in list(_observers.values()) if is_exactly(given, list, tuple) else ():
        if thread == threading.get_ident():
            observer(given)  # type: ignore[arg-type]
