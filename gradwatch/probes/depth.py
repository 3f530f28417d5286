"""Keeps walks from making a long graph crash the process when it is freed.

torch frees a chain of nodes in a loop, but torch 2.13 recurses through each node that Python has once looked at, and
about 40,000 of those in a row overflow an 8 MiB stack. A walk that reaches a graph's end has seen all such nodes in it.
Walks that are cut short add up, so each is charged for its longest path until that path is freed.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from gradwatch.probes.tensors import Node

MOST_NODES = 24_000
_KEY = "gradwatch.depth"


class _Charge:
    __slots__ = ("__weakref__",)


_charges: dict[weakref.ref[_Charge], int] = {}


def allowance() -> int:
    """How many nodes the next walk may visit."""
    return max(MOST_NODES - sum(_charges.copy().values()), 0)


def charge(operations: Sequence[Node]) -> None:
    """For a walk that was cut short after visiting these nodes, none of them an AccumulateGrad."""
    depths = dict.fromkeys(operations, 1)
    # A node is made after those beneath it.
    for node in sorted(operations, key=lambda node: node._sequence_nr(), reverse=True):
        below = depths[node] + 1
        for child, _ in node.next_functions:
            if depths.get(child, below) < below:
                depths[child] = below
    if depths:
        deepest, token = max(depths, key=depths.__getitem__), _Charge()
        deepest.metadata.setdefault(_KEY, []).append(token)
        _charges[weakref.ref(token, _charges.pop)] = depths[deepest]
