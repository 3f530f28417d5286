"""A device's allocator keeps emptying its cache to satisfy requests."""

from gradwatch.records import DeviceMemory, Finding, Kind
from gradwatch.rules.base import Rule, Step
from gradwatch.rules.memory.advice import FEWER_GRAPHS, SMALLER_BATCH, crowding_advice, packing_advice
from gradwatch.support.wording import size

KIND = Kind(
    "fragmentation",
    family="memory",
    summary="The device's allocator keeps running out and retrying",
    meaning=(
        "PyTorch keeps failing to allocate, emptying its cache and trying again. Either the cache is full of pieces "
        "of the wrong size, or the GPU really is full. The finding says which."
    ),
    harm="Each retry synchronises the device and slows the step. A slightly larger request ends the run.",
    before="python train.py  # batch shapes vary, and each leaves blocks of its own size",
    after="PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python train.py",
    false_alarms="None known. The retries of cuDNN's benchmark and of batch-size finders are not counted.",
)

# A correct run may retry now and then. It is reported once 4 of the last 200 steps have.
_WINDOW_STEPS = 200
_STEPS_WITH_RETRIES = 4
_STEPS_TO_RESOLVE = 2 * _WINDOW_STEPS
# Tensors that take this share of what the allocator can have leave nothing to win by packing them better.
_FULL_SHARE = 0.9


class Fragmentation(Rule):
    kind = KIND

    def start(self) -> None:
        self._findings: dict[str, Finding] = {}

    def memory_changed(self, step: Step) -> None:
        allocator = self.run.memory.allocator
        for device, history in self.run.memory.device_histories.items():
            recent = [number for number in history.retried if step.number - number < _WINDOW_STEPS]
            keeps_retrying = device in self._findings or len(recent) >= _STEPS_WITH_RETRIES
            if allocator and keeps_retrying and step.number in recent and (memory := history.last):
                outside = history.hardware.outside_bytes
                packing = packing_advice(allocator)
                self._findings[device] = _finding(memory, history.need(memory), outside, packing)
                self.report(self._findings)
                self.listen(after=_STEPS_TO_RESOLVE)

    def step_closed(self, step: Step) -> None:
        for device in list(self._findings):
            if step.number - self.run.memory.device_histories[device].retried[-1] > _STEPS_TO_RESOLVE:
                del self._findings[device]
                self.report(self._findings)


def _finding(memory: DeviceMemory, peak: int, outside: int, packing: str) -> Finding:
    """`peak` is what tensors need at the height of a step; `outside` is device memory that is not the allocator's."""
    limit = memory.tensor_limit_bytes or memory.reserved_bytes
    notes = [f"{memory.retries:,} retries so far; {size(memory.reserved_bytes)} is reserved"]
    if memory.inactive_split_bytes:
        notes.append(f"{size(memory.inactive_split_bytes)} is free only as parts of blocks that are still in use")
    if memory.graph_pool_bytes:
        notes.append(f"{size(memory.graph_pool_bytes)} is kept by CUDA graphs, and nothing else can use it")
    if outside:
        notes.append(f"{size(outside)} of the device is taken by other processes, the context and libraries")
    if peak < _FULL_SHARE * limit:
        cause = "its cache is full, not the GPU"
        fix = packing
    else:
        cause = "the GPU is full"
        fix = crowding_advice(memory.device, outside, limit)
        fix += FEWER_GRAPHS if (memory.graph_pool_bytes or 0) > peak else SMALLER_BATCH
    message = (
        f"the allocator on {memory.device} keeps retrying because {cause}: "
        f"tensors peak at {size(peak)} of the {size(limit)} it can have"
    )
    return KIND.finding("warning", memory.device, message, fix=fix, notes=notes)
