"""Words a finding for each way to keep old graphs alive."""

from gradwatch.graphs.cycles import Cycle
from gradwatch.graphs.retained import Leak
from gradwatch.heap.intake import Intake
from gradwatch.read import graph
from gradwatch.records import Finding, Kind, Severity, Site
from gradwatch.rules.leaks.piles import LINE_IS_NO_CAUSE
from gradwatch.support.wording import agree, count, detaching, listed, names, size

LARGE_BYTES = 100 * 2**20
# A container capped at up to this many items, such as a window of recent losses, is only info while it is small.
_MAX_HARMLESS_CAP = 128
_MAX_EXPRESSIONS_NAMED = 3
_NO_GRAD = "run validation under `with torch.no_grad():`"


def of_holder(kind: Kind, leak: Leak, in_training_mode: bool = False) -> Finding:
    holding = leak.holding
    past = _past(holding.graphs, leak.validation)
    notes = [_cost_note(leak)]
    if leak.example:
        notes.append(f"one of the tensors is `{leak.example}`")
    if leak.inner_variable:
        notes.append(f"that is the variable `{leak.inner_variable}`")
    if in_training_mode:
        notes.append("the model was in training mode, but no backward used them; validation also needs model.eval()")
    severity: Severity = "warning"
    if leak.cap is not None:
        notes.append(f"it stops at {count(leak.cap, 'item')}")
        if leak.cap <= _MAX_HARMLESS_CAP and holding.bytes / holding.graphs * leak.cap < LARGE_BYTES:
            severity = "info"
    message = f"{names(leak.paths)} {agree(leak.paths, 'keeps', 'keep')} the graphs of {past} alive"
    return kind.finding(
        severity, holding.path, message, fix=_fix(leak), site=holding.site, notes=notes, graph=leak.picture
    )


def of_cycle(kind: Kind, cycle: Cycle, graphs: int, here: Site | None) -> Finding:
    tensor = f"`{cycle.variable}`" if cycle.variable else f"a tensor of shape {cycle.shape}"
    subject = cycle.variable or cycle.holder
    if cycle.form == "context":
        subject = f"{cycle.holder}.{cycle.variable}"
        holder = f"`ctx.{cycle.variable}` in `{cycle.holder}`"
        how = "ctx holds the function's own output, which holds ctx"
        fix = "pass the outputs to ctx.save_for_backward(), and read them from ctx.saved_tensors"
    elif cycle.form == "hook":
        holder = f"the hook `{cycle.holder}`"
        how = f"the hook refers to {tensor}, whose graph holds the hook"
        fix = (
            f"let the hook use a copy that is made outside it with {subject}.detach(), or remove it after the backward"
        )
    elif cycle.form == "packed":
        subject = "saved_tensors_hooks"
        holder = "the pack hook of `saved_tensors_hooks`"
        how = f"the hook returns the tensor itself, so {cycle.holder} holds its own output until a backward frees it"
        fix = "return tensor.detach() from the pack hook"
    else:
        holder = f"{tensor} is held by its own graph, which"
        how = f"{cycle.holder} saved {tensor}, the result was written into it, and no backward frees that branch"
        copy = f"{cycle.variable}.clone()" if cycle.variable else "a .clone() of that tensor"
        fix = f"compute {tensor} under `with torch.no_grad():` if it needs no gradient, or else read from {copy}"
    message = f"{holder} keeps the graphs of {count(graphs, 'earlier step')} alive"
    notes = [f"{how}: a cycle that the collector cannot free"]
    return kind.finding("warning", subject, message, fix=fix, site=cycle.site or here, notes=notes)


def of_comprehension(
    kind: Kind, variable: str | None, graphs: int, validation: bool, cut_short: bool, site: Site
) -> Finding:
    what = f"the comprehension that builds `{variable}`" if variable else "this comprehension"
    message = f"{what} keeps the graphs of {_past(graphs, validation)} alive"
    fix = _NO_GRAD if validation else "collect each tensor's .item() or .detach() instead"
    notes = ["the search ran out of time, so a distant variable could be the holder instead"] if cut_short else []
    subject = variable or f"comprehension in {site.function}"
    return kind.finding("warning", subject, message, fix=fix, site=site, notes=notes)


