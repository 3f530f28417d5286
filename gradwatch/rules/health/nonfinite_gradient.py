"""NaN or infinity reaches the weights."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from gradwatch.gradients import nonfinite
from gradwatch.gradients.nonfinite import Origin
from gradwatch.memory import oom
from gradwatch.patches.dynamo import compiles_autograd
from gradwatch.read import device_events, frames, source
from gradwatch.read.gradients import gradient_of
from gradwatch.read.host_copies import Deliveries
from gradwatch.read.tensors import Node
from gradwatch.read.values import highest_rate, may_read
from gradwatch.records import Finding, Kind, Site
from gradwatch.rules.base import Applied, Backward, Failure, Rule, Step, Update
from gradwatch.rules.health.skipped_batches import SkippedBatches, reactions_to_nan
from gradwatch.support.pacing import Backoff, Schedule, work_time
from gradwatch.support.wording import names

KIND = Kind(
    "nonfinite_gradient",
    family="health",
    check="gradients",
    summary="NaN or infinity reaches the weights, or ends the training",
    meaning=(
        "An update has written NaN or infinity into the weights, or the run stopped at a batch that was not finite. "
        "The finding gives the step, and where it can, the layer and the operation."
    ),
    harm="One step later every weight is NaN, and so is each checkpoint that is saved from then on.",
    before="distance = (a - b).square().sum(1).sqrt()",
    after="distance = ((a - b).square().sum(1) + 1e-12).sqrt()",
    false_alarms=(
        "A learning-rate range test that diverges: the finding is withdrawn when the weights are restored. Steps that "
        "a GradScaler or your own check skips, and masks of infinity, do not count."
    ),
)

# In this many first steps, a hook on each node looks for the operation that first makes NaN.
_TRACED_STEPS = 16
# After the first backward, tracing stops once it has taken this much.
_MAX_NODES_TRACED = 4000
_MAX_BYTES_TRACED = 2**30
# Reading every weight may take this share of the run's time.
_TIME_SHARE = 0.0005
# A run that ends after this many bad backwards in a row has not merely skipped its last batch.
_BAD_BACKWARDS_TO_STALL = 8
_BATCHES_TO_FIRST_LOOK = 32
# A range test raises the rate by this factor or more, within this many steps. A warm-up does not.
_RISE_OF_RANGE_TEST = 1e4
_STEPS_OF_RANGE_TEST = 1000
# An infinity that no NaN follows within this many steps is taken for a mask.
_STEPS_TO_NAN = 3
_EPSILON_FIX = "add a small epsilon under the root, such as (x + 1e-12).sqrt(): its gradient at 0 is infinite"
_FIXES_BY_OPERATION = {
    "sqrt|pow|norm|std|dist": _EPSILON_FIX,
    "softmax|logsumexp|attention": "mask with a large finite number, such as torch.finfo(x.dtype).min, not with -inf",
    "log": "clamp the argument away from 0, such as x.clamp_min(1e-12).log(), or use log_softmax",
    "div|reciprocal": "keep the divisor away from 0, such as x / y.clamp_min(1e-12)",
    "acos|asin|atanh": "clamp the argument to just inside (-1, 1)",
    "exp": "clamp the argument, or use logsumexp or softplus",
}
_OVERFLOW_FIX = (
    "lower the learning rate; in float16 Adam's eps rounds to 0, so keep the weights in float32 under autocast"
)
_OPERANDS_FIX = (
    "keep that operation's inputs finite, even where torch.where() or a mask discards the result: "
    "0 times infinity is NaN"
)
_SEARCH_FIX = (
    "go back to a checkpoint, and run up to that step under torch.autograd.detect_anomaly(), which names the "
    "operation; check that step's batch for NaN, and the learning rate"
)


class NonfiniteGradient(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self._trace: nonfinite.OriginSearch | None = None
        self._origin: tuple[int, Origin] | None = None
        self._nodes_traced = 0
        self._bytes_traced = 0
        self._schedule = Schedule(None, _TIME_SHARE, per_doubling=1)
        # The sum of every weight, with the step after which it was taken.
        self._sums = Deliveries[int]()
        # The last step after which every weight was seen to be finite.
        self._clean_at = 0
        self._is_reported = False
        # An infinity that may be a mask: its step, and what to say if NaN follows.
        self._overflow: tuple[int, Finding] | None = None
        # The loss is looked for after so many forwards with no backward, and again after twice as many. Rollouts have
        # them in every step.
        self._next_look_at_loss: float = _BATCHES_TO_FIRST_LOOK
        self._looks_at_loss = Backoff(first=2)
        self._lowest_rate = math.inf
        self._is_range_test = False
        self._skipped = SkippedBatches(self.run.search)
        self.run.nan_checks.on_nonfinite_loss.connect(self._loss_is_nonfinite)
        self.run.nan_checks.on_nonfinite_gradient.connect(self._gradient_is_nonfinite)

    def graph_walked(self, step: Step, backward: Backward) -> None:
        self._stop_tracing(step)
        nodes = self._nodes_traced + len(backward.walk.nodes)
        is_spent = self._nodes_traced > 0 and (nodes > _MAX_NODES_TRACED or self._bytes_traced > _MAX_BYTES_TRACED)
        if step.number <= _TRACED_STEPS and not is_spent:
            self._nodes_traced = nodes
            self._start_tracing(backward)

    def before_update(self, step: Step, update: Update) -> None:
        if step.number <= _STEPS_OF_RANGE_TEST and (rate := self.run.rates.highest(update.optimizer)) > 0:
            self._lowest_rate = min(self._lowest_rate, rate)

    def _loss_is_nonfinite(self, step: Step, backward: Backward) -> None:
        """Looks for the operation while the graph is whole. A loop that skips such batches is traced only once."""
        if not (self._trace or self._is_reported or self._skipped.has_seen_any):
            self._start_tracing(backward)
            self.join(step)

    def _gradient_is_nonfinite(self, step: Step) -> None:
        """Prepares what to say if the run stops here."""
        series = None if self._is_reported else self._skipped.add(step)
        if series and series.finding is None:
            series.finding = self._stop_finding(step)

    def _start_tracing(self, backward: Backward) -> None:
        # On a device, a wait inside backward could stall other ranks.
        is_on_cpu = all(tensor.is_cpu for tensor in backward.parameters.values())
        if backward.inputs is None and backward.walk.complete and is_on_cpu and may_read() and not compiles_autograd():
            self._trace = nonfinite.OriginSearch(backward.walk, partial(self.run.guard.run, KIND.name))

    def after_backward(self, step: Step, backward: Backward) -> None:
        self._stop_tracing(step)

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        self._stop_tracing(step)
        return ()

    def became_nonfinite(self, step: Step, applied: Applied) -> None:
        if self._is_reported:
            return
        rate = highest_rate(applied.optimizer) if applied.optimizer else 0.0
        has_risen = _RISE_OF_RANGE_TEST * self._lowest_rate <= rate < math.inf
        self._is_range_test = has_risen and applied.step <= _STEPS_OF_RANGE_TEST
        if bad_weights := self._nonfinite_names(applied.parameters):
            self._report_weights(self._explain(applied.step, bad_weights, applied))
        elif infinite := self._nonfinite_names(applied.parameters, with_masks=True):
            self._overflow = applied.step, self._explain(applied.step, infinite, applied)
            self.listen(_STEPS_TO_NAN)

    def step_closed(self, step: Step) -> None:
        self._stop_tracing(step)
        self._next_look_at_loss = _BATCHES_TO_FIRST_LOOK
        self.report({}, "skipped")
        if self._overflow and step.number > self._overflow[0] + _STEPS_TO_NAN:
            self._overflow = None
        nan_checks = self.run.nan_checks
        if step.sampled:
            nan_checks.send_lists()
        is_suspect = self._is_reported or self._overflow is not None
        if not is_suspect and not self._sums.are_pending and self._schedule.is_due(step.number):
            self._send_sums(step.number)
        first_bad = nan_checks.first_bad_step(wait=False)
        if self._has_bad_sum() or first_bad or is_suspect:
            self._check_weights(step, step.number, first_bad)
        if nan_checks.lists.are_pending or self._sums.are_pending:
            self.listen()
        if self._is_reported and self._is_range_test and step.number < _STEPS_OF_RANGE_TEST:
            self.listen()

    def closed(self, step: Step, error: BaseException | None) -> None:
        self._stop_tracing(step)
        if error and not self._may_read_after(error):
            return
        if step.number > 1 and (self._is_range_test or not self._is_reported):
            self.run.nan_checks.send_lists()
            self._check_weights(step, step.number - 1, self.run.nan_checks.first_bad_step(wait=True))
        if step.is_open and not self._is_reported and (finding := self._why_stopped(step, error)):
            self.report({"stopped": finding}, "stopped")

    def _may_read_after(self, error: BaseException) -> bool:
        """A device may be full, have failed, or wait for a rank that has. One whose loss was just read is idle."""
        devices = [device for device in self.run.models.devices() if device.type not in ("cpu", "meta")]
        return not devices or (not oom.find_in(error) and all(map(device_events.is_idle, devices)))

    def _why_stopped(self, step: Step, error: BaseException | None) -> Finding | None:
        """Returns the finding for a run that has ended in the middle of a step whose numbers were not finite."""
        # No gradient is read on a device, or in quick steps, until now.
        if step.backwards and not self._skipped.has_seen_any and self._nonfinite_gradients():
            self._gradient_is_nonfinite(step)
        series = self._skipped.last_in(step)
        if series and series.finding and series.count >= _BAD_BACKWARDS_TO_STALL:
            note = f"{series.count:,} backwards in a row had it, and no update followed"
            return replace(series.finding, notes=(*series.finding.notes, note))
        is_training = step.forwards and step.training_modules and not step.has_unusual_calls
        if not (series or is_training):
            return None
        # The last batch of a loop that goes on after a bad one is no reason for its end.
        files = [*self.run.search.files(), *([step.backward_position[0].co_filename] if step.backward_position else [])]
        reactions = {"stop"} if error else reactions_to_nan(set(files))
        if series:
            return None if reactions == {"skip"} else series.finding
        if "stop" in reactions and self._has_bad_loss():
            message = f"training ended in step {step.number:,}, at a loss that is not finite"
            return KIND.finding(
                "critical", "loss", message, fix=_SEARCH_FIX, site=frames.site_at(step.backward_position)
            )
        return None

    def batch_waits(self, step: Step, outputs: Sequence[Node]) -> None:
        """Reports a loop that has come to skip every batch before its backward."""
        batches = self.run.batches.of(step).batches
        is_due = batches >= self._next_look_at_loss and self._looks_at_loss.is_due(step.number)
        if not (is_due and self.run.search.affordable()):
            return
        is_second_look = self._next_look_at_loss > _BATCHES_TO_FIRST_LOOK
        is_bad = self._has_bad_loss()
        self._next_look_at_loss = 2 * batches if is_bad and not is_second_look else math.inf
        if not is_bad:
            self._looks_at_loss.pause(step.number)
        self.join(step)
        if is_bad and is_second_look:
            message = f"{batches:,} batches in a row have had no backward, and the loss is not finite"
            finding = KIND.finding("critical", "loss", message, fix=_SEARCH_FIX, site=frames.user_site())
            self.report({"skipped": finding}, "skipped")

    def _has_bad_loss(self) -> bool:
        return may_read(*self.run.models.tensors()) and self._skipped.has_bad_loss()

    def _stop_finding(self, step: Step) -> Finding | None:
        if not (bad_weights := self._nonfinite_gradients()):
            return None
        message = f"training ended in step {step.number:,}, at NaN or infinity in the gradients of "
        site = frames.site_at(step.backward_position)
        return self._locate(step.number, message, bad_weights, self.run.models.parameters(), site)

    def _nonfinite_gradients(self) -> list[str]:
        parameters = self.run.models.parameters()
        if not may_read(*parameters.values()):
            return []
        bad = [name for name, weight in parameters.items() if not nonfinite.is_finite(gradient_of(weight))]
        return self._in_forward_order(bad, parameters)

    def _send_sums(self, number: int) -> None:
        parameters = self.run.models.parameters()
        if may_read(*parameters.values()):
            started = work_time()
            _, sums = nonfinite.sum_weights(parameters)
            self._sums.send(number, sums)
            self._schedule.charge(work_time() - started, number)

    def _has_bad_sum(self) -> bool:
        """Reads the sums that have arrived. One that is not finite is only a hint, since a mask can cause it."""
        for number, totals in self._sums.arrived():
            if not all(map(math.isfinite, totals)):
                return True
            self._clean_at = number
        return False

    def _check_weights(self, step: Step, number: int, first_bad: int | None) -> None:
        """Reads every weight, and waits for the device. `first_bad` is where each step's quick check has met NaN."""
        parameters = self.run.models.parameters()
        if not may_read(*parameters.values()):
            return
        bad_weights = self._nonfinite_names(parameters)
        if not bad_weights:
            self._clean_at = number
            if self._is_reported and self._is_range_test:
                self.withdraw("the rate was being raised until it diverged, and the weights have been restored")
            self._is_reported = False
            self.report({})
        elif not self._is_reported:
            if self._overflow:
                _, finding = self._overflow
            else:
                site = frames.site_at(step.backward_position)
                finding = _found_late(bad_weights, first_bad, self._clean_at, number, site)
            self._report_weights(finding)

    def _nonfinite_names(self, parameters: Mapping[str, Tensor], with_masks: bool = False) -> list[str]:
        """Returns the names of the parameters that hold NaN or infinity, in the order of the forward."""
        return self._in_forward_order(nonfinite.nonfinite_weights(parameters, with_masks), parameters)

    def _in_forward_order(self, bad_weights: list[str], parameters: Mapping[str, Tensor]) -> list[str]:
        order = self.run.nan_checks.order
        bad_weights = [name for name in bad_weights if not self.ignores(name)]
        layers = {name.rpartition(".")[0]: order.get(id(parameters[name]), 0) for name in bad_weights}
        return sorted(bad_weights, key=lambda name: (layers[name.rpartition(".")[0]], parameters[name].dim()))

    def _report_weights(self, finding: Finding) -> None:
        self._is_reported = True
        self.report({"weights": finding})

    def _stop_tracing(self, step: Step) -> None:
        if trace := self._trace:
            trace.release()
            self._trace = None
            self._bytes_traced = self._bytes_traced + trace.bytes_read
            if trace.origin and not (self._origin and self._origin[0] == step.number):
                self._origin = step.number, trace.origin

    def _explain(self, number: int, bad_weights: list[str], applied: Applied) -> Finding:
        if finite_at := _last_check_before_gap(applied, number):
            return _found_late(bad_weights, None, finite_at, number, applied.site)
        parameters = self.run.models.parameters()
        message = "the update wrote NaN or infinity into "
        gradients = [gradient_of(parameters[name]) for name in bad_weights]
        if all(gradient is not None and nonfinite.is_finite(gradient) for gradient in gradients):
            message += names(bad_weights[::-1])
            notes = ["their gradients were finite, so the update itself overflowed"]
            return KIND.finding("critical", bad_weights[-1], message, fix=_OVERFLOW_FIX, site=applied.site, notes=notes)
        return self._locate(number, message, bad_weights, applied.parameters, applied.site)

    def _locate(
        self, number: int, opening: str, bad_weights: list[str], trained: Mapping[str, Tensor], site: Site | None
    ) -> Finding:
        """Says where the gradients of these weights went bad. Their names follow the message's `opening`."""
        parameters = self.run.models.parameters()
        message = opening + names(bad_weights[::-1])
        if self._origin and self._origin[0] == number:
            _, origin = self._origin
            return self._from_origin(message, origin, _weight_before(origin, parameters, bad_weights), site)
        if next_weight := self._first_after([parameters[name] for name in bad_weights], trained):
            before = _layer(bad_weights[-1])
            after = _layer(next_weight)
            notes = [f"gradients are finite from `{after}` on, so it began in the backward from there to `{before}`"]
            fix = f"look just after `{before}` for a root, a log, a division or a norm at 0, and add a small epsilon"
            return KIND.finding("critical", bad_weights[-1], message, fix=fix, site=site, notes=notes)
        when = f"gone bad since step {self._clean_at:,}" if self._clean_at else "been bad from the start"
        notes = [
            "every layer has NaN, so the layer where it began is unknown: the loss was NaN already, "
            f"clipping spread it, or a weight had {when}"
        ]
        message = opening + names(bad_weights)
        return KIND.finding("critical", bad_weights[0], message, fix=_SEARCH_FIX, site=site, notes=notes)

    def _first_after(self, weights: Sequence[Tensor], parameters: Mapping[str, Tensor]) -> str | None:
        """Returns the name of the first parameter that the forward uses after all of these weights."""
        order = self.run.nan_checks.order
        last = max(order.get(id(weight), 0) for weight in weights)
        later = [(order[id(tensor)], name) for name, tensor in parameters.items() if order.get(id(tensor), 0) > last]
        return min(later)[1] if later else None

    def _from_origin(self, message: str, origin: Origin, parameter: str, site: Site | None) -> Finding:
        layer = _layer(parameter)
        operation = re.sub(r"Backward\d*$|\W", "", origin.operation).lower()
        if origin.phase == "input":
            message += f"; it came in with the data that `{layer}` or a layer after it was given"
            fix = "check the inputs and targets with isfinite(), and drop or fill in the values that are not"
            return KIND.finding("critical", parameter, message, fix=fix, site=site)
        where = "forward" if origin.phase == "forward" else "backward"
        message += f"; it began in the {where}, at the operation whose grad_fn is {origin.operation}"
        if origin.leaves:
            message += f", after `{layer}`"
        fix = next((fix for words, fix in _FIXES_BY_OPERATION.items() if re.search(words, operation)), _OPERANDS_FIX)
        files = self.run.search.files()
        line = source.best_line(files, lambda line: operation in {word.replace("_", "") for word in line.uses})
        return KIND.finding("critical", parameter, message, fix=fix, site=line.site() if line else site)


