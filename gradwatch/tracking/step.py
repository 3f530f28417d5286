"""The step under way on one thread. Threads that train side by side each have their own."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gradwatch.probes.frames import Position
from gradwatch.probes.marks import Mark

if TYPE_CHECKING:
    from gradwatch.probes.models import ModelView
    from gradwatch.tracking.optimizers import Member

# Of all watches. Not a WeakSet, which cannot be read while another thread adds to it.
_training_threads: set[weakref.ref[threading.Thread]] = set()


@dataclass
class Walked:
    """What the walks of one step have seen."""

    nodes: int | None = None
    # Without AccumulateGrad, as autograd's counter counts them.
    operations: int = 0
    saved_tensors: int | None = None
    saved_bytes: Counter[str] = field(default_factory=Counter)
    leaf_ids: set[int] = field(default_factory=set)
    earlier_steps: set[int] = field(default_factory=set)
    walks: int = 0
    complete: bool = True


class Lane:
    def __init__(self, sequence: int | None) -> None:
        self.thread = threading.current_thread()
        # From a step's first event until the optimizer call that closes it returns.
        self.open = False
        self.sampled = False
        self.sampling_seconds = 0.0
        self.started: float | None = None
        # Autograd's node counter when the last step closed.
        self.sequence = sequence
        self.backwards = 0
        self.backward_position: Position | None = None
        self.earlier_backward_position: Position | None = None
        # The optimizers that have stepped since the last forward or backward.
        self.stepped: list[Member] = []
        # Whether further optimizer calls belong to the step that has just closed.
        self.trailing = False
        # An optimizer whose audit waits for its closure to have run.
        self.audit_after: Member | None = None
        # The models that have run since the last backward.
        self.views: set[ModelView] = set()
        self.mark: Mark | None = None
        self.walked: Walked | None = None

        # The forwards with a graph since the last backward or step. A batch ends when its first module runs again.
        self.forwards = 0
        self.batches = 0
        self.first_module = 0
        self.batch_mark: Mark | None = None
        self.training_modules: set[int] = set()


def note_training(thread: threading.Thread) -> None:
    _training_threads.add(weakref.ref(thread, _training_threads.discard))


def alone() -> bool:
    here, threads = threading.current_thread(), (reference() for reference in _training_threads.copy())
    return not any(thread is not None and thread is not here and thread.is_alive() for thread in threads)
