"""Counts the hooks on modules, parameters and optimizers."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from gradwatch.monitors.context import Context
from gradwatch.probes import frames
from gradwatch.probes.holders import source
from gradwatch.records import Finding, Site
from gradwatch.rules.leaks import hook_leak
from gradwatch.tracking.models import Subjects
from gradwatch.tracking.optimizers import Roster
from gradwatch.tracking.search import Searcher

_ON_MODULES = {
    "_forward_hooks": "register_forward_hook",
    "_forward_pre_hooks": "register_forward_pre_hook",
    "_backward_hooks": "register_full_backward_hook",
    "_backward_pre_hooks": "register_full_backward_pre_hook",
}
_ON_TENSORS = {"_backward_hooks": "register_hook", "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook"}
_ON_OPTIMIZERS = {
    "_optimizer_step_pre_hooks": "register_step_pre_hook",
    "_optimizer_step_post_hooks": "register_step_post_hook",
}
_FEW = 2


class HookCounts:
    def __init__(self, context: Context, subjects: Subjects, roster: Roster, searcher: Searcher) -> None:
        self._context = context
        self._subjects = subjects
        self._roster = roster
        self._searcher = searcher
        # The count, and how many times it has risen since it last fell.
        self._counts: dict[tuple[str, str], tuple[int, int]] = {}
        self._sites: dict[tuple[str, str | None], Site | None] = {}

    def sample(self, parameters: Mapping[str, Tensor]) -> None:
        before, self._counts = self._counts, {}
        leaks: dict[tuple[str, str | None], list[tuple[str, int, FunctionType | None]]] = {}
        for owner, method, hooks in self._crowded(parameters):
            count, rises = before.get((owner, method), (0, 0))
            rises = 0 if len(hooks) < count else rises + (len(hooks) > count)
            self._counts[owner, method] = len(hooks), rises
            if hook_leak.is_leak(len(hooks), rises):
                function = _function(next(reversed(hooks.values())))
                leaks.setdefault((method, function and function.__name__), []).append((owner, len(hooks), function))
        findings: dict[str, Finding] = {}
        for (method, name), found in leaks.items():
            owners = [owner for owner, _, _ in found]
            if (method, name) not in self._sites:
                self._sites[method, name] = self._site(method, owners, found[0][2])
            most = max(count for _, count, _ in found)
            findings[f"{method} {name}"] = hook_leak.check(owners, most, method, name, self._sites[method, name])
        self._context.report("hooks", findings)

    def _crowded(self, parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, str, dict[int, Any]]]:
        for name, module in self._subjects.modules():
            attributes = module.__dict__
            for store, method in _ON_MODULES.items():
                if len(hooks := attributes.get(store, ())) > _FEW:
                    yield name or type(module).__name__, method, hooks
        for store, method in _ON_MODULES.items():
            if len(hooks := getattr(nn.modules.module, f"_global{store}", ())) > _FEW:
                yield "every module", method.replace("register_", "register_module_"), hooks
        for name, tensor in parameters.items():
            for store, method in _ON_TENSORS.items():
                if len(hooks := getattr(tensor, store, None) or {}) > _FEW:
                    yield name, method, hooks
        for _, optimizer in self._roster.members():
            for store, method in _ON_OPTIMIZERS.items():
                if len(hooks := optimizer.__dict__.get(store, ())) > _FEW:
                    yield type(optimizer).__name__, method, hooks

    def _site(self, method: str, owners: list[str], function: FunctionType | None) -> Site | None:
        code = function.__code__ if function else None
        files = [code.co_filename] if code and frames.origin(code.co_filename) == "user" else []
        spellings = ((method,), (method.replace("_full", ""),))
        calls = [
            statement
            for statement in source.statements(list(dict.fromkeys(files + self._searcher.files())))
            if statement.effect == "calls" and statement.target[-1:] in spellings
        ]
        words = set(".".join(owners).split("."))

        def likeness(call: source.Statement) -> tuple[bool, bool, int]:
            passes_it = code is not None and (code.co_name in call.uses or code.co_firstlineno == call.line)
            return passes_it, call.function != "__init__", len(words.intersection(call.target))

        if calls:
            return max(calls, key=likeness).site()
        return frames.site(code.co_filename, code.co_firstlineno, code.co_name) if code else frames.user_site()


def _function(hook: Any) -> FunctionType | None:
    if type(hook) is nn.modules.module._WrappedHook:
        hook = hook.hook
    while type(hook) in (functools.partial, MethodType):
        hook = hook.func if type(hook) is functools.partial else hook.__func__
    return hook if type(hook) is FunctionType else None
