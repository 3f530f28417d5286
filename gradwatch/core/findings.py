"""The findings of one watch: opened once per cause, updated, and resolved or withdrawn."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from gradwatch.config import Settings
from gradwatch.records import ROUND, UNNAMED, WITHDRAWN, Finding, at_least
from gradwatch.support.locks import reentrant_lock
from gradwatch.support.wording import printable

MOST_FINDINGS = 256


class News(NamedTuple):
    finding: Finding
    # The finding is new, newly named or more severe, and so worth the user's attention. One that comes back is not.
    loud: bool
    # It takes back a warning or worse, which the user has read.
    is_all_clear: bool = False
    # Another thread has printed it and told the sinks, and only the user's callbacks are left.
    is_told: bool = False


class Findings:
    """Any thread may report. A hang is found while the training thread is stuck."""

    def __init__(
        self,
        settings: Settings,
        step: Callable[[], int],
        on_news: Callable[[], None] = lambda: None,
        rank: int | None = None,
        test: Callable[[], str | None] = lambda: None,
    ) -> None:
        # Replaced whole, so that other threads need no lock.
        self.all: tuple[Finding, ...] = ()
        self.news: list[News] = []
        self._lock = reentrant_lock()
        self._rank = rank
        self._test = test
        self._settings = settings
        self._step = step
        self._on_news = on_news
        # By scope and cause.
        self._entries: dict[tuple[str, str], Finding] = {}
        # The open causes of each scope, with any whose entries were dropped for lack of room.
        self._open: dict[str, set[str]] = {}
        # The entries that have resolved as a warning or worse. They count even if they return and that is disproved.
        self._fixed: dict[tuple[str, str], Finding] = {}
        self._last_number = 0

    def report(self, scope: str, wrong: Mapping[str, Finding]) -> None:
        """States all that is wrong in a scope now, by cause. An open cause that is left out has resolved."""
        if wrong or scope in self._open:
            with self._lock:
                self._report(scope, wrong)

    def withdraw(self, scope: str, why: str) -> None:
        """Takes back the open findings of a scope, which later events have disproved."""
        if scope not in self._open:
            return
        with self._lock:
            for cause in sorted(self._open.pop(scope, ())):
                self._withdraw((scope, cause), why)
            self._publish()

    def take_news(self) -> list[News]:
        with self._lock:
            news = self.news
            self.news = []
        return news

    def put_back(self, news: list[News]) -> None:
        with self._lock:
            self.news[:0] = news
        if news:
            self._on_news()

    def untold_news(self) -> list[News]:
        """Returns the news that nobody has told, and marks it as told. It stays for the training thread to take."""
        with self._lock:
            untold = [news for news in self.news if not news.is_told]
            self.news = [news._replace(is_told=True) for news in self.news[-MOST_FINDINGS:]]
        return untold

    def _report(self, scope: str, wrong: Mapping[str, Finding]) -> None:
        wrong = {
            cause: replace(finding, rank=self._rank)
            for cause, finding in wrong.items()
            if not self._settings.ignores(finding.kind, finding.subject)
        }
        were_open = self._open.pop(scope, set())
        lasting = {cause.rpartition(ROUND)[0] for cause in wrong if ROUND in cause}
        earlier_rounds = {cause for cause in were_open if ROUND in cause and cause.rpartition(ROUND)[0] in lasting}
        gone = were_open.difference(wrong, earlier_rounds)
        for cause, finding in wrong.items():
            key = (scope, cause)
            if key in self._entries:
                self._update(key, finding, is_newly_named=False)
            elif cause in were_open:
                continue  # it was dropped for lack of room, and is no news
            elif UNNAMED in gone and (scope, UNNAMED) in self._entries:
                self._entries[key] = self._entries.pop((scope, UNNAMED))
                self._update(key, finding, is_newly_named=True)
            else:
                self._add(key, finding)
        for cause in sorted(gone):
            self._resolve((scope, cause))
        if wrong:
            self._open[scope] = {*wrong, *(cause for cause in earlier_rounds if (scope, cause) in self._entries)}
        while len(self._entries) > MOST_FINDINGS:
            dropped = min(self._entries, key=self._worth)
            del self._entries[dropped]
            self._fixed.pop(dropped, None)
        self._publish()

    def _publish(self) -> None:
        self.all = tuple(sorted(self._entries.values(), key=lambda finding: finding.number))
        if self.news:
            self._on_news()

    def _add(self, key: tuple[str, str], finding: Finding) -> None:
        self._last_number += 1
        finding = replace(finding, step=self._step(), number=self._last_number, test=self._test())
        self.news.append(News(finding, loud=True))
        self._entries[key] = finding

    def _update(self, key: tuple[str, str], finding: Finding, is_newly_named: bool) -> None:
        known = self._entries[key]
        finding = replace(finding, test=known.test)
        is_more_severe = not at_least(known.severity, finding.severity)
        if is_more_severe or is_newly_named:
            finding = replace(finding, step=self._step(), number=known.number)
        elif finding.message == known.message and known.resolved_step is None:
            finding = replace(finding, step=known.step, number=known.number, notes=known.notes)
        else:
            notes = (*finding.notes, f"as of step {self._step()}")
            finding = replace(finding, step=known.step, number=known.number, notes=notes)
        if is_newly_named or _published_fields(finding) != _published_fields(known):
            self.news.append(News(finding, loud=is_newly_named or is_more_severe))
        self._entries[key] = finding

    def _resolve(self, key: tuple[str, str]) -> None:
        if known := self._entries.get(key):
            resolved = replace(known, resolved_step=self._step())
            self._entries[key] = resolved
            self.news.append(News(resolved, loud=False))
            if resolved.counts_as("warning"):
                self._fixed[key] = resolved

    def _withdraw(self, key: tuple[str, str], why: str) -> None:
        known = self._entries.get(key)
        if not known:
            return
        notes = (*known.notes, printable(WITHDRAWN + why))
        withdrawn = replace(known, severity="info", resolved_step=self._step(), notes=notes, withdrawn=True)
        self._entries[key] = self._fixed.get(key, withdrawn)
        is_all_clear = known.counts_as("warning") and key not in self._fixed
        # What has not been told yet must not raise, or alarm anyone.
        self.news[:] = [news for news in self.news if news.finding.number != known.number]
        self.news.append(News(self._entries[key], loud=False, is_all_clear=is_all_clear))

    def _worth(self, key: tuple[str, str]) -> tuple[bool, bool, int]:
        """Ranks an entry for keeping: resolved ones are dropped first, then info, then the oldest."""
        finding = self._entries[key]
        return finding.resolved_step is None, finding.severity != "info", finding.number


def _published_fields(finding: Finding) -> tuple[object, ...]:
    """Returns the fields whose change the sinks must hear of at once."""
    return finding.severity, finding.subject, finding.location, finding.resolved_step
