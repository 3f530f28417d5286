"""Ranks wait for one that does not come, or a process has stopped training."""

from collections.abc import Sequence
from typing import NamedTuple

from gradwatch.ranks import board
from gradwatch.ranks.board import Stretch
from gradwatch.ranks.counts import divergence
from gradwatch.ranks.monitor import Stall
from gradwatch.ranks.notes import Place
from gradwatch.records import UNNAMED, Finding, Kind, Severity
from gradwatch.rules.base import Rule, Step
from gradwatch.support.pacing import stalled_seconds
from gradwatch.support.wording import agree, count, rank_list, span

KIND = Kind(
    "hang",
    family="health",
    summary="Ranks wait in different collectives, or for one that does not come",
    meaning=(
        "Training has stopped, and the finding gives each rank's line and collective. It is critical if ranks wait in "
        "different collectives, or a wait nears its timeout. Any other stall is only info, and is withdrawn when "
        "training goes on."
    ),
    harm="Every GPU of the job stands idle until the timeout, whose error then names a rank that did nothing wrong.",
    before="if not loss.isfinite():  # on this rank alone\n    continue",
    after="bad = (~loss.isfinite()).int()\ndist.all_reduce(bad)\nif bad:  # on all ranks, or on none\n    continue",
    false_alarms="A save or an evaluation that takes nearly as long as the timeout. Raise the timeout.",
)

# A wait nears its timeout at this share of it, and so many seconds before it at the latest.
_NEAR_SHARE = 0.8
_NEAR_SECONDS = 2.0
# Waits in different groups may end by themselves, as that of a checkpoint that a thread is writing does.
_SECONDS_OF_DEADLOCK = 60.0
# The first steps may take this long to compile.
_FIRST_STEPS = 2
_SECONDS_TO_COMPILE = 300.0
_STRETCHES_SHOWN = 6

_FIX_PATHS = (
    "every rank must run the same collectives in the same order: skip a batch, or stop, on all ranks or on none, "
    "and give each as many batches (or use `model.join()`)"
)
_FIX_BUFFERS = "DDP's forward broadcasts buffers even under no_grad, so evaluate on one rank through `model.module`"
_FIX_PAIRS = "each rank waits for the other: let one send first and the other receive, or use `batch_isend_irecv`"
_FIX_GROUPS = "they wait in different process groups: pass the same `group` on every rank, in the same order"
_FIX_LATE = "find out why that line takes so long; if it must take this long, raise `timeout` in `init_process_group`"
_FIX_ABSENT = "look at that rank's log and its machine; `py-spy dump` shows a process that still runs"
_FIX_NETWORK = (
    "every rank has reached the collective, so look at the network and the devices; NCCL_DEBUG=INFO shows NCCL's side"
)
_FIX_STALL = "if this line should not take so long, see what it waits for; nothing is wrong if it saves or evaluates"


class Hang(Rule):
    """It is told of a stall by the monitor's thread, since the training thread is the one that is stuck."""

    kind = KIND

    def start(self) -> None:
        self.run.peers.on_stall.append(self._stalled)
        # What is open for the stall under way, how long that had lasted by then, and its step.
        self._finding: Finding | None = None
        self._idle_seconds = 0.0
        self._step = 0

    @staticmethod
    def diagnose(stall: Stall) -> Finding | None:
        return _diagnose(stall)

    def closed(self, step: Step, error: BaseException | None) -> None:
        if error is None:
            self.withdraw("the run has ended", scope="info")

    def _stalled(self, stall: Stall | None) -> None:
        known = self._finding
        has_moved = stall is None or stall.idle_seconds < self._idle_seconds
        # The error of a timeout is an event too, so only a step shows that a hang is over.
        if known and (self.run.clock.step > self._step or (has_moved and known.severity == "info")):
            known = self._finding = None
            self.withdraw("training went on", scope="info")
            self.report({}, scope="critical")
        finding = _diagnose(stall) if stall else None
        if stall is None or finding is None or (known and not self._is_news(known, finding, stall)):
            return
        self._finding = finding
        self._idle_seconds = stall.idle_seconds
        self._step = self.run.clock.step
        if finding.severity == "info":
            self.report({"stall": finding}, scope="info")
            return
        self.withdraw("it has become critical", scope="info")
        is_unnamed = stall.board is None
        self.report({UNNAMED if is_unnamed else str(stall.place.steps): finding}, scope="critical")

    def _is_news(self, known: Finding, finding: Finding, stall: Stall) -> bool:
        """A rank that is busy is on another line at each look, and each new line would be a new alert."""
        if known.severity == "critical":
            return finding.severity == "critical" and stall.board is not None and finding.subject != known.subject
        is_changed = finding.severity == "critical" or finding.subject != known.subject
        return is_changed or stall.idle_seconds > 2 * self._idle_seconds


