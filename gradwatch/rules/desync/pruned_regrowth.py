"""Weights that were zeroed come back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from gradwatch.gradients.movement import Movement
from gradwatch.read import frames, source, zeros
from gradwatch.read.tensors import shape_of
from gradwatch.records import Finding, Kind, Shape, Site
from gradwatch.rules.base import Backward, Rule, Step
from gradwatch.support.wording import names

KIND = Kind(
    "pruned_regrowth",
    family="desync",
    summary="Weights that were zeroed come back",
    meaning=(
        "Weights that were pruned to zero have come back. Masking the gradient is not enough, since momentum moves "
        "the weights too. It is only info after `prune.remove`, and for zeros that were an initialisation. Zeros that "
        "last for a single step can be missed unless `sample_every=1`."
    ),
    harm="The model that you believe to be sparse is dense again.",
    before="weight.grad.mul_(mask)\noptimizer.step()",
    after="optimizer.step()\nweight.data.mul_(mask)",
    false_alarms='Soft pruning lets weights return on purpose: pass `ignore="pruned_regrowth"`.',
)

# These are shares of a weight's elements. Fewer new zeros than this can be chance.
_MIN_PRUNED_SHARE = 0.04
# More zeros than this are a reset or a zero initialisation.
_MAX_PRUNED_SHARE = 0.995
# A weight has regrown once only this share of the zeros that pruning made is left.
_SHARE_LEFT_WHEN_REGROWN = 1 / 3
# A mask leaves at least this share of the zeros that there were.
_SHARE_LEFT_IF_HELD = 0.99
# Under an L1 proximal step single zeros come and go, which in a small weight is a large share.
_MIN_STANDARD_ERRORS = 3.0
# In a smaller weight, a few zeros are chance.
_MIN_ELEMENTS = 16
# The zeros are counted on this many steps in a row after a pruning.
_STEPS_AFTER_PRUNING = 3


@dataclass
class ZeroHistory:
    """The share of zeros in one weight, over time."""

    share: float
    # Its share before and after pruning, and the step at which that was seen.
    unpruned_share: float = 0.0
    pruned: float | None = None
    pruned_step: int = 0
    # The user took torch's mask off, and may mean the weights to be free.
    released: bool = False
    # Its zeros were there before the first step, and nothing has been seen to hold them.
    may_be_initialisation: bool = False
    # The weight as it was when a gradient last pushed at most of those zeros.
    pushed: Movement | None = None

    def note_hold(self, weight: Tensor, share: float) -> None:
        """Zeros that outlast an update which should have moved them are held by a mask."""
        if self.pushed and share >= _SHARE_LEFT_IF_HELD * self.share and self.pushed.moved([weight]):
            self.may_be_initialisation = False
        self.pushed = None

    def add(self, share: float, elements: int, step: int) -> bool:
        """Records a new share of zeros, and returns whether the weight has just been pruned."""
        mean = (share + self.share) / 2
        chance = _MIN_STANDARD_ERRORS * math.sqrt(2 * mean * (1 - mean) / elements)
        pruned = share - self.share >= max(_MIN_PRUNED_SHARE, chance) and share < _MAX_PRUNED_SHARE
        if pruned:
            if self.pruned is None:
                self.unpruned_share = self.share
            self.pruned = share
            self.pruned_step = step
            self.may_be_initialisation &= step == 1
        self.share = share
        return pruned

    @property
    def regrown(self) -> bool:
        if self.pruned is None:
            return False
        zeros_made = self.pruned - self.unpruned_share
        zeros_left = self.share - self.unpruned_share
        return zeros_left <= zeros_made * _SHARE_LEFT_WHEN_REGROWN


class PrunedRegrowth(Rule):
    kind = KIND
    reads_parameters = True

    def start(self) -> None:
        self.needs = [self.run.sparsity, self.run.walks]
        self._weights: dict[str, tuple[Shape | None, ZeroHistory]] = {}
        self._once_masked: set[str] = set()
        self._masked_in_forward: set[int] = set()
        self._site: Site | None = None
        self.run.sparsity.on_read.connect(self._zeros_read)

    def graph_walked(self, step: Step, backward: Backward) -> None:
        """Notes the weights that forward multiplies by a mask, since those may hold anything beneath it."""
        if any(history.pruned for _, history in self._weights.values()):
            edges = backward.walk.leaf_edges
            self._masked_in_forward = {id(leaf.variable) for node, leaf in edges if node.name() in zeros.MASKING_NODES}

    def after_backward(self, step: Step, backward: Backward) -> None:
        """Notes the zeros from before the first step that this gradient would move, if nothing held them."""
        for name, (_, history) in self._weights.items():
            weight = backward.parameters.get(name) if history.may_be_initialisation and history.pruned else None
            if weight is not None and self.run.sparsity.step == step.number and zeros.are_pushed(weight):
                history.pushed = Movement([weight])

    def _zeros_read(self, step: Step) -> None:
        sparsity = self.run.sparsity
        self._once_masked.update(map(zeros.unmasked_name, sparsity.masked))
        parameters = self.run.models.parameters()
        before = self._weights
        on_other_threads = {name for view in self.run.models.views for name in view.slots if name not in parameters}
        self._weights = {name: known for name, known in before.items() if name in on_other_threads}
        for name, share in sparsity.shares.items():
            tensor = parameters[name]
            if name in sparsity.masked or tensor.numel() < _MIN_ELEMENTS or not tensor.requires_grad:
                continue
            shape, history = before.get(name, (None, None))
            if history is None or shape != shape_of(tensor):
                history = self._new_history(sparsity.step, name, tensor, share)
            history.note_hold(tensor, share)
            if history.add(share, tensor.numel(), sparsity.step):
                if zeros.look_clamped(tensor):
                    history = ZeroHistory(share)
                else:
                    sparsity.read_next(_STEPS_AFTER_PRUNING)
                    self.listen(_STEPS_AFTER_PRUNING)
            self._weights[name] = shape_of(tensor), history
        self._publish(parameters)

    def _new_history(self, step: int, name: str, tensor: Tensor, share: float) -> ZeroHistory:
        # Zeros that were there from the start, or came with new rows, may be an initialisation.
        was_pruned = _MIN_PRUNED_SHARE <= share < _MAX_PRUNED_SHARE and zeros.look_pruned(tensor)
        share_before = 0.0 if was_pruned else share
        return ZeroHistory(share_before, released=name in self._once_masked, may_be_initialisation=step == 1)

    def _publish(self, parameters: Mapping[str, Tensor]) -> None:
        regrown = [
            (name, history)
            for name, (_, history) in self._weights.items()
            if history.regrown and id(parameters.get(name)) not in self._masked_in_forward and not self.ignores(name)
        ]
        if not regrown:
            self.report({})
            return
        self._site = self._site or self._zeroing_line() or frames.user_site()
        _, first = regrown[0]
        # A deeper round of pruning is a new finding. Soft pruning, again and again to one share, is not.
        self.report({f"{first.pruned:.1f}": _finding(regrown, self._site)})

    def _zeroing_line(self) -> Site | None:
        words = ["weight", "data"]

        def writes_a_weight(line: source.Statement) -> bool:
            is_of_weight = not set(words).isdisjoint(line.target) and "grad" not in (*line.target, *line.uses)
            return line.in_place and is_of_weight and source.outside_init(line)

        def mentions_pruning(line: source.Statement) -> bool:
            return any("mask" in word or "prun" in word for word in (*line.uses, line.function))

        prefer = [mentions_pruning, source.in_running_function()]
        best = source.best_line(self.run.search.files(), writes_a_weight, prefer, mentioning=words)
        return best.site() if best else None


def _finding(weights: Sequence[tuple[str, ZeroHistory]], site: Site | None) -> Finding:
    name, first = weights[0]
    return KIND.finding(
        "info" if all(history.released or history.may_be_initialisation for _, history in weights) else "warning",
        name,
        f"the zeroed weights of {names([name for name, _ in weights])} have come back",
        fix=(
            "apply the mask again after every optimizer step, or use torch.nn.utils.prune; "
            'if they should return, as in soft pruning, pass ignore="pruned_regrowth"'
        ),
        site=site,
        notes=[f"`{name}` was {first.pruned:.0%} zeros at step {first.pruned_step}, and is {first.share:.0%} now"],
    )
