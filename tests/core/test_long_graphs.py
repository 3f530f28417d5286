"""A graph that bare torch can free must not overflow the stack because it was watched. A crash needs a subprocess."""

import subprocess
import sys

import pytest

from tests.support import ROOT

SETUP = """
import torch, gradwatch
from gradwatch.probes import depth, graph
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
assert depth.allowance() == 0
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
    script = f"{SETUP}{CHAINS[how]}del chain\nassert depth.allowance() == depth.MOST_NODES"
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})"
    done = subprocess.run([sys.executable, "-c", prelude + script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
