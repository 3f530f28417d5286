"""An average, a target, a cached list or a cached cast no longer follows the weights."""

import re
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwatch.heap import model_copies
from gradwatch.heap.model_copies import OutdatedCopy
from gradwatch.heap.places import Trail
from gradwatch.model.replacements import OldParameter
from gradwatch.patches import clipping
from gradwatch.read import frames, source
from gradwatch.read.gradients import gradient_of
from gradwatch.records import Finding, Kind, ShapeChange, Site
from gradwatch.rules.base import Backward, Failure, Rule, Step
from gradwatch.rules.desync import old_casts
from gradwatch.support.pacing import Backoff
from gradwatch.support.wording import names

KIND = Kind(
    "stale_copy",
    family="desync",
    summary="An average, a target, a cached list or a cached cast no longer follows the weights",
    meaning=(
        "A copy of the model kept its old layers or shapes, and is still being updated. Or gradient clipping is given "
        "parameters that the model has dropped. Or each forward uses an old cast of the weights, as when one "
        "`autocast` block spans many steps."
    ),
    harm="The average mixes the wrong layers, gradients go unclipped, or the loss stays flat.",
    before="del model.blocks[3]\ngradwatch.resync()",
    after="del model.blocks[3]\ngradwatch.resync(copies=[ema])",
    false_alarms="None known. Teachers, snapshots and second models that train by themselves are recognised.",
)

# The steps after a change at which the copies are looked at. Later, the gap doubles.
_STEPS_TO_CHECK_COPIES = (0, 2, 8, 24)
# A model that changes all the time must leave the other rules some of the CPU time for searches.
_SECONDS_BEFORE_BACKOFF = 1
_WRITING_LINE = re.compile(r"_\(|load_state_dict|update|\.data\b|\] *[+*]?=")
# Gradient clipping is observed for this many steps after the model has dropped parameters.
_STEPS_TO_WATCH_CLIPPING = 8
_MAX_LIST_ITEMS_READ = 4096


