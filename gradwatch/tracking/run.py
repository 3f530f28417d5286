"""All that one watch remembers, for the step path to feed and the rules to read."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from gradwatch.config import Settings
from gradwatch.guard import Guard
from gradwatch.probes import private
from gradwatch.records import Holding, Identity
from gradwatch.tracking.canaries import Canaries
from gradwatch.tracking.coverage import Coverage
from gradwatch.tracking.graphs import Graphs
from gradwatch.tracking.holders import Holders
from gradwatch.tracking.memory import Memory
from gradwatch.tracking.mix_ups import MixUps
from gradwatch.tracking.models import Models
from gradwatch.tracking.optimizers import Optimizers
from gradwatch.tracking.profile.profiler import Profiler
from gradwatch.tracking.retained import Retained
from gradwatch.tracking.sampling import Sampler
from gradwatch.tracking.search import Searcher
from gradwatch.tracking.sparsity import Sparsity
from gradwatch.tracking.unexplained import Unexplained
from gradwatch.tracking.unmarked_graphs import UnmarkedGraphs
from gradwatch.tracking.wakes import Wakes

# The share of the run's time that sampled work may take.
_SAMPLING_SHARE = 0.002
_STEPS_AFTER_ADDING = 4


class Run:
    def __init__(self, settings: Settings, identity: Identity, on_module: Callable[[nn.Module], None]) -> None:
        self.settings = settings
        self.identity = identity
        self.guard = guard = Guard()
        for probe in private.PROBES:
            if reason := private.missing(probe):
                guard.off(probe, reason)
            else:
                guard.up(probe)
        guard.up("parameters")
        self.sees_graphs = guard.probes["forward"] or guard.probes["backward"]
        # What this job keeps from being checked, for the summary. Replaced whole, so that other threads need no lock.
        self.unchecked: tuple[str, ...] = ()
        self.sampler = Sampler(settings.sample_every, _SAMPLING_SHARE)
        self.wakes = Wakes()
        self.models = Models(on_module)
        self.optimizers = Optimizers(self.models)
        self.search = Searcher(self.models, self.optimizers)
        self.graphs = Graphs()
        self.unmarked_graphs = UnmarkedGraphs(self.models, self.graphs, self.search)
        self.retained = Retained(self.models, self.graphs, self.search)
        self.coverage = Coverage(self.models, self.optimizers, self.search)
        self.mix_ups = MixUps(self.models)
        self.canaries = Canaries()
        self.sparsity = Sparsity(self.models, settings.sample_every)
        self.memory = Memory(settings, guard, self.models, self.optimizers, self.graphs)
        self.profiler = Profiler(guard, self.models, self.memory)
        self.holders = Holders(self.search, self.memory.beyond_the_search)
        self.unexplained = Unexplained(self.memory, self.holders, self.graphs, self.search)

    def add_models(self, models: Sequence[nn.Module]) -> None:
        self.models.add(models)
        self.optimizers.note_model_change()
        self.sampler.insist(_STEPS_AFTER_ADDING)

    def add_tensors(self, tensors: Mapping[str, Tensor] | list[Tensor], declared: bool) -> None:
        self.models.add_tensors(tensors, declared)
        self.optimizers.note_model_change()
        self.sampler.insist(_STEPS_AFTER_ADDING)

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
