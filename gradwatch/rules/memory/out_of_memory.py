"""The post-mortem of an out-of-memory error."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from types import FrameType

from torch import Tensor, nn

from gradwatch.memory import breakdown, oom
from gradwatch.memory.oom import Shortage
from gradwatch.patches.data_parallel import family
from gradwatch.read import frames
from gradwatch.read.graph import Walk
from gradwatch.read.tensors import Tally, node_of, read_grad, storage_keys
from gradwatch.records import DeviceMemory, Finding, Holding, Kind, Severity
from gradwatch.rules.base import Failure, Rule, Step
from gradwatch.rules.memory import layers_at_fault
from gradwatch.rules.memory.advice import packing_advice, place
from gradwatch.rules.memory.post_mortem import MemoryAtFailure, PostMortem, Validation
from gradwatch.support.interrupts import pass_on
from gradwatch.support.wording import size
from gradwatch.support.worker import is_exiting

KIND = Kind(
    "out_of_memory",
    family="memory",
    check="memory",
    summary="The run ended with an out-of-memory error",
    meaning=(
        "An allocation failed, and the run did not recover. The finding says what held the memory, whether it had "
        "been growing, and what would free most of it."
    ),
    harm="All work since the last checkpoint is lost, and a restart dies the same way.",
    before="loss = model(batch).mean()  # the activations of 512 samples do not fit",
    after="for part in batch.chunk(4):\n    (model(part).mean() / 4).backward()",
    false_alarms=(
        "An error that leaves a `with gradwatch.attach(...)` block is reported even if you catch it further out. So "
        "attach outside any retry loop."
    ),
)


class OutOfMemory(Rule):
    kind = KIND

    def start(self) -> None:
        # An error that the user may yet survive, and the step that it broke.
        self._survivable: tuple[int, MemoryAtFailure] | None = None

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        # The holder search waits for the end: some loops skip a batch that does not fit many times an hour.
        if out_of_memory := oom.find_in(failure.error):
            walk = failure.backward.walk if failure.backward else None
            self._survivable = step.number, self._examine(step, *out_of_memory, walk)
        return ()

    def closed(self, step: Step, error: BaseException | None) -> None:
        try:
            self._post_mortem(step, error)
        finally:
            self.run.memory.history.stop()

    def _post_mortem(self, step: Step, error: BaseException | None) -> None:
        # torch.multiprocessing.spawn, and many scripts, catch the error and call sys.exit(1).
        leaving = sys.exc_info()[1]
        if error is None and isinstance(leaving, SystemExit) and leaving.code:
            error = leaving
        survivable = self._survivable
        self._survivable = None
        if oom.inside_batch_size_finder():
            return
        fatal = oom.find_in(error)
        earlier_state = survivable[1] if survivable and survivable[0] == step.number else None
        # detach() in a `finally` block cannot be told from one in an `except` block that goes on to retry.
        if failure := fatal or oom.find_in(leaving):
            oom_error, shortage = failure
            state = self._examine(step, oom_error, shortage)
            left = frames.error_frames(oom_error)
            if earlier_state and earlier_state.phase == state.phase == "backward":
                state = replace(state, layers=earlier_state.layers)  # only then was its graph at hand
        elif earlier_state and (error or is_exiting()):
            # The process is ending, and whoever caught the error took no further step.
            state = earlier_state
            left = []
        else:
            return
        outer = frames.error_frames(error) if error else []
        self._publish(step, state, left, outer, fatal=fatal is not None)

    def _publish(
        self, step: Step, state: MemoryAtFailure, left: list[FrameType], outer: list[FrameType], fatal: bool
    ) -> None:
        searched = self.run.guard.run("post-mortem", self._largest_holders, step, state, left, outer) or ()
        # The search is cut short on a large heap, and may then miss a holder that is already known.
        holders = list({holder.path: holder for holder in (*self.run.holdings(), *searched)}.values())
        finding = _finding(replace(state, holders=holders), fatal)
        if fatal and self.run.settings.oom_snapshot and finding.subject.startswith("cuda"):
            note = self.run.guard.run("snapshot", self._save_snapshot) or "snapshot: not saved"
            finding = replace(finding, notes=(*finding.notes, note))
        self.report({finding.subject: finding})

    def _examine(
        self, step: Step, error: BaseException, shortage: Shortage, backward: Walk | None = None
    ) -> MemoryAtFailure:
        memory = self.run.memory
        left = frames.error_frames(error)
        shortage, reading = self._locate(shortage)
        device = shortage.device
        used, limit, outside = self._usage(shortage, reading)
        history = memory.host_history if device == "cpu" else memory.device_histories.get(device)
        recent = list(history.recent) if history else []
        groups = memory.model_tensors()
        in_flight = oom.tensors_in_flight(left)
        pending = _pending_gradient_bytes(device, groups)
        resting = next((last.allocated_bytes for last in memory.devices if last.device == device), None)
        if resting:
            resting -= _batch_bytes(device, groups, in_flight)
            if recent:
                resting -= pending
            resting = max(0, resting)
        nodes = [] if backward else list(filter(None, map(node_of, in_flight)))
        layers = self.run.guard.run("post-mortem", layers_at_fault.examine, self.run, step, left, nodes, backward)
        return MemoryAtFailure(
            shortage,
            site=frames.error_site(error),
            phase=oom.failed_phase(left),
            validation=self._validation(step, left, builds_graph=any(map(node_of, in_flight))),
            used=used,
            limit=limit,
            outside=outside,
            graph_pools=(reading and reading.graph_pool_bytes) or 0,
            packing_advice=packing_advice(memory.allocator) if memory.allocator and shortage.cached else "",
            model=_bytes_on(device, groups),
            pending_gradients=pending,
            resting=resting,
            rise=history.trend.rise if history else None,
            recent=[recent[0], recent[-1]] if len(recent) > 1 else recent,
            layers=layers or layers_at_fault.Layers(),
        )

    def _locate(self, shortage: Shortage) -> tuple[Shortage, DeviceMemory | None]:
        """Returns the shortage and its device's reading. If the error names no device, the fullest is taken."""
        memory = self.run.memory
        memory.find_accelerator({shortage.device.partition(":")[0] or "cpu"})
        readings = {reading.device: reading for reading in memory.peek() if reading.device.startswith(shortage.device)}
        if readings and shortage.device not in readings:
            fullest = max(readings.values(), key=lambda reading: reading.reserved_bytes)
            shortage = replace(shortage, device=fullest.device)
        return shortage, readings.get(shortage.device)

    def _usage(self, shortage: Shortage, reading: DeviceMemory | None) -> tuple[int, int | None, int]:
        """Returns the bytes in use, their limit, and the device's bytes that are not the allocator's."""
        history = self.run.memory.device_histories.get(shortage.device)
        if history and reading:
            used = shortage.allocated or reading.allocated_bytes
            outside = history.hardware.outside_bytes
            if shortage.free is not None and shortage.cached is not None:
                outside = max(0, (history.hardware.total_bytes or 0) - shortage.free - shortage.cached - used)
            return used, reading.limit_bytes, outside
        if shortage.device == "cpu" and (host := self.run.memory.read_host()):
            return host.process_bytes, host.limit_bytes, 0
        return shortage.allocated or 0, None, 0

    def _running_model(self, left: Sequence[FrameType]) -> nn.Module | None:
        """Returns the outermost watched module that was running."""
        known = {family(module): module for _, module in self.run.models.modules()}
        running = frames.selves(frame for frame in reversed(left) if frame.f_code.co_name == "_call_impl")
        return next((known[key] for key in map(family, running) if key in known), None)

    def _validation(self, step: Step, left: Sequence[FrameType], builds_graph: bool) -> Validation:
        forwards = self.run.batches.of(step)
        if forwards.batches and not forwards.is_training:
            key = forwards.first_module
        elif builds_graph and (module := self._running_model(left)) is not None and not module.training:
            key = id(module)
        else:
            return None
        if key in self.run.batches.seen_training:
            return "sure"
        return None if step.backward_position else "likely"

    def _largest_holders(
        self, step: Step, state: MemoryAtFailure, left: list[FrameType], outer: list[FrameType]
    ) -> list[Holding]:
        run = self.run
        known = [*oom.tensors_in_flight(left), *chain(*run.memory.model_tensors().values())]
        with run.search.search([*left, *outer], counted=storage_keys(known)) as search:
            leaks = run.retained.largest(search)
            # Graphs that wait for a backward are activations, unless the loop has gone on to another batch.
            forwards = run.batches.of(step)
            begins_another = forwards.batches > 0 and id(self._running_model(left)) == forwards.first_module
            if state.validation or forwards.batches > 1 or begins_another:
                run.batches.give_up_waiting(step)
                leaks += [leak for leak in run.retained.largest(search) if leak.is_added_to or state.validation]
            # Of the variables that keep the same graphs, the one that collects them is the cause.
            leaks = [leak for leak in leaks if leak.is_added_to] or leaks
            return [*(leak.holding for leak in leaks), *run.holders.largest(search)]

    def _save_snapshot(self) -> str:
        if not oom.has_snapshots():
            return "snapshot: not saved, as only the native allocator makes them"
        identity = self.run.identity
        name = re.sub(r"[^\w.-]+", "_", identity.run)[:100] + f"-rank{identity.rank}-{os.getpid()}-oom.pickle"
        path = (self.run.settings.log_dir or Path("gradwatch-logs").absolute()) / name
        try:
            oom.save_snapshot(path)
        except OSError as error:
            pass_on(error)
            return f"snapshot: not saved to {path} ({error.strerror})"
        return f"snapshot: {path}, which opens at https://pytorch.org/memory_viz"


