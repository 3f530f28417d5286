"""What goes wrong in each scenario, and what somebody must then be told."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Job:
    """One process of a scenario. `fate` is one that demos/drill.py knows. A job is scraped unless it `pushes`."""

    fate: str
    rank: int = 0
    pushes: bool = False
    namespace: str | None = None
    # Whether a healthy process takes its port as soon as it has ended.
    restarts: bool = False


@dataclass(frozen=True)
class Scenario:
    """Jobs, and the alerts that they must cause.

    `expected` maps each alert that must arrive to a pattern for the culprit in its summary. No other may arrive.
    """

    name: str
    jobs: tuple[Job, ...]
    expected: Mapping[str, str] = field(default_factory=dict)

    @property
    def run(self) -> str:
        return f"drill-{self.name}"


_LINE = r"\(.*drill\.py:\d+\)"
_WEIGHT = rf"`0\.weight` {_LINE}"

SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Scenario("leak", (Job("leak"),), {"GradwatchLeak": f"`epoch_total` {_LINE}"}),
        Scenario("desync", (Job("desync"),), {"GradwatchDesync": _WEIGHT}),
        Scenario("nan", (Job("nan"),), {"GradwatchNotLearning": _WEIGHT}),
        Scenario("hang", (Job("wait"), Job("hang", rank=1)), {"GradwatchStalled": "rank 1 stopped first"}),
        Scenario(
            "deadlock",
            (Job("ddp"), Job("ddp-barrier", rank=1)),
            {"GradwatchNotLearning": f"`rank 1` {_LINE} holds up", "GradwatchStalled": "stopped first"},
        ),
        Scenario("drift", (Job("ddp"), Job("ddp-mask", rank=1)), {"GradwatchDesync": f"{_WEIGHT} differs"}),
        Scenario(
            "crash",
            (Job("crash", pushes=True),),
            {"GradwatchDesync": _WEIGHT, "GradwatchVanished": "rank 0 ended with an error"},
        ),
        Scenario("restart", (Job("crash", restarts=True),), {"GradwatchDesync": _WEIGHT}),
        Scenario("kill", (Job("kill"),), {"GradwatchVanished": "rank 0 was killed"}),
        Scenario("finish", (Job("finish"), Job("finish", rank=1, pushes=True))),
        Scenario("namesakes", (Job("replica", namespace="speech"), Job("replica-wider", namespace="vision"))),
    )
}
