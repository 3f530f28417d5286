"""Runs each story in dialects that a seed has dealt. `THOROUGH=1` adds more of them, some with `torch.compile`."""

import re
from pathlib import Path

import pytest

from gradwatch.report.reader import read_logs
from gradwatch.status import verdict_of
from tests.support import cases
from tests.system.crossed.builder import build_script, marked_lines
from tests.system.crossed.dialects import deal
from tests.system.crossed.stories import STORIES
from tests.system.forks import forked
from tests.system.scripts import RUN, write

SEED = 0
# A round tells every story once. Compiling takes seconds, so the first round does without.
ROUNDS = cases(usually=1, thoroughly=6)


def crossings():
    for number in range(ROUNDS):
        dialects = deal(len(STORIES), seed=f"{SEED} {number}", may_compile=number > 0)
        for (name, story), dialect in zip(STORIES.items(), dialects, strict=True):
            yield pytest.param(story, dialect, id=f"{name}-{number}")


every_crossing = pytest.mark.parametrize(("story", "dialect"), list(crossings()))


def run_watched(source, dialect):
    """Returns the finished process, and the status of each of its watches."""
    launcher = RUN if dialect.watch == "command" else ()
    process = forked(*launcher, write("train.py", source), GRADWATCH_LOG_DIR="logs")
    # pytest shows this if the test fails.
    print(dialect, source, process.stderr, sep="\n\n")
    return process, [recording.status for recording in read_logs([Path("logs")], [])]


@every_crossing
def test_the_fault_is_named_on_its_line(story, dialect):
    source = build_script(story.faulty, dialect)
    process, watches = run_watched(source, dialect)
    assert process.returncode == (1 if story.faulty.raises else 0)
    alarms = [finding for watch in watches for finding in watch.findings if finding.counts_as("warning")]
    if story.stalls_a_scaler and dialect.has_scaler:
        alarms = [alarm for alarm in alarms if alarm.kind != "stalled_update"]
    assert alarms
    for alarm in alarms:
        assert alarm.kind in story.kinds
        assert alarm.subject.startswith(story.subjects)
        assert Path(alarm.location or "").name in [f"train.py:{number}" for number in marked_lines(source)]


@every_crossing
def test_the_cure_is_clean_with_the_same_bits(story, dialect):
    process, watches = run_watched(build_script(story.cured, dialect), dialect)
    assert process.returncode == 0
    # The verdict would not show a warning that was printed and later withdrawn.
    assert not re.search(r"(warning|critical)\[", process.stderr)
    assert verdict_of(watches) == "clean"
    unwatched = forked(write("unwatched.py", build_script(story.cured, dialect, watched=False)))
    assert unwatched.returncode == 0, unwatched.stderr
    assert process.stdout == unwatched.stdout
