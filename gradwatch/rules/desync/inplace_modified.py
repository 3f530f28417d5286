"""Explains torch's "modified by an inplace operation"."""

from __future__ import annotations

from collections.abc import Sequence

from gradwatch.records import Finding, Rule, Shape, Site
from gradwatch.wording import agree, names

RULE = Rule(
    "inplace_modified",
    family="desync",
    summary="A tensor that backward needs was overwritten",
    meaning=(
        "Forward saved a tensor for backward, and something wrote into it in between: an optimizer that stepped too "
        "early, or an in-place operation such as `+=` or `relu_()`."
    ),
    harm='Backward fails with "modified by an inplace operation", which gives a shape but no name.',
    before="actor_loss = -critic(actor(state)).mean()\ncritic_opt.step()\nactor_loss.backward()",
    after="critic_opt.step()\nactor_loss = -critic(actor(state)).mean()\nactor_loss.backward()",
    false_alarms="None: it explains an error that torch raised. For an unnamed tensor, the line is a best match.",
)

SIGN = "modified by an inplace operation"


def check_stepped(
    parameters: Sequence[str], optimizer: str, twin: str | None, step_site: Site | None, backward: Site | None
) -> Finding:
    """`twin` is another optimizer that holds the same parameters."""
    them = agree(parameters, "it", "them")
    fix = "run this backward before that step, or do this loss's forward after it"
    notes = _failing(backward, step_site)
    if twin:
        notes.append(f"{twin} holds {them} too")
        fix = f"check that {optimizer} was built over the right model; if so, {fix}"
    return RULE.finding(
        "critical",
        parameters[0],
        f"{optimizer} changed {names(parameters)} after a forward had saved {them} for this backward",
        fix=fix,
        site=step_site or backward,
        notes=notes,
    )


def check_written(
    tensors: Sequence[str], shape: Shape | None, saver: str, write: Site | None, backward: Site | None
) -> Finding:
    what = names(tensors) if tensors else f"a tensor of shape {shape}"
    return RULE.finding(
        "critical",
        tensors[0] if tensors else saver,
        f"{what} {'were' if len(tensors) > 1 else 'was'} overwritten after {saver} had saved it for this backward",
        fix="make a new tensor there (x = x + y, not x += y; no inplace=True), write to a .clone(), or write later",
        site=write or backward,
        notes=_failing(backward, write),
    )


def _failing(backward: Site | None, cause: Site | None) -> list[str]:
    return [f"backward fails at {backward}: {backward.source}"] if backward and cause else []