def _pending_gradient_bytes(device: str, groups: breakdown.Groups) -> int:
    """Returns the size of the gradients that a backward has yet to make."""
    trainable = [tensor for tensor in groups["parameters"] if tensor.requires_grad and tensor.is_leaf]
    return _bytes_on(device, {"gradients": [tensor for tensor in trainable if read_grad(tensor) is None]}).total()


def _batch_bytes(device: str, groups: breakdown.Groups, in_flight: Iterable[Tensor]) -> int:
    """Returns the size of the tensors in flight that have no graph and are not the model's."""
    tally = Tally(storage_keys(tensor for tensors in groups.values() for tensor in tensors))
    for tensor in in_flight:
        if node_of(tensor) is None:
            tally.add(tensor)
    return tally.bytes[device]


def _bytes_on(device: str, groups: breakdown.Groups) -> Counter[str]:
    return Counter({use.category: use.bytes for use in breakdown.measure(groups) if use.device == device})


def _finding(state: MemoryAtFailure, fatal: bool) -> Finding:
    shortage = state.shortage
    post_mortem = PostMortem(state)
    device = shortage.device or "the device"
    message = f"{place(device)} ran out"
    if shortage.requested is not None:
        message += f" on a request for {size(shortage.requested)}"
    if not fatal:
        message += "; the error may have been handled, but no step followed"
    severity: Severity = "critical" if fatal else "info"
    return KIND.finding(severity, device, message, fix=post_mortem.advice(), site=state.site, notes=post_mortem.notes())
