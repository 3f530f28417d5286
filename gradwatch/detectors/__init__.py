"""One module for each kind of finding: its text, its thresholds, and a check on plain data. None imports torch."""

from gradwatch.records import Rule
from gradwatch.rules.desync import (
    grad_mismatch,
    graph_reused,
    inplace_modified,
    layer_mismatch,
    pruned_regrowth,
    shared_parameter,
    stale_graph,
    stale_parameter,
    state_mismatch,
    unregistered_parameter,
    untracked_parameter,
)
from gradwatch.rules.leaks import graph_growth, graph_leak, hook_leak, host_leak, tensor_leak
from gradwatch.rules.memory import fragmentation, memory_exhaustion, out_of_memory

RULES: dict[str, Rule] = {
    rule.kind: rule
    for rule in (
        graph_leak.RULE,
        graph_growth.RULE,
        tensor_leak.RULE,
        host_leak.RULE,
        hook_leak.RULE,
        memory_exhaustion.RULE,
        fragmentation.RULE,
        out_of_memory.RULE,
        stale_graph.RULE,
        grad_mismatch.RULE,
        state_mismatch.RULE,
        layer_mismatch.RULE,
        stale_parameter.RULE,
        untracked_parameter.RULE,
        unregistered_parameter.RULE,
        shared_parameter.RULE,
        pruned_regrowth.RULE,
        inplace_modified.RULE,
        graph_reused.RULE,
    )
}
