"""Lists the changes that would lower a step's peak, best first.

A saving has a number only where its replay is sure to within a tenth.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Adam, AdamW, Optimizer

from gradwatch.module_tree import fold
from gradwatch.plans import MOST_HALVINGS, Lever, Outcome
from gradwatch.profiles import DATA, Advice, Profile
from gradwatch.profiling.blocks import BlockLog
from gradwatch.profiling.checkpoint_advice import best_checkpoint, checkpoint_by_size
from gradwatch.profiling.trace import Trace
from gradwatch.profiling.what_if import Edit, Range, WhatIf, is_batch_by_batch
from gradwatch.read.private import find
from gradwatch.support.wording import size

# A saving of less than this share of the peak is not worth a change, nor sure to be measured.
MIN_SAVING = 0.03
# A saving gets a number only if the two ends of its range are within this share of their mean.
# The rest of the tenth by which it may be off is left for what the replay does not model.
_MAX_UNCERTAINTY = 0.06
# A batch may fill this share of the limit. The allocator needs the rest for rounding and fragments.
_USABLE_SHARE = 0.9
LOSS_CHUNKS = 8
# No batch is advised that is more than so many times the one that was measured.
_FARTHEST_FACTOR = 64
_LEAST_SHARE_OF_STATE = 0.2
# What a plan counts for each change. A smaller batch alters the training, and a checkpoint slows it.
_COSTS = {"free_gradients": 1, "fused_update": 1, "no_foreach": 1, "loss_in_chunks": 2, "checkpoint": 3, "halving": 6}
# A job is told that it waits for data if that takes more than this share of its time.
_MAX_DATA_SHARE = 0.5

_HALVE_BATCH = (
    "halve the batch (if you then accumulate over two halves, the gradients stay in memory, so you save less)"
)
_AUTOCAST = "run the forward under torch.autocast, in bfloat16; a loss that is computed outside it needs float32 inputs"
_FREE_GRADIENTS = (
    "call opt.zero_grad() before the forward, with set_to_none=True: the last step's gradients are still there"
)


@dataclass(frozen=True)
class Job:
    """What advice needs to know of the training, besides the step's trace."""

    modules: Sequence[tuple[str, nn.Module]]
    parameters: Sequence[Tensor]
    optimizers: Sequence[Optimizer]
    # The most that the device can hold, and how much of that is in use.
    limit: tuple[int, int] | None
    # What CUDA graphs keep on the device, beyond their tensors.
    graph_pool_bytes: int
    # Hugging Face's Trainer has switches of its own.
    is_under_trainer: bool


class _Option(NamedTuple):
    lever: Lever
    edit: Edit


