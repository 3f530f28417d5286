"""A Prometheus that holds the past of made-up jobs, as gradwatch's own exporter would have told it."""

import re
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from gradwatch.sinks.metrics import render
from gradwatch.status import Identity, Status
from tests.sinks.parts import address, get, reserve
from tests.support import program, wait_for

NOW = int(time.time()) // 7200 * 7200 - 600
SCRAPE_SECONDS = 15
PUSH_SECONDS = 10.25


@dataclass(frozen=True)
class Rank:
    """One process, which takes ten steps a second. Times are seconds before NOW; `fields` go into its Status."""

    run: str
    rank: int = 0
    world_size: int = 1
    starts: int = 420
    hangs: int | None = None
    ends: int | None = None
    # As it ends. "running" is a process that was killed.
    last_state: str = "running"
    pushes: bool = False
    reports_end: bool = True
    host: str = "node"
    namespace: str = ""
    fields: dict = field(default_factory=dict)
    # Series that an older agent does not have.
    without: tuple = ()
    # Watches with the same number are in one process.
    process: int | None = None

    def samples(self):
        started, ended = NOW - self.starts, NOW - (self.ends or 0)
        place = f'job="gradwatch",instance="{self.host}:{self.rank}"'
        place += f',namespace="{self.namespace}"' if self.namespace else ""
        texts = {}
        for scraped in range(started, (NOW if self.pushes else ended) + 1, SCRAPE_SECONDS):
            is_over = self.ends is not None and scraped >= ended
            told = ended if is_over else scraped - (scraped - started) % PUSH_SECONDS * self.pushes
            if told not in texts:
                texts[told] = list(self._series(told, self.last_state if is_over else "running"))
            for series, value in texts[told]:
                yield f"{series[:-1]},{place}}} {value} {scraped}"

    def _series(self, told, state):
        started = NOW - self.starts
        trained = min(told, NOW - (self.hangs or 0)) - started
        status = Status(Identity(self.run, self.rank, self.world_size, "Net", started), probes=(("graph", True),))
        fields = {"steps": int(10 * trained), "step_seconds_total": trained, "state": state}
        fields |= {"phase_seconds": (0.4 * trained, 0.2 * trained, 0.3 * trained, 0.1 * trained), **self.fields}
        text = render([replace(status, **fields)], reports_end=self.reports_end).decode()
        text = re.sub(r'process="[^"]*"', f'process="{self.process or id(self)}"', text)
        for line in text.splitlines():
            series, _, value = line.rpartition(" ")
            if series.startswith("gradwatch_idle_seconds"):
                # The exporter takes this from the real clock.
                value = told - started - trained
                if self.pushes:
                    yield series.replace("gradwatch_idle_seconds", "push_time_seconds"), told
            if not line.startswith(("#", *self.without)):
                yield series, value


@contextmanager
def prometheus_with(ranks, folder):
    """Yields its URL."""
    (folder / "past").write_text("\n".join([*(line for rank in ranks for line in rank.samples()), "# EOF\n"]))
    fill = [program("promtool"), "tsdb", "create-blocks-from", "--quiet", "openmetrics", "past", "data"]
    subprocess.run(fill, cwd=folder, check=True)
    (folder / "prometheus.yml").write_text("{}")
    with reserve() as port:
        # Nothing marks these series as ended, so they must run out as soon as a scrape would have failed.
        flags = [f"--query.lookback-delta={SCRAPE_SECONDS + 1}s", f"--web.listen-address={address(port)}"]
        flags += ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]
        with subprocess.Popen([program("prometheus"), *flags], cwd=folder) as process:

            def is_ready():
                assert process.poll() is None
                try:
                    return get(f"http://{address(port)}/-/ready")[0] == 200
                except OSError:
                    return False

            try:
                wait_for(is_ready)
                yield f"http://{address(port)}"
            finally:
                process.kill()
