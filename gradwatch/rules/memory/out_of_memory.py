"""The post-mortem of an out-of-memory error."""

import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType

from gradwatch.interrupts import pass_on
from gradwatch.probes import frames
from gradwatch.probes.memory import cuda, oom
from gradwatch.probes.memory.oom import Shortage
from gradwatch.records import Finding, Holding, Kind, MemoryUse, Site
from gradwatch.rules.base import Failure, Rule, Step
from gradwatch.rules.memory.advice import packing_advice, place, shrinking_advice
from gradwatch.tracking.trend import Rise
from gradwatch.wording import size

KIND = Kind(
    "out_of_memory",
    family="memory",
    summary="The run ended with an out-of-memory error",
    meaning=(
        "An allocation failed and nothing recovered. The finding gives the request, what the memory was, its "
        "largest holders by name and the recent trend, which tell a leak from a fragmented cache or a step that "
        "is simply too large."
    ),
    harm="All work since the last checkpoint is lost, and a restart dies the same way.",
    before="loss = model(batch).mean()  # the activations of 512 samples do not fit",
    after="for part in batch.chunk(4):\n    (model(part).mean() / 4).backward()",
    false_alarms=(
        "An error that cuDNN or a batch-size finder catches is not reported if training goes on. One that leaves "
        "a `with gradwatch.attach(...)` block is, even if your own code catches it further out: attach outside "
        "the retry loop."
    ),
)

# Growth of this share of the memory in use makes a leak the likeliest cause.
_LEAK_SHARE = 0.1
# Less free cache than this share of the memory in use is normal, and no setting wins it back.
_STRANDED_SHARE = 0.1


@dataclass(frozen=True)
class Scene:
    """The state of the device on which the allocation failed."""

    site: Site | None
    used: int | None
    limit: int | None
    outside: int
    expandable: bool
    uses: Sequence[MemoryUse]
    holders: Sequence[Holding]
    rise: Rise | None
    # The first and last (step, bytes in use) of the recent past.
    recent: Sequence[tuple[int, int]]


class OutOfMemory(Rule):
    kind = KIND

    def start(self) -> None:
        # An error that the user may yet survive, and the step that it broke.
        self._unsettled: tuple[int, Shortage, Scene] | None = None

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        # The holder search waits for the end: some loops skip a batch that does not fit many times an hour.
        if found := oom.find_in(failure.error):
            self._unsettled = (step.number, *self._examine(*found))
        return ()

    def closed(self, step: Step, error: BaseException | None) -> None:
        try:
            self._post_mortem(step, error)
        finally:
            self.run.memory.history.stop()

    def _examine(self, error: BaseException, shortage: Shortage) -> tuple[Shortage, Scene]:
        guard, memory = self.run.guard, self.run.memory
        guard.run("cuda", memory.allocator.survey)
        devices = {each.device: each for each in memory.read_devices()[0]}
        if shortage.device == "cuda" and devices:
            shortage = replace(shortage, device=max(devices.values(), key=lambda each: each.reserved_bytes).device)
        used = limit = None
        outside = 0
        if reading := devices.get(shortage.device):
            used, limit = shortage.allocated or reading.allocated_bytes, reading.limit_bytes
            device = memory.allocator.devices[shortage.device]
            outside = device.outside_bytes
            if shortage.free is not None and shortage.cached is not None:
                outside = max(0, device.total_bytes - shortage.free - shortage.cached - used)
        elif shortage.device == "cpu" and (host := memory.read_host()):
            used, limit = host.process_bytes, host.limit_bytes
        outlook = memory.host_outlook if shortage.device == "cpu" else memory.device_outlooks.get(shortage.device)
        recent = list(outlook.recent) if outlook else []
        # The last step's activations say nothing of a step that broke off; its own are part of `other`.
        uses = memory.uses({}, self.run.kept_alive()[1], {shortage.device: used} if used else {})
        return shortage, Scene(
            site=frames.error_site(error) or frames.user_site(),
            used=used,
            limit=limit,
            outside=outside,
            expandable=cuda.expandable_segments(),
            uses=uses,
            holders=(),
            rise=outlook.trend.rise if outlook else None,
            recent=recent[:1] + recent[1:][-1:],
        )

    def _post_mortem(self, step: Step, error: BaseException | None) -> None:
        frames_left = frames.error_frames(error) if error else ()
        # torch.multiprocessing.spawn, and many scripts, catch the error and call sys.exit(1).
        leaving = sys.exc_info()[1]
        if error is None and isinstance(leaving, SystemExit) and leaving.code:
            error = leaving
        unsettled, self._unsettled = self._unsettled, None
        if oom.inside_batch_size_finder():
            return
        found = oom.find_in(error)
        # detach() in a `finally` block cannot be told from one in an `except` block that goes on to retry.
        if seen := found or oom.find_in(leaving):
            shortage, scene = self._examine(*seen)
        elif unsettled and unsettled[0] == step.number and (error or not threading.main_thread().is_alive()):
            # The process is ending, and whoever caught the error took no further step.
            _, shortage, scene = unsettled
        else:
            return
        # The search is cut short on a large heap, and may then miss a holder that is already known.
        searched = self.run.guard.run("post-mortem", self._largest, frames_left) or ()
        holders = list({holder.path: holder for holder in (*self.run.holdings(), *searched)}.values())
        finding = _finding(shortage, replace(scene, holders=holders), fatal=found is not None)
        if found and self.run.settings.oom_snapshot and shortage.device.startswith("cuda"):
            note = self.run.guard.run("snapshot", self._save_snapshot) or "snapshot: not saved"
            finding = replace(finding, notes=(*finding.notes, note))
        self.report({shortage.device: finding})

    def _largest(self, frames_left: Sequence[FrameType]) -> list[Holding]:
        with self.run.search.search(frames_left) as search:
            return [*self.run.retained.largest(search), *self.run.holders.largest(search)]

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


