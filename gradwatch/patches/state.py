"""What the patches share: whom they tell of which module, and what each thread is in the middle of."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence, Set
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.read.frames import Position

# The optimizers that stepped inside one backward, each with the line that stepped it.
Stepped = list[tuple[Optimizer, Position | None]]
# Whether a backward keeps its graph, the inputs of `autograd.grad` or None, and whether other watchers hear of it too.
BackwardOptions = tuple[bool, Sequence[Any] | None, bool]


class RunningBackward(Protocol):
    def end_backward(self) -> None: ...


class Journal(Protocol):
    """Takes a thread's events in the watcher's place, for as long as they are the ones that it expects.

    An event returns whether it was taken. A watcher calls `give_back` before it handles any event itself.
    """

    module: weakref.ref[nn.Module]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the call of `module`."""

    def begin_backward(self, roots: Any, keeps_graph: object) -> bool: ...

    def end_backward(self, roots: Any) -> Stepped:
        """Returns the optimizers that hooks have stepped inside the backward."""

    def stepped_in_backward(self) -> Stepped | None:
        """Returns the list for those optimizers while the backward runs. A device's thread may call it."""

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> bool: ...

    def after_update(self, optimizer: Optimizer) -> bool: ...

    def give_back(self) -> None: ...


class Watcher(Protocol):
    """A patch calls `handle(event, subject, detail)` on the thread that caused the event.

    `handle` catches the watcher's own errors, and calls the event with that thread's step before the two arguments.
    What happens on autograd's device threads, or on those of DataParallel, is told once the caller has control again.
    """

    @property
    def handle(self) -> Callable[..., Any]: ...

    def expects_backward(self) -> bool:
        """Returns whether this thread has run a watched forward since its last backward."""

    def is_training_elsewhere(self) -> bool:
        """Returns whether another thread is between a forward or backward of this watcher and its update."""

    def parameter_ids(self) -> Set[int]: ...

    def follows(self, parameter: Tensor) -> bool: ...

    def before_forward(self, step: Any, module: nn.Module, _: None, /) -> None: ...

    def after_forward(self, step: Any, module: nn.Module, output: Any, /) -> None: ...

    def after_replicas(self, step: Any, outputs: Sequence[Any], nodes_built: int, /) -> None: ...

    def forward_failed(self, step: Any, error: Exception, original: Exception, /) -> None: ...

    def before_backward(self, step: Any, roots: Any, options: BackwardOptions, /) -> RunningBackward | None:
        """Returns None for another model's backward."""

    def after_backward(self, step: Any, roots: Any, inputs: Any, /) -> None: ...

    def backward_failed(self, step: Any, roots: Any, error: Exception, /) -> None: ...

    def backward_made_graph(self, step: Any, gradients: Sequence[Any], _: None, /) -> None: ...

    def backward_updated(self, step: Any, stepped: Stepped, _: None, /) -> None: ...

    def before_update(self, step: Any, optimizer: Optimizer, has_closure: bool, /) -> None: ...

    def after_update(self, step: Any, optimizer: Optimizer, _: None, /) -> None: ...

    @property
    def edits(self) -> EditEvents: ...

    @property
    def replays(self) -> ReplayEvents: ...


class EditEvents(Protocol):
    """The events for changes to a model or an optimizer. They go through the watcher's `handle` too."""

    def data_assigned(self, step: Any, parameter: Tensor, old: Tensor, /) -> bool:
        """Returns whether any row has moved."""

    def moved(self, step: Any, parameter: Tensor, _: None, /) -> None: ...

    def registered(self, step: Any, module: nn.Module, member: tuple[str, object], /) -> None: ...

    def buffer_added(self, step: Any, module: nn.Module, _: None, /) -> None: ...

    def before_save(self, step: Any, optimizer: Optimizer, _: None, /) -> None: ...

    def state_loaded(self, step: Any, optimizer: Optimizer, _: None, /) -> None: ...


class ReplayEvents(Protocol):
    """The events of CUDA graphs. They go through the watcher's `handle` too."""

    def capture_began(self, step: Any, _: None, __: None, /) -> None: ...

    def capture_ended(self, step: Any, graph: object, _: None, /) -> bool:
        """Returns whether the graph holds a backward of this watcher's models."""

    def replayed(self, step: Any, graph: object, _: None, /) -> None: ...


class Finder(Protocol):
    """Looks for models that nobody watches yet. It is called on the thread that trains them."""

    def before_forward(self, module: nn.Module) -> None:
        """Hears of an outermost module that no watcher covers."""

    def before_backward(self, roots: Sequence[Any]) -> None:
        """Hears of a backward that follows no watched forward."""

    def before_update(self, optimizer: Optimizer) -> None: ...

    def registered(self, parent: nn.Module, child: object) -> None: ...


class _Thread(threading.local):
    journal: Journal | None = None
    # The last wrapper from `torch.compile` that was called.
    compiled_wrapper: weakref.ref[nn.Module] | None = None
    in_forward = False
    in_unwatched_call = False
    # The watchers have been told of the error that is on its way out of this forward.
    failure_told = False
    # The id of the frame that runs the outermost optimizer step. It goes stale when that step raises.
    step_frame = 0
    # When a layer with parameters that no watch covers last ran, such as a teacher's, by `perf_counter`.
    other_model_ran = 0.0


thread = _Thread()
# The watcher of each module, by the module's id.
members: dict[int, tuple[Watcher, weakref.ref[nn.Module]]] = {}
# What to call when a watched module is next called, by the module's id.
awaited_calls: dict[int, Callable[[nn.Module], None]] = {}
