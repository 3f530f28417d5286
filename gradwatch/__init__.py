"""Names the variable, the line and the fix behind leaks and pruning desyncs in PyTorch training."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gradwatch.pictures import Graph
from gradwatch.profiles import Peak, Profile
from gradwatch.records import Check, Finding, FindingError, Repair, Severity, StepRecord
from gradwatch.snapshots import Snapshot
from gradwatch.watch import Watch

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

__all__ = [
    "Check",
    "Finding",
    "FindingError",
    "Graph",
    "Peak",
    "Profile",
    "Repair",
    "Snapshot",
    "StepRecord",
    "Watch",
    "attach",
    "resync",
]


def attach(
    model: nn.Module | Tensor | Sequence[nn.Module | Tensor] | dict[str, Tensor],
    opt: Optimizer | Sequence[Optimizer] | None = None,
    *,
    run: str | None = None,
    host: str | None = None,
    port: int | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    discovery_dir: str | os.PathLike[str] | None = None,
    pushgateway: str | None = None,
    raise_on: Severity | None = None,
    ignore: str | Iterable[str] | None = None,
    on_finding: Callable[[Finding], object] | None = None,
    sample_every: int | None = None,
    notify: str | Iterable[str] | None = None,
) -> Watch:
    """Starts watching a model's training, without changing it. Optimizers that are built later are followed too.

    Args:
        model: a module, or tensors that train without one.
        run: the name of the run; by default the scheduler's job id, or the script's name with a tag.
        host: the address to serve on; by default loopback.
        port: the base port, 19400, to which the local rank is added; 0 picks any.
        log_dir: keep a run log here; by default one is kept only from the first warning on.
        discovery_dir: keep a Prometheus file_sd entry here.
        pushgateway: push metrics to this Pushgateway.
        raise_on: raise `FindingError` at a finding of this severity or worse.
        ignore: kinds of finding, or "kind:subject-glob".
        on_finding: called with each new finding, on the training thread.
        sample_every: the steps between costly checks; by default a time budget decides.
        notify: send each warning or worse, and a failed run, to these Apprise URLs or webhooks.
    """
    from gradwatch.config import read_settings, switched_on

    if switched_on("GRADWATCH_DISABLE"):
        return Watch._disabled(model)
    from gradwatch.core.start import start

    settings = read_settings(
        run=run,
        host=host,
        port=port,
        log_dir=log_dir,
        discovery_dir=discovery_dir,
        pushgateway=pushgateway,
        raise_on=raise_on,
        ignore=ignore,
        on_finding=on_finding,
        sample_every=sample_every,
        notify=notify,
    )
    return Watch(start(model, opt, settings))


def resync(kept: Mapping[str, Mapping[int, Any]] | None = None, copies: Iterable[object] | None = None) -> Repair:
    """`Watch.resync` for every live watch, such as that of `gradwatch run`. With none, it mends every optimizer."""
    from gradwatch.config import switched_on
    from gradwatch.core.agent import agents, repair

    if agents() and not switched_on("GRADWATCH_DISABLE"):
        return repair(agents(), kept, copies)
    from gradwatch.core import unwatched

    return unwatched.repair(None, kept, copies)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext gradwatch` watches whatever trains in the kernel."""
    from gradwatch.config import switched_on
    from gradwatch.launch import extension

    if not switched_on("GRADWATCH_DISABLE"):
        extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from gradwatch.launch import extension

    extension.unload()
