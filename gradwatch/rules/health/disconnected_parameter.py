"""A stepping optimizer holds parameters that no gradient reaches."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.gradients.movement import Movement
from gradwatch.heap import model_copies
from gradwatch.model.optimizers import FEW_OPTIMIZERS
from gradwatch.patches import module_calls
from gradwatch.read import data_flow, frames, graph
from gradwatch.read.call_position import Call
from gradwatch.read.gradients import gradient_of
from gradwatch.read.graph import output_nodes
from gradwatch.read.graph_cuts import Cut, cutting_line
from gradwatch.read.tensors import tensors_in
from gradwatch.read.values import is_all_zeros, may_read, some_of
from gradwatch.records import Finding, Kind, Severity, Site
from gradwatch.rules.base import Failure, Rule, Step, Streak, Update
from gradwatch.support.pacing import Backoff
from gradwatch.support.wording import agree, names

KIND = Kind(
    "disconnected_parameter",
    family="health",
    check="updates",
    summary="A stepping optimizer holds parameters that no gradient reaches",
    meaning=(
        "A layer runs in training mode, but its graph never reaches the loss. Its output goes through NumPy, "
        "`.item()` or `.detach()`, or it is in a reentrant checkpoint none of whose inputs needs a gradient. It is "
        "critical if no parameter gets a gradient, and only info if the loss does not use the layer, as with a "
        "pooler."
    ),
    harm="Those layers keep their first weights. The loss may still fall, through the layers after them.",
    before="features = torch.from_numpy(standardise(encoder(x).detach().numpy()))",
    after="features = encoder(x)\nfeatures = (features - features.mean(0)) / features.std(0)",
    false_alarms=(
        "A network that is detached on purpose and left in the optimizer. Freezing it ends the finding, and saves the "
        "work."
    ),
)

_ADVICE: dict[Cut, tuple[str, str]] = {
    "tower": (
        "the layers run with gradients on, but their graph is cut before the loss",
        "between these layers and the loss, do not use .numpy(), .item(), .detach(), torch.tensor(...) or argmax, "
        "and use rsample() in place of sample()",
    ),
    "checkpoint": (
        "the layers run in a reentrant checkpoint, which builds no graph when none of its inputs needs a gradient",
        "pass use_reentrant=False to checkpoint(), or call requires_grad_() on its input",
    ),
    "branch": ("the layers run, but the loss does not use their output", "use that output in the loss"),
    "no_backward": ("the layers run with gradients on, but no backward does", "call loss.backward() before step()"),
    "frozen": (
        "every one of its parameters is frozen, and nothing else learns",
        "call requires_grad_(True) on the layers that should train; setting it on the loss only hides torch's error",
    ),
    "unseen": (
        "no backward leads to the model, and nothing else learns",
        "run the forward outside no_grad, compute the loss from its output, and call backward() on that loss",
    ),
}

# A correct model may leave a layer out of its loss for a while, but not for this many steps.
_STEPS_TO_CONFIRM = 32
# After this many steps, a layer must have run in half of them. An idle expert has not.
_STEPS_BEFORE_IDLE_CHECK = 4
_MAX_NODES_PER_LAYER = 256
_LAYERS_FOLLOWED = 3


@dataclass
class _UnreachedParameter:
    """A trainable parameter that gets no gradient, though its optimizer steps."""

    name: str
    optimizer: str
    since: int
    # The steps after `since` in which its optimizer stepped.
    streak: Streak
    # The steps in which its layer ran, and the last of them.
    runs: int = 0
    ran_at: int = 0
    cut: Cut | None = None
    # The line that calls its layer, and all the calls that lead there.
    position: frames.Position | None = None
    calls: Sequence[Call] = ()
    # The line of the last backward before its optimizer stepped.
    backward: frames.Position | None = None
    movement: Movement | None = None

    def note_update(self, step: Step, number: int) -> None:
        if number != self.since:
            self.streak.add(number)
        if step.backwards:
            self.backward = step.backward_position

    def note_run(self, step: int) -> None:
        if self.ran_at != step:
            self.runs += 1
            self.ran_at = step

    def is_active(self, step: int) -> bool:
        """Says whether its layer keeps running, and its optimizer keeps stepping."""
        keeps_running = self.streak.count < _STEPS_BEFORE_IDLE_CHECK or 2 * self.runs >= self.streak.count
        last_update = self.streak.last_step or self.since
        return keeps_running and step - last_update < _STEPS_TO_CONFIRM


@dataclass
class _StepsWithoutGradients:
    """The steps in a row in which no optimizer has had a gradient."""

    movement: Movement
    streak: Streak


class DisconnectedParameter(Rule):
    """Follows each suspect on every step, with an observer on the layers, until it is settled."""

    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self.needs = [self.run.walks, self.run.gradient_log, self.run.audit]
        # By the parameter's id.
        self._suspects: dict[int, _UnreachedParameter] = {}
        self._confirmed: dict[int, _UnreachedParameter] = {}
        self._suspected_before: set[int] = set()
        self._backoff = Backoff()
        self._without_gradients: _StepsWithoutGradients | None = None
        self._generation = 0
        self._connected_at = 0
        self.run.routine.on_change.connect(self._routine_changed)

    def _routine_changed(self, step: Step) -> None:
        self._suspected_before = set()

    def step_opened(self, step: Step, changed: bool) -> None:
        if self._suspects:
            module_calls.observe(self, partial(_observe, weakref.ref(self), step))

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        module_calls.release(self)
        return ()

    def closed(self, step: Step, error: BaseException | None) -> None:
        module_calls.release(self)

    def gradients_ready(self, step: Step, update: Update) -> None:
        if not self.hears(step):
            return
        if self._generation != self.run.models.generation:
            self._generation = self.run.models.generation
            self._suspected_before = set()
        reached = self.run.walks.leaf_ids(step)
        number = update.step
        fed_at = self.run.gradient_log.facts.fed_at
        now = self.run.gradient_log.facts.steps
        for name, tensor in update.parameters.items():
            key = id(tensor)
            # Where no backward was seen, a gradient is the only sign of one.
            has_unseen_backward = not step.backwards and gradient_of(tensor) is not None
            if not tensor.requires_grad:
                self._suspects.pop(key, None)
            elif key in reached or fed_at.get(key) == now or has_unseen_backward:
                self._connected_at = number
                self._suspects.pop(key, None)
            elif suspect := self._suspects.get(key):
                suspect.note_update(step, number)
            elif key not in self._confirmed and (key not in self._suspected_before or self._backoff.is_due(number)):
                self._suspected_before.add(key)
                if not self.ignores(name):
                    self._suspects[key] = _UnreachedParameter(
                        name, update.tracked.title, number, Streak(self, _STEPS_TO_CONFIRM)
                    )
        if self._suspects:
            self.listen()
        if len(step.stepped) < FEW_OPTIMIZERS:
            self._look_for_any_gradient(step, update, number)

    def step_closed(self, step: Step) -> None:
        module_calls.release(self)
        if not (self._suspects or self._confirmed):
            return
        parameters = {id(tensor): tensor for tensor in self.run.models.tensors()}
        reached = self.run.walks.leaf_ids(step)
        log = self.run.gradient_log.facts

        def is_cut(key: int) -> bool:
            # A parameter of another thread's model is not in `parameters`.
            trains = key in self.run.models.parameter_ids and (key not in parameters or parameters[key].requires_grad)
            return trains and key not in reached and log.fed_at.get(key) != log.steps

        confirmed = {key: suspect for key, suspect in self._confirmed.items() if is_cut(key)}
        self._suspects = {
            key: suspect for key, suspect in self._suspects.items() if is_cut(key) and suspect.is_active(step.number)
        }
        self._note_weights_halfway(parameters)
        confirmed |= self._settle_suspects(parameters)
        if not self._suspects and self._backoff.is_due(step.number):
            self._backoff.pause(step.number)
        if confirmed.keys() != self._confirmed.keys():
            self._confirmed = confirmed
            self._publish(step)

    def _note_weights_halfway(self, parameters: Mapping[int, Tensor]) -> None:
        halfway = [key for key, suspect in self._suspects.items() if suspect.streak.count == _STEPS_TO_CONFIRM // 2]
        for key in some_of(halfway):
            self._suspects[key].movement = Movement([parameters[key]]) if key in parameters else None

    def _settle_suspects(self, parameters: Mapping[int, Tensor]) -> dict[int, _UnreachedParameter]:
        """Stops following the suspects that have lasted long enough, and returns them if they stand still."""
        lasting = {
            key: suspect for key, suspect in self._suspects.items() if suspect.streak.confirmed and key in parameters
        }
        for key in lasting:
            del self._suspects[key]
        return lasting if lasting and _stand_still(lasting, parameters) else {}

    def see_layer(self, step: Step, module: nn.Module, mode: module_calls.Mode, output: Any) -> None:
        """Notes that a layer with suspects has run and, the first time, how its graph is cut."""
        own = [key for key in map(id, module._parameters.values()) if key in self._suspects]
        if not own or not module.training or mode == "no_grad":
            return
        if any(self._suspects[key].cut is None for key in own):
            cut: Cut = "checkpoint" if mode == "checkpointed" else "branch"
            if mode == "gradients":
                # A parameter that its module only declares, such as an unused mask token, is in no graph.
                walk = graph.walk(output_nodes(output), _MAX_NODES_PER_LAYER)
                leaves = {id(leaf) for leaf in walk.leaves()} & self.run.models.parameter_ids
                cut = "tower" if all(key in self._suspects or key in self._confirmed for key in leaves) else "branch"
                own = [key for key in own if key in leaves]
            calls = data_flow.calls_under_way(frames.stack()) if cut == "tower" else ()
            for key in own:
                self._suspects[key].cut = cut
                self._suspects[key].calls = calls
                self._suspects[key].position = frames.user_position()
        for key in own:
            self._suspects[key].note_run(step.number)

    def _publish(self, step: Step) -> None:
        groups: dict[Cut, dict[int, _UnreachedParameter]] = {}
        for key, suspect in self._confirmed.items():
            groups.setdefault(suspect.cut or "branch", {})[key] = suspect
        nothing_learns = step.number - self._connected_at >= _STEPS_TO_CONFIRM
        findings: dict[str, Finding] = {}
        for cut, group in groups.items():
            severity: Severity = "critical" if nothing_learns else "warning"
            suspects = list(group.values())
            last = suspects[-1]
            cause = "no_backward" if nothing_learns and not last.backward else cut
            if cut == "tower" and not nothing_learns and not _feed_the_loss(suspects):
                cause = "branch"
            if "branch" in (cut, cause) or model_copies.are_copies(self.run.models, group):
                severity = "info"
            site = cutting_line(cause, last.position, last.backward, self.run.search.files())
            findings[cut] = _finding(severity, cause, [suspect.name for suspect in suspects], last.optimizer, site)
        self.report(findings)

    def _look_for_any_gradient(self, step: Step, update: Update, number: int) -> None:
        """Reports a run in which nothing learns. Frozen layers and `no_grad` are a choice only while something does."""
        tensors = tensors_in(update.optimizer)
        learns = self._connected_at == number or any(gradient_of(tensor) is not None for tensor in tensors)
        has_foreign = not all(tracked.owned for tracked, _ in self.run.optimizers.live())
        if learns or has_foreign or not update.parameters or self.run.explained.has_any("stale_parameter"):
            self._without_gradients = None
            self.report({}, "all")
            return
        if self._without_gradients and self._without_gradients.streak.confirmed:
            return
        weights = some_of(self.run.models.tensors(), 4)
        if self._without_gradients is None:
            self._without_gradients = _StepsWithoutGradients(Movement(weights), Streak(self, _STEPS_TO_CONFIRM))
        self._without_gradients.streak.add(number)
        movement = self._without_gradients.movement
        is_due = self._without_gradients.streak.confirmed and not (self._suspects or self._confirmed)
        if is_due and movement.all_read and movement.moved(weights) is False:
            self._report_nothing_learns(update)

    def _report_nothing_learns(self, update: Update) -> None:
        parameters = [name for name in update.parameters if not self.ignores(name)]
        if not parameters:
            self.report({}, "all")
            return
        any_trainable = any(tensor.requires_grad for tensor in update.parameters.values())
        cut: Cut = "unseen" if any_trainable else "frozen"
        site = frames.site_at(update.tracked.position)
        self.report({"all": _finding("critical", cut, parameters, update.tracked.title, site)}, "all")


def _feed_the_loss(suspects: Sequence[_UnreachedParameter]) -> bool:
    """Says whether the source uses the output of any of these layers for the loss, as it does not a pooler's."""
    chains = list(dict.fromkeys(tuple(suspect.calls) for suspect in suspects))
    return any(map(data_flow.reaches_loss, (chains[-1], *some_of(chains[:-1], _LAYERS_FOLLOWED))))


