"""Graphs of past steps or validation batches stay alive."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradwatch.records import Finding, Holding, Rule, Severity, Site
from gradwatch.wording import agree, count, names, size

RULE = Rule(
    "graph_leak",
    family="leak",
    summary="Graphs of past steps or validation batches stay alive",
    meaning=(
        "A tensor that is part of an autograd graph was summed or stored, and it keeps that whole graph alive. "
        "It is reported at 32 steps or 16 validation batches, or sooner if the batches hold 100 MiB."
    ),
    harm=(
        "After a backward only the nodes remain, and host memory creeps up for days. Without a backward, as in "
        "validation, every activation remains too, and the device fills within minutes."
    ),
    before="total += loss",
    after="total += loss.item()",
    false_alarms=(
        "A rollout whose graphs wait for one backward looks the same if it runs in eval mode, or if other optimizer "
        "steps happen meanwhile. The finding resolves after that backward, and rollouts of up to twice that length "
        "are then accepted."
    ),
)

STEPS = 32
VALIDATION_BATCHES = 16
FEWEST_BATCHES = 4
LARGE_BYTES = 100 * 2**20
# Until then, graphs that nothing refers to may be garbage that the collector has yet to free.
STEPS_WITHOUT_HOLDER = 128
_SHORT_WINDOW = 128
_NO_GRAD = "run validation under `with torch.no_grad():`"


@dataclass(frozen=True)
class Leak:
    """One line, or one variable, that keeps graphs."""

    holding: Holding
    paths: tuple[str, ...]
    form: Literal["sum", "container", "gradient"]
    validation: bool
    nodes_per_graph: float
    dead_parameters: int = 0
    # An item of the container, where the path to it says more than the container's.
    example: str | None = None
    # The name of a closure's or a generator's variable.
    inner_variable: str | None = None
    cap: int | None = None
    # What the line adds, if that is a plain variable.
    added: str | None = None
    # False on a torch that does not show what a graph has saved.
    sized: bool = True


def check(leak: Leak) -> Finding:
    holding = leak.holding
    past = _past(holding.graphs, leak.validation)
    notes = [_cost(leak)]
    if leak.example:
        notes.append(f"one of the tensors is `{leak.example}`")
    if leak.inner_variable:
        notes.append(f"that is the variable `{leak.inner_variable}`")
    severity: Severity = "warning"
    if leak.cap is not None:
        notes.append(f"it stops at {count(leak.cap, 'item')}")
        if leak.cap <= _SHORT_WINDOW and holding.bytes / holding.graphs * leak.cap < LARGE_BYTES:
            severity = "info"
    return RULE.finding(
        severity,
        holding.path,
        f"{names(leak.paths)} {agree(leak.paths, 'keeps', 'keep')} the graphs of {past} alive",
        fix=_fix(leak),
        site=holding.site,
        notes=notes,
    )


def check_context(function: str, attribute: str, graphs: int, site: Site | None) -> Finding:
    return RULE.finding(
        "warning",
        f"{function}.{attribute}",
        f"`ctx.{attribute}` in `{function}` keeps the graphs of {count(graphs, 'earlier step')} alive",
        fix="pass the outputs to ctx.save_for_backward(), and read them from ctx.saved_tensors",
        site=site,
        notes=["ctx holds the function's own output, which holds ctx: a cycle that the collector cannot free"],
    )


def check_comprehension(variable: str | None, graphs: int, validation: bool, cut_short: bool, site: Site) -> Finding:
    what = f"the comprehension that builds `{variable}`" if variable else "this comprehension"
    return RULE.finding(
        "warning",
        variable or f"comprehension in {site.function}",
        f"{what} keeps the graphs of {_past(graphs, validation)} alive",
        fix=_NO_GRAD if validation else "collect each tensor's .item() or .detach() instead",
        site=site,
        notes=["the search ran out of time, so a distant variable could be the holder instead"] if cut_short else [],
    )


def check_unnamed(graphs: int, cut_short: bool, site: Site | None) -> Finding:
    why = (
        "the search for the holder ran out of time, and will be tried again"
        if cut_short
        else "no variable of this thread leads to them: look at other threads, C++ code and uncollected cycles"
    )
    return RULE.finding(
        "warning",
        "unknown holder",
        f"the graphs of {graphs:,} earlier steps or batches are still alive",
        fix="find where the loss or an output is summed or stored, and use .item() or .detach() there",
        site=site,
        notes=[why],
    )


def _past(graphs: int, validation: bool) -> str:
    return f"{graphs:,} validation batches" if validation else count(graphs, "earlier step")


def _cost(leak: Leak) -> str:
    holding = leak.holding
    nodes = f"{count(leak.nodes_per_graph, 'more node')} each {'batch' if leak.validation else 'step'}, in host memory"
    if not leak.sized:
        return nodes
    # A loss is a tensor too, but no one would call its four bytes an activation.
    if holding.bytes <= 64 * holding.graphs:
        return f"{nodes}; no activations are held"
    where = ", ".join(f"{size(amount)} on {device}" for device, amount in holding.bytes_by_device)
    held = f"{nodes}; {count(holding.tensors, 'tensor')} held so far ({where})"
    return held + (", among them discarded parameters and their gradients" if leak.dead_parameters else "")


def _fix(leak: Leak) -> str:
    if leak.form == "gradient":
        return (
            "create_graph=True gives each gradient a history: set the gradients to None after each step "
            "(optimizer.zero_grad()), or use torch.autograd.grad()"
        )
    if leak.validation:
        return _NO_GRAD
    if leak.form == "sum" and leak.added:
        return f"add {leak.added}.item() or {leak.added}.detach() instead"
    if leak.form == "sum":
        return "on this line, use .item() or .detach() of the tensor that is taken in"
    return "store the tensor's .detach(), or its .item() if it is one number; or empty the container each step"
