"""Backwards go on, and updates do not."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from torch import Tensor
from torch.optim import Optimizer

from gradwatch.gradients import nonfinite
from gradwatch.gradients.movement import Movement
from gradwatch.model.optimizers import FEW_OPTIMIZERS, TrackedOptimizer
from gradwatch.read import frames, gradients, graph
from gradwatch.read.gradients import gradient_of
from gradwatch.read.tensors import Node, is_tensor
from gradwatch.read.values import LEAST_PULL, is_all_zeros, may_read, pull, some_of, to_python
from gradwatch.records import Finding, Kind, Site
from gradwatch.rules.base import Backward, Rule, Step, Streak, Update
from gradwatch.rules.health.discarded_batches import DiscardedBatches
from gradwatch.support.pacing import Backoff, is_power_of_two
from gradwatch.support.wording import names

KIND = Kind(
    "stalled_update",
    family="health",
    check="updates",
    summary="Backwards go on, and updates do not",
    meaning=(
        "Gradients are computed, and then not used. They are cleared before the step, or between the backwards that "
        "should add up to one. Or `step()` is never called, a GradScaler skips every step, or the learning rate stays "
        "at 0."
    ),
    harm="The job takes its full time, and the weights stay as they are.",
    before="loss.backward()\noptimizer.zero_grad()\noptimizer.step()",
    after="optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
    false_alarms=(
        "A whole first epoch at a learning rate of 0, or hundreds of backwards in training mode before one step. The "
        "finding is withdrawn at the next update."
    ),
)

# The gradients must be gone at this many updates in a row, since a correct loop may discard a bad batch's.
_CLEARED_STEPS_TO_CONFIRM = 32
# A correct loop may accumulate gradients over many backwards, but hardly over this many unless its loss says so.
_BACKWARDS_TO_CONFIRM = 256
_MOST_BACKWARDS_ACCUMULATED = 4096
# A warm-up may begin at a rate of 0, so such a rate must last this many steps.
_IDLE_STEPS_TO_CONFIRM = 100
# A learning rate below this is suspected of moving nothing.
_MIN_RATE = 1e-10
# Schedules end near 0 by design, so a rate that is not quite 0 must also have lasted this share of the run.
_IDLE_SHARE_TO_CONFIRM = 0.1
_OVERFLOW_FIX = (
    "a smaller loss scale has not helped, so the forward itself overflows: normalise the inputs, keep that part in "
    "float32, or use bfloat16"
)


@dataclass
class _Stall:
    """The backwards in training mode since the last update, once they are more than the loop usually takes."""

    finding: Finding
    # The step of the thread that runs them.
    step: Step
    # Gradients that are not finite, or an update by hand that stopped working, explain it whatever follows.
    has_cause: bool
    # They come from the lines that trained.
    repeats_training: bool
    # What the loss is divided by, which in a loop that accumulates is the number of batches in a step.
    batches_per_step: float | None
    backwards: int = 0
    is_reported: bool = False

    @property
    def accumulated(self) -> float:
        """The backwards that one step may take."""
        if self.has_cause:  # a scaler that overflows divides the loss too
            return 1
        return min(2 * (self.batches_per_step or 1), _MOST_BACKWARDS_ACCUMULATED)

    def is_due(self, backwards: int) -> bool:
        return backwards >= max(_BACKWARDS_TO_CONFIRM, self.accumulated)


@dataclass
class _IdleUpdates:
    """The updates in a row that can change nothing: the rate is about 0, or a GradScaler skips them."""

    since: int
    movement: Movement
    has_zero_rate: bool = False
    finding: Finding | None = None


@dataclass
class _ClearedGradients:
    """The updates in a row at which one optimizer finds its gradients gone."""

    streak: Streak
    finding: Finding | None = None
    # Gradients that were zeroed, or only clipped, differ in their values alone.
    reads: Backoff = field(default_factory=Backoff)
    # A loss can have a gradient of zeros. These parameters, by id, are read after each backward to rule that out.
    compared: set[int] = field(default_factory=set)
    had_values: bool = False

    def note_backward(self, parameters: Sequence[Tensor]) -> None:
        compared = (gradient_of(tensor) for tensor in parameters if id(tensor) in self.compared)
        if present := [gradient for gradient in compared if gradient is not None]:
            self.had_values = not all(map(is_all_zeros, present))

    def were_zeroed(self, parameters: Sequence[Tensor], step: int) -> bool:
        """Reads a few gradients that were written to after the backward, and says whether that zeroed them."""
        present = some_of(list(parameters))
        are_zeros = all(is_all_zeros(gradient_of(tensor)) for tensor in present)
        began_as_zeros = self.streak.count and self.compared and not self.had_values
        self.compared = set(map(id, present))
        if are_zeros and not began_as_zeros:
            return True
        self.reads.pause(step)
        return False


class StalledUpdate(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self.needs = [self.run.gradient_log, self.run.audit]
        self._cleared: dict[TrackedOptimizer, _ClearedGradients] = {}
        self._idle: _IdleUpdates | None = None
        self._stall: _Stall | None = None
        self._discarded = DiscardedBatches(self, self.run.models)

    def gradients_unapplied(self, step: Step, roots: Sequence[Node]) -> None:
        stall = self._stall
        backwards = self.run.manual_updates.backwards
        if stall and backwards <= stall.backwards:
            self._end_stall()
            stall = None
        if stall is None or (stall.is_due(backwards) and not stall.is_reported):
            stall = self._stall = self._describe_stall(step, roots, stall.batches_per_step if stall else None)
        if stall is None:
            return
        stall.backwards = backwards
        if stall.is_due(backwards) and not stall.is_reported:
            stall.is_reported = True
            self.report({"unapplied": stall.finding}, "unapplied")
        self.join(step)

    def before_backward(self, step: Step, backward: Backward) -> None:
        self._discarded.before_backward(step, backward)
        if self._stall and self._stall.batches_per_step is None:
            self._stall.batches_per_step = graph.divisor_of_loss(backward.nodes)

    def closed(self, step: Step, error: BaseException | None) -> None:
        """No update will come now. Passes from another line than that of training may only have scored the weights."""
        stall = self._stall
        if stall and stall.repeats_training and not error and self.run.manual_updates.unapplied > stall.accumulated:
            self.report({"unapplied": stall.finding}, "unapplied")

    def _describe_stall(self, step: Step, roots: Sequence[Node], batches_per_step: float | None) -> _Stall | None:
        """Returns None if these backwards have a good reason to move nothing."""
        run = self.run
        by_hand = run.manual_updates
        leaves = graph.walk(roots).leaves()
        is_training_line = step.backward_position == by_hand.training_line
        for_inputs = any(id(leaf) not in run.models.parameter_ids for leaf in leaves)
        used = set(map(id, leaves))
        parameters = run.models.parameters()
        fed = {name: tensor for name, tensor in parameters.items() if id(tensor) in used and not self.ignores(name)}
        if not fed or not by_hand.stands_still:
            return None
        if not run.optimizers.holding(used) and is_power_of_two(by_hand.unapplied):
            run.search.find_optimizers(step.number)
        holder = next(reversed(run.optimizers.holding(used)), None)
        if for_inputs and not is_training_line and not _holds_all(holder, used - run.models.parameter_ids):
            return None
        compared = some_of(list(fed.values()))
        overflows = not all(nonfinite.is_finite(gradient_of(tensor)) for tensor in compared)
        if by_hand.is_stepping and not overflows and max(map(pull, compared)) < LEAST_PULL:
            return None
        site = frames.site_at(holder.position if holder and holder.position else step.backward_position)
        are_kept = overflows and by_hand.are_kept
        finding = _unapplied_finding(list(fed), by_hand.backwards, holder, overflows, are_kept, site)
        if not (overflows or by_hand.is_stepping):
            finding = replace(finding, fix=f"{finding.fix}; if these passes only score the weights, call model.eval()")
        repeats_training = frames.user_lines() == self._discarded.training_lines
        return _Stall(finding, step, overflows or by_hand.is_stepping, repeats_training, batches_per_step)

    def _end_stall(self) -> None:
        if self._stall and not self._stall.has_cause:
            self.withdraw("an update has followed, so those backwards were part of one step", "unapplied")
        self._stall = None
        self.report({}, "unapplied")

    def after_backward(self, step: Step, backward: Backward) -> None:
        self._discarded.after_backward(step, backward)
        for cleared in self._cleared.values():
            if cleared.streak.count:
                cleared.note_backward(self.run.models.tensors())

    def gradients_ready(self, step: Step, update: Update) -> None:
        if not self.hears(step):
            return
        if not update.has_closure and len(step.stepped) < FEW_OPTIMIZERS:
            self._look_for_gradients(step, update)
        if not step.stepped:
            self._look_at_rates(step, update)
            self._look_for_discarded(step, update)

    def _look_for_discarded(self, step: Step, update: Update) -> None:
        if not (batches := self._discarded.before_update(step, update)):
            self.report({}, "discarded")
        elif parameters := [name for name in update.parameters if not self.ignores(name)]:
            self.report({"discarded": _discarded_finding(parameters, update.tracked, batches)}, "discarded")

    def step_closed(self, step: Step) -> None:
        if self._stall and self._stall.step is step and not self.run.manual_updates.unapplied:
            self._end_stall()
        elif self._stall:
            self.listen()
        for tracked, cleared in list(self._cleared.items()):
            if tracked.reference() is None:
                del self._cleared[tracked]
                self.report({}, f"empty {tracked.number}")
            else:
                cleared.streak.keep_listening(step.number, patience=_CLEARED_STEPS_TO_CONFIRM)

    def _look_for_gradients(self, step: Step, update: Update) -> None:
        log = self.run.gradient_log.facts
        fed = {
            name: tensor for name, tensor in update.parameters.items() if id(tensor) in log.fed and tensor.requires_grad
        }
        if not fed:
            return
        cleared = self._cleared.setdefault(update.tracked, _ClearedGradients(Streak(self, _CLEARED_STEPS_TO_CONFIRM)))
        stamps = gradients.stamps(list(fed.values()))
        are_gone = not stamps
        all_rewritten = stamps and stamps.items().isdisjoint((log.left or {}).items())
        if all_rewritten:
            if not (cleared.streak.count or cleared.reads.is_due(step.number)):
                return
            are_gone = cleared.were_zeroed([tensor for tensor in fed.values() if id(tensor) in stamps], step.number)
        if are_gone:
            cleared.streak.add(update.step)
        else:
            cleared.streak.reset()
        if not cleared.streak.confirmed:
            cleared.finding = None
        elif not cleared.finding and (wanted := [name for name in fed if not self.ignores(name)]):
            cleared.finding = _cleared_finding(wanted, update.tracked)
        self.report({"empty": cleared.finding} if cleared.finding else {}, f"empty {update.tracked.number}")

    def _look_at_rates(self, step: Step, update: Update) -> None:
        tensors = some_of(list(update.parameters.values()), 8)
        skips = _scaler_skips(update.optimizer)
        rate = max(map(self.run.rates.highest, self._stepping(update.tracked)), default=0.0)
        patience: float = _IDLE_STEPS_TO_CONFIRM
        if rate and not skips:
            patience = max(patience, step.number * _IDLE_SHARE_TO_CONFIRM)
        if not tensors or not (skips or rate < _MIN_RATE):
            if self._idle and self._idle.since == 1 and self._idle.has_zero_rate:
                self.withdraw("the rate has risen, so those steps were the start of a warm-up", "idle")
            self._idle = None
        elif self._idle is None:
            self._idle = _IdleUpdates(step.number, Movement(self._compared_weights()), has_zero_rate=rate == 0)
        elif step.number - self._idle.since >= patience and not self._idle.finding:
            weights = self._compared_weights()
            if self._idle.movement.moved(weights) is False:
                self._idle.finding = _idle_finding(
                    update.parameters, update.tracked, self._idle.since, None if skips else rate
                )
            else:
                self._idle = _IdleUpdates(step.number, Movement(weights))
        if self._idle and step.number - self._idle.since < _IDLE_STEPS_TO_CONFIRM and self._idle.movement.any_read:
            self.listen()
        self.report({"idle": self._idle.finding} if self._idle and self._idle.finding else {}, "idle")

    def _stepping(self, tracked: TrackedOptimizer) -> list[Optimizer]:
        """Returns the models' optimizers that have stepped lately."""
        lately = (tracked.last_step or 0) - _CLEARED_STEPS_TO_CONFIRM
        return [
            optimizer
            for other, optimizer in self.run.optimizers.live()
            if other.owned and (other.last_step or -99) > lately
        ]

    def _compared_weights(self) -> list[Tensor]:
        return some_of([tensor for tensor in self.run.models.tensors() if tensor.requires_grad], 8)


