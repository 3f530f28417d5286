"""What a rule is: a listener that says what is wrong. It reads `run`, and writes only its own state."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from gradwatch.events.details import Applied, Backward, Failure, Update
from gradwatch.events.listener import Listener
from gradwatch.events.step import Step
from gradwatch.events.subscriptions import Signal
from gradwatch.memory.growth import Pile
from gradwatch.pictures import Graph
from gradwatch.read.tensors import Node
from gradwatch.records import Finding, Kind
from gradwatch.run import Run

__all__ = ["Applied", "Backward", "Failure", "Reports", "Rule", "Run", "Step", "Streak", "Update"]


class Reports(Protocol):
    """Where a rule's findings go."""

    def report(self, scope: str, wrong: Mapping[str, Finding]) -> None: ...

    def withdraw(self, scope: str, why: str) -> None: ...


class Rule(Listener):
    """A rule overrides some events of `Listener`, and some of the news below.

    It hears every sampled step. To hear others too, it calls `listen`, or counts with a `Streak`.
    """

    kind: ClassVar[Kind]
    # It hears of the walks that other listeners have asked for, too.
    hears_every_walk: ClassVar[bool] = False

    def __init__(self, run: Run, reports: Reports) -> None:
        super().__init__(run.subscriptions)
        self.name = self.kind.name
        self.run = run
        self._reports = reports
        # The last step that it has asked for to follow a suspicion up. Until then, its check is not shown to hold.
        self.undecided_until = 0
        self.start()
        self._connect(run.walks.on_any_walk if self.hears_every_walk else run.walks.on_walk, self.graph_walked)
        self._connect(run.audit.on_gradients_ready, self.gradients_ready)
        self._connect(run.batches.on_validation_batch, self.validation_batch)
        self._connect(run.batches.on_waiting_batch, self.batch_waits)
        self._connect(run.nan_checks.on_nonfinite, self.became_nonfinite)
        self._connect(run.on_gradients_unapplied, self.gradients_unapplied)
        self._connect(run.on_holders_measured, self.holders_measured)
        self._connect(run.on_memory_changed, self.memory_changed)

    def start(self) -> None:
        """Sets up the rule's own state, and names in `self.needs` the evidence for the steps that it asks for."""

    def graph_walked(self, step: Step, backward: Backward) -> None:
        """Comes before each of a step's first backwards. Between samples it needs `run.walks`."""

    def gradients_ready(self, step: Step, update: Update) -> None:
        """Follows `before_update`: at once or, with a closure, after the step. Between samples it needs `run.audit`."""

    # These always come.

    def validation_batch(self, step: Step, outputs: Sequence[Node]) -> None:
        """Comes for each batch in eval mode that builds a graph."""

    def batch_waits(self, step: Step, outputs: Sequence[Node]) -> None:
        """Comes when the batches in training mode that wait for a backward have grown by a quarter."""

    def became_nonfinite(self, step: Step, applied: Applied) -> None:
        """Comes on the CPU, when an update has left NaN or infinity in the weight that every step checks."""

    def gradients_unapplied(self, step: Step, roots: Sequence[Node]) -> None:
        """Comes after every 32nd backward in a row whose gradients nothing has applied."""

    def holders_measured(self, step: Step, piles: Mapping[str, Pile]) -> None:
        """Comes after each search for what holds the memory that the process has gained."""

    def memory_changed(self, step: Step) -> None:
        """Comes when a memory trend has been worked out anew, or an allocator has retried."""

    def report(self, wrong: Mapping[str, Finding], scope: str = "") -> None:
        """States all that is wrong in a scope now, by cause. Causes that are left out resolve."""
        self._reports.report(f"{self.name} {scope}", wrong)

    def withdraw(self, why: str, scope: str = "") -> None:
        """Takes back a scope's open findings, which no longer count. Call it before a `report` would resolve them."""
        self._reports.withdraw(f"{self.name} {scope}", why)

    def listen(self, steps: int = 1, after: int = 0) -> None:
        super().listen(steps, after)
        if not after:
            self.undecided_until = max(self.undecided_until, self.run.clock.step + steps)

    def draw(self, step: Step, holder: str, roots: Sequence[Node]) -> Graph:
        """Returns the picture, for a finding, of the graph that a variable holds."""
        return self.run.folder.fold(holder, roots, step.nodes.starts)

    def ignores(self, subject: str) -> bool:
        return self.run.settings.ignores(self.name, subject)

    def listen_for_graphs(self, at_most: float, at_least: float) -> None:
        """Asks for the close of each step with so few or so many retained graphs, until this is called again."""
        self.run.subscriptions.listen_for_graphs(self, at_most, at_least)

    def _connect(self, signal: Signal[...], method: Any) -> None:
        if method.__func__ is not getattr(Rule, method.__name__):
            signal.connect(method)


class Streak:
    """Counts the steps that bear a suspicion out. Until `needed` have, each makes its listener hear the next step."""

    def __init__(self, listener: Listener, needed: int) -> None:
        self.count = 0
        self.last_step = 0
        self._listener = listener
        self._needed = needed

    @property
    def confirmed(self) -> bool:
        return self.count >= self._needed

    def add(self, step: int) -> None:
        """A step counts once, however many backwards or optimizers it has."""
        if step != self.last_step or not self.count:
            self.count += 1
            self.last_step = step
        if not self.confirmed:
            self._listener.listen()

    def reset(self) -> None:
        self.count = 0

    def keep_listening(self, step: int, patience: int) -> None:
        """Waits through steps that say nothing, such as those of a GAN's other optimizer."""
        if self.count and not self.confirmed and step - self.last_step < patience:
            self._listener.listen()
