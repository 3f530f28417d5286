import pytest

from gradwatch.graphs import marks
from tests.kit import expect, step


def test_a_leak_keeps_its_name_and_size_once_only_some_graphs_are_marked(monkeypatch, watched):
    monkeypatch.setattr(marks, "_EXACT_UP_TO", 64)
    monkeypatch.setattr(marks, "_MARKS_PER_DOUBLING", 16)
    model, opt, watch = watched
    total = 0
    for _ in range(2500):
        total += step(model, opt)
    finding = expect(watch, True, "graph_leak", "total", "total +=")
    assert finding.resolved_step is None
    assert int(finding.notes[0].split()[3]) == pytest.approx(9, rel=0.5)
    assert watch.latest.retained_graphs == pytest.approx(2500, rel=0.5)
