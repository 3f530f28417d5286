"""Writes down the steps that repeat the one before, which are nearly all steps of a long run.

Between torch's kernels Python runs on cold caches, where a bytecode costs about ten times its usual price, and a call
as much as twenty bytecodes. So an ordinary step decides nothing, and each of its events is one flat function. It checks
that the event is the expected one, reads the clock, looks at the shapes, marks its graph and adds a row to the history.
Any other event, and any step that a listener has asked for, goes to the recorder, which first takes the step back.
"""

import weakref
from collections.abc import Callable
from operator import itemgetter
from time import perf_counter
from typing import Any

from torch import _C, Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer

from gradwatch.core.device_readings import DeviceReadings
from gradwatch.core.history import History
from gradwatch.events.step import OWN_WORK, Step
from gradwatch.gradients.nan_check import is_finite_loss
from gradwatch.graphs.batches import FORWARDS_MARKED
from gradwatch.model.optimizers import TrackedOptimizer
from gradwatch.patches import hooks
from gradwatch.patches.dynamo import opaque, wrapper
from gradwatch.patches.module_calls import SLOT
from gradwatch.patches.state import Stepped, members, thread
from gradwatch.patches.watchers import watchers
from gradwatch.profiles import BACKWARD, DATA, FORWARD, UPDATE
from gradwatch.read import node_ages
from gradwatch.read.graph import output_nodes
from gradwatch.read.modules import unwrap_compiled
from gradwatch.read.private import jit_trace
from gradwatch.read.safe_free import SHARE, chance, fuse
from gradwatch.run import Run
from gradwatch.support.interrupts import pass_on
from gradwatch.support.pacing import Backoff

# Where a step stands. It is in a closure from the call of an optimizer that was given one, until the forward.
_CLOSED, _IN_CLOSURE, _IN_FORWARD, _AFTER_FORWARD = "closed", "in closure", "in forward", "after forward"
_IN_BACKWARD, _AFTER_BACKWARD, _GIVEN_BACK = "in backward", "after backward", "given back"
# A loop that never repeats a step in this way, such as a GAN's, is tried again ever more seldom.
_MOST_STEPS_BETWEEN_TRIES = 256
# A weight is checked for NaN after every step of a young run, every slow step and every step on a device. Only then
# can the layer be told. For steps under 3 ms that would cost over 0.5%, so later they are checked in batches.
_YOUNG_STEPS = 1000
_SLOW_SECONDS = 0.003
_STEPS_PER_BATCH = 64

_count_nodes: Callable[[], Any] = node_ages.node_counter
_without_overrides = _C.DisableTorchFunction
_parameters_of = itemgetter("params")
_has_overrides = _C._has_torch_function_unary


