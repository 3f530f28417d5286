"""What the profile adds to a post-mortem: the module that was running, and those whose activations take most."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

from gradwatch.module_tree import fold
from gradwatch.patches.data_parallel import family
from gradwatch.profiles import label
from gradwatch.profiling.checkpoint_advice import checkpoint_by_size
from gradwatch.read import frames
from gradwatch.read.graph import Walk
from gradwatch.read.tensors import Node
from gradwatch.rules.base import Run, Step
from gradwatch.support.wording import printable, size

_MODULES_NAMED = 3


@dataclass(frozen=True)
class Layers:
    notes: tuple[str, ...] = ()
    # The blocks that are worth checkpointing, as advice.
    checkpoint: str | None = None


def examine(run: Run, step: Step, left: Sequence[FrameType], nodes: list[Node], backward: Walk | None) -> Layers:
    """Returns the notes and the advice about modules for a post-mortem.

    `left` are the frames that the error has left, innermost first, and `nodes` those of the tensors in them.
    """
    named = {family(module): (name, module) for name, module in run.models.modules()}
    called = frames.selves(frame for frame in left if frame.f_code.co_name == "_call_impl")
    running = next((named[key] for key in map(family, called) if key in named), None)
    phase = "forward"
    if running is None and backward:
        key = run.profiler.module_in_backward(step, backward)
        phase = "backward"
        running = next((pair for pair in named.values() if id(pair[1]) == key), None)
    notes = []
    if running:
        name, module = running
        notes.append(f"running: the {phase} of `{name or 'the model'}` ({type(module).__name__})")
    modules = run.profiler.modules_so_far(step, nodes)
    when = "so far"
    if not modules and (latest := run.profiler.latest):
        modules = latest.modules
        when = f"at step {latest.step:,}"
    own_shares = [branch.own for _, branch in fold(modules).descend()]
    own_shares.sort(key=lambda own: own.saved_bytes or 0, reverse=True)
    if most := [f"`{label(own)}` {size(own.saved_bytes)}" for own in own_shares[:_MODULES_NAMED] if own.saved_bytes]:
        notes.append(f"most saved for backward, {when}: {', '.join(most)}")
    if measured := run.profiler.peaks.highest:
        heading = f"by the profile of step {measured.step:,}, whose peak was {size(measured.peak_bytes or 0)}"
        notes += [f"{heading}: {tip}" for tip in measured.advice if tip.saves_bytes or tip.kind == "largest_batch"]
    advice = checkpoint_by_size(modules, dict(named.values()))
    return Layers(tuple(map(printable, notes)), advice.text if advice else None)
