"""What is made of a stall. tests/system/ranks has the real jobs."""

import threading

import pytest

from gradwatch.ranks import monitor
from gradwatch.ranks.notes import Collective, Place
from gradwatch.rules import diagnose_hang
from gradwatch.support import pacing
from tests.kit import train
from tests.ranks.ring import IN_ALL_REDUCE, IN_BARRIER, SAVING, Ring
from tests.support import wait_for


def critical(odd, seconds, usual=IN_ALL_REDUCE):
    """Returns the critical findings of 16 ranks, by rank."""
    ring = Ring(16)
    ring.stand(usual, odd)
    findings = {stall.rank: diagnose_hang(stall) for stall in ring.stalls(seconds)}
    return {rank: finding for rank, finding in findings.items() if finding and finding.severity == "critical"}


def test_different_collectives_are_critical_at_once():
    findings = critical({5: IN_BARRIER}, seconds=4)
    assert list(findings) == [4, 5, 6]
    assert {(finding.subject, finding.location) for finding in findings.values()} == {("rank 5", "train.py:20")}
    assert findings[4].message == "rank 5 waits in barrier, while ranks 0-4, 6-15 wait in all_reduce"


def test_a_wait_for_a_rank_that_saves_is_critical_only_near_the_timeout():
    assert critical({5: SAVING}, seconds=470) == {}
    assert [finding.location for finding in critical({5: SAVING}, seconds=490).values()] == ["train.py:30"] * 2


def test_ranks_that_wait_in_other_groups_for_one_that_saves_are_no_deadlock():
    in_subgroup = IN_BARRIER._replace(collective=Collective("all_gather", "7", 51, 8))
    assert critical({4: in_subgroup, 5: SAVING}, seconds=300) == {}


def test_ranks_that_all_wait_in_different_groups_are_a_deadlock_after_a_minute():
    in_subgroup = IN_BARRIER._replace(collective=Collective("all_gather", "7", 51, 8))
    assert critical({4: in_subgroup}, seconds=50) == {}
    assert critical({4: in_subgroup}, seconds=70)[4].subject == "rank 4"


def test_a_long_send_and_its_receive_are_no_deadlock():
    sending, receiving = (Place(50, collective=Collective(name, "0")) for name in ("send", "recv"))
    assert critical({4: sending}, seconds=300, usual=receiving) == {}


def test_where_all_wait_alike_rank_0_alone_speaks():
    assert {rank: finding.subject for rank, finding in critical({}, seconds=490).items()} == {0: "ranks 0-15"}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(pacing, "STALLED_SECONDS", 0.3)
    monkeypatch.setattr(monitor, "_IDLE_SECONDS", 0.1)
    monkeypatch.setattr(monitor, "_TICK_SECONDS", 0.05)


def test_a_process_that_stalls_shows_its_line_as_info_until_it_goes_on(impatient, watched):
    model, opt, watch = watched
    train(model, opt, 50)
    go_on = threading.Event()
    threading.Thread(target=lambda: (wait_for(lambda: watch.findings), go_on.set())).start()
    go_on.wait(90)
    (finding,) = watch.findings
    assert (finding.kind, finding.severity, finding.source) == ("hang", "info", "go_on.wait(90)")
    wait_for(lambda: train(model, opt, 1) or watch.findings[0].withdrawn)
    assert watch.verdict == "clean"
