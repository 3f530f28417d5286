"""Works out what has replaced what in a model that was never seen before the change, from the order of each group."""

import itertools
from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.probes import rows
from gradwatch.probes.parents import Parents
from gradwatch.probes.tensors import tensors_in
from gradwatch.tracking.lineage import Former
from gradwatch.tracking.models import Models
from gradwatch.tracking.optimizers import Optimizers


def infer_changes(models: Models, optimizers: Optimizers, strangers: Sequence[Optimizer]) -> None:
    """`strangers` are the optimizers that were built for these models."""
    parameters = {name: each for name, each in models.parameters().items() if each.requires_grad}
    held = {id(tensor) for _, optimizer in optimizers.live() for tensor in tensors_in(optimizer)}
    free = {name: each for name, each in parameters.items() if id(each) not in held}
    places = {id(each): place for place, each in enumerate(models.parameters().values())}
    for tracked, optimizer in optimizers.live():
        if not any(optimizer is each for each in strangers):
            continue
        for group in optimizer.param_groups:
            for old, name in _pairs(group["params"], free, places):
                tracked.dropped[id(old)] = Former((name,), id(old), tuple(old.shape), models.lineage.now)
                del free[name]
        optimizers.refresh(tracked, optimizer)
    # A parameter that is left out on purpose has had gradients, like the others. A new one has not.
    if any(each.grad is not None for each in parameters.values() if id(each) in held):
        models.lineage.newcomers.update(id(each) for each in free.values() if each.grad is None)


def _pairs(group: list[Tensor], free: Mapping[str, Tensor], places: Mapping[int, int]) -> list[tuple[Tensor, str]]:
    """Pairs each run of tensors that the model lacks with the free parameters between the same neighbours, if alike."""
    runs = [list(run) for _, run in itertools.groupby(group, key=lambda each: id(each) in places)]
    pairs: list[tuple[Tensor, str]] = []
    for index, run in enumerate(runs):
        if id(run[0]) in places or not all(type(each) is nn.Parameter for each in run):
            continue
        if Parents().owners(run):  # they are another model's
            continue
        start = places[id(runs[index - 1][-1])] if index else -1
        end = places[id(runs[index + 1][0])] if index + 1 < len(runs) else len(places)
        # Groups often part matrices from vectors, for weight decay.
        kinds = set(map(_kind, run))
        between = [name for name, each in free.items() if start < places[id(each)] < end and _kind(each) in kinds]
        if [_kind(free[name]) for name in between] == list(map(_kind, run)):
            pairs += zip(run, between, strict=True)
            continue
        # Some of the free ones were left out on purpose, or are in a new layer. Surviving values can still tell.
        for old in run:
            heirs = [name for name in between if isinstance(rows.match(old, free[name]), dict)]
            if len(heirs) == 1:
                pairs.append((old, heirs[0]))
                between.remove(heirs[0])
    return pairs


def _kind(tensor: Tensor) -> tuple[int, str]:
    return tensor.dim(), str(tensor.dtype)
