"""Hooks pile up."""

from __future__ import annotations

from collections.abc import Sequence

from gradwatch.records import Finding, Rule, Site
from gradwatch.wording import agree, names

RULE = Rule(
    "hook_leak",
    family="leak",
    summary="Hooks pile up",
    meaning="A hook is registered again and again on a module, a parameter or an optimizer, and never removed.",
    harm="Every copy runs on every call, so steps get slower; a hook that changes values is applied many times.",
    before="for batch in loader:\n    layer.register_forward_hook(capture)\n    model(batch)",
    after="for batch in loader:\n    with layer.register_forward_hook(capture):\n        model(batch)",
    false_alarms="A fixed number of hooks, however large, is not reported: only 16 or more that keep rising.",
)

_HOOKS = 16
_RISES = 3


def is_leak(hooks: int, rises: int) -> bool:
    return hooks >= _HOOKS and rises >= _RISES


def check(owners: Sequence[str], hooks: int, method: str, function: str | None, site: Site | None) -> Finding:
    latest = f"; the latest is `{function}`" if function else ""
    return RULE.finding(
        "warning",
        owners[0],
        f"{names(owners)} {agree(owners, 'has', 'have up to')} {hooks:,} hooks from {method}(), and rising{latest}",
        fix=f"register the hook once, or call .remove() on the handle that {method}() returns",
        site=site,
    )
