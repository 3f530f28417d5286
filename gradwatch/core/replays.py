"""Notices training that is replayed from a CUDA graph. No hook sees it, so no check can be made of it."""

from gradwatch.core.gate import Gate
from gradwatch.events.details import Backward
from gradwatch.events.listener import EVERY_STEP, Listener
from gradwatch.events.step import Step
from gradwatch.events.subscriptions import Signal
from gradwatch.run import Run
from gradwatch.support.weak_map import WeakMap

# A graph from before the watch may hold anything. It is taken for training after this many replays with no backward
# between them, which a frozen teacher or an encoder of a few batches does not have.
_REPLAYS_WITHOUT_BACKWARD = 8

_REPLAYED = "training was replayed from a CUDA graph, which runs no hooks, so those steps were not seen"
_MAY_BE_REPLAYED = "a CUDA graph from before the watch was replayed, and any training in it was not seen"


class Replays(Listener):
    name = "replays"
    hears_samples = False

    def __init__(self, run: Run, gate: Gate) -> None:
        super().__init__(run.subscriptions)
        self.on_change = Signal[[]](run.subscriptions)
        # A sentence on the training that has not been seen, if there is or may be any.
        self.unseen: tuple[str, ...] = ()
        self._gate = gate
        self._holds_training = WeakMap[object, bool]()
        self._models = run.models
        # Whether the capture under way has had a backward for the parameters. A watch may begin in such a one.
        self._has_trained = True
        self._unknown_replays = 0

    def capture_began(self, step: Step, _: None, __: None) -> None:
        self._has_trained = False
        self._gate.run(step, self._listen_to_capture)

    def before_backward(self, step: Step, backward: Backward) -> None:
        """An attack or a saliency map takes the gradient of the input alone, which is no training."""
        inputs = backward.inputs
        self._has_trained |= inputs is None or not self._models.parameter_ids.isdisjoint(map(id, inputs))

    def capture_ended(self, step: Step, graph: object, _: None) -> bool:
        self._holds_training[graph] = self._has_trained
        self._gate.run(step, lambda _: self.stop_listening())
        # The captured step may be the last that opens, and has found that values could not be read.
        self._gate.run(step, self.on_change.tell_everyone)
        return self._has_trained

    def replayed(self, step: Step, graph: object, _: None) -> None:
        if self.unseen == (_REPLAYED,):
            return
        holds_training = self._holds_training.get(graph)
        if holds_training:
            self._gate.run(step, self._note, _REPLAYED)
        elif holds_training is None:
            self._gate.run(step, self._count_unknown)

    def step_closed(self, step: Step) -> None:
        # An optimizer may step on the gradients that a replay has left.
        if not step.backwards:
            return
        self._unknown_replays = 0
        if self.unseen == (_MAY_BE_REPLAYED,):
            self._note(step)

    def _listen_to_capture(self, step: Step) -> None:
        self.join(step)
        self.listen(EVERY_STEP)

    def _count_unknown(self, step: Step) -> None:
        self._unknown_replays += 1
        self.listen()
        if self._unknown_replays == _REPLAYS_WITHOUT_BACKWARD:
            self._note(step, _MAY_BE_REPLAYED)

    def _note(self, step: Step, *unseen: str) -> None:
        self.unseen = unseen
        self._gate.note_news()
        self.on_change.tell_everyone(step)
