"""One file for each kind of finding. After a change here, run `python -m tools.generate`."""

from importlib import import_module

from gradwatch.rules.base import Rule

# They hear each event in this order, so a rule that explains another's evidence comes before it.
_FILES = (
    "leaks.graph_growth",
    "leaks.graph_leak",
    "leaks.model_leak",
    "leaks.tensor_leak",
    "leaks.host_leak",
    "leaks.hook_leak",
    "memory.memory_exhaustion",
    "memory.fragmentation",
    "memory.out_of_memory",
    "desync.inplace_modified",
    "desync.graph_reused",
    "desync.stale_graph",
    "desync.grad_mismatch",
    "desync.state_mismatch",
    "desync.layer_mismatch",
    "desync.unregistered_parameter",
    "desync.shared_parameter",
    "desync.stale_parameter",
    "desync.untracked_parameter",
    "desync.untied_parameter",
    "desync.state_lost",
    "desync.stale_scheduler",
    "desync.stale_copy",
    "desync.pruned_regrowth",
    "health.disconnected_parameter",
    "health.gradient_buildup",
    "health.stalled_update",
    "health.nonfinite_gradient",
)


def _load(file: str) -> type[Rule]:
    """`leaks/hook_leak.py` defines `HookLeak`."""
    rule: type[Rule] = getattr(import_module(f"{__name__}.{file}"), file.partition(".")[2].title().replace("_", ""))
    return rule


RULES = tuple(map(_load, _FILES))
