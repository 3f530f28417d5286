"""Host memory other than tensors piles up."""

from collections.abc import Mapping, Sequence

from gradwatch.memory import host
from gradwatch.memory.forecast import HostHistory
from gradwatch.memory.growth import Pile
from gradwatch.memory.trend import Rise
from gradwatch.read import frames
from gradwatch.records import Finding, Kind, Site
from gradwatch.rules.base import Rule, Step
from gradwatch.rules.leaks.piles import growth_notes, growth_phrase, limit_advice, severity, warned_of, without_holder
from gradwatch.support.wording import count, names, size

KIND = Kind(
    "host_leak",
    family="leak",
    check="memory",
    summary="Arrays, objects or loader workers take ever more host memory",
    meaning=(
        "A container gains arrays, strings or other objects step after step, or the DataLoader workers keep growing. "
        "It is only info below 100 MiB, or under a known cap that fits in memory."
    ),
    harm="The kernel, Slurm or Kubernetes kills the job at its limit, with no Python error.",
    before="figure = plt.figure()\nfigure.savefig(path)",
    after="figure = plt.figure()\nfigure.savefig(path)\nplt.close(figure)",
    false_alarms="A buffer or cache that is still filling. The finding resolves when the growth stops.",
)


# Workers fill their prefetch queues and import what they need in the first steps.
_MIN_STEPS_OF_GROWTH = 64
_MIN_GROWTH_BYTES = 100 * 2**20
# Under glibc, a correct worker's heap grows by about one item a batch for its first 130 batches or so.
_SETTLING_BATCHES = 256


class HostLeak(Rule):
    kind = KIND

    def start(self) -> None:
        self._datasets: list[tuple[str, Site | None]] | None = None
        # Kept, since copied pages are counted by a thread that a busy machine delays, and their rise comes and goes.
        self._copying: Rise | None = None

    def holders_measured(self, step: Step, piles: Mapping[str, Pile]) -> None:
        findings = {cause: _finding(pile) for cause, pile in piles.items() if not pile.is_tensors}
        self.run.explained.replace(KIND.name, warned_of(findings.values()))
        self.report(findings)

    def memory_changed(self, step: Step) -> None:
        here = frames.site_at(step.backward_position)
        remainders = self.run.unexplained.remainders.values()
        self.report(
            {
                remainder.device: without_holder(KIND, remainder, here)
                for remainder in remainders
                if not remainder.is_tensors
            },
            "rest",
        )
        self._check_workers(self.run.memory.host_history)

    def _check_workers(self, history: HostHistory) -> None:
        copying = history.copying_trend.rise
        rise = history.worker_trend.rise
        if copying and _is_leak(copying):
            self._copying = rise = copying
        if history.workers and rise and _is_leak(rise):
            if self._datasets is None:
                self._datasets = host.loader_datasets()
            copies = self._copying is not None and _explains(self._copying, rise)
            runs_out = self.run.explained.has("memory_exhaustion", history.device)
            finding = _workers_finding(rise, history.workers, self._datasets, runs_out, copies)
            self.report({"workers": finding}, "workers")
        # A rise that is now fitted over a shorter span has not stopped.
        elif not rise:
            self._datasets = None
            self.report({}, "workers")


def _is_leak(rise: Rise) -> bool:
    return rise.span >= _MIN_STEPS_OF_GROWTH and rise.growth >= _MIN_GROWTH_BYTES


def _explains(part: Rise, whole: Rise) -> bool:
    """Says whether copied pages explain a rise. They do not if that ended before it, or is far outgrown."""
    return part.step > whole.since and part.growth >= whole.growth / 3


def _finding(pile: Pile) -> Finding:
    holding = pile.holding
    items = f" in {count(pile.items, 'item')}" if pile.items else ""
    message = f"`{holding.path}` holds {size(holding.bytes)} of host memory{items} {growth_phrase(pile)}"
    fix = limit_advice(pile)
    if pile.items and pile.form != "cache":
        fix = f"close the items if they are figures, files or the like; {fix}"
    return KIND.finding(severity(pile), holding.path, message, fix=fix, site=holding.site, notes=growth_notes(pile))


def _workers_finding(
    rise: Rise, workers: int, datasets: Sequence[tuple[str, Site | None]], runs_out: bool, copies: bool = False
) -> Finding:
    """Describes workers that grow.

    `runs_out` means that the host is forecast to run out of memory, and `copies` that they copy pages once shared.
    """
    settled = runs_out or copies or rise.span >= _SETTLING_BATCHES * workers
    notes = [f"the workers load from {names([name for name, _ in datasets])}"] if datasets else []
    fix = "cap any cache that the data set or collate_fn fills, since each worker has its own"
    if copies:
        notes.append("a forked worker copies each page of Python objects that it reads, to count its references")
        fix = "keep the data set's long lists and dicts in NumPy arrays or tensors of numbers or bytes"
    elif not settled:
        notes.append("a new worker's heap grows for a while by itself; this becomes a warning if it goes on")
    who = count(workers, "DataLoader worker" if datasets else "worker")
    return KIND.finding(
        "warning" if settled else "info",
        "DataLoader workers" if datasets else "worker processes",
        f"the memory of {who} grew by {size(rise.growth)} since step {rise.since:,}, "
        f"{size(rise.bytes_per_step)} a step",
        fix=fix,
        site=datasets[0][1] if len(datasets) == 1 else None,
        notes=notes,
    )
