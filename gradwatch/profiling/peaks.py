"""Adds the peaks, and the advice that follows from them, to the profiles of the steps that were asked for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from gradwatch.module_tree import summed
from gradwatch.plans import Lever, Outcome
from gradwatch.profiles import DATA, PHASES, Advice, Profile
from gradwatch.profiling import advice, notes, stage_advice, stages
from gradwatch.profiling.blocks import BlockLog
from gradwatch.profiling.counters import Counters
from gradwatch.profiling.stages import StagePeak
from gradwatch.profiling.trace import Trace
from gradwatch.support.guard import Guard

# A step whose recording was interrupted is tried again, up to this many times in a row.
_TRIES = 3
_MOST_SHAPES = 1024

_Outcomes = Callable[[], tuple[tuple[Lever, ...], tuple[Outcome, ...]]]


class Peaks:
    def __init__(self, guard: Guard) -> None:
        # Of the last request: the training step with the highest peak, with the peak of every stage.
        self.highest: Profile | None = None
        # A model was run before it trained, and so before it was found.
        self.missed_first_forwards = False
        self._guard = guard
        self._counters = Counters()
        self.request(0, wants_plan=False)

    def request(self, steps: int, wants_plan: bool) -> None:
        self.steps_wanted = steps
        self.is_evaluation_cut = False
        self._wants_plan = wants_plan
        self._tries = 0
        # A note on the first step whose recording was broken off.
        self._unrecorded: tuple[str, ...] = ()
        self._stages: dict[str, StagePeak] = {}
        self._shapes: set[tuple[int, ...]] = set()
        # The highest training step by itself, and the replays of it that a plan needs, which take a while.
        self._training: Profile | None = None
        self._training_bytes = 0
        self._outcomes: _Outcomes | None = None
        # The same of the step that has just been measured.
        self._measured: tuple[StagePeak | None, _Outcomes | None] = None, None

    def cancel(self) -> None:
        self.steps_wanted = 0

    def measure_stages(self, trace: Trace, step: int, job: advice.Job) -> None:
        if blocks := trace.block_log():
            self._keep_higher(_stages_of(trace, blocks, step, job))
            self._renew_highest()

    def note_broken_off(self, profile: Profile) -> None:
        note = f"step {profile.step:,} did not end, so it may need more than it had taken by then"
        known = self._training or profile
        self._training = replace(known, notes=(*known.notes, note))
        self._outcomes = None

    def finish(self) -> None:
        """Works out what a plan needs, now that the highest step is known."""
        if self._wants_plan and self._training and self._outcomes:
            levers, outcomes = self._outcomes()
            self._training = replace(self._training, levers=levers, outcomes=outcomes)
        self._outcomes = None
        self._renew_highest()

    def measure(self, profile: Profile, trace: Trace, job: advice.Job) -> Profile:
        blocks = trace.block_log()
        self._measured = None, None
        by_stage = {found.peak.stage: found for found in _stages_of(trace, blocks, profile.step, job)} if blocks else {}
        if trace.forwards.evaluation and trace.forwards.training:
            trace.drop_evaluation(blocks)
        # The counters learn from every step, so they are read even where the blocks say more.
        peaks = self._counters.peaks(trace.readings())
        if blocks:
            peaks = list(map(_recorded_peak, blocks.peaks(), peaks))
            if profile.step == 1:  # it begins with its forward
                peaks[DATA] = peaks[DATA] or (blocks.levels[0], True)
        interruption = trace.recorder and trace.recorder.interruption
        self._count_step(was_interrupted=bool(interruption))
        if interruption and self._wants_plan and not self._unrecorded:
            self._unrecorded = (notes.on_unrecorded_step(profile.step, interruption),)
        if not any(peaks):
            reason = f"the peak was not measured, as {notes.why_unrecorded(trace)}"
            if not self.steps_wanted:
                self._guard.say_once(reason, reason)
            return replace(profile, notes=(*profile.notes, reason))
        peaks = [peak and (peak[0] + job.graph_pool_bytes, peak[1]) for peak in peaks]
        highest = max(filter(None, peaks))
        peak_bytes, is_exact = highest
        highest_phases = [name for name, peak in zip(PHASES, peaks, strict=True) if peak == highest]
        has_bound = any(not peak[1] for peak in peaks if peak)
        profile = replace(
            profile,
            phases=tuple(
                replace(phase, peak_bytes=peak[0], peak_is_bound=not peak[1]) if peak else phase
                for phase, peak in zip(profile.phases, peaks, strict=True)
            ),
            peak_bytes=peak_bytes,
            peak_phase=highest_phases[0] if is_exact or len(highest_phases) == 1 else None,
            peak_is_bound=not is_exact,
            batch_size=trace.calls.batch.size,
            levels=tuple((phase, level + job.graph_pool_bytes) for phase, level in blocks.outline()) if blocks else (),
            notes=(*profile.notes, *notes.on_peaks(trace, has_bound, bool(blocks), job.graph_pool_bytes)),
        )
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes.add(trace.calls.batch.shape)
        if blocks:
            training = by_stage.pop("train", None)
            self._keep_higher(by_stage.values())
            replay = advice.Replay(blocks, trace, job)
            self._measured = training, replay.outcomes
            tips, batch = replay.advice(job)
        else:
            tips, batch = advice.from_counters(profile, trace, job)
        return replace(profile, advice=tuple(tips), largest_batch=batch, limit_bytes=job.limit and job.limit[0])

    def carry_over(self, profile: Profile, trace: Trace) -> Profile:
        """Returns an ordinary step's profile with the measured peaks, while its modules' figures are the same."""
        self._counters.peaks(trace.readings())  # it learns from the steps that raise the counter
        measured = self.highest
        if not measured or measured.modules != profile.modules:
            return profile
        phases = zip(measured.phases, profile.phases, strict=True)
        return replace(
            measured,
            step=profile.step,
            phases=tuple(replace(old, seconds=new.seconds, device_seconds=None) for old, new in phases),
            peak_step=measured.step,
            advice=tuple(tip for tip in measured.advice if tip.kind != "data"),
        )

    def keep(self, profile: Profile) -> Profile:
        """Takes the profile that `measure` has just made, and returns it with the peaks of the other stages."""
        training, outcomes = self._measured
        self._measured = None, None
        amount = training.peak.bytes if training else profile.peak_bytes or -1
        # Of two equal steps, one that has not followed an evaluation shows more.
        is_as_high = amount == self._training_bytes and profile.phases[DATA].seconds is not None
        if amount > self._training_bytes or is_as_high or _is_like_a_first_step(self._training, profile):
            self._training, self._outcomes = profile, outcomes
            self._training_bytes = amount
            if training:
                self._stages["train"] = training
        if self.steps_wanted:
            self._renew_highest()
        else:
            self.finish()
        if self.highest and self.highest.step == profile.step:
            return self.highest
        return self._with_stages(profile, {**self._stages, "train": training} if training else {})

    def renew(self, timed: Profile, more_advice: Sequence[Advice]) -> None:
        """Takes the device's times of a step, which come later than its peaks."""
        if (known := self._training) and known.step == timed.step:
            self._training = replace(known, phases=timed.phases, advice=(*known.advice, *more_advice))
            self._renew_highest()

    def _keep_higher(self, found: Iterable[StagePeak]) -> None:
        for stage in found:
            known = self._stages.get(stage.peak.stage)
            if known is None or stage.peak.bytes > known.peak.bytes:
                self._stages[stage.peak.stage] = stage

    def _renew_highest(self) -> None:
        if self._training:
            self.highest = self._with_stages(self._training, self._stages)

    def _with_stages(self, profile: Profile, by_stage: dict[str, StagePeak]) -> Profile:
        if "train" not in by_stage:
            return profile
        # A script that asks for one step knows what it has left out. What was not recorded may have been an evaluation.
        has_evaluated = "evaluate" in by_stage or not self._wants_plan or bool(self._unrecorded)
        missed_start = self.missed_first_forwards and self._wants_plan
        unseen = notes.on_stages(has_evaluated, missed_start, self.is_evaluation_cut, sorted(self._shapes))
        return stage_advice.applied(
            replace(profile, notes=(*profile.notes, *self._unrecorded, *unseen)), list(by_stage.values())
        )

    def _count_step(self, was_interrupted: bool) -> None:
        self._tries = self._tries + 1 if was_interrupted else 0
        if self.steps_wanted and (not was_interrupted or self._tries >= _TRIES):
            self.steps_wanted -= 1


def _is_like_a_first_step(first: Profile | None, later: Profile) -> bool:
    """A first step is unlike the others, so a later one replaces it unless its batch was larger."""
    if first is None or first.step > 1 or not later.peak_bytes:
        return False
    return (summed("", first.modules).saved_bytes or 0) <= (summed("", later.modules).saved_bytes or 0)


def _stages_of(trace: Trace, blocks: BlockLog, step: int, job: advice.Job) -> Iterable[StagePeak]:
    names = {id(module): f"`{name}`" if name else "the model's own forward" for name, module in job.modules}
    return stages.of_trace(trace, blocks, step, names, job.graph_pool_bytes)


def _recorded_peak(recorded: int | None, counted: tuple[int, bool] | None) -> tuple[int, bool] | None:
    """An exact counter may be a little higher, since a history lacks the rest of a block that was not split."""
    if recorded is None:
        return None
    return max(recorded, counted[0] if counted and counted[1] else 0), True