def _scaler_skips(optimizer: Optimizer) -> bool:
    """Says whether a GradScaler has told a fused optimizer, whose step is called all the same, to do nothing."""
    found_inf = vars(optimizer).get("found_inf")
    return is_tensor(found_inf) and may_read(found_inf) and to_python(found_inf.any())


def _cleared_finding(parameters: Sequence[str], tracked: TrackedOptimizer) -> Finding:
    message = f"{tracked.title} changes nothing: the gradients of {names(parameters)} are cleared before it steps"
    fix = "keep the order zero_grad(), backward(), step(): nothing may clear the gradients between the last two"
    return KIND.finding("critical", parameters[0], message, fix=fix, site=frames.site_at(tracked.position))


def _discarded_finding(parameters: Sequence[str], tracked: TrackedOptimizer, batches: int) -> Finding:
    message = (
        f"{tracked.title} applies only the last of {batches:,} backwards: the gradients of the others are cleared "
        "before it steps"
    )
    fix = "to accumulate, call zero_grad() only after step(); otherwise call step() after each backward()"
    return KIND.finding("warning", parameters[0], message, fix=fix, site=frames.site_at(tracked.position))


def _idle_finding(
    parameters: Mapping[str, Tensor], tracked: TrackedOptimizer, since: int, rate: float | None
) -> Finding:
    why = "the GradScaler has skipped every step"
    fix = _OVERFLOW_FIX
    if rate == 0:
        why = "the learning rate has been 0"
        fix = "call step() on the scheduler after each update, and check its total number of steps; or set `lr` above 0"
    elif rate:
        why = f"the learning rate has fallen to {rate:.0e}"
        fix = "if the schedule counts epochs, step it once an epoch, not once a batch; or let it decay more slowly"
    message = f"{tracked.title} has not moved {names(list(parameters))} since step {since:,}: {why}"
    return KIND.finding("warning", next(iter(parameters)), message, fix=fix, site=frames.site_at(tracked.position))


def _holds_all(holder: TrackedOptimizer | None, tensor_ids: Set[int]) -> bool:
    return holder is not None and tensor_ids <= holder.held


def _unapplied_finding(
    parameters: Sequence[str],
    backwards: int,
    holder: TrackedOptimizer | None,
    overflows: bool,
    are_kept: bool,
    site: Site | None,
) -> Finding:
    message = f"{names(parameters)} got gradients from {backwards:,} backwards in a row, and did not move"
    if are_kept:
        message += ": the gradients are not finite and are never cleared, so every step is skipped"
        fix = "call zero_grad() after a step that was skipped, too: NaN and infinity stay in a sum for ever"
    elif overflows:
        message += ": the gradients are not finite, so a GradScaler or your own check skips every step"
        fix = _OVERFLOW_FIX
    elif holder:
        message += f": {holder.title} is not being stepped"
        fix = f"call step() on {holder.title} after backward(), and check any `if` around it"
    else:
        fix = "apply the gradients after backward(): in place, to the model's present parameters, at a rate above 0"
    return KIND.finding("warning", parameters[0], message, fix=fix, site=site)
