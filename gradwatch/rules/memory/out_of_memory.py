"""The post-mortem of an out-of-memory error."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gradwatch.records import Finding, Holding, MemoryUse, Rule, Site
from gradwatch.rules.memory.fragmentation import packing_advice, shrinking_advice
from gradwatch.rules.memory.memory_exhaustion import place
from gradwatch.tracking.trend import Rise
from gradwatch.wording import size

RULE = Rule(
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

_SIGNS = re.compile(
    r"(CUDA|HIP|XPU|MPS backend)( error:)? out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
    r"|(?P<host>DefaultCPUAllocator: (can't allocate|not enough) memory)"
)
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "PiB": 2**50, "EiB": 2**60}
_SIZE = rf"(\d+(?:\.\d*)?) ({'|'.join(_UNITS)})"
# Growth of this share of the memory in use makes a leak the likeliest cause.
_LEAK_SHARE = 0.1
# Less free cache than this share of the memory in use is normal, and no setting wins it back.
_STRANDED_SHARE = 0.1


@dataclass(frozen=True)
class Failure:
    """What the error says of the moment it was raised. `device` is "cuda" where it names no index."""

    device: str
    requested: int | None = None
    free: int | None = None
    allocated: int | None = None
    cached: int | None = None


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


def recognise(error: BaseException) -> Failure | None:
    if not isinstance(error, (RuntimeError, MemoryError)):
        return None
    text = str(error)
    sign = _SIGNS.search(text)
    requested = _amount(rf"(?:(?:[Tt]ried|Unable) to allocate|Requested +:) {_SIZE}", text)
    if isinstance(error, MemoryError) or (sign and sign["host"]):
        return Failure("cpu", requested)
    if not sign and type(error).__name__ != "OutOfMemoryError":
        return None
    family = {"XPU": "xpu", "MPS backend": "mps"}.get(sign[1] if sign else "", "cuda")
    index = re.search(r"(?:GPU|on device) (\d+)", text)
    return Failure(
        f"{family}:{index[1]}" if index else family,
        requested,
        free=_amount(rf"of which {_SIZE} is free", text),
        allocated=_amount(rf"{_SIZE} is allocated by PyTorch", text),
        cached=_amount(rf"{_SIZE} is reserved by PyTorch but unallocated", text),
    )


def _amount(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text)
    return int(float(match[1]) * _UNITS[match[2]]) if match else None


def check(failure: Failure, scene: Scene, fatal: bool) -> Finding:
    device = failure.device
    used = failure.allocated or scene.used
    holders = [(dict(holder.bytes_by_device).get(device, 0), holder) for holder in scene.holders]
    holders = sorted((pair for pair in holders if pair[0]), key=lambda pair: -pair[0])[:5]
    figures = {"in use": used, "cached": failure.cached, "free": failure.free, "limit": scene.limit}
    uses = Counter({use.category: use.bytes for use in scene.uses if use.device == device})
    # The breakdown knows the growing holders only as they were at the search before this one.
    since = min(uses["other"], sum(amount for amount, holder in holders if holder.bytes_per_step) - uses["retained"])
    uses.update({"retained": max(0, since), "other": -max(0, since)})
    notes = {
        "at the time": ", ".join(f"{name} {size(amount)}" for name, amount in figures.items() if amount is not None),
        "made up of": ", ".join(f"{category} {size(amount)}" for category, amount in uses.most_common() if amount),
        "largest holders": ", ".join(
            f"`{holder.path}` {size(amount)}" + (f" (added to at {holder.site})" if holder.site else "")
            for amount, holder in holders
        ),
        "trend": _trend(scene),
    }
    message = f"{place(device)} ran out"
    if failure.requested is not None:
        message += f" on a request for {size(failure.requested)}"
    return RULE.finding(
        "critical" if fatal else "info",
        device,
        message if fatal else f"{message}; the error may have been handled, but no step followed",
        fix=_advice(failure, scene, used or 0, holders),
        site=scene.site,
        notes=[f"{name}: {text}" for name, text in notes.items() if text],
    )


def _trend(scene: Scene) -> str:
    if rise := scene.rise:
        return f"up {size(rise.bytes_per_step)} a step since step {rise.since:,}, {size(rise.growth)} in all"
    if not scene.recent:
        return "none, as no step had finished"
    return "no steady growth; " + " and ".join(f"{size(used)} after step {step:,}" for step, used in scene.recent)


def _advice(failure: Failure, scene: Scene, used: int, holders: Sequence[tuple[int, Holding]]) -> str:
    requested = failure.requested or 0
    if scene.limit and requested > scene.limit:
        return "this one request exceeds the whole limit: check the shapes on this line, or work in chunks"
    growing = [holder for amount, holder in holders if holder.bytes_per_step and amount > _LEAK_SHARE * used]
    if growing:
        return f"stop `{growing[0].path}` from growing: keep numbers (`.item()`), clear it, or cap its length"
    growth = scene.recent[-1][1] - scene.recent[0][1] if scene.recent else 0
    if max(growth, scene.rise.growth if scene.rise else 0) > _LEAK_SHARE * used > 0:
        suspect = f"`{holders[0][1].path}`" if holders else "what the loop keeps from every step"
        return f"memory grew from step to step, so a smaller batch only delays this: look at {suspect}"
    if failure.cached and failure.cached > max(requested, _STRANDED_SHARE * used):
        return f"the cache had room, but not in one piece: {packing_advice(scene.expandable)}"
    if failure.device == "cpu":
        return "use a smaller batch or fewer loader workers, or ask for more memory"
    return shrinking_advice(scene.outside, scene.limit or used)
