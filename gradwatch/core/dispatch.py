"""Hands each event to the rules that answer it, each under the guard, so that one that fails blinds no other."""

from collections.abc import Callable, Container
from typing import Any, Concatenate, ParamSpec, TypeVar

from gradwatch.rules import RULES
from gradwatch.rules.base import Report, Rule, Run

P = ParamSpec("P")
T = TypeVar("T")


class Dispatcher:
    """An event is named by its method of `Rule`, so that its arguments are type-checked."""

    def __init__(self, run: Run, report: Report) -> None:
        self._run = run
        self._rules = [rule(run, report) for rule in RULES]
        self._answers: dict[object, list[tuple[Rule, Any]]] = {}

    def send(self, event: Callable[Concatenate[Rule, P], T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return self.send_to(None, event, *args, **kwargs)

    def send_to(
        self,
        woken: Container[object] | None,
        event: Callable[Concatenate[Rule, P], T],
        /,
        *args: P.args,
        **kw: P.kwargs,
    ) -> list[T]:
        """None stands for every rule. Returns the answers that are not None."""
        if event not in self._answers:
            methods = ((rule, getattr(rule, event.__name__)) for rule in self._rules)
            self._answers[event] = [(rule, method) for rule, method in methods if method.__func__ is not event]
        guard, sharded, answers = self._run.guard, self._run.models.sharded and event is not Rule.closed, []
        if sharded:
            guard.off("parameters", "they are flattened or emptied between uses, so desync rules cannot see them")
        for rule, method in self._answers[event]:
            hears = (woken is None or rule in woken) and not (sharded and rule.reads_parameters)
            if hears and (answer := guard.run(rule.kind.name, method, *args, **kw)) is not None:
                answers.append(answer)
        return answers
