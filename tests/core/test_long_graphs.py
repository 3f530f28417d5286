"""A graph that bare torch can free must not overflow the stack because it was watched. A crash needs a subprocess."""

import subprocess
import sys

import pytest

from gradwatch.probes import marks
from tests.core.kit import expect, step
from tests.support import ROOT

SETUP = """
import torch, gradwatch
from gradwatch.probes import graph
from tests.core.kit import loss_of, mlp
model = mlp()
cell = torch.nn.Tanh()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
watch = gradwatch.attach([model, cell], opt)
chain = loss_of(model)
"""
CHAINS = {
    "walked as it grows": """
for _ in range(12):
    for _ in range(10_000):
        chain = -chain
    graph.walk([chain.grad_fn])
""",
    "rollout": """
for _ in range(60_000):
    chain = cell(-chain)
""",
    "generation": """
chain.backward()
cell.eval()
for _ in range(60_000):
    chain = cell(-chain)
assert [finding.subject for finding in watch.findings] == ["chain"]
""",
}


@pytest.mark.parametrize("how", CHAINS)
def test_a_long_chain_is_freed(how):
    script = f"{SETUP}{CHAINS[how]}del chain"
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})"
    done = subprocess.run([sys.executable, "-c", prelude + script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_leak_keeps_its_name_and_size_once_only_some_graphs_are_marked(monkeypatch, watched):
    monkeypatch.setattr(marks, "_EXACT_UP_TO", 64)
    monkeypatch.setattr(marks, "_MARKS_PER_DOUBLING", 16)
    model, opt, watch = watched
    total = 0
    for _ in range(2500):
        total += step(model, opt)
    finding = expect(watch, True, "graph_leak", "total", "total +=")
    assert finding.resolved_step is None
    assert int(finding.notes[0].split()[0]) == pytest.approx(9, rel=0.5)
    assert watch.latest.retained_graphs == pytest.approx(2500, rel=0.5)