class StaleCopy(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self._generation = self.run.models.generation
        self._changed_at = 0
        self._next_check: int | None = None
        self._backoff = Backoff()
        # By the copy's id: as it was first seen, and whether it has been written to since.
        self._copies: dict[int, tuple[OutdatedCopy, bool]] = {}
        self._was_repaired = False
        self._edited: list[str] = []
        self._dropped: dict[int, OldParameter] = {}
        self._watch_clipping_until = 0
        # The first parameter that a list given to clipping misses, and the finding about that list.
        self._stale_list: tuple[str, Finding] | None = None
        self._stale_casts: Finding | None = None

    def model_changed(self, step: Step, changes: Sequence[ShapeChange]) -> None:
        models = self.run.models
        if self._generation != models.generation and models.replacements.dropped and step.number > 1:
            self._dropped = models.replacements.dropped
            self._watch_clipping_until = step.number + _STEPS_TO_WATCH_CLIPPING
        self._generation = models.generation
        edited = [change.name for change in changes if not change.is_buffer and change.old_shape != change.new_shape]
        if edited and self._backoff.is_due(step.number):
            self._edited = edited
            self._changed_at = step.number
            self._next_check = step.number
            self.listen()

    def graph_walked(self, step: Step, backward: Backward) -> None:
        self._look_for_casts(step, backward)

    def before_backward(self, step: Step, backward: Backward) -> None:
        if step.number <= self._watch_clipping_until or self._stale_list:
            clipping.observe(self, partial(_observe, weakref.ref(self), step))

    def step_closed(self, step: Step) -> None:
        clipping.release(self)
        if step.number < self._watch_clipping_until:
            self.listen()
        if self._next_check is not None and step.number >= self._next_check:
            self._check_copies(step)
        if self._next_check is not None:
            self.listen(after=self._next_check - step.number - 1)

    def repaired(self, step: Step) -> None:
        self._watch_clipping_until = step.number + _STEPS_TO_WATCH_CLIPPING if self._dropped else 0
        if self._copies:
            self._next_check = step.number
            self._was_repaired = True

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        clipping.release(self)
        return ()

    def closed(self, step: Step, error: BaseException | None) -> None:
        """Explains an error of sizes from updating a copy. That fails in the user's own code, where no hook sees it."""
        clipping.release(self)
        if not isinstance(error, RuntimeError) or not re.search("size|shape", Failure("update", error).text):
            return
        site = frames.error_site(error)
        in_forward = any(frame.f_code.co_name == "_call_impl" for frame in frames.error_frames(error))
        if site and not in_forward and _WRITING_LINE.search(site.source):
            key = next(iter(self._copies), None)
            if key is not None:
                copy, _ = self._copies[key]
                self._copies = {key: (replace(copy, site=site), True)}
            self._publish_copies()

    def see_clipping(self, step: Step, tensors: Sequence[Tensor]) -> None:
        models = self.run.models
        given = set(map(id, tensors))
        stale = {key for key in given - models.parameter_ids if key in self._dropped}
        replacements = [pair for key in stale for pair in models.replacements.of(self._dropped[key]).items()]
        missed = sorted(
            name for name, tensor in replacements if id(tensor) not in given and gradient_of(tensor) is not None
        )
        # Where the optimizer holds them too, it is a `stale_parameter`.
        are_stepped = any(tracked.last_step == step.number - 1 for tracked in self.run.optimizers.holding(stale))
        if missed and not (self._stale_list or are_stepped or any(map(self.ignores, missed))):
            self._stale_list = missed[0], self._explain_list(stale, missed)
        elif self._stale_list and id(models.by_every_name().get(self._stale_list[0])) in given:
            self._stale_list = None
        self.report({"list": self._stale_list[1]} if self._stale_list else {}, "list")

    def _explain_list(self, stale: set[int], missed: Sequence[str]) -> Finding:
        path, line = self._find_list(stale)
        who = f"`{path}`" if path else "the list that is given to it"
        message = f"gradient clipping misses {names(missed)}: {who} holds tensors that the model has dropped"
        fix = "make the list again after each change to the model, or pass model.parameters() each time"
        here = frames.user_site()
        notes = [f"it is clipped at {here}"] if here else []
        site = line.site() if line else here
        return KIND.finding("warning", path or missed[0], message, fix=fix, site=site, notes=notes)

    def _find_list(self, stale: set[int]) -> tuple[str | None, source.Statement | None]:
        """Returns the path of a list that holds one of these tensors, and the line that made it."""
        lists: list[Trail] = []

        def note(trail: Trail, _: object) -> None:
            is_param_group = (trail.via, trail.key) == ("item", "params")  # an old optimizer has such a list too
            if _holds(trail.value, stale) and not is_param_group:
                lists.append(trail)

        with self.run.search.search(on_object=note) as search:
            path = search.path(lists[0]) if lists else None
            line = self.run.search.origin(search, lists[0]) if lists else None
            lists.clear()
        return path, line

    def _check_copies(self, step: Step) -> None:
        if self.run.search.affordable() or self._was_repaired:
            self._was_repaired = False
            self._find_copies()
            self._publish_copies()
        if self._copies:
            age = step.number - self._changed_at
            next_age = next((steps for steps in _STEPS_TO_CHECK_COPIES if steps > age), 2 * age)
            self._next_check = self._changed_at + next_age
        else:
            self._next_check = None
            if self.run.budget.spent > _SECONDS_BEFORE_BACKOFF:
                self._backoff.pause(step.number)

    def _find_copies(self) -> None:
        before = self._copies
        self._copies = {}
        for copy in model_copies.find_outdated(self.run.models, self.run.optimizers, self.run.search):
            first, was_written = before.get(copy.identity, (copy, False))
            has_changed = all(copy.values) and copy.values != first.values
            self._copies[copy.identity] = first, was_written or has_changed

    def _publish_copies(self) -> None:
        findings = {}
        models = self.run.models
        for copy, was_written in self._copies.values():
            if not was_written:
                continue
            message = f"`{copy.path}` is still being updated from the model, but no longer fits it at `{copy.misfit}`"
            fix = f"cut it to match with gradwatch.resync(copies=[{copy.path}]), or copy the model again"
            how = models.provenance(self._edited, None)
            finding = KIND.finding(
                "warning", copy.path, message, fix=fix, site=copy.site or how.site, notes=how.notes()
            )
            findings[f"{copy.path} {self._changed_at}"] = finding
        self.report(findings, "copies")

    def _look_for_casts(self, step: Step, backward: Backward) -> None:
        cast_long_ago = old_casts.find(step, backward.walk, backward.parameters, self.run)
        if stale := [name for name in cast_long_ago if not self.ignores(name)]:
            self._stale_casts = self._stale_casts or self._explain_casts(stale, backward.parameters[stale[0]])
        elif self._stale_casts:
            # Another model's backward says nothing.
            tensor = backward.parameters.get(self._stale_casts.subject)
            if tensor is None or id(tensor) in map(id, backward.walk.leaves()):
                self._stale_casts = None
        self.report({"casts": self._stale_casts} if self._stale_casts else {}, "casts")

    def _explain_casts(self, stale: Sequence[str], tensor: Tensor) -> Finding:
        whose = "cached"
        words = ["half", "bfloat16", "float", "double", "clone", "to"]
        fix = "make the cast or the copy inside each forward, and not once before the loop"
        if torch.is_autocast_enabled(tensor.device.type):
            whose = "autocast's"
            words = ["autocast"]
            fix = "put only the forward and the loss inside the autocast block, so that it ends before each step()"
        message = f"each forward uses {whose} copies of {names(stale)} from before the last updates"
        return KIND.finding("critical", stale[0], message, fix=fix, site=self._line_with(words, stale))

    def _line_with(self, words: Sequence[str], parameters: Sequence[str]) -> Site | None:
        best = source.best_line(
            self.run.search.files(),
            accept=lambda line: line.ends_in(*words),
            prefer=[source.sharing_words_with(parameters), source.in_running_function()],
            mentioning=words,
        )
        return best.site() if best else frames.user_site()


def _observe(reference: weakref.ref[StaleCopy], step: Step, tensors: Sequence[Tensor]) -> None:
    if (rule := reference()) and not step.busy:
        with torch._C.DisableTorchFunction():
            rule.run.guard.run(KIND.name, rule.see_clipping, step, tensors)


def _holds(container: Any, ids: set[int]) -> bool:
    return type(container) in (list, tuple) and not ids.isdisjoint(map(id, container[:_MAX_LIST_ITEMS_READ]))
