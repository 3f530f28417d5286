"""Makes a training step's profile speak for the job: its peak is the highest stage's, and so is its advice."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradwatch.plans import Outcome
from gradwatch.profiles import Advice, Profile
from gradwatch.profiling.advice import MIN_SAVING
from gradwatch.profiling.stages import StagePeak
from gradwatch.support.wording import size


def applied(profile: Profile, stages: Sequence[StagePeak]) -> Profile:
    top, *lower = sorted(stages, key=lambda stage: (-stage.peak.bytes, stage.peak.stage != "train"))
    peak = top.peak.bytes
    is_training = top.peak.stage == "train"
    # No change lowers the job's peak beneath the next stage's. Between steps there is little but what training left.
    floors = (stage.peak.bytes for stage in lower if not (is_training and stage.peak.stage == "other"))
    most = peak - max(floors, default=0)
    own = [tip for tip in profile.advice if is_training or tip.kind == "data"]
    tips = [*_for_evaluation(top), *_for_other_work(top, most), *own]
    capped = [replace(tip, saves_bytes=min(tip.saves_bytes, most)) if tip.saves_bytes else tip for tip in tips]
    return replace(
        profile,
        # A device's own counter may be a little higher than the sum of its recorded blocks.
        peak_bytes=max(peak, profile.peak_bytes or 0),
        peak_phase=profile.peak_phase if is_training else "data" if top.peak.stage == "other" else None,
        advice=tuple(tip for tip in capped if tip.saves_bytes is None or tip.saves_bytes >= MIN_SAVING * peak),
        largest_batch=profile.largest_batch if is_training else None,
        stages=tuple(stage.peak for stage in (top, *lower)),
        largest=top.largest,
        levers=(*profile.levers, *(lever for stage in stages for lever in stage.levers)),
        outcomes=(
            *_with_other_work(profile.outcomes, stages),
            *(outcome for stage in stages for outcome in stage.outcomes),
        ),
    )


def _with_other_work(training: Sequence[Outcome], stages: Sequence[StagePeak]) -> Iterator[Outcome]:
    """The work between steps comes on top of what a step leaves, so a change to the training can lower its peak too."""
    other = next((stage for stage in stages if stage.peak.stage == "other"), None)
    for outcome in training:
        at_most = min(other.peak.bytes, outcome.peak_bytes + other.added_bytes) if other else 0
        yield replace(outcome, peak_bytes=max(outcome.peak_bytes, at_most))


def _for_evaluation(stage: StagePeak) -> list[Advice]:
    after = {outcome.kinds: outcome.peak_bytes for outcome in stage.outcomes}
    tips = []
    for lever in stage.levers:
        kind, _, halvings = lever.kind.partition("/")
        if halvings in ("", "1"):
            saving = stage.peak.bytes - after[lever.kind,] if after else None
            tips.append(Advice(kind, lever.text, saving))
    return sorted(tips, key=lambda tip: -(tip.saves_bytes or 0))


def _for_other_work(stage: StagePeak, above: int) -> Iterator[Advice]:
    if stage.peak.stage == "other" and above >= MIN_SAVING * stage.peak.bytes:
        text = (
            f"what runs between two steps takes {size(above)} more than any other stage: if that is loading or saving, "
            "copy less at a time; if it is another model, such as a teacher or an average, give it smaller batches"
        )
        yield Advice("other_work", text)
