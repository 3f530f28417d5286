"""All that one watch remembers, for the recorder to feed and the rules to read."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from gradwatch.config import Settings
from gradwatch.events.sampling import Sampler
from gradwatch.events.step import Clock
from gradwatch.events.subscriptions import Signal, Subscriptions
from gradwatch.gradients.audit import Audit
from gradwatch.gradients.coverage import Coverage
from gradwatch.gradients.log import GradientLog
from gradwatch.gradients.manual_updates import ManualUpdates
from gradwatch.gradients.nan_check import NanChecks
from gradwatch.gradients.rates import Rates
from gradwatch.gradients.routine import Routine
from gradwatch.gradients.sparsity import Sparsity
from gradwatch.graphs.batches import Batches
from gradwatch.graphs.counter import Graphs
from gradwatch.graphs.folding import Folder
from gradwatch.graphs.retained import Retained
from gradwatch.graphs.unmarked import UnmarkedGraphs
from gradwatch.graphs.walks import Walks
from gradwatch.heap.searcher import Searcher, search_budget
from gradwatch.heap.spelling import PathFormatter
from gradwatch.memory.growth import Pile
from gradwatch.memory.high_water import HighWater
from gradwatch.memory.holders import Holders
from gradwatch.memory.readings import Memory
from gradwatch.memory.unexplained import Unexplained
from gradwatch.model.models import Models
from gradwatch.model.optimizers import Optimizers
from gradwatch.profiling.profiler import Profiler
from gradwatch.ranks.peers import Peers
from gradwatch.read import frames, private
from gradwatch.read.tensors import Node
from gradwatch.records import Holding
from gradwatch.speed.timing import Speed
from gradwatch.status import Identity
from gradwatch.support.explained import Explained
from gradwatch.support.guard import Guard

_SAMPLES_OF_NEW_MODEL = 4


class Run:
    def __init__(
        self,
        settings: Settings,
        identity: Identity,
        on_module: Callable[[nn.Module], None],
        phase_totals: Callable[[], Sequence[float]],
    ) -> None:
        """`on_module` hears of each module that comes under the watch. `phase_totals` gives the seconds so far."""
        self.settings = settings
        self.identity = identity
        self.guard = guard = _guard_with_probes()
        self.sees_graphs = guard.probes["forward"] or guard.probes["backward"]
        # What this job keeps from being checked, for the summary. Replaced whole, so that other threads need no lock.
        self.unchecked: tuple[str, ...] = ()
        self.explained = Explained()
        self.budget = search_budget()
        self.models = models = Models(on_module, _public_member_name)
        self.optimizers = optimizers = Optimizers(models)
        self.search = search = Searcher(models, optimizers, self.budget)

        # Listeners hear each event in the order in which they are made here.
        self.clock = Clock()
        self.sampler = sampler = Sampler(settings.sample_every)
        self.subscriptions = subscriptions = Subscriptions(self.clock, sampler, guard, models)

        self.graphs = graphs = Graphs(self.clock)
        self.walks = walks = Walks(subscriptions, guard, graphs, self.budget)
        self.batches = Batches(subscriptions, graphs, walks)
        self.unmarked_graphs = UnmarkedGraphs(subscriptions, models, graphs, walks, search)
        self.retained = Retained(models, graphs, walks, search)
        self.folder = Folder(models, graphs.marks.key)

        self.gradient_log = log = GradientLog(subscriptions, models)
        self.routine = Routine(subscriptions, models, is_needed=settings.sample_every is None)
        self.manual_updates = ManualUpdates()
        self.on_gradients_unapplied = Signal[[Sequence[Node]]](subscriptions)
        self.coverage = Coverage(models, optimizers, search, walks, log.facts)
        self.audit = Audit(subscriptions, sampler, guard, models, optimizers, self.coverage, (walks, log))
        self.nan_checks = NanChecks(subscriptions, models, optimizers, walks)
        self.rates = Rates()
        self.sparsity = Sparsity(subscriptions, models, settings.sample_every)

        self.memory = memory = Memory(settings, guard, models, optimizers, walks)
        trained = self.batches.seen_training
        self.high_water = HighWater(subscriptions, self.clock, memory, trained)
        self.holders = Holders(search, memory.beyond_the_search, self.explained)
        self.unexplained = Unexplained(memory, self.holders, graphs, search)
        self.on_holders_measured = Signal[[Mapping[str, Pile]]](subscriptions)
        self.on_memory_changed = Signal[[]](subscriptions)

        self.speed = Speed(subscriptions, sampler, models, walks, self.budget)
        self.profiler = Profiler(subscriptions, sampler, guard, models, memory, walks, trained, phase_totals)
        self.peers = Peers(subscriptions, identity, guard, models, optimizers)

    def add_models(self, models: Sequence[nn.Module]) -> None:
        self.models.add(models)
        self.optimizers.note_model_change()
        self.subscriptions.wish_for_samples(_SAMPLES_OF_NEW_MODEL)

    def add_tensors(self, tensors: Mapping[str, Tensor] | list[Tensor], declared: bool) -> None:
        self.models.add_tensors(tensors, declared)
        self.optimizers.note_model_change()
        self.subscriptions.wish_for_samples(_SAMPLES_OF_NEW_MODEL)

    def note_unchecked(self, what: str) -> None:
        if what not in self.unchecked:
            self.unchecked = (*self.unchecked, what)

    def holdings(self) -> list[Holding]:
        """The variables that are known to keep graphs or to grow, largest first."""
        return sorted([*self.retained.holdings(), *self.holders.holdings], key=lambda holding: -holding.bytes)

    def kept_alive(self) -> tuple[int, Counter[str]]:
        """The tensors that old graphs and growing variables keep, and their bytes by device."""
        tensors, sizes = self.retained.size()
        for holding in self.holders.holdings:
            if holding.tensors:
                tensors += holding.tensors
                sizes.update(dict(holding.bytes_by_device))
        return tensors, sizes


def _guard_with_probes() -> Guard:
    guard = Guard()
    for probe in private.PROBES:
        if reason := private.missing(probe):
            guard.off(probe, reason)
        else:
            guard.up(probe)
    guard.up("parameters")
    return guard


def _public_member_name(model: nn.Module) -> str | None:
    """Returns the attribute or the key that holds the model, unless that comes from data."""
    name = frames.member_name(model)
    return name if name and PathFormatter(list(frames.stack()), ()).is_public(name) else None
