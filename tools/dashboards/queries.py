"""PromQL pieces that every panel shares."""

from collections.abc import Callable
from dataclasses import dataclass

RUN = "namespace, run"
WATCH = f"{RUN}, instance, rank, model"


@dataclass(frozen=True)
class Scope:
    """The series that a dashboard's variables select."""

    matchers: str

    def raw(self, metric: str, *matchers: str) -> str:
        return f"gradwatch_{metric}{{{', '.join((self.matchers, *matchers))}}}"

    def now(self, metric: str, *matchers: str) -> str:
        return self.fresh(_either(metric, lambda name: self.raw(name, *matchers)))

    def rate(self, metric: str) -> str:
        return self.fresh(_either(metric, lambda name: f"rate({self.raw(name)}[$__rate_interval])"))

    def fresh(self, expression: str) -> str:
        """A Pushgateway serves a dead job's last values, which would draw as a flat line."""
        return f"({expression} unless on ({WATCH}) time() - push_time_seconds{{{self.matchers}}} > 120)"

    def step_seconds(self) -> str:
        return f"{self.rate('step_seconds_total')} / ({self.rate('steps_total')} > 0)"

    def share_of(self, phase: str) -> str:
        """The host's clock counts a wait for the GPU as data, so it serves only a watch with no clock on its device."""
        is_phase = f'phase="{phase}"'
        whole = f"sum by ({WATCH}) ({self.now('phase_device_seconds')})"
        on_device = f"sum by ({WATCH}) ({self.now('phase_device_seconds', is_phase)}) / ({whole} > 0)"
        on_host = self.fresh(f"rate({self.raw('phase_seconds_total', is_phase)}[$__rate_interval])")
        return f"({on_device} or ({on_host} unless on ({WATCH}) {whole}))"


def _either(metric: str, query: Callable[[str], str]) -> str:
    """Jobs with an older agent, and the history that they left, have only the "cuda_" series."""
    if not metric.startswith("device_"):
        return query(metric)
    return f"({query(metric)} or {query(metric.replace('device_', 'cuda_', 1))})"


ALL_RUNS = Scope('job=~"$job", instance=~"$instance", namespace=~"$namespace"')
ONE_RUN = Scope(f'{ALL_RUNS.matchers}, run="$run"')
CHOSEN_RANKS = Scope(f'{ONE_RUN.matchers}, rank=~"$rank"')
