"""`%load_ext gradwatch`: watches whatever trains in a kernel, and shows what it finds under the cell."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from gradwatch.launch.autowatch import AutoWatch
from gradwatch.records import Finding
from gradwatch.report import notebook
from gradwatch.sinks.console import ending_line
from gradwatch.status import Identity
from gradwatch.support import markup
from gradwatch.support.weak_map import WeakMap

if TYPE_CHECKING:
    from gradwatch.core.agent import Agent

_loaded: Extension | None = None


def load(shell: Any) -> None:
    global _loaded
    _loaded = _loaded or Extension(shell)


def unload() -> None:
    global _loaded
    if _loaded:
        _loaded.close()
    _loaded = None


class Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._pid = os.getpid()
        # The findings that the running cell shows, each with the handle by which it is redrawn.
        self._shown: dict[tuple[Identity, int], Any] = {}
        self._agents: WeakMap[Agent, None] = WeakMap()
        self._auto = AutoWatch(self._watch_started, in_kernel=True)
        shell.events.register("pre_run_cell", self._before_cell)

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        for agent in self._agents.living_keys():
            agent.announcer.show = agent.after_cell = None
        self._auto.leave()

    def _watch_started(self, agent: Agent) -> None:
        # A terminal cannot redraw, and has the console's messages.
        if hasattr(self._shell, "kernel"):
            agent.announcer.show = functools.partial(self._show, agent)
            agent.after_cell = self._after_cell
            self._agents[agent] = None

    def _before_cell(self, *_: object) -> None:
        self._shown = {}

    def _after_cell(self, agent: Agent, value: object) -> None:
        status = agent.status()
        for finding in status.findings:
            # A finding that is still open is shown again, since running a cell clears its output.
            if (agent.identity, finding.number) in self._shown or finding.resolved_step is None:
                self._show(agent, finding)
        # A cell whose value is a watch shows that summary by itself.
        if type(value).__name__ != "Watch":
            self._display(*notebook.summary(status, agent.outputs.url, agent.verdict))

    def _show(self, agent: Agent, finding: Finding) -> None:
        key = (agent.identity, finding.number)
        # A warning that is on show must be redrawn when it is withdrawn.
        is_of_interest = finding.severity != "info" or (finding.withdrawn and key in self._shown)
        if not is_of_interest or os.getpid() != self._pid:
            return
        text = str(finding)
        if finding.resolved_step is not None:
            text = ending_line(finding)
        self._shown[key] = self._display(markup.block(finding._repr_html_()), text, self._shown.get(key))

    def _display(self, html: str, text: str, handle: Any = None) -> Any:
        """Shows a new output, or redraws that of `handle`. Returns the output's handle."""
        bundle = {"text/html": html, "text/plain": text}
        if handle is None:
            return sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
        handle.update(bundle, raw=True)
        return handle
