"""What `resync()` works from with no watch, as under GRADWATCH_DISABLE. The training needs that call all the same.

No hook, thread or socket is made. `attach()` notes the model's layout, and `resync()` compares the model with that.
"""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.heap import referrers
from gradwatch.heap.searcher import Searcher, search_budget
from gradwatch.model import row_matching
from gradwatch.model.models import Models
from gradwatch.model.optimizers import Optimizers
from gradwatch.model.parents import Parents
from gradwatch.model.surgery import Surgery
from gradwatch.read import frames
from gradwatch.read.frame_locals import variables
from gradwatch.read.modules import named_modules, unwrap_compiled
from gradwatch.read.tensors import tensors_in
from gradwatch.read.values import some_of
from gradwatch.records import Repair
from gradwatch.repair import by_position
from gradwatch.repair.resync import resync
from gradwatch.support.messages import say
from gradwatch.support.wording import agree, names

# So many of an optimizer's tensors are tried in the search for its model, and so many matrices for their rows.
_TENSORS_TRIED = 8
_MATRICES_TRIED = 4

_noted: list[Unwatched] = []


class Unwatched:
    """Models as they were when last looked at. It keeps none of them alive."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.models = Models(on_module=lambda module: None, name_member=lambda module: None)
        self.optimizers = Optimizers(self.models)
        self.search = Searcher(self.models, self.optimizers, search_budget())
        # No step is seen, so this stands in for the step's number.
        self.looks = 1
        self.models.add(models)
        modules = {id(module) for _, module in self.models.modules()}
        for earlier in _noted:
            earlier.models.release(modules)
        _noted[:] = [*_still_alive(), self]

    def is_alive(self) -> bool:
        return any(view.is_alive() for view in self.models.views)

    def catch_up(self, optimizers: Sequence[Optimizer]) -> None:
        """Notes how the models and these optimizers have changed since the last look."""
        # Two steps on, nothing of the last repair counts as this step's.
        self.looks += 2
        for optimizer in optimizers:
            self.optimizers.join(optimizer, self.looks)
        if self.models.rescan(self.looks):
            self.optimizers.note_model_change()
        surgery = Surgery(self.models, self.optimizers)
        for tracked, optimizer in self.optimizers.live():
            for tensor in tensors_in(optimizer):
                if id(tensor) in tracked.dropped:
                    # Nobody saw whether its rows were reordered before it was replaced.
                    surgery.note_doubt(self.looks, tensor)


def note(given: object) -> Unwatched:
    """Stands in for `attach()`, and like a disabled one accepts anything."""
    listed = given if isinstance(given, (list, tuple)) else [given]
    return Unwatched([unwrap_compiled(item) for item in listed if isinstance(item, nn.Module)])


def repair(only: Unwatched | None, kept: Mapping[str, Mapping[int, Any]] | None, copies: object) -> Repair:
    """Mends one watch's models. Without one, it mends those of every optimizer, attached or not."""
    optimizers = _live_optimizers()
    if only is None and max(len(optimizers), len(_still_alive())) > 1:
        # A finished trial may linger in a cycle, and a second model changes the names of the first one's parameters.
        optimizers.clear()
        gc.collect()
        optimizers = _live_optimizers()
    if only is not None and only.is_alive():
        only.catch_up(optimizers)
        return resync([(only, only.looks)], kept, copies)
    subjects = _still_alive()
    for subject in subjects:
        subject.catch_up(optimizers)
    never_attached = _find_unattached(subjects, optimizers)
    if never_attached:
        subjects.append(never_attached)
    if not subjects:
        say("gradwatch: resync() mended nothing, as it found no model; call attach() first")
    done = resync([(subject, subject.looks) for subject in subjects], kept, copies)
    if never_attached and (left := done.never_held):
        say(
            f"gradwatch: resync() left {names(left)} out of the optimizers, as it cannot tell whether "
            f"{agree(left, 'it is', 'they are')} new; call attach() before the change"
        )
    return done