def _observe(reference: weakref.ref[DisconnectedParameter], step: Step, *layer: Any) -> None:
    if (rule := reference()) and not step.busy:
        with torch._C.DisableTorchFunction():
            rule.run.guard.run(KIND.name, rule.see_layer, step, *layer)


def _stand_still(suspects: Mapping[int, _UnreachedParameter], parameters: Mapping[int, Tensor]) -> bool:
    """Says whether nothing else gives the suspects gradients or moves them, as an average is moved."""
    if not may_read(*map(parameters.__getitem__, suspects)):
        return False
    for key, suspect in suspects.items():
        if suspect.movement is None or not suspect.movement.any_read:
            continue
        gradient = gradient_of(parameters[key])
        if gradient is None and suspect.movement.moved([parameters[key]]) is not False:
            return False
        # With a gradient of zeros, momentum and weight decay go on moving them.
        if gradient is not None and not is_all_zeros(gradient):
            return False
    return True


def _finding(severity: Severity, cut: Cut, parameters: Sequence[str], optimizer: str, site: Site | None) -> Finding:
    message = f"no gradient reaches {names(parameters)}, though {optimizer} holds {agree(parameters, 'it', 'them')}"
    why, fix = _ADVICE[cut]
    if severity != "critical":
        fix += f"; if {agree(parameters, 'it', 'they')} should stay fixed, call requires_grad_(False)"
    return KIND.finding(severity, parameters[0], message, fix=fix, site=site, notes=[why])
