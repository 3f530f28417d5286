"""Chooses the blocks whose checkpointing would save most, and says how to checkpoint them."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from gradwatch.module_tree import ModuleProfile, fold, pattern
from gradwatch.profiles import Advice
from gradwatch.profiling.calls import Call
from gradwatch.profiling.checkpoint_switch import how_to_checkpoint
from gradwatch.profiling.trace import Trace
from gradwatch.profiling.what_if import Edit, WhatIf
from gradwatch.support.wording import count, names, size

_KINDS_OF_BLOCK_TRIED = 6


class _BlockKind(NamedTuple):
    """The modules of one class that are called at one depth."""

    depth: int
    module_class: type


def checkpoint_by_size(modules: Sequence[ModuleProfile], named: Mapping[str, nn.Module]) -> Advice | None:
    """Advises checkpointing the repeated block that saves most, if that is a quarter of all that is saved."""
    root = fold(modules)
    blocks = [branch.total for _, branch in root.descend() if branch.total.count > 1 and branch.children]
    best = max(blocks, key=lambda block: block.saved_bytes or 0, default=None)
    if best is None or not best.saved_bytes or 4 * best.saved_bytes < (root.total.saved_bytes or 0):
        return None
    example = next((name for name, module in named.items() if name and type(module).__name__ == best.kind), None)
    if example is None or (how := how_to_checkpoint(named, example)) is None:
        return None
    which = f"{_block_names([best.name])} ({count(best.count, 'block')})"
    return Advice("checkpoint", f"checkpoint {which}, whose activations take {size(best.saved_bytes)}, {how}")


def best_checkpoint(what_if: WhatIf, trace: Trace, named: Mapping[str, nn.Module]) -> tuple[Advice, Edit] | None:
    """Chooses the modules to checkpoint: all those of one class at one depth.

    It prefers few large blocks, if they save nearly as much as many small ones.
    """
    modules = {id(module): (name, module) for name, module in named.items()}
    calls_by_kind, saved_bytes = _calls_by_kind(trace, modules)
    instructions = {}
    for kind, calls in calls_by_kind.items():
        first_name, _ = modules[calls[0].module]
        instructions[kind] = how_to_checkpoint(named, first_name)
        # The second forward of a block that works in place would find its input changed.
        if instructions[kind] is None or any(call.works_in_place for call in calls):
            del saved_bytes[kind]
    edits = {
        kind: what_if.checkpointed(calls_by_kind[kind])
        for kind, total in saved_bytes.most_common(_KINDS_OF_BLOCK_TRIED)
        if total
    }
    if not edits:
        return None
    savings = {kind: what_if.peak - what_if.peak_after([edit]).high for kind, edit in edits.items()}
    most = max(savings.values())
    nearly_best = [kind for kind, saving in savings.items() if saving >= most - 0.1 * abs(most)]
    chosen = min(nearly_best, key=lambda kind: kind.depth)
    return _checkpoint_advice(modules, calls_by_kind[chosen], instructions[chosen]), edits[chosen]


def _calls_by_kind(
    trace: Trace, modules: Mapping[int, tuple[str, nn.Module]]
) -> tuple[dict[_BlockKind, list[Call]], Counter[_BlockKind]]:
    """Groups the calls that could be checkpointed, and sums the bytes that were first saved inside each group."""
    storages = sorted((saved.first, saved.bytes) for graph in trace.graphs for saved in graph.saved)
    running_total = [0, *itertools.accumulate(saved_bytes for _, saved_bytes in storages)]

    def saved_before(date: int) -> int:
        return running_total[bisect_left(storages, (date,))]

    calls_by_kind: dict[_BlockKind, list[Call]] = {}
    saved_bytes = Counter[_BlockKind]()
    for call in trace.calls.listed:
        name, module = modules.get(call.module, ("", None))
        if name and module is not None and call.end and (call.has_calls or module._parameters):
            kind = _BlockKind(call.depth, type(module))
            calls_by_kind.setdefault(kind, []).append(call)
            saved_bytes[kind] += saved_before(call.end.date) - saved_before(call.start.date)
    return calls_by_kind, saved_bytes


def _checkpoint_advice(modules: Mapping[int, tuple[str, nn.Module]], calls: Sequence[Call], how: str | None) -> Advice:
    blocks = list(dict.fromkeys(modules[call.module][0] for call in calls))
    _, example = modules[calls[0].module]
    # A pattern such as `layers.*` may stand for the blocks only if it matches no other module.
    folded = pattern(blocks)
    matched = (name for name, _ in modules.values() if name and pattern([name, blocks[0], blocks[-1]]) == folded)
    which = _block_names([folded] if folded and set(matched) <= set(blocks) else blocks)
    kind = type(example).__name__
    which += f" ({len(blocks):,} of {kind})" if len(blocks) > 1 else f" ({kind})"
    text = f"checkpoint {which} {how}; their forward then runs twice"
    if any(isinstance(part, _BatchNorm) for part in example.modules()):
        text += ", and their batch norms update their statistics twice"
    return Advice("checkpoint", text, modules=tuple(blocks[:1000]))


def _block_names(blocks: Sequence[str]) -> str:
    # The layers of a model that is itself a Sequential have numbers for names, which mean little alone.
    if blocks[0][0] in "*{0123456789":
        return f"the model's layers {names(blocks)}"
    return names(blocks)
