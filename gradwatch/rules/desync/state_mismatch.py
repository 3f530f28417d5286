"""Optimizer state does not fit its parameter."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradwatch.probes import shapes
from gradwatch.probes.shapes import Misfit
from gradwatch.records import Finding, Kind
from gradwatch.rules.base import Backward, Step, Update
from gradwatch.rules.desync.misfits import MisfitRule, names_of
from gradwatch.tracking.edits import Provenance
from gradwatch.tracking.optimizers import TrackedOptimizer
from gradwatch.wording import names

KIND = Kind(
    "state_mismatch",
    family="desync",
    summary="Optimizer state does not fit its parameter",
    meaning=(
        "A parameter was resized, or a checkpoint of another size was loaded, and the optimizer's momentum or moments "
        "have the old shape."
    ),
    harm='The step fails with "The size of tensor a must match the size of tensor b"; a fused one may corrupt memory.',
    before="layer.weight.data = layer.weight.data[keep]",
    after='layer.weight.data = layer.weight.data[keep]\nwatch.resync(kept={"layer.weight": {0: keep}})',
    false_alarms=(
        "None known. Factored state, such as Adafactor's, is understood; for optimizers from outside torch.optim, "
        "only state that has one of the parameter's former shapes is reported."
    ),
)


class StateMismatch(MisfitRule):
    kind = KIND

    def before_backward(self, step: Step, backward: Backward) -> None:
        # Once this error is out of the way the next one waits, so the user should hear of them together.
        for tracked, optimizer in self.run.optimizers.live() if step.expects_error else ():
            if tracked.last_step is not None and tracked.last_step >= step.number - 2:
                self._compare(tracked, optimizer, self.run.models.held_by(optimizer))

    def before_update(self, step: Step, update: Update) -> None:
        # An optimizer that has been replaced by this one will not trip over its state again.
        for scope, finding in list(self.wrong.items()):
            if finding.subject in update.parameters and scope != str(update.tracked.number):
                self.judge(scope, None)
        self._compare(update.tracked, update.optimizer, update.parameters)
        step.expects_error |= bool(self.wrong)

    def _compare(self, tracked: TrackedOptimizer, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        trainable = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        misfits = list(shapes.state_misfits(optimizer, trainable, self.run.models.former_shapes))
        self.judge(str(tracked.number), _finding(misfits, tracked.title, self.provenance(misfits)) if misfits else None)


def _finding(misfits: Sequence[Misfit], optimizer: str, provenance: Provenance) -> Finding:
    first, others = misfits[0], names_of(misfits)[1:]
    message = (
        f"`{first.name}` has shape {first.shape} but its {first.part} in {optimizer} has shape {first.other_shape}"
    )
    message += f"; likewise {names(others)}" if others else ""
    fix = (
        "call watch.resync() after resizing, with kept={name: {dim: indices}} to keep the state of what survives; "
        "or build a new optimizer"
    )
    return KIND.finding("critical", first.name, message, fix=fix, site=provenance.site, notes=provenance.notes())
