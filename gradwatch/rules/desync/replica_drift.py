"""The ranks' copies of a weight differ, or their gradients are not averaged."""

from typing import NamedTuple

from gradwatch.ranks.comparison import Comparison, Difference, Drift, SplitState
from gradwatch.ranks.replica import Replica
from gradwatch.ranks.replicas import STEPS_TO_CONFIRM_BYPASS, Bypass
from gradwatch.records import Finding, Kind, Severity, Site
from gradwatch.rules.base import Rule
from gradwatch.support.locks import reentrant_lock
from gradwatch.support.wording import agree, count, names

KIND = Kind(
    "replica_drift",
    family="desync",
    summary="The ranks' copies of a weight differ, or their gradients are not averaged",
    meaning=(
        "Under DistributedDataParallel, a trainable parameter differs between ranks. The wrapper averages gradients "
        "but never weights, so they stay apart. Usually the forward bypasses the wrapper, or a mask, a learning rate "
        "or a cut differs between the ranks."
    ),
    harm="Each rank trains its own model, and the checkpoint holds just one of them.",
    before="if rank == 0:\n    weight.data.mul_(mask)",
    after="dist.broadcast(mask, src=0)\nweight.data.mul_(mask)",
    false_alarms=(
        "Schemes whose ranks are never exactly equal, such as asynchronous averaging. Local SGD under `no_sync()` "
        "gets 1,024 steps to average its weights. The finding is withdrawn if they become equal."
    ),
    check="replicas",
)

_FIX_BYPASS = "call the DistributedDataParallel wrapper in the training loop, and not the model inside it"


class _Cause(NamedTuple):
    text: str
    fix: str
    site: Site | None = None


class ReplicaDrift(Rule):
    """It is told of comparisons by other threads, so that no step waits for a rank."""

    kind = KIND

    def start(self) -> None:
        self.run.peers.on_comparison.append(self._judge)
        self._lock = reentrant_lock()
        # For each replica with an open finding: that, and the step after which equal weights disprove it.
        self._open: dict[Replica, tuple[Finding, int]] = {}

    def _judge(self) -> None:
        peers = self.run.peers
        comparisons = {comparison.replica: comparison for comparison in peers.all_comparisons()}
        with self._lock:
            for replica in peers.replicas.all:
                self._judge_replica(replica, comparisons.get(replica), peers.replicas.bypasses.get(replica))

    def _judge_replica(self, replica: Replica, comparison: Comparison | None, bypass: Bypass | None) -> None:
        equal = comparison.equal if comparison else None
        if replica in self._open and equal and equal.details.steps > self._open[replica][1]:
            del self._open[replica]
            self.withdraw(f"the ranks were equal again at step {equal.details.steps:,}", scope=replica.name)
        known, steps = self._open.get(replica, (None, self.run.peers.replicas.steps))
        if known and known.severity != "info":
            return
        finding = None
        if comparison and comparison.split_state:
            finding = self._of_split_state(replica, comparison.split_state)
        elif bypass and bypass.steps >= STEPS_TO_CONFIRM_BYPASS:
            finding = _of_bypass(replica, bypass)
        elif comparison and comparison.drift:
            finding = self._of_drift(replica, comparison.drift)
        if finding and not (known and finding.severity == "info"):
            unequal = comparison.compared if comparison and comparison.drift else None
            self._open[replica] = finding, unequal.details.steps if unequal else steps
            self.report({"drift": finding}, scope=replica.name)

    def _of_split_state(self, replica: Replica, split: SplitState) -> Finding:
        weights = [replica.names.get(key, key) for key in split.keys] or [replica.title]
        ranks = f"rank {self.run.peers.rank} than on rank {split.other_rank}"
        return KIND.finding(
            "critical",
            weights[0],
            f"resync() has left {names(weights)} with other optimizer state on {ranks}: they kept different rows",
            fix="choose the rows once, and `dist.broadcast` them to all ranks before you prune",
            site=replica.repair_site,
            notes=["a new wrapper copies rank 0's weights and not its state, so the next step splits the replicas"],
        )

    def _of_drift(self, replica: Replica, drift: Drift) -> Finding:
        rank = self.run.peers.rank
        difference = drift.difference
        weights = [replica.names.get(key, key) for key in difference.keys] if difference else [replica.title]
        others = f"rank {drift.other_rank}"
        if drift.third_rank is not None:
            others = f"ranks {drift.other_rank} and {drift.third_rank}, which agree"
        message = f"{names(weights)} {agree(weights, 'differs', 'differ')} between rank {rank} and {others}"
        since = f"they were equal after step {drift.equal_step:,}, and" if drift.equal_step else "they"
        cause = _cause_of(drift, rank)
        severity: Severity = "warning" if drift.is_local_sgd else "critical"
        if difference and difference.is_rounding and not any(drift.ways.get(way) for way in ("no_sync", "bypassed")):
            severity = "info"
            cause = _Cause(
                "so far by little more than rounding",
                "no change is needed if the ranks' devices are of different kinds",
            )
        notes = [f"{since} differed after step {drift.first_step:,}"]
        message = f"{message}: {cause.text}"
        return KIND.finding(severity, weights[0], message, fix=cause.fix, site=cause.site or drift.site, notes=notes)