class _Account(NamedTuple):
    """The ranks that hold the job up, and those that wait for them."""

    odd: Stretch
    others: list[Stretch]


def _diagnose(stall: Stall) -> Finding | None:
    """Returns what this process has to say of a stall. Of a job's ranks, only those beside the odd one tell all."""
    is_near_timeout = _is_near_timeout(stall)
    account = _account(stall)
    if account and _is_beside(stall, account.odd):
        if _are_in_different_collectives(stall, account):
            return _of_job(stall, account, "critical", _fix_for_different(account))
        if is_near_timeout or _has_stalled(stall):
            return _of_job(stall, account, "critical" if is_near_timeout else "info", _fix_for(account))
    elif is_near_timeout and (stall.board is None or not (stall.board or stall.rank)):
        return _of_this_process(stall, "critical")
    return _of_this_process(stall, "info") if _has_stalled(stall) else None


def _has_stalled(stall: Stall) -> bool:
    least = _SECONDS_TO_COMPILE if stall.place.steps < _FIRST_STEPS else stalled_seconds(stall.step_seconds)
    return stall.idle_seconds > least


def _is_near_timeout(stall: Stall) -> bool:
    wait = stall.wait
    if not (wait and wait.timeout):
        return False
    return wait.seconds >= min(_NEAR_SHARE * wait.timeout, max(wait.timeout - _NEAR_SECONDS, wait.timeout / 2))


def _account(stall: Stall) -> _Account | None:
    stretches = board.stretches(stall.board or {}, stall.size)
    if len(stretches) < 2:
        return None

    def oddness(stretch: Stretch) -> tuple[bool, bool, int, bool, int]:
        place = stretch.place
        # Of two ranks, the odd one has left the loop, and the other is still in its backward.
        return bool(place.absence), not place.collective, -len(stretch.ranks), not place.in_backward, stretch.ranks[0]

    odd, *others = sorted(stretches, key=oddness, reverse=True)
    return _Account(odd, others)


def _is_beside(stall: Stall, odd: Stretch) -> bool:
    return not set(odd.ranks).isdisjoint((stall.board or {}).get(stall.rank, ()))


def _are_in_different_collectives(stall: Stall, account: _Account) -> bool:
    waits = [stretch.place.collective for stretch in (account.odd, *account.others)]
    signatures: dict[object, set[object]] = {}
    for collective in waits:
        if collective and collective.number is not None:
            signatures.setdefault((collective.group, collective.number), set()).add(collective.signature)
    if any(len(at_one_number) > 1 for at_one_number in signatures.values()):
        return True
    if not (all(waits) and stall.wait and (stall.wait.seconds > _SECONDS_OF_DEADLOCK or _is_near_timeout(stall))):
        return False
    known = list(filter(None, waits))
    if all(wait.is_point_to_point for wait in known):
        # A send and a receive belong together.
        return all("recv" in wait.name for wait in known) or all("send" in wait.name for wait in known)
    return len({(wait.signature, wait.group) for wait in known}) > 1


def _fix_for_different(account: _Account) -> str:
    places = [stretch.place for stretch in (account.odd, *account.others)]
    waits = [place.collective for place in places if place.collective]
    if all(wait.is_point_to_point for wait in waits):
        return _FIX_PAIRS
    is_in_forward = any(
        place.collective and place.collective.name == "broadcast" and not (place.inside or "").startswith("broadcast")
        for place in places
    )
    if is_in_forward and not any(place.in_backward for place in places):
        return f"{_FIX_PATHS}. {_FIX_BUFFERS}"
    return _FIX_GROUPS if len({wait.signature for wait in waits}) == 1 else _FIX_PATHS


