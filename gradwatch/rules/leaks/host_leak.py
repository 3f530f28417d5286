"""Host memory other than tensors piles up."""

from collections.abc import Mapping, Sequence

from gradwatch.probes.memory import host
from gradwatch.records import Finding, Kind, Site
from gradwatch.rules.base import Rule, Step
from gradwatch.rules.leaks.piles import growth_notes, severity
from gradwatch.tracking.growth import Pile
from gradwatch.tracking.trend import Rise
from gradwatch.wording import count, names, size

KIND = Kind(
    "host_leak",
    family="leak",
    summary="Arrays, objects or loader workers take ever more host memory",
    meaning=(
        "A container gains arrays, strings or other objects step after step, or the DataLoader workers keep growing. "
        "It is info below 100 MiB, or under a known cap that fits in memory."
    ),
    harm="The kernel, Slurm or Kubernetes kills the job at its limit, with no Python error.",
    before="figure = plt.figure()\nfigure.savefig(path)",
    after="figure = plt.figure()\nfigure.savefig(path)\nplt.close(figure)",
    false_alarms="A buffer or cache that is still filling. The finding resolves when the growth stops.",
)


# Workers fill their prefetch queues and import what they need in the first steps.
_LEAST_STEPS = 64
_LEAST_GROWTH = 100 * 2**20
# Under glibc, a correct worker's heap grows by about one item a batch for its first 130 batches or so.
_SETTLING_BATCHES = 256


class HostLeak(Rule):
    kind = KIND

    def start(self) -> None:
        self._datasets: list[tuple[str, Site | None]] | None = None

    def holders_measured(self, step: Step, piles: Mapping[str, Pile]) -> None:
        self.report({cause: _finding(pile) for cause, pile in piles.items() if not pile.is_tensors})

    def memory_changed(self, step: Step) -> None:
        outlook = self.run.memory.host_outlook
        rise = outlook.worker_trend.rise
        if outlook.workers and rise and _is_leak(rise):
            if self._datasets is None:
                self._datasets = host.loader_datasets()
            self.report({"workers": _workers(rise, outlook.workers, self._datasets, outlook.pressing)}, "workers")
        elif outlook.workers or not rise:
            self._datasets = None
            self.report({}, "workers")


def _is_leak(rise: Rise) -> bool:
    return rise.span >= _LEAST_STEPS and rise.growth >= _LEAST_GROWTH


def _finding(pile: Pile) -> Finding:
    holding = pile.holding
    items = f" in {count(pile.items, 'item')}" if pile.items else ""
    message = f"`{holding.path}` holds {size(holding.bytes)} of host memory{items} and keeps growing"
    fix = (
        "give the cache a maxsize, or remove it"
        if pile.is_cache
        else "close or remove each item once it is used, or give the container a limit"
    )
    return KIND.finding(severity(pile), holding.path, message, fix=fix, site=holding.site, notes=growth_notes(pile))


def _workers(rise: Rise, workers: int, datasets: Sequence[tuple[str, Site | None]], pressing: bool) -> Finding:
    """`pressing` says that the host is already forecast to run out."""
    settled = pressing or rise.span >= _SETTLING_BATCHES * workers
    notes = [f"the workers load from {names([name for name, _ in datasets])}"] if datasets else []
    if not settled:
        notes.append("a new worker's heap grows for a while by itself; this becomes a warning if it goes on")
    who = count(workers, "DataLoader worker" if datasets else "worker")
    return KIND.finding(
        "warning" if settled else "info",
        "DataLoader workers" if datasets else "worker processes",
        f"the memory of {who} grew by {size(rise.growth)} since step {rise.since:,}, "
        f"{size(rise.bytes_per_step)} a step",
        fix=(
            "cap any cache that the data set or collate_fn fills, since each worker has its own; and keep large "
            "indexes in arrays or tensors, since a forked worker copies each Python object that it reads"
        ),
        site=datasets[0][1] if len(datasets) == 1 else None,
        notes=notes,
    )