def _still_alive() -> list[Unwatched]:
    return [noted for noted in _noted if noted.is_alive()]


def _find_unattached(attached: Sequence[Unwatched], optimizers: Sequence[Optimizer]) -> Unwatched | None:
    """Finds the models of the optimizers that train no attached model, and infers how they were changed."""
    owned = {id(optimizer) for subject in attached for tracked, optimizer in subject.optimizers.live() if tracked.owned}
    models: list[nn.Module] = []
    their_optimizers = []
    for optimizer in optimizers:
        if id(optimizer) not in owned and (own_models := _models_of(optimizer, optimizers)):
            models += own_models
            their_optimizers.append(optimizer)
    if not models:
        return None
    subject = Unwatched(models)
    for optimizer in optimizers:
        subject.optimizers.join(optimizer, subject.looks)
    by_position.infer_changes(subject.models, subject.optimizers, their_optimizers, _values_in_reach())
    subject.catch_up(optimizers)
    by_position.infer_resizes(subject.models, subject.optimizers, subject.looks)
    return subject


def _live_optimizers() -> list[Optimizer]:
    # The variables add those that gc.freeze() has hidden.
    candidates = (*referrers.instances(Optimizer), *_values_in_reach())
    by_id = {id(candidate): candidate for candidate in candidates if issubclass(type(candidate), Optimizer)}
    # A wrapper has no hooks of its own.
    return [optimizer for optimizer in by_id.values() if "_optimizer_step_pre_hooks" in vars(optimizer)]


def _models_of(optimizer: Optimizer, optimizers: Sequence[Optimizer]) -> list[nn.Module]:
    """Returns the models that this optimizer was built for, by what it still holds or else by their likeness."""
    tensors = tensors_in(optimizer)
    parents = Parents()
    modules = _modules_in_reach()
    own_ids = set(map(id, tensors))
    owners = [module for module in modules if not own_ids.isdisjoint(map(id, _trainable(module)))]
    owners += parents.owners(some_of(tensors, _TENSORS_TRIED))
    if not owners:
        held_ids = {id(tensor) for other in optimizers for tensor in tensors_in(other)}
        in_no_optimizer = (module for module in modules if held_ids.isdisjoint(map(id, _trainable(module))))
        alike = [module for module in in_no_optimizer if _is_cut_from(_trainable(module), tensors)]
        if len(alike) == 1:
            owners = alike
    models: list[nn.Module] = []
    for owner in owners:
        if not any(module is owner for model in models for _, module in named_modules(model)):
            models.append(parents.outermost([owner]))
    return models


def _modules_in_reach() -> list[nn.Module]:
    by_id = {id(value): value for value in _values_in_reach() if issubclass(type(value), nn.Module)}
    return [unwrap_compiled(module) for module in by_id.values()]


def _values_in_reach() -> list[Any]:
    """Returns the values of the variables in the user's frames, and of the attributes of each `self` there."""
    user_frames = [frame for frame in frames.stack() if frames.origin(frame.f_code.co_filename) != "plumbing"]
    values = [value for frame in user_frames for value in variables(frame).values()]
    for frame in user_frames:
        values += frames.attributes(variables(frame).get("self")).values()
    return values


def _trainable(model: nn.Module) -> list[Tensor]:
    tensors = (tensor for _, module in named_modules(model) for tensor in module._parameters.values())
    by_id = {id(tensor): tensor for tensor in tensors if tensor is not None and tensor.requires_grad}
    return list(by_id.values())


def _is_cut_from(parameters: Sequence[Tensor], old: Sequence[Tensor]) -> bool:
    """Whether the parameters are as many as the old tensors, and one of them has some of an old tensor's rows."""
    if len(parameters) != len(old):
        return False
    for matrix in some_of([tensor for tensor in old if tensor.dim() > 1], _MATRICES_TRIED):
        for parameter in parameters:
            if matrix.shape != parameter.shape and isinstance(row_matching.match(matrix, parameter), dict):
                return True
    return False