class Replay:
    """The changes that apply to a recorded step. It keeps none of the job's modules or tensors."""

    def __init__(self, log: BlockLog, trace: Trace, job: Job) -> None:
        weights = [(parameter.numel(), _bytes_of(parameter)) for parameter in job.parameters]
        self._log = log
        self._trace = trace
        self._what_if = WhatIf(log, trace, weights)
        self._is_complete = _replay_is_complete(self._what_if.peak, log, trace)
        self._options = list(_options(self._what_if, trace, job))
        self._base = job.graph_pool_bytes
        self._smallest_batch = _smallest_batch(job)
        self._is_under_trainer = job.is_under_trainer

    def advice(self, job: Job) -> tuple[list[Advice], int | None]:
        """Returns advice with the saving of each change, and the largest batch that would fit."""
        what_if, trace = self._what_if, self._trace
        peak = what_if.peak
        options = [
            (Advice(lever.kind, lever.text, modules=lever.modules), what_if.peak_after([edit]))
            for lever, edit in self._options
        ]
        halved = what_if.peak_after(factor=0.5)
        if _can_halve(trace, job) and any(graph.savings for graph in trace.graphs):
            options.append((Advice("halve_batch", _HALVE_BATCH), halved))
        if _is_float32(trace):
            guess = what_if.mixed_precision()
            options.append((Advice("mixed_precision", _AUTOCAST), Range(guess, guess)))
        worthwhile = []
        for advice, peak_after in sorted(options, key=lambda option: option[1].low + option[1].high):
            least = peak - peak_after.high
            most = peak - peak_after.low
            is_narrow = most - least <= _MAX_UNCERTAINTY * (most + least)
            # Which operations autocast lowers, and what their kernels then need, differs by device and by release.
            is_sure = self._is_complete and is_narrow and advice.kind != "mixed_precision"
            if least >= MIN_SAVING * peak:
                worthwhile.append(replace(advice, saves_bytes=(most + least) // 2 if is_sure else None))
        worthwhile += _smaller_state(job, peak)
        factor = None
        if job.limit and self._is_complete and peak - halved.low >= MIN_SAVING * peak:
            limit, in_use = job.limit
            # On the host, the rest of the process takes its share.
            outside_the_log = max(in_use - self._log.levels[-1], 0)
            factor = what_if.largest_factor(int(_USABLE_SHARE * limit) - outside_the_log)
        return _with_largest_batch(worthwhile, factor, trace, job)

    def outcomes(self) -> tuple[tuple[Lever, ...], tuple[Outcome, ...]]:
        """Returns the levers, and the peak after each set of them."""
        if not self._is_complete:
            return (), ()
        kinds = [option.lever.kind for option in self._options]
        options = [item for item in self._options if item.lever.kind != "no_foreach" or "fused_update" not in kinds]
        batch = self._trace.calls.batch.size or 0
        smaller_batches = [self._smaller_batch(batch, halvings) for halvings in range(1, MOST_HALVINGS + 1)]
        batches = [lever for lever in smaller_batches if (lever.batch_size or 0) >= self._smallest_batch]
        outcomes = []
        for length in range(len(options) + 1):
            for chosen, smaller in itertools.product(itertools.combinations(options, length), [None, *batches]):
                factor = (smaller.batch_size or 0) / batch if smaller else 1
                peak = self._what_if.peak_after([edit for _, edit in chosen], factor).high + self._base
                levers = filter(None, [*(lever for lever, _ in chosen), smaller])
                outcomes.append(Outcome("train", tuple(lever.kind for lever in levers), peak))
        return (*(lever for lever, _ in options), *batches), tuple(outcomes)

    def _smaller_batch(self, batch: int, halvings: int) -> Lever:
        smaller = batch >> halvings
        switch = f" (per_device_train_batch_size={smaller})" if self._is_under_trainer else ""
        text = f"train on batches of {smaller:,}, not {batch:,}{switch}, without accumulating more gradients"
        return Lever(f"batch/{halvings}", text, _COSTS["halving"] * halvings, batch_size=smaller)


def from_counters(profile: Profile, trace: Trace, job: Job) -> tuple[list[Advice], int | None]:
    """Returns the advice that applies, with no savings, and the largest batch, where allocations were not recorded."""
    total = fold(profile.modules).total
    saved_bytes = total.saved_bytes or 0
    advice = []
    if profile.peak_phase in ("update", None) and (optimizers := list(filter(_uses_foreach, job.optimizers))):
        advice.append(_no_foreach(optimizers))
    if profile.peak_phase != "update" and saved_bytes > 4 * MIN_SAVING * (profile.peak_bytes or 0):
        if checkpoint := checkpoint_by_size(profile.modules, dict(job.modules)):
            advice.append(checkpoint)
        if _can_halve(trace, job):
            advice.append(Advice("halve_batch", _HALVE_BATCH))
        if _is_float32(trace) and saved_bytes > 2 * total.parameter_bytes:
            advice.append(Advice("mixed_precision", _AUTOCAST))
    # All that the forward and the backward add is taken to grow with the batch, which errs on the safe side.
    fixed_bytes = total.parameter_bytes + total.optimizer_bytes
    peak_before_update = max((phase.peak_bytes or 0 for phase in profile.phases if phase.name != "update"), default=0)
    batch_bytes = peak_before_update - fixed_bytes
    is_linear = not any(is_batch_by_batch(saved, trace) for graph in trace.graphs for saved in graph.saved)
    factor = None
    if job.limit and batch_bytes > 0 and is_linear:
        limit, _ = job.limit
        factor = (_USABLE_SHARE * limit - fixed_bytes) / batch_bytes
    if factor:
        factor = max(factor, 1)
    return _with_largest_batch(advice, factor, trace, job)


def waiting_for_data(seconds: Sequence[float | None]) -> list[Advice]:
    """Advises on a job that mostly waits for data. `seconds` are by phase, from a clock that follows the work."""
    share = (seconds[DATA] or 0) / (sum(filter(None, seconds)) or 1)
    text = (
        f"the job mostly waits for data: {share:.0%} of its time passes between one update and the next forward; "
        "give the loader more workers, prepare batches ahead, or move other work out of the loop"
    )
    return [Advice("data", text)] if share > _MAX_DATA_SHARE and None not in seconds else []


def _options(what_if: WhatIf, trace: Trace, job: Job) -> Iterator[_Option]:
    """Yields each change that applies to this step and leaves its batch alone."""

    def option(advice: Advice, edit: Edit) -> _Option:
        return _Option(Lever(advice.kind, advice.text, _COSTS[advice.kind], advice.modules), edit)

    if checkpoint := best_checkpoint(what_if, trace, dict(job.modules)):
        yield option(*checkpoint)
    if chunks := _loss_in_chunks(what_if, trace, job):
        yield option(*chunks)
    if trace.old_gradients and trace.backwards == 1:
        yield option(Advice("free_gradients", _FREE_GRADIENTS), what_if.gradients_freed())
    if job.optimizers and all(map(_can_fuse, job.optimizers)):
        how = 'optim="adamw_torch_fused"' if job.is_under_trainer else f"fused=True to {_classes(job.optimizers)}"
        text = f"pass {how}, so that the update makes no temporary tensors"
        yield option(Advice("fused_update", text), what_if.update_with(Range(0, 0)))
    if optimizers := list(filter(_uses_foreach, job.optimizers)):
        scratch = max(map(_scratch_without_foreach, optimizers), key=lambda scratch: scratch.high)
        yield option(_no_foreach(optimizers), what_if.update_with(scratch))


def _loss_in_chunks(what_if: WhatIf, trace: Trace, job: Job) -> tuple[Advice, Edit] | None:
    head = trace.calls.listed[-1] if trace.calls.listed else None
    name, layer = next(
        ((name, module) for name, module in job.modules if head and id(module) == head.module), ("", None)
    )
    weight = layer._parameters.get("weight") if isinstance(layer, nn.Linear) else None
    if not (head and head.end and name) or weight is None:
        return None
    edit = what_if.loss_in_chunks(head, _bytes_of(weight) * weight.requires_grad, LOSS_CHUNKS)
    text = (
        f"take the loss in {LOSS_CHUNKS} chunks: split the input of `{name}`, and run that layer and the loss of each "
        "chunk under torch.utils.checkpoint, use_reentrant=False"
    )
    if job.is_under_trainer:
        text += "; use_liger_kernel=True does this for the models that it supports"
    return (Advice("loss_in_chunks", text, modules=(name,)), edit) if edit else None


def _can_fuse(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    is_plain = not any(group.get("fused") or group.get("differentiable") for group in groups)
    tensors = (tensor for group in groups for tensor in group["params"])
    are_usual = all(type(tensor) is nn.Parameter and tensor.is_floating_point() for tensor in tensors)
    return type(optimizer) in (Adam, AdamW) and is_plain and are_usual


def _smaller_state(job: Job, peak: int) -> list[Advice]:
    """It has no number, since each other optimizer has temporary tensors of its own."""
    adams = [optimizer for optimizer in job.optimizers if type(optimizer) in (Adam, AdamW)]
    parts = (part for optimizer in adams for state in optimizer.state.values() for part in state.values())
    state_bytes = sum(_bytes_of(part) for part in parts if isinstance(part, Tensor))
    if state_bytes < _LEAST_SHARE_OF_STATE * peak:
        return []
    others = 'optim="adamw_bnb_8bit" or "adafactor"' if job.is_under_trainer else "an 8-bit Adam or Adafactor"
    text = f"the state of {_classes(adams)} takes {size(state_bytes)}; {others} needs a quarter of that or less"
    return [Advice("smaller_state", f"{text}, and trains a little differently")]


def _replay_is_complete(replayed_peak: int, log: BlockLog, trace: Trace) -> bool:
    # Backwards that were not walked may have been larger than those that were.
    measured_peak = max(filter(None, log.peaks()[DATA + 1 :]), default=0)
    if replayed_peak < (1 - MIN_SAVING / 10) * measured_peak:
        return False
    # The replay knows neither the memory of a graph from an earlier step, nor that of one left for a later.
    return not any(graph.older_nodes for graph in trace.graphs) and not trace.unused_forwards()


def _with_largest_batch(
    advice: list[Advice], factor: float | None, trace: Trace, job: Job
) -> tuple[list[Advice], int | None]:
    batch = trace.calls.batch.size
    if not factor or not batch or not job.limit or not any(graph.savings for graph in trace.graphs):
        return advice, None
    largest = math.floor(batch * factor)
    if largest < 1:
        return advice, None
    limit, _ = job.limit
    place = "host memory" if trace.device.type == "cpu" else str(trace.device)
    text = f"a batch of up to {largest:,} should fit in the {size(limit)} of {place}; "
    if factor > _FARTHEST_FACTOR:
        text = f"a batch of {batch * _FARTHEST_FACTOR:,} should fit in the {size(limit)} of {place}, "
        text += "with room to spare, and its profile would show the largest; "
    text += f"this one is taken to be {batch:,}, from an input of shape {trace.calls.batch.shape}"
    return [*advice, Advice("largest_batch", text)], largest


def _can_halve(trace: Trace, job: Job) -> bool:
    return trace.calls.batch.size is None or trace.calls.batch.size >= 2 * _smallest_batch(job)


def _smallest_batch(job: Job) -> int:
    # A batch norm can refuse a batch of one.
    return 2 if any(isinstance(module, _BatchNorm) for _, module in job.modules) else 1


def _is_float32(trace: Trace) -> bool:
    """Returns whether the step runs without autocast, and saves most of its bytes in full precision."""
    storages = [saved for graph in trace.graphs for saved in graph.saved]
    if trace.calls.autocast or any(saved.is_cast for saved in storages):
        return False
    full_precision_bytes = sum(saved.bytes for saved in storages if saved.is_full_precision)
    return 2 * full_precision_bytes > sum(saved.bytes for saved in storages)


def _no_foreach(optimizers: Sequence[Optimizer]) -> Advice:
    text = f"pass foreach=False to {_classes(optimizers)}, so that it works on one parameter at a time"
    return Advice("no_foreach", text)


def _classes(optimizers: Sequence[Optimizer]) -> str:
    return " and ".join(sorted({type(optimizer).__name__ for optimizer in optimizers}))


def _uses_foreach(optimizer: Optimizer) -> bool:
    torchs_default = find("optim.optimizer._default_to_fused_or_foreach")
    for group in optimizer.param_groups:
        foreach = group.get("foreach", False)
        if foreach is None and not group.get("fused") and torchs_default:
            _, foreach = torchs_default(group["params"], group.get("differentiable", False), False)
        if foreach:
            return True
    return False


def _scratch_without_foreach(optimizer: Optimizer) -> Range:
    """Returns the bytes of temporary tensors that the optimizer needs when it updates one parameter at a time."""
    low = high = 0
    for group in optimizer.param_groups:
        sizes = [_bytes_of(parameter) for parameter in group["params"] if parameter.requires_grad]
        if type(optimizer) in (Adam, AdamW) and not (group.get("capturable") or group.get("maximize")):
            # Adam makes two tensors for each parameter while it still has one of the last parameter's.
            # Weight decay that is added to the gradient makes a third.
            adds_decay = type(optimizer) is Adam and group["weight_decay"] and not group.get("decoupled_weight_decay")
            tensors = 3 if adds_decay else 2
            most = max((tensors * this + last for last, this in itertools.pairwise([0, *sizes])), default=0)
            low = max(low, most)
            high = max(high, most)
        else:
            # Other optimizers make up to about four.
            high = max(high, 4 * max(sizes, default=0))
    return Range(low, high)


def _bytes_of(parameter: Tensor) -> int:
    return parameter.numel() * parameter.element_size()
