"""`%load_ext gradwatch`: watches whatever trains in a kernel, and shows what it finds under the cell."""

from __future__ import annotations

import os
import sys
import time
from typing import TYPE_CHECKING, Any

from gradwatch import markup
from gradwatch.launch.autowatch import AutoWatch
from gradwatch.records import Finding, Identity
from gradwatch.report import notebook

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
        self._shell, self._pid = shell, os.getpid()
        self._cell_began = time.time()
        # The findings that the running cell shows, each with the handle by which it is redrawn.
        self._shown: dict[tuple[Identity, int], Any] = {}
        self._agents: list[Agent] = []
        self._auto = AutoWatch.in_kernel(self._welcome)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        for agent in self._agents:
            agent.show, agent.is_paused = None, False
        self._auto.leave()

    def _welcome(self, agent: Agent) -> None:
        agent.show = self._show
        self._agents.append(agent)

    def _before_cell(self, *_: object) -> None:
        self._cell_began, self._shown = time.time(), {}
        self._agents = [agent for agent in self._agents if agent.status().state == "running"]
        for agent in self._agents:
            agent.is_paused = False

    def _after_cell(self, result: Any) -> None:
        for agent in self._agents:
            agent.is_paused, status = True, agent.status()
            if (status.last_activity or 0) < self._cell_began:
                continue
            # The stop button is no failure.
            if isinstance(error := getattr(result, "error_in_exec", None), Exception):
                agent.survive(error)
            for finding in status.findings:
                # One that is still open is shown again, since running a cell clears its output.
                if (agent.identity, finding.number) in self._shown or finding.resolved_step is None:
                    self._show(agent, finding)
            if getattr(getattr(result, "result", None), "_agent", None) is not agent:
                self._display(*notebook.summary(agent.status(), agent.url, agent.verdict))

    def _show(self, agent: Agent, finding: Finding) -> None:
        if finding.severity == "info" or os.getpid() != self._pid:
            return
        key, text = (agent.identity, finding.number), str(finding)
        if finding.resolved_step is not None:
            text = f"gradwatch resolved[{finding.kind}] step {finding.resolved_step}: {finding.subject}"
        self._shown[key] = self._display(markup.block(finding._repr_html_()), text, self._shown.get(key))

    def _display(self, html: str, text: str, handle: Any = None) -> Any:
        display, bundle = sys.modules["IPython.display"], {"text/html": html, "text/plain": text}
        if handle is None:
            return display.display(bundle, raw=True, display_id=True)
        handle.update(bundle, raw=True)
        return handle
