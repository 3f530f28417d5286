"""Turns the hooks' events into steps, and notes the facts that every step needs. It knows no feature.

A step reads the clock at each hook, looks at the shapes, marks its graph, reads a device's allocator and adds one row
to the history. Anything else is a listener, and a listener that has not asked for this step costs nothing. While the
steps repeat one another and no listener hears them, the recorder leaves them to its `Journal`.
"""

from collections.abc import Callable, Sequence, Set
from time import perf_counter
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.optim import Optimizer

from gradwatch.core.device_readings import DeviceReadings
from gradwatch.core.edits import Edits
from gradwatch.core.failures import Failures
from gradwatch.core.gate import Gate
from gradwatch.core.history import History
from gradwatch.core.journal import Journal
from gradwatch.core.ownership import BackwardOwnership
from gradwatch.core.replays import Replays
from gradwatch.core.updates import Updates
from gradwatch.events.details import Backward
from gradwatch.events.listener import Listener
from gradwatch.events.step import OWN_WORK, Step
from gradwatch.gradients.nan_check import is_finite_loss
from gradwatch.graphs.batches import FORWARDS_MARKED
from gradwatch.patches.state import BackwardOptions, Stepped
from gradwatch.patches.threads import note_training
from gradwatch.profiles import BACKWARD, DATA, FORWARD, UPDATE
from gradwatch.read import node_ages
from gradwatch.read.graph import output_nodes
from gradwatch.read.tensors import read_grad
from gradwatch.run import Run
from gradwatch.support.wording import printable

# Past this many calls of one optimizer on one backward, it is more likely that the backwards cannot be seen.
_CALLS_PER_BACKWARD = 16
# The bounds of `Step.expected_backwards`, once an optimizer has stepped.
FEWEST_EXPECTED_BACKWARDS = 16
_MOST_EXPECTED_BACKWARDS = 2048


