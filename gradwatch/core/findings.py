"""The findings of one watch: opened once per cause, updated, and resolved when the cause goes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from gradwatch.config import Settings
from gradwatch.records import UNNAMED, Finding, at_least

MOST_FINDINGS = 256


class News(NamedTuple):
    finding: Finding
    # New, newly named or graver, and so worth the user's attention. A cause that comes back is not.
    loud: bool


class Findings:
    def __init__(self, settings: Settings, step: Callable[[], int]) -> None:
        # Replaced whole, so that other threads need no lock.
        self.all: tuple[Finding, ...] = ()
        self.news: list[News] = []
        self._settings = settings
        self._step = step
        self._entries: dict[tuple[str, str], Finding] = {}
        self._open: dict[str, set[str]] = {}
        self._numbers = 0

    def report(self, scope: str, wrong: Mapping[str, Finding]) -> None:
        """States all that is wrong in a scope now, by cause."""
        if not wrong and scope not in self._open:
            return
        wrong = {
            cause: found for cause, found in wrong.items() if not self._settings.ignores(found.kind, found.subject)
        }
        known_causes = self._open.pop(scope, set())
        gone = known_causes.difference(wrong)
        for cause, finding in wrong.items():
            if cause in known_causes and (scope, cause) not in self._entries:
                continue  # it was dropped for lack of room, and is no news
            if (scope, cause) not in self._entries and UNNAMED in gone and (scope, UNNAMED) in self._entries:
                self._entries[scope, cause] = self._entries.pop((scope, UNNAMED))
                self._put(scope, cause, finding, named=True)
            else:
                self._put(scope, cause, finding, named=False)
        for cause in sorted(gone):
            if known := self._entries.get((scope, cause)):
                self._entries[scope, cause] = resolved = replace(known, resolved_step=self._step())
                self.news.append(News(resolved, loud=False))
        if wrong:
            self._open[scope] = set(wrong)
        while len(self._entries) > MOST_FINDINGS:
            del self._entries[min(self._entries, key=self._worth)]
        self.all = tuple(sorted(self._entries.values(), key=lambda finding: finding.number))

    def _put(self, scope: str, cause: str, finding: Finding, named: bool) -> None:
        known = self._entries.get((scope, cause))
        if known is None:
            self._numbers += 1
            finding = replace(finding, step=self._step(), number=self._numbers)
            self.news.append(News(finding, loud=True))
        else:
            graver = not at_least(known.severity, finding.severity)
            if graver or named:
                finding = replace(finding, step=self._step(), number=known.number)
            elif finding.message == known.message and known.resolved_step is None:
                finding = replace(finding, step=known.step, number=known.number, notes=known.notes)
            else:
                notes = (*finding.notes, f"as of step {self._step()}")
                finding = replace(finding, step=known.step, number=known.number, notes=notes)
            if named or _label(finding) != _label(known):
                self.news.append(News(finding, loud=named or graver))
        self._entries[scope, cause] = finding

    def _worth(self, key: tuple[str, str]) -> tuple[bool, bool, int]:
        finding = self._entries[key]
        return finding.resolved_step is None, finding.severity != "info", finding.number


def _label(finding: Finding) -> tuple[object, ...]:
    return finding.severity, finding.subject, finding.location, finding.resolved_step
