"""Finds, from another thread, the line that the training thread stands on and the collective that it waits in."""

import os
import time
from typing import NamedTuple

from gradwatch.ranks import groups
from gradwatch.ranks.flight_recorder import FlightRecorder
from gradwatch.ranks.notes import Collective, Place
from gradwatch.read import frames
from gradwatch.read.frames import Position, Stack

# A rank waits only once it has started no collective for this long. Shorter waits are part of any step.
_SECONDS_TO_BE_WAITING = 1.0
# A rank that is busy elsewhere is on another line at each look, and would write a new note for each.
_SECONDS_BETWEEN_LINES = 5.0
_UNNAMED = "a collective"
_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_DDP = os.path.join("torch", "nn", "parallel", "distributed.py")
_OURS = os.sep + "gradwatch" + os.sep


class Wait(NamedTuple):
    seconds: float
    timeout: float | None


class Whereabouts:
    def __init__(self) -> None:
        # How long this rank has been in the collective of its last place.
        self.wait: Wait | None = None
        self._recorder = FlightRecorder()
        self._collectives: int | None = None
        self._last_collective = time.monotonic()
        self._place: Place | None = None
        self._placed_at = 0.0

    def note_collectives(self) -> None:
        """Call it regularly in a job of several ranks."""
        collectives = groups.all_collectives()
        if collectives != self._collectives:
            self._collectives = collectives
            self._last_collective = time.monotonic()

    def forget(self) -> None:
        self._place = None
        self.wait = None

    def place(self, thread_id: int, steps: int, idle_seconds: float) -> Place:
        stack = frames.stack_of(thread_id)
        in_backward = any(code.co_name == "_engine_run_backward" for code, _ in stack)
        collective = self._collective(stack, in_backward, idle_seconds)
        known = self._place
        is_recent = time.monotonic() - self._placed_at < _SECONDS_BETWEEN_LINES
        if known and is_recent and (known.steps, known.collective) == (steps, collective):
            return known
        site, inside = _line_of(stack)
        self._place = Place(steps, frames.site_at(site), _title(inside), collective, in_backward)
        self._placed_at = time.monotonic()
        return self._place

    def _collective(self, stack: Stack, in_backward: bool, idle_seconds: float) -> Collective | None:
        self.wait = None
        quiet_seconds = time.monotonic() - self._last_collective
        if quiet_seconds < _SECONDS_TO_BE_WAITING or groups.default_group() is None:
            return None
        if pending := self._recorder.oldest_pending():
            self.wait = Wait(time.time() - pending.began, pending.timeout)
            return pending.collective
        # gloo records no send or receive, and older releases of torch record nothing.
        name = next((code.co_name for code, _ in stack if code.co_filename.endswith(_C10D)), None)
        if not (name or self._recorder.is_on) and quiet_seconds <= idle_seconds + _SECONDS_TO_BE_WAITING:
            is_in_wrapper = bool(stack) and stack[-1][0].co_filename.endswith(_DDP)
            name = _UNNAMED if in_backward or is_in_wrapper else None
        if name is None:
            return None
        self.wait = Wait(min(quiet_seconds, idle_seconds), _timeout_of_call(name))
        return Collective(name)


def _timeout_of_call(name: str) -> float | None:
    """The stack does not show a call's group, so this is the longest that the call may have."""
    if name == _UNNAMED:
        return groups.timeout_of(groups.default_group())
    # It takes a timeout of its own, and names the missing ranks itself.
    return None if name == "monitored_barrier" else groups.longest_timeout()


def _line_of(stack: Stack) -> tuple[Position | None, Position | None]:
    """Returns the user's innermost line, or else a library's, and the call beneath it that says most."""
    origins = [frames.origin(code.co_filename) for code, _ in stack]
    users = [index for index, origin in enumerate(origins) if origin == "user"]
    libraries = [index for index, origin in enumerate(origins) if origin == "library"]
    if not (users or libraries):
        return None, None
    index = (users or libraries)[-1]
    if libraries and libraries[-1] > index:
        return stack[index], stack[libraries[-1]]
    beneath = (position for position in stack[index + 1 :] if _OURS not in position[0].co_filename)
    return stack[index], next((position for position in beneath if "wrap" not in position[0].co_name), None)


def _title(position: Position | None) -> str | None:
    if position is None:
        return None
    code, line = position
    return f"{code.co_name} ({os.path.basename(code.co_filename)}:{line})"
