"""Hears of `optimizer.state_dict()`."""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling
from torch.optim import Optimizer

from gradwatch.probes.dynamo import opaque, wrapper


def patch(on_save: Callable[[Optimizer], None]) -> Callable[[], None]:
    """Returns what undoes it. torch's own hook for this is stored on the optimizer."""
    original, tell = Optimizer.state_dict, opaque(on_save)

    @functools.wraps(original)
    @wrapper
    def state_dict(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            tell(optimizer)
        return original(optimizer, *args, **kwargs)

    def restore() -> None:
        if Optimizer.state_dict is state_dict:
            Optimizer.state_dict = original  # type: ignore[method-assign]

    Optimizer.state_dict = state_dict  # type: ignore[method-assign, assignment]
    return restore
