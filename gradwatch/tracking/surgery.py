"""Hears of each parameter that is resized or replaced, as it happens."""

from collections.abc import Iterator

from torch import Tensor, nn

from gradwatch.probes import frames, shapes
from gradwatch.probes.tensors import is_distributed, is_tensor, witness
from gradwatch.tracking.cuts import Cut
from gradwatch.tracking.models import Models
from gradwatch.tracking.optimizers import Optimizers
from gradwatch.tracking.step import Step


class Surgery:
    def __init__(self, models: Models, optimizers: Optimizers) -> None:
        self._models, self._optimizers = models, optimizers

    def follows(self, parameter: Tensor) -> bool:
        """Sharding resizes parameters all the time."""
        models = self._models
        return not models.sharded and (id(parameter) in models.parameter_ids or models.cuts.knows(id(parameter)))

    def resized(self, step: Step, parameter: Tensor, old: Tensor) -> None:
        self._note(step, parameter, old, parameter)

    def registered(self, step: Step, module: nn.Module, key: str, new: object) -> None:
        """Just before the assignment."""
        models, old = self._models, module._parameters.get(key)
        models.note_assignment(module, key)
        if old is None or not is_tensor(new) or new is old or id(new) in models.parameter_ids or models.sharded:
            return
        if not any(each.is_nested or is_distributed(each) or nn.parameter.is_lazy(each) for each in (old, new)):
            self._note(step, old, old, new)
            if id(old) not in models.parameter_ids:
                models.cuts.forget(id(old))

    def _note(self, step: Step, source: Tensor, old: Tensor, new: Tensor) -> None:
        state = tuple(witness(each) for each in self._state_of(source) if each.shape == old.shape)
        cut = Cut(
            step.number, id(source), tuple(old.shape), tuple(new.shape), None, frames.user_position(), state=state
        )
        self._models.cuts.note(old, new, cut)

    def _state_of(self, parameter: Tensor) -> Iterator[Tensor]:
        for tracked in self._optimizers.holding([id(parameter)]):
            if (optimizer := tracked.reference()) is not None:
                yield from filter(is_tensor, shapes.state_of(optimizer, parameter).values())
