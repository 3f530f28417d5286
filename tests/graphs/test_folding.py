"""`watch.graph()`, and the pictures that come with findings."""

import subprocess
from collections import OrderedDict

import pytest
import torch
from torch import nn

import gradwatch
from gradwatch.report.reader import read_logs
from tests.kit import alarms, loss_of, mlp, slice_units, step, train
from tests.support import needs_saved_tensors, program

OUTSIDE = "outside the layers"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8), nn.Linear(8, 2, bias=False)

    def forward(self, state):
        output, state = self.lstm(torch.randn(3, 2, 4), state)
        return self.head(output).square().mean(), state


def nodes_by_box(graph, is_earlier):
    return {box.name: box.nodes for box in graph.boxes if box.is_earlier == is_earlier}


@pytest.mark.parametrize("steps", [2, 50, 3000])
def test_a_summed_loss_is_a_few_boxes_and_a_count(watched, steps):
    model, opt, watch = watched
    total = 0
    for _ in range(steps):
        total += step(model, opt)
    graph = watch.graph(total)
    one_step = {OUTSIDE: 4, "head": 2, "body": 3}
    assert (graph.holder, graph.steps, graph.nodes, graph.is_cut_short) == ("total", steps, 9 * steps + 4, False)
    assert nodes_by_box(graph, False) == one_step
    assert nodes_by_box(graph, True) == {name: nodes * (steps - 1) for name, nodes in one_step.items()}
    assert [(tie.source_operation, tie.target_operation) for tie in graph.ties] == [("Add", "Add")]
    assert steps == 2 or f"{steps:,} times" in str(graph)


def test_each_box_has_the_bytes_that_it_saved(watched):
    needs_saved_tensors()
    model, _, watch = watched
    graph = watch.graph(model(torch.randn(100, 6)).exp())
    # The batch and the tanh's result; the head saves the same result, which counts once.
    assert {box.name: box.saved_bytes for box in graph.boxes} == {OUTSIDE: 800, "head": 0, "body": 7200}
    assert (graph.steps, graph.saved_bytes, graph.ties) == (1, 8000, ())


def test_many_like_layers_share_a_box():
    model = nn.ModuleDict({"blocks": nn.Sequential(*(nn.Linear(4, 4) for _ in range(100))), "head": nn.Linear(4, 1)})
    graph = gradwatch.attach(model).graph(model.head(model.blocks(torch.ones(1, 4))))
    assert nodes_by_box(graph, False) == {"head": 2, "blocks.*": 200}


def boxes_of(**layers):
    model = nn.Sequential(OrderedDict(layers))
    graph = gradwatch.attach(model).graph(model(torch.ones(1, 4)))
    return nodes_by_box(graph, False)


def test_the_stages_of_a_resnet_share_a_box():
    stages = {f"layer{number}": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for number in range(1, 5)}
    assert boxes_of(conv1=nn.Linear(4, 4), **stages, fc=nn.Linear(4, 1)) == {"fc": 2, "layer*": 16, "conv1": 2}


def test_of_many_unlike_parts_the_largest_keep_their_names():
    small = {name: nn.Linear(4, 4) for name in "abcdef"}
    boxes = boxes_of(**small, trunk=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    assert (len(boxes), boxes["trunk"], boxes["3 other parts"]) == (5, 4, 6)


def test_a_frozen_layer_has_its_own_box():
    needs_saved_tensors()
    backbone = nn.Linear(4, 4).requires_grad_(False)
    assert boxes_of(adapter=nn.Linear(4, 4), backbone=backbone) == {"backbone": 1, "adapter": 2}


def test_a_node_that_reads_several_layers_belongs_to_their_parent():
    model = nn.ModuleDict({"trunk": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))})
    graph = gradwatch.attach(model).graph(torch.stack([layer.weight for layer in model.trunk]))
    assert nodes_by_box(graph, False) == {"trunk": 1}


def test_batches_of_validation_are_counted_where_only_some_are_marked(watched, monkeypatch):
    monkeypatch.setattr("gradwatch.graphs.marks._EXACT_UP_TO", 64)
    monkeypatch.setattr("gradwatch.graphs.marks._MARKS_PER_DOUBLING", 64)
    model, opt, watch = watched
    train(model, opt, 2)
    model.eval()
    total = 0
    for _ in range(500):
        total += loss_of(model)
    assert watch.graph(total).steps == pytest.approx(500, abs=10)


def test_a_tensor_without_a_graph_and_a_thing_that_is_no_tensor(watched):
    model, _, watch = watched
    detached = loss_of(model).detach()
    assert str(watch.graph(detached)) == "gradwatch: detached has no graph"
    with pytest.raises(TypeError, match="takes a tensor"):
        watch.graph([detached])


def test_a_name_stays_text_for_graphviz_and_in_a_notebook():
    name = '<b>"a\\N"</b> 模型'
    model = nn.ModuleDict({name: nn.Linear(2, 2)})
    graph = gradwatch.attach(model).graph(model[name](torch.ones(2)))
    drawn = subprocess.run([program("dot"), "-Tsvg"], input=graph.dot, capture_output=True, text=True, check=True)
    assert "&lt;b&gt;&quot;a\\N&quot;&lt;/b&gt; 模型" in drawn.stdout
    assert "<b>" not in graph._repr_html_()
    assert "&lt;b&gt;" in graph._repr_html_()


def test_a_leak_comes_with_its_picture_which_the_log_keeps(tmp_path):
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    with gradwatch.attach(model, opt, log_dir=tmp_path) as watch:
        for _ in range(40):
            losses.append(step(model, opt))
    (finding,) = alarms(watch)
    assert (finding.graph.holder, finding.graph.ties) == ("losses", ())
    assert finding.graph.steps >= 32
    assert [leaf.name for leaf in finding.graph.leaves] == [name for name, _ in model.named_parameters()]
    assert read_logs([tmp_path], [])[0].status.findings[0].graph == finding.graph


@pytest.mark.parametrize("kind", ["graph_growth", "graph_reused"])
def test_a_carried_state_ties_its_layer_to_the_step_before(kind):
    model, state = Recurrent(), None
    watch = gradwatch.attach(model)
    try:
        for _ in range(40):
            loss, state = model(state)
            model.zero_grad()
            loss.backward(retain_graph=kind == "graph_growth")
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
    except RuntimeError:
        assert kind == "graph_reused"
    (finding,) = alarms(watch)
    assert (finding.kind, finding.graph.carrier) == (kind, "state")
    assert [(tie.source, tie.target) for tie in finding.graph.ties] == [("lstm", "lstm")]
    assert list(nodes_by_box(finding.graph, False)) == [OUTSIDE, "head", "lstm"]
    assert list(nodes_by_box(finding.graph, True)) == ["lstm"]


def test_a_stale_graph_shows_the_shapes_that_it_pins(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    old_loss = step(model, opt)
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError):
        step(model, opt)
    (picture,) = [finding.graph for finding in watch.findings if finding.kind == "stale_graph"]
    assert (picture.holder, picture.nodes) == ("old_loss", watch.graph(old_loss).nodes)
    assert str(picture.leaves[0]) == "body.weight: (12, 6) in this graph, and (3, 6) now"
