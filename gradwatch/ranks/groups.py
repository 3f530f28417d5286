"""Reads torch's process groups. Nothing here starts a collective, or keeps a group alive."""

import os
import weakref
from typing import Any

import torch

from gradwatch.read.private import find
from gradwatch.support.interrupts import tolerating

# The id of the default group that a fork has copied into this process, which is no rank for that.
_inherited_group = 0
_numbered_groups = 0
_last_numbered: weakref.ref[Any] | None = None


def default_group() -> Any:
    """Returns the default process group if it has several ranks, and else None."""
    distributed = torch.distributed
    group = distributed.group.WORLD if distributed.is_available() else None
    is_ours = isinstance(group, torch._C._distributed_c10d.ProcessGroup) if group is not None else False
    return group if is_ours and id(group) != _inherited_group and group.size() > 1 else None  # type: ignore[union-attr]


def number_of_default_group() -> int:
    """Counts the default groups in which it has been called. One store may serve several in turn."""
    global _numbered_groups, _last_numbered
    group = default_group()
    if group is not None and (_last_numbered is None or _last_numbered() is not group):
        _numbered_groups += 1
        _last_numbered = weakref.ref(group)
    return _numbered_groups


def collectives_of(group: Any) -> int | None:
    """Returns how many collectives this rank has started in a group, or None if its backend does not count them."""
    with tolerating(RuntimeError, AttributeError):
        return int(group._get_sequence_number_for_group())
    return None


def all_collectives() -> int | None:
    """Returns the sum of `collectives_of` over all groups."""
    counts = list(map(collectives_of, _all_groups()))
    return None if None in counts else sum(filter(None, counts))


def members_of(group: Any) -> list[int]:
    """Returns a group's ranks by their numbers in the whole job; none if the group has been destroyed."""
    with tolerating(KeyError, ValueError, RuntimeError):
        return sorted(torch.distributed.get_process_group_ranks(group))
    return []


def timeout_of(group: Any) -> float | None:
    """Returns the seconds after which a collective of the group fails."""
    with tolerating(RuntimeError, AttributeError, IndexError):
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    return None


def longest_timeout() -> float | None:
    return max(filter(None, map(timeout_of, _all_groups())), default=None)


def _all_groups() -> list[Any]:
    return list(find("distributed.distributed_c10d._world").pg_map)


def _note_inherited_group() -> None:
    global _inherited_group
    if group := default_group():
        _inherited_group = id(group)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited_group)