def _finding(shortage: Shortage, scene: Scene, fatal: bool) -> Finding:
    device = shortage.device
    used = shortage.allocated or scene.used
    holders = [(dict(holder.bytes_by_device).get(device, 0), holder) for holder in scene.holders]
    holders = sorted((pair for pair in holders if pair[0]), key=lambda pair: -pair[0])[:5]
    figures = {"in use": used, "cached": shortage.cached, "free": shortage.free, "limit": scene.limit}
    uses = Counter({use.category: use.bytes for use in scene.uses if use.device == device})
    # The breakdown knows the growing holders only as they were at the search before this one.
    since = min(uses["other"], sum(amount for amount, holder in holders if holder.bytes_per_step) - uses["retained"])
    uses.update({"retained": max(0, since), "other": -max(0, since)})
    facts = {
        "at the time": ", ".join(f"{name} {size(amount)}" for name, amount in figures.items() if amount is not None),
        "made up of": ", ".join(f"{category} {size(amount)}" for category, amount in uses.most_common() if amount),
        "largest holders": ", ".join(
            f"`{holder.path}` {size(amount)}" + (f" (added to at {holder.site})" if holder.site else "")
            for amount, holder in holders
        ),
        "trend": _trend(scene),
    }
    message = f"{place(device)} ran out"
    if shortage.requested is not None:
        message += f" on a request for {size(shortage.requested)}"
    if not fatal:
        message += "; the error may have been handled, but no step followed"
    fix = _advice(shortage, scene, used or 0, holders)
    notes = [f"{name}: {text}" for name, text in facts.items() if text]
    return KIND.finding("critical" if fatal else "info", device, message, fix=fix, site=scene.site, notes=notes)


def _trend(scene: Scene) -> str:
    if rise := scene.rise:
        return f"up {size(rise.bytes_per_step)} a step since step {rise.since:,}, {size(rise.growth)} in all"
    if not scene.recent:
        return "none, as no step had finished"
    return "no steady growth; " + " and ".join(f"{size(used)} after step {step:,}" for step, used in scene.recent)


def _advice(shortage: Shortage, scene: Scene, used: int, holders: Sequence[tuple[int, Holding]]) -> str:
    requested = shortage.requested or 0
    if scene.limit and requested > scene.limit:
        return "this one request exceeds the whole limit: check the shapes on this line, or work in chunks"
    growing = [holder for amount, holder in holders if holder.bytes_per_step and amount > _LEAK_SHARE * used]
    if growing:
        return f"stop `{growing[0].path}` from growing: keep numbers (`.item()`), clear it, or cap its length"
    growth = scene.recent[-1][1] - scene.recent[0][1] if scene.recent else 0
    if max(growth, scene.rise.growth if scene.rise else 0) > _LEAK_SHARE * used > 0:
        suspect = f"`{holders[0][1].path}`" if holders else "what the loop keeps from every step"
        return f"memory grew from step to step, so a smaller batch only delays this: look at {suspect}"
    if shortage.cached and shortage.cached > max(requested, _STRANDED_SHARE * used):
        return f"the cache had room, but not in one piece: {packing_advice(scene.expandable)}"
    if shortage.device == "cpu":
        return "use a smaller batch or fewer loader workers, or ask for more memory"
    return shrinking_advice(scene.outside, scene.limit or used)
