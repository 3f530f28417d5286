"""Works out which rows a parameter's optimizer state must be cut to, from `kept`, the cuts heard, and the values."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradwatch.probes import rows, shapes
from gradwatch.probes.rows import Rows
from gradwatch.probes.tensors import is_tensor, witness
from gradwatch.records import Shape
from gradwatch.repair import kept, state
from gradwatch.tracking.cuts import Cut, combined, since
from gradwatch.tracking.models import Models

_NEIGHBOURS = 6


class Survivors:
    """It changes nothing of the user's. What it learns goes into the record of cuts, where copies find it too."""

    def __init__(self, models: Models, given: Mapping[int, Rows], step: int) -> None:
        self._models, self._cuts, self._given, self._step = models, models.cuts, given, step
        self._learnt: dict[int, tuple[Tensor, list[Cut]]] = {}

    def compare(self, old: Tensor, new: Tensor) -> None:
        """A replaced parameter's values are still there, in the optimizer."""
        cuts = self._cuts.of(new)
        # The last of these is the one by which it was replaced.
        handed = [index for index, cut in enumerate(cuts) if cut.source == id(old)]
        if id(new) in self._given or (handed and all(cut.rows is not None for cut in cuts[handed[-1] :])):
            return
        whole = Cut(self._step, id(old), tuple(old.shape), tuple(new.shape), rows.match(old, new))
        if whole.rows is not None or not handed:
            self._cuts.put(new, [*cuts[: handed[-1] if handed else 0], whole])

    def settle_doubts(self, parameters: Sequence[Tensor]) -> None:
        for index, tensor in enumerate(parameters):
            self._cuts.settle_doubts(tensor, parameters[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS])

    def are_in_order(self, optimizer: Optimizer, name: str, tensor: Tensor) -> bool:
        """Whether the state of a parameter that is still the model's can stay as it is."""
        if any(shapes.state_misfits(optimizer, {name: tensor}, {name: self._former_shapes(name, tensor)})):
            return False
        cuts, given = self._cuts.of(tensor), self._given.get(id(tensor))
        if given is None:
            return not self._unseen_by_state(optimizer, tensor)
        # It may describe a cut that the state has had already, by hand or by an earlier call.
        is_too_old = any(len(each) and int(each.max()) >= tensor.shape[dim] for dim, each in given.items())
        last = cuts[-1].rows if cuts and cuts[-1].old_shape != cuts[-1].new_shape else None
        is_last_cut = (
            isinstance(last, dict) and kept.describes(given, last) and not self._unseen_by_state(optimizer, tensor)
        )
        return is_last_cut or (is_too_old and bool(self._former_shapes(name, tensor)))

    def for_state(self, optimizer: Optimizer, name: str, old: Tensor, new: Tensor) -> Rows | None:
        held, cuts = shapes.state_of(optimizer, old), self._cuts.of(new)
        candidates = [tuple(old.shape), *self._former_shapes(name, new)[::-1]]
        shape = next((each for each in candidates if state.fits(optimizer, held, each)), None)
        if shape is None:
            return None
        if id(new) in self._given:
            return self.as_given(name, new, shape)
        if new is old:
            return combined(self._unseen_by_state(optimizer, old) or since(cuts, shape))
        # The state is that of `old`, so it knows nothing of what was done after `old` was replaced.
        own = [index for index, cut in enumerate(cuts) if cut.source == id(old) and cut.old_shape == shape]
        return combined(cuts[own[-1] :]) if own else None

    def as_given(self, name: str, tensor: Tensor, old_shape: Shape) -> Rows:
        found = kept.checked(name, self._given[id(tensor)], old_shape, tuple(tensor.shape))
        cuts = self._cuts.of(tensor)
        replaced = len(since(cuts, old_shape)) if old_shape != tensor.shape else 0
        cut = Cut(self._step, id(tensor), old_shape, tuple(tensor.shape), found)
        self._learnt[id(tensor)] = tensor, [*cuts[: len(cuts) - replaced], cut]
        return found

    def for_copy(self, name: str, tensor: Tensor, shape: Shape) -> Rows | None:
        if id(tensor) in self._given and id(tensor) not in self._learnt and shape != tensor.shape:
            return self.as_given(name, tensor, shape)
        cuts = since(self._learnt[id(tensor)][1] if id(tensor) in self._learnt else self._cuts.of(tensor), shape)
        if shape == tensor.shape:
            return combined(cuts) if cuts and cuts[0].step >= self._step - 1 else None
        # A parameter that was only put in anew is taken to have kept its order.
        return combined([cut for cut in cuts if cut.rows is not None or cut.old_shape != cut.new_shape])

    def finish(self) -> None:
        for tensor, cuts in self._learnt.values():
            self._cuts.put(tensor, cuts)
        self._cuts.expect_more()

    def _former_shapes(self, name: str, tensor: Tensor) -> list[Shape]:
        return [*self._models.former_shapes.get(name, ()), *(cut.old_shape for cut in self._cuts.of(tensor))]

    def _unseen_by_state(self, optimizer: Optimizer, tensor: Tensor) -> list[Cut]:
        """The cuts since the last update, if the state is still the very one from before them."""
        now = [witness(each) for each in shapes.state_of(optimizer, tensor).values() if is_tensor(each)]
        cuts = [cut for cut in self._cuts.of(tensor) if cut.step == self._step and cut.source == id(tensor)]
        start = next((index for index, cut in enumerate(cuts) if any(each and each in now for each in cut.state)), None)
        return [] if start is None else cuts[start:]
