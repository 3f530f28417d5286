"""Optimizer state does not fit its parameter."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradwatch.model.edits import Provenance
from gradwatch.model.optimizers import TrackedOptimizer
from gradwatch.patches.optimizer_hooks import STEP_WRAPPER
from gradwatch.read import frames, shapes
from gradwatch.read.shapes import Misfit
from gradwatch.records import Finding, Kind, Site
from gradwatch.rules.base import Backward, Failure, Step, Update
from gradwatch.rules.desync.misfits import MisfitRule, names_of
from gradwatch.support.wording import names

KIND = Kind(
    "state_mismatch",
    family="desync",
    summary="Optimizer state does not fit its parameter",
    meaning=(
        "A parameter was resized, or a checkpoint of another size was loaded, and the optimizer's momentum or moments "
        "have the old shape. Or the model was moved to another device, and the state stayed behind."
    ),
    harm='The step fails with "The size of tensor a must match the size of tensor b"; a fused one may corrupt memory.',
    before="layer.weight.data = layer.weight.data[keep]",
    after="layer.weight.data = layer.weight.data[keep]\ngradwatch.resync()",
    false_alarms="None known.",
)

_MIXED_DEVICES = re.compile(r"same device|two devices|is on \w+(:\d+)?, different from|must be on|should be on", re.I)


class StateMismatch(MisfitRule):
    kind = KIND

    def graph_walked(self, step: Step, backward: Backward) -> None:
        # Once this error is out of the way the next one waits, so the user should hear of them together.
        if not backward.expects_error:
            return
        for tracked, optimizer in self.run.optimizers.live():
            if tracked.last_step is not None and tracked.last_step >= step.number - 2:
                self._compare(tracked, optimizer, self.run.models.held_by(optimizer))

    def before_update(self, step: Step, update: Update) -> None:
        self.forget_replaced(update)
        self._compare(update.tracked, update.optimizer, update.parameters)
        # A hook of the user's may yet fetch state that is kept on the host, so only the error proves that it is lost.
        away = any(shapes.state_elsewhere(update.optimizer, tensor) for tensor in update.parameters.values())
        if self.open_findings or away:
            update.expect_error()

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        if failure.phase == "update":
            self._explain_devices(failure.error, failure.text)
        return super().failed(step, failure)

    def closed(self, step: Step, error: BaseException | None) -> None:
        """Explains an error about devices. A layer that was moved by itself changes nothing that a step looks at."""
        if isinstance(error, RuntimeError) and not self.open_findings:
            self._explain_devices(error, Failure("update", error).text)

    def _explain_devices(self, error: Exception, text: str) -> None:
        in_update = any(frame.f_code is STEP_WRAPPER for frame in (*frames.error_frames(error), *frames.stack()))
        if not in_update or not _MIXED_DEVICES.search(text):
            return
        for tracked, optimizer in self.run.optimizers.live():
            held = {
                name: tensor for name, tensor in self.run.models.held_by(optimizer).items() if not self.ignores(name)
            }
            away = {
                name: state for name, tensor in held.items() if (state := shapes.state_elsewhere(optimizer, tensor))
            }
            if away:
                site = frames.site_at(tracked.position)
                self.set_finding(str(tracked.number), _left_behind(away, held, tracked.title, site))

    def _compare(self, tracked: TrackedOptimizer, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        trainable = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        misfits = self.not_ignored(shapes.state_misfits(optimizer, trainable, self.run.models.former_shapes))
        finding = _finding(misfits, tracked.title, self.provenance(misfits)) if misfits else None
        self.set_finding(str(tracked.number), finding)


def _finding(misfits: Sequence[Misfit], optimizer: str, provenance: Provenance) -> Finding:
    first = misfits[0]
    others = names_of(misfits)[1:]
    message = (
        f"`{first.name}` has shape {first.shape} but its {first.part} in {optimizer} has shape {first.other_shape}"
    )
    if others:
        message += f"; likewise {names(others)}"
    fix = "call gradwatch.resync() after resizing, which keeps the state of what survives; or build a new optimizer"
    if not provenance.edits:
        fix = (
            "state is loaded by position: build the optimizer over the same shapes, in the same order, as the saved "
            "one; or call gradwatch.resync(), which resets what does not fit"
        )
    return KIND.finding("critical", first.name, message, fix=fix, site=provenance.site, notes=provenance.notes())


def _left_behind(
    away: Mapping[str, Mapping[object, Tensor]], parameters: Mapping[str, Tensor], optimizer: str, site: Site | None
) -> Finding:
    first, *others = away
    key, state = max(away[first].items(), key=lambda item: item[1].dim())
    message = f"`{first}` is on {parameters[first].device} but its {key} in {optimizer} is on {state.device}"
    if others:
        message += f"; likewise {names(others)}"
    fix = "move the model before you build the optimizer or load its state, or call gradwatch.resync() after the move"
    return KIND.finding("critical", first, message, fix=fix, site=site)
