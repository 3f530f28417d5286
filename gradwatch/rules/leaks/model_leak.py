"""The models or optimizers of finished trials stay alive."""

from collections import Counter
from collections.abc import Sequence
from types import FunctionType, MethodType

from gradwatch.heap import referrers
from gradwatch.heap.places import Place
from gradwatch.heap.search import Search
from gradwatch.memory.growth import WARNING_BYTES
from gradwatch.patches.threads import alone
from gradwatch.read import frames, objects
from gradwatch.read.tensors import is_exactly
from gradwatch.records import Finding, Kind, Severity, Site
from gradwatch.rules.base import Rule, Step
from gradwatch.rules.leaks.finished_models import Trial, trials
from gradwatch.support.wording import size

KIND = Kind(
    "model_leak",
    family="leak",
    check="memory",
    summary="The models or optimizers of finished trials stay alive",
    meaning=(
        "A new model has begun to train, while several earlier ones live on unused, with their gradients and "
        "optimizer state."
    ),
    harm="Each fold or trial takes more memory than the last, and a late one fails.",
    before='results.append({"score": score, "model": model, "optimizer": optimizer})',
    after='torch.save(model.state_dict(), path)\nresults.append({"score": score, "path": path})',
    false_alarms="An ensemble or a population whose members are used only once all of them have trained.",
)

# A correct program may keep a few finished models, such as the best so far.
_MIN_FINISHED_TRIALS = 4


class ModelLeak(Rule):
    kind = KIND

    def start(self) -> None:
        self._trained_ids: set[int] = set()
        self._generation = 0
        self._reported_trials = 0

    def step_closed(self, step: Step) -> None:
        models = self.run.models
        leaf_ids = models.parameter_ids.intersection(self.run.walks.leaf_ids(step))
        if self._generation != models.generation:
            self._generation = models.generation
            self._trained_ids = set()
        if leaf_ids <= self._trained_ids or not alone():
            return
        self._trained_ids |= leaf_ids
        views = [view for view in models.own_views() if not leaf_ids.isdisjoint(view.parameter_ids)]
        modules = [module for view in views for _, module in view.modules()]
        trained = [module for module in modules if not leaf_ids.isdisjoint(map(id, module._parameters.values()))]
        stepping = (tracked.reference() for tracked in self.run.optimizers.holding(leaf_ids))
        built_at = min((view.scanned_at for view in views), default=0)
        if not trained:
            return
        finished = trials.begin(trained, modules, list(filter(None, stepping)), built_at)
        if finished is not None:
            self._check_trials(finished, set(map(id, modules)))

    def _check_trials(self, finished: Sequence[Trial], current: set[int]) -> None:
        if len(finished) < self._reported_trials:
            self._reported_trials = 0
            self.report({})
        if len(finished) < max(_MIN_FINISHED_TRIALS, 2 * trials.reported):
            return
        for trial in finished:
            if trial.bytes is None:
                trial.measure(current)
        if (total := sum(trial.bytes or 0 for trial in finished)) >= WARNING_BYTES:
            self._reported_trials = len(finished)
            trials.note_reported(len(finished))
            finding = self._finding_with_holder(finished, total) or _finding_without_holder(finished, total)
            self.report({finding.subject: finding})

    def _finding_with_holder(self, finished: Sequence[Trial], total: int) -> Finding | None:
        searcher = self.run.search
        with searcher.search(wanted={id(kept) for trial in finished for kept in trial.alive()}) as search:
            if not (holder := _holder(search, len(finished))):
                searcher.widen(search)
                holder = _holder(search, len(finished))
            if not holder:
                return None
            path = search.path(holder.trail)
            line = searcher.statement(search, holder.trail)
            site = objects.definition(holder.trail.value) or (line.site() if line else frames.user_site())
            fix = "keep each trial's score and the path of its saved weights there, not its model or optimizer"
            severity: Severity = "info" if holder.cap else "warning"
            if type(holder.trail.value) is objects.LruCache:
                severity = "warning"
                fix = "the cache's keys hold each model: cache on the instance, or not at all"
            elif any(is_exactly(child.trail.value, MethodType, FunctionType) for child in holder.children.values()):
                fix = "remove each trial's callback when the trial ends; it holds the trial's objects"
            self.run.explained.add(KIND.name, path)
        return _finding(severity, path, f"`{path}` keeps", len(finished), total, fix, site)


def _holder(search: Search, trials: int) -> Place | None:
    """Returns the container in which the search met most of the finished models."""
    above = (list(place.spellable().up_to_root()) for place in search.met)
    votes = Counter(max(path_to_root, key=lambda place: place.longest) for path_to_root in above)
    return next((place for place, count in votes.most_common(1) if count >= trials // 2), None)


def _finding_without_holder(finished: Sequence[Trial], total: int) -> Finding:
    keeper = referrers.keeper_of(finished[len(finished) // 2].alive()[:1]) if referrers.can_scan() else None
    site = (keeper and keeper.site) or frames.user_site()
    count = len(finished)
    if keeper and keeper.form == "cycle":
        fix = "call gc.collect() between trials"
        return _finding("info", "reference cycles", "uncollected reference cycles keep", count, total, fix, site)
    if keeper and keeper.form == "global" and keeper.name:
        fix = "take each trial's objects out of it when the trial ends"
        return _finding("warning", keeper.name, f"`{keeper.name}` keeps", count, total, fix, site)
    fix = "no variable that was searched leads to them: look at the arguments of exit handlers, and at C++ code"
    return _finding("warning", "unknown holder", "something keeps", count, total, fix, site)


def _finding(
    severity: Severity, subject: str, who: str, count: int, total: int, fix: str, site: Site | None
) -> Finding:
    message = f"{who} {count:,} finished models or their optimizers alive, with {size(total)}"
    return KIND.finding(severity, subject, message, fix=fix, site=site)
