"""For your own test suite: fail a test whose training loop leaks or desyncs."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

# Under `gradwatch run`, the import of torch loads the modules below, which must not be half loaded by then.
import torch  # noqa: F401

from gradwatch.config import Settings, read_settings
from gradwatch.core.agent import Agent
from gradwatch.core.start import start
from gradwatch.launch.adopter import adopting_all
from gradwatch.records import SEVERITIES, Severity
from gradwatch.watch import Watch

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

__all__ = ["expect_healthy"]


@contextlib.contextmanager
def expect_healthy(
    model: nn.Module | Sequence[nn.Module] | None = None,
    opt: Optimizer | Sequence[Optimizer] | None = None,
    *,
    fail_on: Severity = "warning",
    ignore: str | Iterable[str] = (),
) -> Iterator[Watch]:
    """Raises AssertionError, with the diagnosis, if the block has a finding as severe as `fail_on`.

    With no model, it watches whatever trains in the block.
    A finding counts even if it resolved, unless it was withdrawn. Leaks are trends, so give the loop about 100 steps.
    The verdict does not depend on GRADWATCH_* settings, and the watch opens no port and leaves no file.
    """
    __tracebackhide__ = True
    if fail_on not in SEVERITIES:
        raise ValueError(f"fail_on must be one of {', '.join(SEVERITIES)}, not {fail_on!r}")
    if model is None and opt is not None:
        raise TypeError("opt was given without its model; give both, or neither")
    ignored = read_settings(ignore=ignore).ignore
    crash = None
    # Without a folder of its own, the first warning would start a run log in the working directory.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = Settings(port=None, log_dir=Path(folder), ignore=ignored, sample_every=1)
        agent = Agent(settings, "model") if model is None else start(model, opt, settings)
        watch = Watch(agent)
        try:
            with watch, adopting_all(agent) if model is None else contextlib.nullcontext():
                yield watch
        except Exception as error:
            if not _diagnoses(watch, fail_on):
                raise
            crash = error
    if diagnoses := _diagnoses(watch, fail_on):
        raise AssertionError(diagnoses) from crash
    if not agent.saw_model_in_use:
        whose = "any model" if model is None else "this model"
        raise AssertionError(f"gradwatch saw no forward or optimizer step of {whose}, so nothing was checked")


def _diagnoses(watch: Watch, fail_on: Severity) -> str:
    return "\n\n".join(str(finding) for finding in watch.findings if finding.counts_as(fail_on))
