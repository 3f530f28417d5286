"""Calls back once `import torch` has finished.

Any Python of a job imports this as it starts, under the file's own name. So it loads nothing, and suits old versions.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


class AfterTorch:
    """An import finder, which leaves `sys.meta_path` when it has called back."""

    def __init__(self, callback: "Callable[[], object]") -> None:
        self._callback = callback
        self._finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "torch" or self._finding:
            return None
        import importlib.util

        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        load = loader.exec_module

        # Libraries also look torch up without importing it, so finding it is too early to leave.
        def exec_module(module: object) -> None:
            vars(loader).pop("exec_module", None)
            load(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback()

        loader.exec_module = exec_module
        return spec
