"""A gradient does not fit its parameter."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from gradwatch.model.edits import Provenance
from gradwatch.read import shapes
from gradwatch.read.shapes import Misfit
from gradwatch.records import Finding, Kind
from gradwatch.rules.base import Backward, Failure, Step, Update
from gradwatch.rules.desync.misfits import MisfitRule, names_of
from gradwatch.support.wording import names

KIND = Kind(
    "grad_mismatch",
    family="desync",
    summary="A gradient does not fit its parameter",
    meaning="A parameter was resized through `.data`, and its `.grad` still has the old shape.",
    harm=(
        'Backward or the step fails with "The size of tensor a must match the size of tensor b". If the two shapes '
        "broadcast, backward raises nothing and the gradient is wrong."
    ),
    before="layer.weight.data = layer.weight.data[keep]",
    after="layer.weight.data = layer.weight.data[keep]\nlayer.weight.grad = None",
    false_alarms="None known.",
)


class GradMismatch(MisfitRule):
    kind = KIND

    def graph_walked(self, step: Step, backward: Backward) -> None:
        if backward.inputs is None:
            leaf_ids = set(map(id, backward.walk.leaves()))
            in_graph = {name: tensor for name, tensor in backward.parameters.items() if id(tensor) in leaf_ids}
            self._compare("backward", in_graph)
        if "backward" in self.open_findings:
            backward.expect_error()

    def before_update(self, step: Step, update: Update) -> None:
        self.forget_replaced(update)
        # A closure may yet drop the gradients.
        if not update.has_closure and "backward" not in self.open_findings:
            self._compare(str(update.tracked.number), update.parameters)
        if self.open_findings:
            update.expect_error()

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        # torch.compile copies each parameter with its gradient, so there the forward fails.
        if failure.phase != "forward" or "gradient" not in failure.text:
            return super().failed(step, failure)
        self._compare("backward", self.run.models.parameters())
        if self.open_findings:
            failure.mark_explained()
        return list(self.open_findings.values())

    def _compare(self, scope: str, parameters: Mapping[str, Tensor]) -> None:
        misfits = self.not_ignored(shapes.gradient_misfits(parameters))
        finding = _finding(misfits, self.provenance(misfits)) if misfits else None
        self.set_finding(scope, finding)


def _finding(misfits: Sequence[Misfit], provenance: Provenance) -> Finding:
    first = misfits[0]
    others = names_of(misfits)[1:]
    message = f"`{first.name}` has shape {first.shape} but its gradient has shape {first.other_shape}"
    if others:
        message += f"; likewise {names(others)}"
    fix = "call gradwatch.resync() after resizing, or set `.grad = None` on each resized parameter"
    return KIND.finding("critical", first.name, message, fix=fix, site=provenance.site, notes=provenance.notes())
