"""The base of the rules that find a gradient, a graph or optimizer state of another shape than its parameter."""

from collections.abc import Iterable, Sequence

from gradwatch.model.edits import Provenance
from gradwatch.read import frames
from gradwatch.read.shapes import Misfit
from gradwatch.records import ROUND, Finding
from gradwatch.rules.base import Failure, Rule, Step, Update


class MisfitRule(Rule):
    """Keeps one finding for each scope, and adds them as notes to the error that torch is about to raise."""

    reads_parameters = True

    def start(self) -> None:
        # By scope. The scope of an optimizer is its number.
        self.open_findings: dict[str, Finding] = {}

    def failed(self, step: Step, failure: Failure) -> Sequence[Finding]:
        if failure.phase == "forward" or failure.explained:
            return ()
        if failure.backward and self.run.models.edits:
            # The parameters may have changed after the forward, or on a step that was not walked.
            self.graph_walked(step, failure.backward)
        return list(self.open_findings.values())

    def repaired(self, step: Step) -> None:
        """Resolves every finding. The next check finds again whatever resync() has not mended."""
        for scope in list(self.open_findings):
            self.set_finding(scope, None)

    def set_finding(self, scope: str, finding: Finding | None) -> None:
        """Reports the scope's finding, or resolves it if `finding` is None."""
        if finding:
            self.open_findings[scope] = finding
            pruning_round = self.run.models.round_of([finding.subject])
            self.report({f"{finding.subject}{ROUND}{pruning_round}": finding}, scope)
        else:
            self.open_findings.pop(scope, None)
            self.report({}, scope)

    def forget_replaced(self, update: Update) -> None:
        """Resolves the findings of optimizers that the stepping one has replaced, as they will not step again."""
        for scope, finding in list(self.open_findings.items()):
            is_other_optimizer = scope.isdigit() and scope != str(update.tracked.number)
            if is_other_optimizer and finding.subject in update.parameters:
                self.set_finding(scope, None)

    def not_ignored(self, misfits: Iterable[Misfit]) -> list[Misfit]:
        return [misfit for misfit in misfits if not self.ignores(misfit.name)]

    def provenance(self, misfits: Sequence[Misfit]) -> Provenance:
        return self.run.models.provenance(names_of(misfits), frames.user_site())


def names_of(misfits: Sequence[Misfit]) -> list[str]:
    return list(dict.fromkeys(misfit.name for misfit in misfits))
