import torch
from torch import nn

import gradwatch
from tests.kit import loss_of


def test_a_graph_a_million_nodes_deep(watched, caplog):
    model, opt, watch = watched
    loss = loss_of(model)
    for _ in range(1_000_000):
        loss = -loss
    loss.backward()
    opt.step()
    assert watch.latest.nodes_built > 1_000_000
    assert watch.latest.graph_nodes is None
    assert "so its nodes and saved bytes are not counted (the limit is 24,000 nodes)" in caplog.text
    assert not watch.findings


def test_graph_nodes_equal_an_independent_walk():
    def reach(node, seen):
        if node is not None and node not in seen:
            seen.add(node)
            for child, _ in node.next_functions:
                reach(child, seen)
        return seen

    model = nn.TransformerEncoderLayer(8, 2, 16)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    loss = model(torch.randn(5, 2, 8)).square().mean()
    loss.backward()
    opt.step()
    nodes = reach(loss.grad_fn, set())
    assert watch.latest.graph_nodes == len(nodes) > 50
    assert watch.latest.nodes_built >= len(nodes) - len(list(model.parameters()))