class Recorder:
    """Its events are those of `Watcher`. `on_news` follows an event that changed a finding or saw the models go."""

    def __init__(self, run: Run, history: History, on_news: Callable[[], None]) -> None:
        self._history = history
        self._clock = run.clock
        self._models = run.models
        self._optimizers = run.optimizers
        self._graphs = run.graphs
        self._subscriptions = run.subscriptions
        self._node_counter: Callable[[], Any] = node_ages.node_counter if run.guard.probes["node_count"] else int
        self._batches = run.batches
        self._memory = run.memory
        self._high_water = run.high_water
        self._nan_checks = run.nan_checks
        self.devices = DeviceReadings(run, history)
        self._journal = Journal(run, history, self.devices)
        self.gate = Gate(run, self._journal, lambda: Step(run.clock, self._node_counter()), on_news)
        self.handle = self.gate.handle
        self.edits = Edits(run, history, self.gate)
        self.replays = Replays(run, self.gate)
        self.failures = Failures(run, self.edits, self.gate)
        self.updates = Updates(run, self.edits, self.failures)
        self.ownership = BackwardOwnership(run, self.edits, self.gate)

    @property
    def steps(self) -> int:
        return self._clock.step - 1

    def interrupt(self) -> None:
        """Has `on_news` follow the next event. Any thread may call it."""
        self.gate.note_news()
        self._journal.end_soon()

    def expects_backward(self) -> bool:
        step = self.gate.local.step
        return step is not None and bool(step.views)

    def is_training_elsewhere(self) -> bool:
        others = (step for step in self.gate.steps() if step is not self.gate.local.step)
        return any(step.is_open and (step.forwards or step.backwards) for step in others)

    def parameter_ids(self) -> Set[int]:
        return self._models.parameter_ids

    def follows(self, parameter: Tensor) -> bool:
        return self.edits.surgery.follows(parameter)

    def before_forward(self, step: Step, module: nn.Module, _: None) -> None:
        step.times += step.phase, perf_counter()
        step.phase = FORWARD
        step.trailing = False
        if step.is_open and step.audience.between_passes:
            self._send(step, step.audience.between_passes, False)
        if not step.is_open:
            self._open(step, in_forward=True)
        elif self._models.is_touched and not step.calls:
            self.gate.run(step, self.edits.look_before_forward)
        if self._high_water.is_evaluating or not (module.training and is_grad_enabled()):
            self._high_water.before_call(step, module)
        if not step.calls:
            step.begin_pass(id(module))
        elif not step.has_unusual_calls and not self._continues_pass(step, module):
            step.has_unusual_calls = True
            self._send(step, self._subscriptions.everyone(Listener.unusual_call))
        if step.audience.before_forward:
            self._send(step, step.audience.before_forward, module)
        step.calls += 1
        if id(module) == step.first_called:
            step.batches += 1
        if is_grad_enabled() and (view := self._models.view_of.get(id(module))):
            view.note_call(step.thread, self._clock.step)
            step.views.add(view)

    def after_forward(self, step: Step, module: nn.Module, output: Any) -> None:
        nodes = output_nodes(output)
        if not nodes:
            step.times += FORWARD, perf_counter()
            # Another batch comes next, unless a loss is being worked out from an earlier forward.
            step.phase = FORWARD if step.forwards else DATA
            return
        if not step.has_unusual_calls:
            self._graphs.mark(step, nodes)
        if step.audience.after_forward:
            self._send(step, step.audience.after_forward, module, nodes)
        step.forwards += 1
        if module.training:
            step.training_modules.add(id(module))

    def after_replicas(self, step: Step, outputs: Sequence[Any], nodes_built: int) -> None:
        step.nodes.add_replicas(outputs, nodes_built)

    def forward_failed(self, step: Step, error: Exception, original: Exception) -> None:
        self.gate.run(step, self.failures.in_forward, error, original)
        step.phase = DATA

    def before_backward(self, step: Step, roots: Sequence[Any], options: BackwardOptions) -> Step | None:
        keeps_graph, inputs, is_shared = options
        if (is_shared or not step.views) and not self.ownership.is_ours(step, roots, is_shared):
            return None
        step.times += FORWARD, perf_counter()
        step.phase = BACKWARD
        if step.audience.between_passes and step.is_open:
            self._send(step, step.audience.between_passes, True)
        if not step.is_open:
            self._open(step)
        if step.backwards == step.expected_backwards:  # a thread's first backward is one too many
            note_training(step.thread)
            # Those that hear every pass have no need of it.
            if not self._subscriptions.usual.between_passes:
                self._send(step, self._subscriptions.everyone(Listener.many_backwards))
        step.backwards += 1
        step.trailing = False
        step.stepped = {}
        while step.views:
            step.views.pop().trainer = step.thread
        step.earlier_backward_position = step.backward_position
        step.backward_position = step.locator.find()
        self._graphs.mark_loss(step, roots, keeps_graph)
        if step.audience.before_backward:
            self._send(step, step.audience.before_backward, Backward(self._models, roots, inputs))
        if not is_finite_loss(roots):
            self.gate.run(step, self._nan_checks.on_nonfinite_loss.tell_everyone, Backward(self._models, roots, inputs))
        step.calls = step.forwards = 0
        return step

    def after_backward(self, step: Step, roots: Sequence[Any], inputs: Sequence[Any] | None) -> None:
        if step.audience.after_backward:
            self._send(step, step.audience.after_backward, Backward(self._models, roots, inputs))
        if not self._nan_checks.are_gradients_finite():
            self.gate.run(step, self._nan_checks.on_nonfinite_gradient.tell_everyone)

    def backward_failed(self, step: Step, roots: Sequence[Any], error: Exception) -> None:
        self.gate.run(step, self.failures.in_backward, roots, error)
        step.phase = DATA

    def backward_made_graph(self, step: Step, gradients: Sequence[Any], _: None) -> None:
        """Counts the nodes of a backward with `create_graph`. One that returns nothing has written `.grad`."""
        if not gradients:
            gradients = [read_grad(tensor) for tensor in self._models.tensors() if tensor.is_leaf]
        step.nodes.add_gradients(gradients)

    def backward_updated(self, step: Step, stepped: Stepped, _: None) -> None:
        """Closes the step of optimizers that hooks have stepped inside the backward."""
        last = None
        for optimizer, position in stepped:
            tracked = self._optimizers.track(optimizer, step.number)
            if tracked.owned or not self._is_foreign(step):
                tracked.position = position
                tracked.note_update(step.thread, self._node_counter(), step.number)
                last = tracked, optimizer
        if last is None:
            return
        if step.audience.after_update:
            self.gate.run(step, self.updates.before, *last, True)
            self.gate.run(step, self.updates.after, *last)
        self._expect_backwards(step)
        self.close(step)

    def before_update(self, step: Step, optimizer: Optimizer, has_closure: bool) -> None:
        tracked = self._optimizers.track(optimizer, self._clock.step)
        if not tracked.owned and self._is_foreign(step):
            if (tracked.changed or step.audience.foreign_update) and (step.is_open or step.trailing):
                self.gate.run(step, self.updates.foreign, tracked, optimizer)
            return
        if has_closure:
            # Before a closure's step comes the batch. Before any other comes the clipping of gradients.
            step.times += step.phase, perf_counter()
        step.phase = UPDATE
        if not step.is_open:
            if has_closure or step.stepped.get(tracked, 0) >= _CALLS_PER_BACKWARD:
                step.trailing = False
            if not step.trailing:
                self._open(step)
        if step.audience.before_update or self._clock.step >= tracked.next_audit:
            tracked.position = tracked.locator.find()
            self.gate.run(step, self.updates.before, tracked, optimizer, has_closure)

    def after_update(self, step: Step, optimizer: Optimizer, _: None) -> None:
        tracked = self._optimizers.by_id.get(id(optimizer))
        if tracked is None or tracked.reference() is not optimizer:
            if not step.backwards:
                return
            # The watch began inside this optimizer's closure.
            tracked = self._optimizers.track(optimizer, step.number)
        if not tracked.owned and self._is_foreign(step):
            return
        step.times += UPDATE, perf_counter()
        step.phase = DATA
        number = step.last_opened
        if tracked.nan_check and tracked.nan_check.became_nonfinite(optimizer.param_groups, number):
            self.gate.run(step, self.updates.left_nonfinite, tracked, optimizer)
        if step.audience.after_update:
            self.gate.run(step, self.updates.after, tracked, optimizer)
        step.stepped[tracked] = step.stepped.get(tracked, 0) + 1
        tracked.note_update(step.thread, self._node_counter(), number)
        if step.is_open:
            if 2 * step.backwards > step.expected_backwards:
                self._expect_backwards(step)
            self.close(step)
            step.trailing = step.backwards > 0
            if step.trailing:
                self._journal.offer(step, tracked, optimizer)
            else:
                step.stepped = {}

    def close(self, step: Step) -> None:
        """Ends the step that is open, and adds its row to the history."""
        if self._memory.allocator and self.devices.take(self._clock.step):
            self._send(step, self._subscriptions.everyone(Listener.device_news))
        self._high_water.after_step(step)
        self.close_round(step)
        if len(self._models.views) > 1:
            self._note_model()
        self._history.add(self._clock.step, step.nodes.close(self._node_counter()), self._graphs.retained, step.times)
        step.times = step.times[-1:]
        self._clock.step += 1

    def close_round(self, step: Step) -> None:
        subscriptions = self._subscriptions
        retained = self._graphs.close_round(step)
        self._clock.round += 1
        step.is_open = False
        if not subscriptions.few_graphs < retained < subscriptions.many_graphs:
            subscriptions.join_for_graphs(step, retained)
        if step.audience.step_closed:
            self._send(step, step.audience.step_closed)
        step.calls = step.forwards = 0

    def _note_model(self) -> None:
        updated = [view for view in self._models.views if view.updated_at == self._clock.step]
        if len(updated) == 1:
            self._history.add_to_row({"model": printable(updated[0].member or updated[0].title)})

    def _open(self, step: Step, in_forward: bool = False) -> None:
        subscriptions = self._subscriptions
        if not step.round:
            # The time between attach() and a thread's first event belongs to no step.
            step.times = [perf_counter()]
        self._high_water.before_step(step)
        step.is_open = True
        step.round = self._clock.round
        step.backwards = 0
        is_unchanged = self._models.unchanged()
        step.times += OWN_WORK, perf_counter()
        if not is_unchanged or step.round >= subscriptions.next_round or step.audience is not subscriptions.usual:
            self.gate.run(step, self._open_for_listeners, is_unchanged, in_forward)
        elif step.audience.step_opened:
            self._send(step, step.audience.step_opened, False)

    def _open_for_listeners(self, step: Step, is_unchanged: bool, in_forward: bool) -> None:
        self._subscriptions.choose_audience(step)
        changed = False
        if step.sampled or not is_unchanged:
            changed = self.edits.look(step)
        self._subscriptions.deliver(step, step.audience.step_opened, changed and in_forward)

    def _send(self, step: Step, methods: Sequence[object], *details: object) -> None:
        self.gate.run(step, self._subscriptions.deliver, methods, *details)

    def _continues_pass(self, step: Step, module: nn.Module) -> bool:
        """Returns whether this call, and each before it, is a part of training, as a GAN's or a recurrent cell's is."""
        is_training = module.training and step.training_modules and step.forwards == step.calls
        is_short = step.batches < self._batches.most_per_pass() and step.calls < FORWARDS_MARKED
        return bool(is_training and is_short and not self._models.is_touched)

    def _is_foreign(self, step: Step) -> bool:
        """An optimizer with none of the model's parameters counts only where it is the sole one, as with masters."""
        return self._optimizers.any_owned or not (step.views or step.mark or step.trailing)

    def _expect_backwards(self, step: Step) -> None:
        expected = max(step.expected_backwards, 2 * step.backwards, FEWEST_EXPECTED_BACKWARDS)
        step.expected_backwards = min(expected, _MOST_EXPECTED_BACKWARDS)