class Journal:
    """Expects calls of one module in training mode before each backward, and one optimizer for each step.

    It is the `Journal` of the patches. Work that fails here is left to the recorder, which has the guard.
    """

    def __init__(self, run: Run, history: History, devices: DeviceReadings) -> None:
        self._run = run
        self._clock = run.clock
        self._graphs = run.graphs
        self._marks = run.graphs.marks
        self._history = history
        self._devices = devices
        self._start_trying()
        self._is_allowed = run.guard.probes["node_count"]

    def offer(self, step: Step, tracked: TrackedOptimizer, optimizer: Optimizer) -> None:
        """Takes over if the step that this optimizer has just closed could be the pattern of the next ones."""
        clock, subscriptions = self._clock, self._run.subscriptions
        self._offers += 1
        if not (self._is_allowed and self._tries.is_due(self._offers)):
            return
        view = self._run.models.view_of.get(step.first_called)
        _, module = members.get(step.first_called, (None, None))
        if view is None or module is None:
            return
        is_alone = len(watchers.awake) == 1 and tracked.owned and tracked.views == [view]
        is_unheard = not subscriptions.usual.listeners and clock.round < subscriptions.next_round
        if not (is_alone and is_unheard and self._graphs.goes_through_outputs(step)) or step.stopwatch:
            return
        self.module = _as_called(module)
        self._watched = module
        self._step = step
        self._tracked = tracked
        self._view = view
        self._optimizer_sizes = _sizes(optimizer)
        self._stepped: Stepped = []
        self._awake = watchers.awake
        self._unchanged = self._run.models.unchanged
        self._node_starts = step.nodes.starts
        self._most_calls = min(self._run.batches.most_per_pass(), FORWARDS_MARKED)
        self._most_backwards = step.expected_backwards // 2
        self._few_graphs = subscriptions.few_graphs
        self._many_graphs = subscriptions.many_graphs
        self._first_step = clock.step
        # From this round on, a step is the recorder's again.
        self._last_round = min(subscriptions.next_round, clock.round + tracked.next_audit - clock.step)
        self._next_check = 0
        self._checks_backwards = self._run.memory.allocator is None
        self._stage = _CLOSED
        step.audience = subscriptions.usual
        step.sampled = False
        thread.journal = watchers.journal = self

    def refuse_all(self) -> None:
        """A second thread has come, or the watch has ended. It may be called from any thread."""
        self._is_allowed = False
        self._last_round = 0

    def end_soon(self) -> None:
        """Leaves the next step to the recorder. It may be called from any thread."""
        self._last_round = 0

    @opaque
    def give_back(self) -> None:
        """Fills in the facts of the step that the recorder keeps up to date, and the journal does not."""
        thread.journal = watchers.journal = None
        step, stage, number = self._step, self._stage, self._clock.step
        self._stage = _GIVEN_BACK
        if number > self._first_step:
            self._view.called_at = self._view.updated_at = number - 1
            self._tracked.note_update(step.thread, step.nodes.starts[-1], number - 1)
            step.round = self._clock.round - 1
            step.earlier_backward_position = step.backward_position
            watchers.count_backwards(number - self._first_step)
            self._start_trying()
        else:
            self._tries.pause(self._offers)
        if stage is _CLOSED:
            return
        self._view.called_at = number
        step.is_open = True
        step.round = self._clock.round
        step.trailing = False
        step.stepped = {}
        if stage in (_IN_FORWARD, _AFTER_FORWARD):
            step.phase = FORWARD
            step.begin_pass(step.first_called)
            step.calls = step.batches = self._calls
            step.forwards = self._calls if stage is _AFTER_FORWARD else self._calls - 1
            if step.forwards:
                step.training_modules.add(step.first_called)
            if step.forwards or is_grad_enabled():
                step.views.add(self._view)
        elif stage is _IN_BACKWARD:
            step.phase = BACKWARD
        else:
            step.phase = UPDATE if thread.step_frame else DATA

    @wrapper
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        watched: Any = self._watched()
        if self._stage is _CLOSED and watched.training and is_grad_enabled() and self._open():
            self._calls = 1
        elif self._stage is _AFTER_BACKWARD or self._stage is _IN_CLOSURE:
            self._step.times += UPDATE if thread.step_frame else DATA, perf_counter()
            self._calls = 1
        elif self._stage is _AFTER_FORWARD and self._calls < self._most_calls and watched.training:
            self._calls += 1
        else:
            return hooks.forward(module, *args, **kwargs)
        self._stage = _IN_FORWARD
        try:
            thread.in_forward = True
            output = (module.__dict__.get(SLOT) or module._call_impl)(*args, **kwargs)
        except Exception as error:
            # An export that fails leaves the model with fake parameters until the error has passed.
            if not is_compiling():
                hooks.tell_of_forward_error(self._awake[0], error)
            raise
        finally:
            thread.in_forward = False
        if not (watched.training and self._mark(output)):
            self._awake[0].handle(self._awake[0].after_forward, watched, output)
        return output

    @opaque
    def begin_backward(self, roots: Any, keeps_graph: object) -> bool:
        step = self._step
        if self._stage is not _AFTER_FORWARD or step.backwards >= self._most_backwards:
            return False
        if step.locator.find() != step.backward_position:
            return False
        if self._checks_backwards and not self._is_finite(is_finite_loss, roots):
            return False
        step.times += FORWARD, perf_counter()
        step.backwards += 1
        step.mark.freed = not keeps_graph  # type: ignore[union-attr]
        self._stage = _IN_BACKWARD
        return True

    @opaque
    def end_backward(self, roots: Any) -> Stepped:
        if self._stage is _IN_BACKWARD:
            self._step.times += BACKWARD, perf_counter()
            self._stage = _AFTER_BACKWARD
        else:  # something inside the backward has had the step given back
            self._step.end_backward()
        if self._checks_backwards and not self._is_finite(self._run.nan_checks.are_gradients_finite):
            self._awake[0].handle(self._awake[0].after_backward, roots, None)
        return self._stepped

    @opaque
    def stepped_in_backward(self) -> Stepped | None:
        return self._stepped if self._stage is _IN_BACKWARD else None

    @opaque
    def before_update(self, optimizer: Optimizer, has_closure: bool) -> bool:
        if self._tracked.reference() is not optimizer or _sizes(optimizer) != self._optimizer_sizes:
            return False
        if not has_closure:
            return self._stage is _AFTER_BACKWARD
        if self._stage is not _CLOSED or not self._open():
            return False
        self._stage = _IN_CLOSURE
        return True

    @opaque
    def after_update(self, optimizer: Optimizer) -> bool:
        """Does what the recorder's `close` does, with no call that can be avoided."""
        if self._stage is not _AFTER_BACKWARD:
            return False
        step = self._step
        clock = self._clock
        number = clock.step
        retained = self._marks.count()
        if not self._few_graphs < retained < self._many_graphs:
            return False
        fields = None
        if number >= self._next_check:
            if not self._passes_checks(optimizer):
                return False
            fields = self._history.take_fields()
        now = perf_counter()
        nodes = _count_nodes()
        step.times += UPDATE, now
        self._history.unread_rows.append((number, nodes - self._node_starts[-1], retained, step.times, fields))
        step.times = [now]
        self._node_starts.append(nodes)
        self._graphs.retained = retained
        self._marks.retire(step.mark)  # type: ignore[arg-type]
        step.mark = None
        self._view.updates += 1
        self._stage = _CLOSED
        # A second thread's first step may have ended meanwhile.
        clock.step += 1
        clock.round += 1
        return True

    @opaque
    def _open(self) -> bool:
        began = perf_counter()
        # A jit trace would record the reading of the shapes.
        if self._clock.round >= self._last_round or watchers.awake is not self._awake or jit_trace():
            return False
        try:
            if self._checks_backwards:
                self._run.high_water.before_step(self._step)
            with _without_overrides():
                is_unchanged = self._unchanged()
        except Exception as error:
            pass_on(error)
            return False
        if is_unchanged:
            self._step.times += DATA, began, OWN_WORK, perf_counter()
            self._step.backwards = 0
        return is_unchanged

    @opaque
    def _mark(self, output: Any) -> bool:
        if self._stage is not _IN_FORWARD:
            return False
        try:
            if type(output) is Tensor and not _has_overrides(output):
                node = output.grad_fn
                if node is None:
                    return False
                if chance() < SHARE:
                    fuse(node)
                nodes = [node]
            else:
                with _without_overrides():
                    nodes = output_nodes(output)
                if not nodes:
                    return False
        except Exception as error:
            pass_on(error)
            return False
        self._graphs.mark(self._step, nodes)
        self._stage = _AFTER_FORWARD
        return True

    def _is_finite(self, check: Callable[..., bool], *details: object) -> bool:
        try:
            with _without_overrides():
                return check(*details)
        except Exception as error:
            pass_on(error)
            return False

    def _start_trying(self) -> None:
        self._offers = 0
        self._tries = Backoff(shortest=1, longest=_MOST_STEPS_BETWEEN_TRIES)

    def _passes_checks(self, optimizer: Optimizer) -> bool:
        """Reads the rows so far, a device's allocator and one weight. Returns False if listeners must hear of those."""
        number, nan_check = self._clock.step, self._tracked.nan_check
        is_on_device = self._run.memory.allocator is not None
        is_slow = perf_counter() - self._step.times[0] > _SLOW_SECONDS
        self._checks_backwards = not is_on_device and (is_slow or number < _YOUNG_STEPS)
        self._next_check = number + (1 if is_on_device or self._checks_backwards else _STEPS_PER_BATCH)
        try:
            if len(self._history.unread_rows) >= _STEPS_PER_BATCH // 2:
                self._history.read_rows()
            with _without_overrides():
                if is_on_device and self._devices.take(number):
                    return False
                self._run.high_water.after_step(self._step)
                return nan_check is None or nan_check.passes(optimizer.param_groups, number)
        except Exception as error:
            pass_on(error)
            return False


def _sizes(optimizer: Optimizer) -> list[int]:
    """Returns what differs once its state has been replaced, or a group has gained or lost a tensor."""
    return [id(optimizer.state), *map(len, map(_parameters_of, optimizer.param_groups))]


def _as_called(module: weakref.ref[nn.Module]) -> weakref.ref[nn.Module]:
    """Returns the wrapper from `torch.compile` if that is what the loop has just called, and else the module."""
    reference = thread.compiled_wrapper
    thread.compiled_wrapper = None
    compiled = reference() if reference else None
    return reference if reference and compiled is not None and unwrap_compiled(compiled) is module() else module
