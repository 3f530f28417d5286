"""Tells the console, the sinks and the user's callbacks of each finding that has opened, changed or ended."""

from collections.abc import Callable

from gradwatch.config import Settings
from gradwatch.core.findings import Findings, News
from gradwatch.core.outputs import Outputs
from gradwatch.records import Finding, FindingError, at_least
from gradwatch.sinks import console
from gradwatch.support.guard import Guard


class Announcer:
    def __init__(self, findings: Findings, settings: Settings, guard: Guard, outputs: Outputs) -> None:
        # For the notebook extension: what shows a finding in place of the console.
        self.show: Callable[[Finding], None] | None = None
        self._findings = findings
        self._settings = settings
        self._guard = guard
        self._outputs = outputs

    def announce(self, may_raise: bool) -> None:
        """Call it on the training thread, to which `on_finding` and `raise_on` belong."""
        settings = self._settings
        every_news = self._findings.take_news()
        untold = list(every_news)
        try:
            while untold:
                news = untold.pop(0)
                if not news.is_told:
                    self._tell(news)
                if news.loud and settings.on_finding:
                    self._guard.run("on_finding", settings.on_finding, news.finding)
        finally:
            # What an interruption leaves is told after the next event.
            self._findings.put_back(untold)
        if not may_raise or not settings.raise_on:
            return
        for finding, *_ in every_news:
            if finding.resolved_step is None and at_least(finding.severity, settings.raise_on):
                raise FindingError(finding)

    def announce_from_background(self) -> bool:
        """Tells all but the user's callbacks, as the training thread may be stuck. Returns whether there was news."""
        untold = self._findings.untold_news()
        for news in untold:
            self._tell(news)
        return bool(untold)

    def _tell(self, news: News) -> None:
        if self.show:
            self._guard.run("notebook", self.show, news.finding)
        else:
            self._guard.run("logging", console.say, news.finding, news.loud, news.is_all_clear)
        self._outputs.emit(news.finding)
