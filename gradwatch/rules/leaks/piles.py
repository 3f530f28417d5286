"""The wording that `tensor_leak` and `host_leak` share, for a holder that keeps growing and for growth with none."""

from collections.abc import Iterable

from gradwatch.memory.growth import WARNING_BYTES, Pile
from gradwatch.memory.unexplained import Remainder
from gradwatch.read import frames
from gradwatch.records import Finding, Kind, Severity, Site
from gradwatch.support.wording import names, size

_SEARCHED_NOTE = (
    "searched: your variables on every thread, exit handlers, and a part of the libraries' globals; "
    "not searched: what C and C++ code keep"
)
LINE_IS_NO_CAUSE = "the line above is only where the step runs; the line at fault is unknown"
_CUT_SHORT_NOTE = "the search ran out of time before it had seen all of your variables"
# Any loop that keeps small things may fragment its heap for a while, so less than this is only info.
_FRAGMENTED_WARNING_BYTES = 3 * WARNING_BYTES
_ADVICE_BY_FORM = {
    "list": "empty it once its contents are used, or give it a limit, such as deque(maxlen=...)",
    "dict": "delete each entry once it is used, or evict the oldest past a limit",
    "cache": "give the cache a maxsize, or remove it",
    "other": "empty or reset it once its contents are used, or keep only the latest part",
}
_ADVICE_IF_CAPPED = "it has a limit already: lower that if this is more memory than you can spare"


def severity(pile: Pile) -> Severity:
    return "info" if pile.fits or pile.grown_bytes < WARNING_BYTES else "warning"


def warned_of(findings: Iterable[Finding]) -> list[str]:
    return [finding.subject for finding in findings if finding.severity != "info"]


def growth_phrase(pile: Pile) -> str:
    """Returns the end of the pile's message, which names the holders that grow along with it."""
    if not pile.companions:
        return "and keeps growing"
    total = pile.holding.bytes + sum(holding.bytes for holding in pile.companions)
    return f"and keeps growing, as do {names([holding.path for holding in pile.companions])}: {size(total)} in all"


def limit_advice(pile: Pile) -> str:
    advice = _ADVICE_BY_FORM[pile.form] if pile.capped_bytes is None else _ADVICE_IF_CAPPED
    return f"{advice}; do the same for the others" if pile.companions else advice


def without_holder(kind: Kind, remainder: Remainder, here: Site | None) -> Finding:
    device = remainder.device
    rise = remainder.rise
    keeper = remainder.keeper
    subject = "host memory" if device == "cpu" else f"memory on {device}"
    message = (
        f"{subject} has grown by {size(remainder.bytes)} since step {rise.since:,}, {size(rise.bytes_per_step)} a step"
    )
    if remainder.fills_old_pages:
        fix = "no change is needed if all of that buffer fits in memory"
        return kind.finding("info", subject, f"{message}, as an allocation that already existed is filled", fix=fix)
    if remainder.is_fragmentation:
        message += ", in memory that has been freed, but that malloc can neither use again nor give back"
        fix = (
            "small allocations that outlive each step fragment the heap: keep numbers (.item()) or write into one "
            "preallocated tensor, or start Python with MALLOC_MMAP_THRESHOLD_=65536"
        )
        level: Severity = "warning" if remainder.bytes >= _FRAGMENTED_WARNING_BYTES else "info"
        return kind.finding(level, subject, message, fix=fix, site=here, notes=[LINE_IS_NO_CAUSE] if here else [])
    site = (keeper and keeper.site) or here
    notes = [_SEARCHED_NOTE if remainder.search_was_complete else _CUT_SHORT_NOTE]
    through = f" through `{keeper.name}`" if keeper and keeper.name else ""
    if keeper and keeper.form == "cycle":
        state = "is switched off" if remainder.collector_is_off else "has not collected them yet"
        subject = keeper.name or "reference cycles"
        notes = []
        message += f", in tensors that reference cycles{through} hold; Python's collector {state}"
        fix = "break the cycle, such as a local function that calls itself; or call gc.collect() now and then"
    elif keeper and keeper.form == "global" and keeper.name:
        subject = keeper.name
        notes = []
        message = f"{message}, in tensors that `{keeper.name}` holds"
        fix = "empty it, or stop what adds to it"
    else:
        message += f", held from outside Python{through}" if through else ", and no variable was found that holds it"
        fix = "look at libraries that keep memory in C or C++, such as a running profiler, a decoder or a simulator"
        if remainder.collector_is_off:
            fix = f"Python's collector is switched off: call gc.collect() now and then; else {fix}"
    if site and site is here:
        notes.append(LINE_IS_NO_CAUSE)
    return kind.finding("warning", subject, message, fix=fix, site=site, notes=notes)


def growth_notes(pile: Pile) -> list[str]:
    when = "a batch, while no step was taken" if pile.per_batch else f"a step since step {pile.since}"
    notes = [f"it has grown by {size(pile.holding.bytes_per_step or 0)} {when}"]
    site = pile.holding.site
    if site and (package := frames.package_of(site.file)):
        notes.append(f"{site.function}() of {package} adds to it: look for an option or a reset in that library")
    if pile.inner_variable:
        notes.append(f"that is the variable `{pile.inner_variable}`")
    if pile.capped_bytes is not None:
        notes.append(f"it stops at about {size(pile.capped_bytes)}")
    return notes
