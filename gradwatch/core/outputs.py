"""The server, the gateway, the run log and the messages of one watch. An error in one of them harms no other."""

from pathlib import Path

from gradwatch.config import Settings
from gradwatch.core.identity import local_rank
from gradwatch.records import Crash, Finding
from gradwatch.sinks import letters
from gradwatch.sinks.endpoints import Endpoint
from gradwatch.sinks.notifier import Notifier
from gradwatch.sinks.pushgateway import Pushgateway
from gradwatch.sinks.questions import Answerer
from gradwatch.sinks.runlog import RunLog
from gradwatch.status import Sink, Source
from gradwatch.support.guard import Guard
from gradwatch.support.locks import reentrant_lock


class Outputs:
    def __init__(self, source: Source, guard: Guard, answerer: Answerer) -> None:
        self._answerer = answerer
        self.url: str | None = None
        self._source = source
        self._guard = guard
        self._log: RunLog | None = None
        self._notifier: Notifier | None = None
        self._sinks: list[Sink] = []
        self._posting = reentrant_lock()

    @property
    def log_folder(self) -> str | None:
        return self._log.folder if self._log else None

    @property
    def log_path(self) -> Path | None:
        return self._log.path if self._log else None

    def open(self, settings: Settings) -> None:
        """Starts the sinks, which may ask the source for its status at once."""
        source, guard = self._source, self._guard
        endpoint = guard.run("server", Endpoint, source, settings, guard, local_rank(), self._answerer)
        self.url = endpoint.url if endpoint else None
        gateway = guard.run("Pushgateway", Pushgateway, source, settings, guard) if settings.pushgateway else None
        self._log = guard.run("RunLog", RunLog, source, settings, guard)
        if self._log:
            self._log.wait_until_opened()
        if settings.notify:
            self._notifier = guard.run("Notifier", Notifier, source, settings)
        # The endpoint closes last, since it may wait for one more scrape.
        self._sinks = [sink for sink in (gateway, self._log, self._notifier, endpoint) if sink]

    def emit(self, finding: Finding) -> None:
        for sink in self._sinks:
            self._guard.run(type(sink).__name__, sink.emit, finding)

    def tell_of_crash(self, crash: Crash) -> None:
        if self._notifier:
            self._guard.run("Notifier", self._notifier.failed, crash)
        self.flush(wait=False)

    def flush(self, wait: bool) -> None:
        for sink in self._sinks:
            self._guard.run(type(sink).__name__, sink.flush, wait)

    def post_letter(self) -> None:
        """Leaves the status for the launcher, in a worker of `gradwatch run`."""
        if letters.mailbox:
            # Otherwise another thread's older status could replace the last.
            with self._posting:
                self._guard.run("letter", letters.post, self._source.status(), self.log_path)

    def close(self) -> None:
        """This may wait for a last write, push or scrape."""
        for sink in self._sinks:
            self._guard.run(f"closing {type(sink).__name__}", sink.close)
