"""Reads the share of zeros in each weight now and then, for the metric and for `pruned_regrowth`."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from gradwatch.monitors.context import Context
from gradwatch.probes import frames, zeros
from gradwatch.probes.graph import Walk
from gradwatch.probes.holders import source
from gradwatch.probes.tensors import may_read_values, shape_of
from gradwatch.records import Shape, Site
from gradwatch.rules.desync import pruned_regrowth
from gradwatch.rules.desync.pruned_regrowth import Zeros
from gradwatch.tracking.models import Subjects
from gradwatch.tracking.search import Searcher

# In a smaller weight, a few zeros are chance.
_FEWEST_ELEMENTS = 16
_STEPS_AFTER_PRUNING = 3


class Sparsity:
    def __init__(self, context: Context, subjects: Subjects, searcher: Searcher) -> None:
        self.share: float | None = None
        self.wants_steps = 0
        self.tracks_pruned = False
        self._context = context
        self._subjects = subjects
        self._searcher = searcher
        self._weights: dict[str, tuple[Shape | None, Zeros]] = {}
        self._once_masked: set[str] = set()
        self._multiplied: set[int] = set()
        self._site: Site | None = None

    def after_walk(self, walk: Walk) -> None:
        """A weight that forward multiplies by a mask may hold anything beneath it."""
        self._multiplied = {id(leaf.variable) for node, leaf in walk.leaf_edges if node.name() in zeros.MASKING_NODES}

    def read(self, parameters: Mapping[str, Tensor]) -> None:
        self.share = None
        if not may_read_values():
            return
        masks = zeros.masks(parameters, self._subjects.buffers())
        shares = zeros.shares(parameters, masks)
        total = sum(parameters[name].numel() for name in shares)
        self.share = sum(share * parameters[name].numel() for name, share in shares.items()) / total if total else None
        self._once_masked.update(map(zeros.unmasked_name, masks))
        step, before = self._context.step(), self._weights
        # Those of models on other threads stay.
        names = {name for view in self._subjects.views for name in view.slots}
        self._weights = {name: known for name, known in before.items() if name in names and name not in parameters}
        for name, share in shares.items():
            tensor = parameters[name]
            if name in masks or tensor.numel() < _FEWEST_ELEMENTS or not tensor.requires_grad:
                continue
            shape, history = before.get(name, (None, None))
            if history is None or shape != shape_of(tensor):
                # Zeros that were there from the start, or came with new rows, may be an initialisation.
                was_pruned = pruned_regrowth.may_be_pruned(share) and zeros.look_pruned(tensor)
                history = Zeros(0.0 if was_pruned else share, released=name in self._once_masked)
            if history.add(share, tensor.numel(), step):
                if zeros.look_clamped(tensor):
                    history = Zeros(share)
                else:
                    self.wants_steps = _STEPS_AFTER_PRUNING
            self._weights[name] = shape_of(tensor), history
        self.tracks_pruned = any(history.pruned for _, history in self._weights.values())
        regrown = [
            (name, history)
            for name, (_, history) in self._weights.items()
            if history.regrown
            and id(parameters.get(name)) not in self._multiplied
            and not self._context.settings.ignores("pruned_regrowth", name)
        ]
        if regrown:
            self._site = self._site or self._zeroing_line() or frames.user_site()
        self._context.report("sparsity", {"regrowth": pruned_regrowth.check(regrown, self._site)} if regrown else {})

    def _zeroing_line(self) -> Site | None:
        running = {frame.f_code.co_name for frame in frames.stack()}

        def likeness(write: source.Statement) -> tuple[bool, bool]:
            return any(
                "mask" in word or "prun" in word for word in (*write.uses, write.function)
            ), write.function in running

        writes = (
            each
            for each in source.statements(self._searcher.files(), ["weight", "data"])
            if each.in_place
            and {"weight", "data"}.intersection(each.target)
            and "grad" not in (*each.target, *each.uses)
        )
        best = max((each for each in writes if each.function != "__init__"), key=likeness, default=None)
        return best.site() if best else None
