"""Sees who registers a hook again: the user's code, or a library by itself."""

import threading
from collections.abc import Iterable, Set
from dataclasses import dataclass

from gradwatch.patches import temporary
from gradwatch.patches.patch import Patch
from gradwatch.read import frames
from gradwatch.read.frames import Position, Stack, stack_of
from gradwatch.records import Site

_MAX_STACKS_KEPT = 1024


@dataclass(frozen=True)
class Caller:
    # The innermost line of the user's code or, if there is none, of a library's.
    site: Site | None
    # The library's function that registers the hook, and that of another library which calls it.
    registrar: str | None = None
    repeater: str | None = None
    # A library repeats the call inside its own training loop or forward, where the user cannot leave it out.
    is_library_fault: bool = False


class Registrations:
    """Notes the stack of each hook that is added to some of torch's dicts of hooks."""

    def __init__(self) -> None:
        self._patch: Patch | None = None
        self._store_ids: Set[int] = frozenset()
        self._stacks: dict[int, Stack] = {}
        self._training: Stack = ()

    def follow(self, store_ids: Set[int]) -> None:
        """States the ids of all dicts to follow, from inside the training loop. With none, the patch on torch goes."""
        self._store_ids = store_ids
        if store_ids:
            self._training = stack_of(threading.get_ident())
        if store_ids and self._patch is None:
            self._patch = temporary.on_new_hooks(self._note)
        elif self._patch and not store_ids:
            self._patch.undo()
            self._patch = None
            self._stacks.clear()

    def caller_of(self, handle_ids: Iterable[int]) -> Caller | None:
        """Returns who registered the oldest of these hooks that was seen. The newest may be about to be removed."""
        stack = next(filter(None, map(self._stacks.get, sorted(handle_ids))), None)
        return _caller(stack, self._training) if stack else None

    def _note(self, store_id: int, handle_id: int) -> None:
        if store_id in self._store_ids:
            self._stacks[handle_id] = stack_of(threading.get_ident())
            if len(self._stacks) > _MAX_STACKS_KEPT:
                self._stacks.pop(min(self._stacks), None)


def _caller(stack: Stack, training: Stack) -> Caller:
    origins = [frames.origin(code.co_filename) for code, _ in stack]
    depth = max((index + 1 for index, origin in enumerate(origins) if origin == "user"), default=0)
    user_line = stack[depth - 1] if depth else None
    in_libraries = [position for position in stack[depth:] if frames.package_of(position[0].co_filename)]
    if not in_libraries:
        return Caller(frames.site_at(user_line))
    registrar = in_libraries[-1]
    others = [position for position in in_libraries if _package(position) != _package(registrar)]
    is_in_trainer = user_line is None or user_line in training
    is_in_forward = any(code.co_name == "_call_impl" for code, _ in stack[depth:])
    # A method of the user's that passes the call on to `super()` changes nothing about who repeats it.
    is_passed_on = user_line is not None and user_line[0].co_name == in_libraries[0][0].co_name
    return Caller(
        frames.site_at(user_line or registrar),
        registrar=_function(registrar),
        repeater=_function(others[-1]) if others else None,
        is_library_fault=is_in_trainer or is_in_forward or is_passed_on,
    )


def _package(position: Position) -> str | None:
    return frames.package_of(position[0].co_filename)


def _function(position: Position) -> str:
    return f"{position[0].co_name}() of {_package(position)}"
