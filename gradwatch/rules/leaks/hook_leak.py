"""Hooks pile up."""

from gradwatch.records import Finding, Kind, Severity
from gradwatch.rules.base import Rule, Step
from gradwatch.rules.leaks import user_hooks
from gradwatch.rules.leaks.hook_callers import Caller, Registrations
from gradwatch.rules.leaks.piles import warned_of
from gradwatch.rules.leaks.user_hooks import Hooks
from gradwatch.speed.rise import STEEP_DOUBLINGS
from gradwatch.support.wording import agree, names

KIND = Kind(
    "hook_leak",
    family="leak",
    summary="Hooks or wrappers pile up",
    meaning=(
        "A hook is registered again and again and never removed, or `forward` or `step` is wrapped again and again. "
        "If a library does this by itself, the finding names it, and is only info until steps get much slower."
    ),
    harm="Every copy runs on every call, so steps get slower; a hook that changes values is applied many times.",
    before="for batch in loader:\n    layer.register_forward_hook(capture)\n    model(batch)",
    after="for batch in loader:\n    with layer.register_forward_hook(capture):\n        model(batch)",
    false_alarms="None known. A fixed number of hooks is not reported, however large it is.",
)

# A correct program may register any number of hooks once, so there must be this many and they must keep rising.
_MIN_HOOKS = 16
_RISES_TO_CONFIRM = 3
# Samples may be far apart, so the hooks are also counted whenever the run has grown by a quarter, and by these steps.
_MIN_STEPS_BETWEEN_LOOKS = 64
# A rise is followed up within this many steps, so that one which begins late is confirmed before the run ends.
_MAX_STEPS_TO_FOLLOW_UP = 16


class HookLeak(Rule):
    kind = KIND

    def start(self) -> None:
        # By owner and method: the number of hooks, and how many times it has risen since it last fell.
        self._counts: dict[tuple[str, str], tuple[int, int]] = {}
        self._registrations = Registrations()
        self._callers: dict[str, Caller] = {}
        self._leaks: dict[str, list[Hooks]] = {}
        self._slowing: set[str] = set()

    def step_closed(self, step: Step) -> None:
        has_new_rise = self._count()
        self._report_leaks()
        if has_new_rise:
            self.listen(after=min(step.number // 8, _MAX_STEPS_TO_FOLLOW_UP))
        elif not self.run.sampler.is_fixed:
            self.listen(after=max(step.number // 4, _MIN_STEPS_BETWEEN_LOOKS))

    def closed(self, step: Step, error: BaseException | None) -> None:
        try:
            # A leak that has been reported is not counted again, since hooks are often removed as a run ends.
            if self._counts and not self._leaks:
                self._count()
                self._report_leaks()
        finally:
            self._registrations.follow(set())

    def _count(self) -> bool:
        """Counts the hooks. Returns whether any have risen that are not yet known to leak."""
        before = self._counts
        self._counts = {}
        self._leaks = {}
        models = self.run.models
        optimizers = (optimizer for _, optimizer in self.run.optimizers.live())
        has_new_rise = False
        unknown_stores = set()
        for hooks in user_hooks.read(models.modules(), models.parameters(), optimizers):
            total, rises = before.get((hooks.owner, hooks.method), (0, 0))
            if hooks.total < total:
                rises = 0
            elif hooks.total > total:
                rises += 1
            self._counts[hooks.owner, hooks.method] = hooks.total, rises
            if self.ignores(hooks.owner):
                continue
            cause = f"{hooks.method} {hooks.latest}"
            if hooks.total >= _MIN_HOOKS and rises >= _RISES_TO_CONFIRM:
                self._leaks.setdefault(cause, []).append(hooks)
                if cause not in self._callers and (caller := self._registrations.caller_of(hooks.handle_ids)):
                    self._callers[cause] = caller
                continue
            has_new_rise |= hooks.total > total
            # The next rise may be the one that confirms the leak, and its caller must be known by then.
            if hooks.store_id and rises >= _RISES_TO_CONFIRM - 1 and cause not in self._callers:
                unknown_stores.add(hooks.store_id)
        self._registrations.follow(unknown_stores)
        return has_new_rise

    def _report_leaks(self) -> None:
        findings = {cause: self._finding(cause, growing) for cause, growing in self._leaks.items()}
        self.run.explained.replace(KIND.name, warned_of(findings.values()))
        self.report(findings)

    def _finding(self, cause: str, growing: list[Hooks]) -> Finding:
        first = growing[0]
        owners = [hooks.owner for hooks in growing]
        most = max(hooks.total for hooks in growing)
        if cause not in self._callers:
            self._callers[cause] = Caller(user_hooks.registering_line(growing, self.run.search.files()))
        caller = self._callers[cause]
        message = f"{names(owners)} {agree(owners, 'has', 'have up to')} {most:,} hooks from {first.method}()"
        fix = f"register the hook once, or call .remove() on the handle that {first.method}() returns"
        if first.method in user_hooks.WRAPPED:
            methods = [f"{owner}.{first.method}" for owner in owners]
            message = f"{names(methods)} {agree(owners, 'is', 'are')} wrapped {most:,} times"
            fix = f"wrap it once, or keep the original {first.method} and wrap that each time"
        message += ", and rising"
        if first.latest:
            message += f"; the latest is `{first.latest}`"
        severity: Severity = "warning"
        if caller.registrar:
            message += f"; each is added by {caller.registrar}"
            fix = "make this call once, before the loop"
        if caller.repeater:
            message += f", which {caller.repeater} calls"
        if caller.is_library_fault:
            fix = "the fault is the library's: look for a later release or an option that avoids the call, or report it"
            if not self._breaks_speed(cause):
                severity = "info"
        return KIND.finding(severity, first.owner, message, fix=fix, site=caller.site)

    def _breaks_speed(self, cause: str) -> bool:
        """Returns whether the same work has come to take far longer while these hooks piled up."""
        rise = self.run.speed.rise
        if rise and rise.doublings >= STEEP_DOUBLINGS:
            self._slowing.add(cause)
        return cause in self._slowing