def _last_check_before_gap(applied: Applied, number: int) -> int | None:
    """Returns the last step that was checked and finite, if the steps since were too quick for each to be checked."""
    tracked = applied.tracked
    if not tracked or not tracked.nan_check or not tracked.last_step:
        return None
    previous_update = number - 1 if tracked.last_step == number else tracked.last_step
    finite_at = tracked.nan_check.finite_at
    return finite_at if 0 < finite_at < previous_update else None


def _weight_before(origin: Origin, parameters: Mapping[str, Tensor], bad_weights: Sequence[str]) -> str:
    """Returns the name of a parameter in the layer after which the NaN arose."""
    name_of = {id(tensor): name for name, tensor in parameters.items()}
    nearest = next((name_of[key] for key in origin.leaves if key in name_of), bad_weights[-1])
    return next((name for name in reversed(bad_weights) if _layer(name) == _layer(nearest)), nearest)


def _layer(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter


def _found_late(
    bad_weights: Sequence[str], first_bad: int | None, clean_at: int, now: int, site: Site | None
) -> Finding:
    if first_bad:
        when = f"in step {first_bad:,}"
    elif clean_at:
        when = f"between steps {clean_at:,} and {now:,}"
    else:
        when = f"by step {now:,}"
    message = f"NaN or infinity reached {names(bad_weights)} {when}"
    notes = ["it was first seen in the weights, so the layer where it began is unknown"]
    return KIND.finding("critical", bad_weights[0], message, fix=_SEARCH_FIX, site=site, notes=notes)
