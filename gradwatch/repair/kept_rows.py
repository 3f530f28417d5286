"""Which rows and columns of a parameter survived pruning or growth: as the user says, or as their values show."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradwatch.records import Shape

# For each dimension that changed: the survivors' old positions, and their new ones.
Survivors = dict[int, tuple[Tensor, Tensor]]

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def read_kept(kept: Any, parameters: Mapping[str, Tensor]) -> dict[str, Survivors]:
    if kept is None:
        return {}
    if not isinstance(kept, Mapping) or not all(isinstance(dims, Mapping) for dims in kept.values()):
        raise TypeError('kept must be {name: {dim: indices}}, such as {"fc.weight": {0: [0, 2, 5]}}')
    read: dict[str, Survivors] = {}
    for name, dims in kept.items():
        if name not in parameters:
            close = difflib.get_close_matches(str(name), parameters, n=1)
            raise ValueError(
                f"kept names {name!r}, which is no parameter" + (f"; did you mean {close[0]!r}?" if close else "")
            )
        rank = parameters[name].dim()
        read[name] = {}
        for dim, indices in dims.items():
            if type(dim) is not int or not -rank <= dim < rank:
                raise ValueError(f"kept[{name!r}] names dimension {dim!r}, but the parameter has {rank}")
            old = _positions(name, indices)
            if len(old) > (size := parameters[name].shape[dim]):
                raise ValueError(f"kept[{name!r}][{dim}] has {len(old)} indices, but that dimension is now {size}")
            read[name][dim % rank] = old, torch.arange(len(old), device="cpu")
    return read


def _positions(name: str, indices: Any) -> Tensor:
    try:
        positions = torch.as_tensor(indices, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        positions = None
    if positions is None or positions.dim() != 1 or (positions.is_floating_point() and positions.numel()):
        raise TypeError(f"kept[{name!r}] needs a list of whole numbers, or a boolean mask, for each dimension")
    return positions.nonzero().flatten() if positions.dtype == torch.bool else positions.long()


def only_reorders(rows: Survivors, shape: Shape) -> bool:
    return all(torch.equal(old.sort().values, torch.arange(shape[dim], device="cpu")) for dim, (old, _) in rows.items())


def check_fit(name: str, rows: Survivors, old_shape: Shape, new_shape: Shape) -> None:
    if len(old_shape) != len(new_shape):
        raise ValueError(f"kept cannot describe {name!r}, which went from {old_shape} to {new_shape}")
    for dim, (old_size, new_size) in enumerate(zip(old_shape, new_shape, strict=True)):
        if dim not in rows:
            if old_size != new_size:
                raise ValueError(f"kept[{name!r}] lacks dimension {dim}, which went from {old_size} to {new_size}")
            continue
        old = rows[dim][0]
        if len(old) < new_size < old_size:
            raise ValueError(f"kept[{name!r}][{dim}] has {len(old)} indices, but {new_size} of {old_size} remain")
        if len(old) and not 0 <= int(old.min()) <= int(old.max()) < old_size:
            raise ValueError(f"kept[{name!r}][{dim}] has indices outside the old size, {old_size}")


def gather(values: Tensor, rows: Survivors, shape: Shape, start: float) -> Tensor:
    """The survivors' values in their new places, and `start` in the others."""
    for dim, (old, new) in rows.items():
        moved = values.new_full((*values.shape[:dim], shape[dim], *values.shape[dim + 1 :]), start)
        moved[(slice(None),) * dim + (new.to(values.device),)] = values.index_select(dim, old.to(values.device))
        values = moved
    return values


def are_equal(old: Tensor, new: Tensor) -> bool:
    return old.shape == new.shape and old.dtype == new.dtype and torch.equal(old.detach().cpu(), new.detach().cpu())


def match(old: Tensor, new: Tensor) -> Survivors | None:
    """None unless the values leave no doubt: along each changed dimension, all of the shorter side is found."""
    if (
        old.dim() != new.dim()
        or old.dtype != new.dtype
        or old.element_size() not in _BITS
        or old.is_meta
        or new.is_meta
    ):
        return None
    before, after = (tensor.detach().cpu().contiguous().view(_BITS[old.element_size()]) for tensor in (old, new))
    dims = [dim for dim in range(old.dim()) if old.shape[dim] != new.shape[dim]]
    if not dims or not before.numel() or not after.numel():
        return {} if torch.equal(before, after) else None
    old_keys, new_keys = _keys(before, dims), _keys(after, dims)
    # Only a key that occurs once in the old tensor says where something came from.
    keys, order = old_keys.flatten().sort()
    repeated = keys[1:] == keys[:-1]
    edge = repeated.new_zeros(1)
    single = ~(torch.cat([repeated, edge]) | torch.cat([edge, repeated]))
    keys, order = keys[single], order[single]
    if not len(keys):
        return None
    slots = torch.searchsorted(keys, new_keys.flatten()).clamp(max=len(keys) - 1)
    found = (keys[slots] == new_keys.flatten()).nonzero().flatten()
    sources = torch.unravel_index(order[slots[found]], old_keys.shape)
    targets = torch.unravel_index(found, new_keys.shape)
    rows = {}
    for dim, source, target in zip(dims, sources, targets, strict=True):
        pairs = _vote(source, target, old.shape[dim], new.shape[dim])
        if pairs is None:
            return None
        rows[dim] = pairs
        before, after = before.index_select(dim, pairs[0]), after.index_select(dim, pairs[1])
    return rows if torch.equal(before, after) else None


def _keys(bits: Tensor, dims: list[int]) -> Tensor:
    """One number for each position along `dims`, hashed from all the values there."""
    lead = bits.movedim(dims, list(range(len(dims))))
    flat = lead.reshape(*lead.shape[: len(dims)], -1).long()
    # A generator of its own, so that the user's random numbers stay as they were.
    generator = torch.Generator("cpu").manual_seed(0)
    weights = torch.randint(2**62, flat.shape[-1:], generator=generator, device="cpu") * 2 + 1
    return (flat * weights).sum(-1)


def _vote(source: Tensor, target: Tensor, old_size: int, new_size: int) -> tuple[Tensor, Tensor] | None:
    """Pairs old and new positions by how many keys agree, since a fresh value can equal an old one by chance."""
    codes, votes = (target * old_size + source).unique(return_counts=True)
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for code in codes[votes.argsort(descending=True, stable=True)][: 8 * max(old_size, new_size)].tolist():
        new, old = divmod(code, old_size)
        if new not in pairs and old not in taken:
            pairs[new] = old
            taken.add(old)
    if len(pairs) < min(old_size, new_size):
        return None
    return codes.new_tensor(list(pairs.values())), codes.new_tensor(list(pairs))