def _fix_for(account: _Account) -> str:
    place = account.odd.place
    if place.absence:
        return _FIX_PATHS if place.absence == "has ended" else _FIX_ABSENT
    return _FIX_NETWORK if place.collective else _FIX_LATE


def _of_job(stall: Stall, account: _Account, severity: Severity, fix: str) -> Finding:
    odd = account.odd
    waiting = max(account.others, key=lambda stretch: (bool(stretch.place.collective), len(stretch.ranks)))
    message = f"{_doing(odd.ranks, odd.place)}, while {_doing(waiting.ranks, waiting.place)}"
    notes = [_standing(stretch) for stretch in (odd, *account.others)[:_STRETCHES_SHOWN] if not stretch.place.absence]
    notes += [*_difference_of_counts(stall), *_timing(stall)]
    return KIND.finding(severity, rank_list(odd.ranks), message, fix=fix, site=odd.place.site, notes=notes)


def _of_this_process(stall: Stall, severity: Severity) -> Finding:
    place = stall.place
    notes = [f"it is inside {place.inside}"] if place.inside else []
    if not place.collective:
        subject = f"rank {stall.rank}" if stall.size > 1 else "training"
        message = f"there has been no forward, backward or step for {span(stall.idle_seconds)}"
        return KIND.finding(severity, subject, message, fix=_FIX_STALL, site=place.site, notes=notes)
    are_all_alike = stall.board == {}
    ranks = list(range(stall.size)) if are_all_alike else [stall.rank]
    if stall.board is None:
        notes.append(f"what the other ranks are doing is unknown{f', as {stall.trouble}' if stall.trouble else ''}")
    fix = "find the rank that does not wait here, in the other ranks' logs"
    if are_all_alike:
        fix = _FIX_PAIRS if place.collective.is_point_to_point else _FIX_NETWORK
    notes += _timing(stall)
    return KIND.finding(severity, rank_list(ranks), _doing(ranks, place), fix=fix, site=place.site, notes=notes)


def _doing(ranks: Sequence[int], place: Place) -> str:
    """Returns words such as `ranks 0-2 wait in all_reduce`."""
    if place.absence:
        plurals = {"does not answer": "do not answer", "is not watched": "are not watched", "has ended": "have ended"}
        return f"{rank_list(ranks)} {agree(ranks, place.absence, plurals.get(place.absence, place.absence))}"
    if place.collective:
        return f"{rank_list(ranks)} {agree(ranks, 'waits', 'wait')} in {place.collective.name}"
    return f"{rank_list(ranks)} {agree(ranks, 'is', 'are')} in no collective"


def _standing(stretch: Stretch) -> str:
    place = stretch.place
    text = f"{rank_list(stretch.ranks)}, after {count(place.steps, 'step')}"
    if place.site:
        text += f", at {place.site}: {place.site.source}"
    if place.collective and place.collective.signature[1]:
        return f"{text} ({place.collective.name} of {count(place.collective.signature[1], 'element')})"
    return f"{text} (inside {place.inside})" if place.inside and not place.collective else text


def _difference_of_counts(stall: Stall) -> list[str]:
    """Compares this rank with the neighbour that stands elsewhere."""
    own = stall.place
    for rank, place in (stall.board or {}).get(stall.rank, {}).items():
        if rank == stall.rank or place.absence:
            continue
        last_step = min(own.steps, place.steps)
        if apart := divergence(stall.counts.get(stall.rank, ()), stall.counts.get(rank, ()), last_step):
            counts = f"rank {stall.rank} ran {count(apart.own, apart.what)} and rank {rank} ran {apart.other:,}"
            hint = ", as when a batch is skipped before its backward" if apart.what == "forward" else ""
            return [f"their counts differ since step {apart.step:,}, in which {counts}{hint}"]
        if place.steps != own.steps:
            return [f"their counts of steps differ since step {last_step + 1:,} at the latest"]
        return [f"their counts were last equal at step {last_step:,}"]
    return []


def _timing(stall: Stall) -> list[str]:
    if stall.wait is None:
        return []
    limit = f", and times out after {span(stall.wait.timeout)}" if stall.wait.timeout else ""
    return [f"rank {stall.rank} has waited for {span(stall.wait.seconds)}{limit}"]