def unnamed(kind: Kind, graphs: int, cut_short: bool, site: Site | None) -> Finding:
    why = (
        "the search for the holder ran out of time, and will be tried again"
        if cut_short
        else "no variable of this thread leads to them: look at other threads, C++ code and uncollected cycles"
    )
    message = f"the graphs of {graphs:,} earlier steps or batches are still alive"
    fix = "find where the loss or an output is summed or stored, and use .item() or .detach() there"
    notes = [why, LINE_IS_NO_CAUSE] if site else [why]
    return kind.finding("warning", "unknown holder", message, fix=fix, site=site, notes=notes)


def _past(graphs: int, validation: bool) -> str:
    return f"{graphs:,} validation batches" if validation else count(graphs, "earlier step")


def _cost_note(leak: Leak) -> str:
    holding = leak.holding
    unit = "batch" if leak.validation else "step"
    nodes = f"each {unit} leaves {count(leak.nodes_per_graph, 'graph node')} in host memory"
    if not graph.READS_SAVED:
        return nodes
    # A loss is a tensor too, but no one would call its four bytes an activation.
    if holding.bytes <= 64 * holding.graphs:
        return f"{nodes}; no activations are held"
    where = ", ".join(f"{size(amount)} on {device}" for device, amount in holding.bytes_by_device)
    held = f"{nodes}; {count(holding.tensors, 'tensor')} held so far ({where})"
    if leak.dead_parameters:
        held += ", among them discarded parameters and their gradients"
    return held


def _fix(leak: Leak) -> str:
    if leak.form == "gradient":
        return (
            "create_graph=True gives each gradient a history: set the gradients to None after each step "
            "(optimizer.zero_grad()), or use torch.autograd.grad()"
        )
    if leak.validation and leak.intake and not leak.library:
        return f"{_NO_GRAD}; if it needs gradients, {_detaching_intake(leak.intake, leak)}"
    if leak.validation:
        return _NO_GRAD
    if leak.library:
        undo = f"empty `{leak.holding.path}`" if leak.form == "container" else f"call {leak.holding.path}.detach_()"
        return (
            f"this line of the library's `{leak.library}` should run under no_grad, or detach what it keeps: "
            f"upgrade or patch it, and until then {undo} after each step"
        )
    if leak.form == "carried":
        return f"cut the history between steps: {detaching(leak.holding.path)}"
    if leak.intake:
        return _detaching_intake(leak.intake, leak)
    if leak.form == "sum":
        return f"cut the history after each step: {detaching(leak.holding.path)}"
    return f"detach each tensor before it goes into `{leak.holding.path}`, or empty that after each step"


def _detaching_intake(intake: Intake, leak: Leak) -> str:
    expressions = intake.expressions[:_MAX_EXPRESSIONS_NAMED]
    # The container's items are records, so an expression that could not be read gives one too.
    if intake.form == "container" or (intake.form == "unknown" and leak.example):
        return f"detach each tensor in {names(expressions)} before it goes into `{leak.holding.path}`"
    if intake.form == "unknown" and len(expressions) > 1:
        return f"call .detach() on whichever of {names(intake.expressions)} is a tensor"
    replacement = listed([f"{expression}.detach()" for expression in expressions])
    if intake.form == "number" and len(expressions) == 1:
        replacement = f"{expressions[0]}.item() or {replacement}"
    if intake.call:
        return f"pass {replacement} instead at {intake.call}: {intake.call.source}"
    if leak.form == "container":
        return f"store {replacement} instead"
    is_added = leak.holding.site is not None and "+" in leak.holding.site.source
    return f"{'add' if is_added else 'use'} {replacement} instead"
