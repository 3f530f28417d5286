"""Leads from a hook on one of autograd's device threads back to the call of backward() that it runs for."""

import os

from gradwatch.probes.dynamo import opaque
from gradwatch.probes.private import find
from gradwatch.probes.watchers import Stepped

# Its one entry, under None, is that of a backward that found it empty. Any other has to use `label`.
unlabelled: dict[None, Stepped] = {}

_KEY = "gradwatch.backward"
# torch hands a thread's stash on to the threads that work for it.
_stash = find("_C._stash_obj_in_tls", lambda key, value: None)
_is_stashed = find("_C._is_key_in_tls", lambda key: False)
_stashed = find("_C._get_obj_in_tls")
_unstash = find("_C._remove_obj_from_tls", lambda key: _stash(key, None))


@opaque
def label(stepped: Stepped) -> None:
    _stash(_KEY, stepped)


@opaque
def remove_label() -> None:
    _unstash(_KEY)


@opaque
def current() -> Stepped | None:
    """Call it inside a backward. None if that one was not seen to start."""
    labelled: Stepped | None = _stashed(_KEY) if _is_stashed(_KEY) else None
    return unlabelled.get(None) if labelled is None else labelled


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=unlabelled.clear)
