"""The CUDA allocator keeps emptying its cache to satisfy requests."""

from __future__ import annotations

from collections import deque

from gradwatch.records import DeviceMemory, Finding, Rule
from gradwatch.wording import size

RULE = Rule(
    "fragmentation",
    family="memory",
    summary="The CUDA allocator keeps running out and retrying",
    meaning=(
        "The driver refused an allocation, so PyTorch gave back its cached blocks and tried again, and this keeps "
        "happening. Either the cache is full of pieces of the wrong size while tensors need much less, or tensors "
        "and other processes really fill the GPU. The finding says which."
    ),
    harm="Each retry synchronises the device and slows the step. A slightly larger request ends the run.",
    before="python train.py  # batch shapes vary, and each leaves blocks of its own size",
    after="PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python train.py",
    false_alarms=(
        "Retries in the first steps, and in steps that survive an out-of-memory error, are not counted: "
        "cuDNN's benchmark and batch-size finders cause those on purpose."
    ),
)

_WARM_UP_STEPS = 5
_WINDOW_STEPS = 200
_STEPS_WITH_RETRIES = 4
# Tensors that take this share of what the allocator can have leave nothing to win by packing them better.
_FULL_SHARE = 0.9
# The CUDA context and NCCL's buffers are outside the allocator too, and are no reason to blame a neighbour.
_CROWDED_SHARE = 0.25


class Retries:
    """Whether one device's retries have become a habit."""

    def __init__(self) -> None:
        self.habitual = False
        self._steps: deque[int] = deque(maxlen=_STEPS_WITH_RETRIES)
        self._last: DeviceMemory | None = None
        self._readings = 0

    def add(self, step: int, memory: DeviceMemory) -> bool:
        """Returns whether there is news: another retry of a habit, or its end."""
        last, self._last = self._last, memory
        self._readings += 1
        # The counters fall when the user resets them.
        if last and (memory.retries or 0) > (last.retries or 0) and (memory.ooms or 0) <= (last.ooms or 0):
            if self._readings > _WARM_UP_STEPS:
                self._steps.append(step)
                self.habitual |= len(self._steps) == _STEPS_WITH_RETRIES and step - self._steps[0] < _WINDOW_STEPS
            return self.habitual
        if self.habitual and step - self._steps[-1] > 2 * _WINDOW_STEPS:
            self.habitual = False
            return True
        return False


def check(memory: DeviceMemory, peak: int, outside: int, expandable: bool) -> Finding:
    """`peak` is what tensors need at the height of a step; `outside` is device memory that is not the allocator's."""
    limit = memory.limit_bytes or memory.reserved_bytes
    notes = [f"{memory.retries:,} retries so far; {size(memory.reserved_bytes)} is reserved"]
    if memory.inactive_split_bytes:
        notes.append(f"{size(memory.inactive_split_bytes)} is free only as parts of blocks that are still in use")
    if outside:
        notes.append(f"{size(outside)} of the device is taken by other processes, the CUDA context and libraries")
    if peak < _FULL_SHARE * limit:
        cause, fix = "its cache is full, not the GPU", packing_advice(expandable)
    else:
        cause, fix = "the GPU is full", shrinking_advice(outside, limit)
    return RULE.finding(
        "warning",
        memory.device,
        f"the allocator on {memory.device} keeps retrying because {cause}: "
        f"tensors peak at {size(peak)} of the {size(limit)} it can have",
        fix=fix,
        notes=notes,
    )


def packing_advice(expandable: bool) -> str:
    if expandable:
        return "expandable segments are already on; pad batches to a few fixed shapes, and run the largest first"
    return "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed shapes"


def shrinking_advice(outside: int, limit: int) -> str:
    smaller = "use a smaller batch with gradient accumulation, activation checkpointing or mixed precision"
    if outside > _CROWDED_SHARE * (outside + limit):
        return f"see with nvidia-smi what else uses this GPU, and move it; or {smaller}"
    return f"{smaller}; allocator settings will not help"
