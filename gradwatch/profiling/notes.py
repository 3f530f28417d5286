"""What a profile cannot split or measure, in sentences for its reader."""

import math
from collections.abc import Iterator, Sequence

from gradwatch.model.models import Models
from gradwatch.profiles import DATA, UPDATE
from gradwatch.profiling.modules import Graph
from gradwatch.profiling.trace import Trace
from gradwatch.read.private import missing
from gradwatch.read.tensors import is_distributed
from gradwatch.support.wording import agree, count, names, size


def on_modules(trace: Trace, graph: Graph | None, models: Models, on_other_threads: bool) -> Iterator[str]:
    """Yields the notes on what cannot be split by module."""
    if graph is None:
        yield "no whole backward graph was seen, so nodes and saved tensors are unknown"
    elif graph.savings is None:
        yield f"saved tensors are unknown: {missing('saved_tensors')}"
    if graph and trace.calls.is_empty:
        yield "no forward of a module was seen, as with a compiled training step, so the whole graph is under (outside)"
    if compiled := [name or "the model" for name, module in models.modules() if id(module) in trace.calls.compiled]:
        which = "the model" if "the model" in compiled else names(compiled)
        yield f"{which} {agree(compiled, 'is', 'are')} compiled, so what the layers inside save cannot be split"
    elif graph and graph.has_compiled_code and not trace.calls.is_empty:
        yield "what compiled code saves cannot be split, and counts for the module that called it"
    if on_other_threads:
        yield "nodes that were made on other threads, as by DataParallel, cannot be split by module"
    if graph and graph.savings and graph.savings.checkpointed:
        yield "checkpointed blocks save only their inputs; what they make again in the backward cannot be split"
    if graph and graph.savings and graph.savings.packed:
        yield "saved_tensors_hooks keep some tensors in another form, which is not counted"
    if graph and graph.data:
        data = size(sum(tensor.bytes for tensor in graph.data))
        yield f"the graph keeps slices of {data} of data that outlives it, which is not counted as saved"
    if trace.backwards > 1:
        among = "" if trace.backwards <= len(trace.graphs) else f" of the first {len(trace.graphs)}"
        yield f"the step has {trace.backwards:,} backwards; nodes and saved tensors are those of the largest{among}"
    unused = trace.unused_forwards()
    if unused_names := [name for name, module in models.modules() if id(module) in unused]:
        yield f"what {names(unused_names, 3)} saved is not shown, as no backward of this step goes through them"
    if graph and graph.older_nodes and not trace.calls.earlier:
        yield f"{count(graph.older_nodes, 'node')} from an earlier step cannot be split, and count as (outside)"
    if models.sharded:
        yield "parameters are flattened and sharded, so this rank's share cannot be split beneath the wrappers"
    elif any(map(is_distributed, models.tensors())):
        yield "parameters, gradients and optimizer state are this rank's shards"


def on_times(trace: Trace, seconds: Sequence[float | None], is_first: bool, is_shared: bool) -> Iterator[str]:
    """Yields the notes on time that counts under another phase than its own."""
    if seconds[DATA] is None and trace.follows_evaluation:
        yield "this step follows an evaluation, so its time for data is not known"
    elif seconds[DATA] is None and not is_first:
        yield "the start of the forward was not seen, so the time for data counts as forward"
    if seconds[UPDATE] is None:
        yield "no optimizer step was seen apart from the backward, so the update counts as data or as backward"
    if is_shared:
        yield "a model that is not under this watch runs between the steps, and its time counts as data"


def on_peaks(trace: Trace, is_bound: bool, is_replayed: bool, graph_pool_bytes: int) -> Iterator[str]:
    """Yields the notes on peaks that are only bounds, and on advice that has no savings."""
    if is_bound:
        yield (
            "a peak that says `at most` is a bound: that phase did not raise the device's peak counter, which is yours "
            "and is never reset; call reset_peak_memory_stats() before the step to see the highest exactly"
        )
    if graph_pool_bytes:
        yield (
            f"the peaks include {size(graph_pool_bytes)} that CUDA graphs keep for their replays; how that depends on "
            "the batch is not seen, so no largest batch is given"
        )
    if not is_replayed:
        yield f"the advice has no savings, as the allocations could not be recorded: {why_unrecorded(trace)}"


def on_stages(
    has_evaluated: bool, missed_start: bool, is_cut: bool, shapes: Sequence[tuple[int, ...]]
) -> Iterator[str]:
    """Yields the notes on what the steps that were profiled do not show of the job. `shapes` are their batches'."""
    if not has_evaluated:
        yield "no evaluation or generation ran in these steps, and either may need more memory"
    if missed_start:
        yield "the model ran before it was watched, as for a baseline; that is not measured"
    if is_cut:
        yield "only the start of a long evaluation was measured, so what it keeps of each batch may come to more"
    if len(shapes) > 1:
        largest = max(shapes, key=math.prod)
        yield f"the batches vary in shape, and the largest of these steps was {largest}; a larger one will need more"


def on_unrecorded_step(step: int, reason: str) -> str:
    return f"step {step:,} and what ran before it may need more memory: they were not recorded, as {reason}"


def why_unrecorded(trace: Trace) -> str:
    if trace.refusal:
        return trace.refusal
    if trace.recorder and trace.recorder.interruption:
        return trace.recorder.interruption
    if trace.has_gaps:
        return "the step was too long, or a graph was being captured"
    return f"the allocator of {trace.device} did not report them all"