def _of_bypass(replica: Replica, bypass: Bypass) -> Finding:
    weights = list(replica.parameter_names) or [replica.title]
    return KIND.finding(
        "critical",
        weights[0],
        f"the gradients of {names(weights)} are not averaged: the forward bypasses the DDP wrapper",
        fix=_FIX_BYPASS,
        site=bypass.site,
        notes=[f"there has been no collective since step {bypass.first_step:,}"],
    )


def _cause_of(drift: Drift, rank: int) -> _Cause:
    if steps := drift.ways.get("bypassed"):
        return _Cause(f"the forward of {count(steps, 'step')} bypassed the wrapper", _FIX_BYPASS, drift.bypass_site)
    if steps := drift.ways.get("no_sync"):
        fix = "leave `no_sync()` for the last forward and backward before each step, or average the weights"
        return _Cause(f"the last backward of {count(steps, 'step')} ran under `no_sync()`", fix)
    if drift.difference and (cause := _cause_in(drift.difference, rank, drift.other_rank)):
        return cause
    return (
        _Cause(
            "their gradients, rates and optimizer state agree, so something else wrote to them, such as a load",
            "make every change to the weights on all ranks alike, or `dist.broadcast` them from one afterwards",
        )
        if drift.difference
        else _Cause("the cause was not seen", "look for code that only some ranks run")
    )


def _cause_in(difference: Difference, rank: int, other_rank: int) -> _Cause | None:
    """Returns the first difference that can explain the rest."""
    own, other = difference
    pairs = [(own.sums[key], other.sums.get(key)) for key in difference.keys]
    if own.sums.keys() != other.sums.keys() or any(theirs and ours.shape != theirs.shape for ours, theirs in pairs):
        fix = "prune, grow and freeze alike on all ranks, and then wrap the model again"
        return _Cause("the ranks' trainable parameters differ in shape or number", fix)
    writers = {rank: any(ours.was_written for ours, _ in pairs)}
    writers[other_rank] = any(theirs.was_written for _, theirs in pairs if theirs)
    if sum(writers.values()) == 1:
        writer = max(writers, key=writers.__getitem__)
        fix = "apply the mask, or whatever writes to them, on every rank"
        site = own.writer if writer == rank else other.writer
        return _Cause(f"only rank {writer} writes to them between steps", fix, site)
    if own.steps != other.steps:
        (fewest, behind), (most, _) = sorted([(own.steps, rank), (other.steps, other_rank)])
        fix = "skip `step()` on all ranks or on none: decide from a value that has been all-reduced"
        return _Cause(f"rank {behind} has taken {count(fewest, 'step')} of {most:,}", fix)
    for setting, value in own.settings.items():
        if other.settings.get(setting, value) != value:
            values = {rank: value, other_rank: other.settings[setting]}
            where = " and ".join(f"{values[each]:g} on rank {each}" for each in sorted(values))
            return _Cause(
                f"{setting} is {where}", "step the scheduler on every rank, with a metric that is all-reduced"
            )
    if any(theirs and ours.gradient != theirs.gradient for ours, theirs in pairs):
        fix = "wrap the model again after you replace or unfreeze a parameter, and change gradients alike on all ranks"
        return _Cause("their gradients differ at the step, so they were not averaged, or were changed after that", fix)
    if all(writers.values()):
        fix = "compute the mask on one rank, and `dist.broadcast` it"
        return _Cause("each rank writes its own values to them between steps", fix, own.writer)
    if own.state != other.state:
        fix = "load, reset and cut the optimizer's state alike on all ranks"
        return _Cause("the optimizer's state differs too, as when only one rank has loaded or reset it", fix)
    return None
