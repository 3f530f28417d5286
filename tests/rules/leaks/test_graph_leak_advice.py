"""The fix names the tensor to detach, and a graph that no variable holds is named by its cycle."""

import collections
import sys
import types

import pytest
import torch

from tests.kit import alarms, expect, loss_of, step
from tests.support import needs_saved_tensors


def test_the_tensor_among_a_lines_variables(watched):
    model, opt, watch = watched
    total, rows = 0, torch.tensor(8)
    for _ in range(40):
        result = types.SimpleNamespace(loss=step(model, opt))
        total += result.loss * rows
    assert expect(watch, True, "graph_leak", "total", "total +=").fix.startswith("add result.loss.item() or")


def test_the_tensor_that_a_caller_hands_to_a_meter(watched):
    class Meter:
        total = 0

        def update(self, value, rows):
            self.total += value * rows

    model, opt, watch = watched
    meter = Meter()
    for _ in range(40):
        loss = step(model, opt)
        meter.update(loss, 8)
    fix = expect(watch, True, "graph_leak", "meter.total", "self.total +=").fix
    assert fix.startswith("pass loss.item() or loss.detach() instead at ")
    assert fix.endswith("meter.update(loss, 8)")


def test_the_result_of_a_call(watched):
    model, opt, watch = watched
    total = 0
    for _ in range(40):
        total += step(model, opt)
    assert expect(watch, True, "graph_leak", "total", "total +=").fix == "add step(model, opt).detach() instead"


def test_no_number_is_offered_where_the_line_needs_a_tensor(watched):
    model, opt, watch = watched
    curve = torch.zeros(0)
    for _ in range(40):
        loss = step(model, opt)
        curve = torch.cat([curve, loss.view(1)])
    assert expect(watch, True, "graph_leak", "curve", "torch.cat").fix == "use loss.detach() instead"


def test_a_dictionary_of_losses(watched):
    model, opt, watch = watched
    log = []
    for _ in range(40):
        parts = {"main": step(model, opt)}
        log.append(parts)
    assert "each tensor in `parts`" in expect(watch, True, "graph_leak", "log", "log.append").fix


def test_a_tensor_that_is_written_with_what_was_read_from_it(watched, faulty):
    def clamp(output):
        boxes = output.clone()
        boxes[:, 1] = torch.maximum(boxes[:, 1] if faulty else boxes[:, 1].clone(), torch.zeros(8))

    needs_saved_tensors()
    model, opt, watch = watched
    for _ in range(40):
        output = model(torch.randn(8, 6))
        clamp(output)
        opt.zero_grad()
        output.square().mean().backward()
        opt.step()
    finding = expect(watch, faulty, "graph_leak", "boxes", "boxes[:, 1] =")
    assert not faulty or "boxes.clone()" in finding.fix


@pytest.mark.parametrize("others", [0, 3000])
def test_a_pack_hook_that_returns_its_tensor(watched, faulty, others):
    """Other tensors with graphs, such as views of a trainable table, must not crowd the leaked ones out of the scan."""
    needs_saved_tensors()
    model, opt, watch = watched
    _rows = torch.ones(others, 1, requires_grad=True).unbind()
    for _ in range(40):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t if faulty else t.detach(), lambda t: t):
            output = model(torch.randn(8, 6))
            output.softmax(1)
        opt.zero_grad()
        output.square().mean().backward()
        opt.step()
    expect(watch, faulty, "graph_leak", "saved_tensors_hooks", "saved_tensors_hooks(")


def test_a_hook_on_a_node_that_refers_to_its_output(watched, faulty):
    def train_step():
        loss = loss_of(model)
        shown = loss if faulty else loss.detach()
        loss.grad_fn.register_hook(lambda *_: shapes.add(shown.shape))
        opt.zero_grad()
        loss.backward()
        opt.step()

    model, opt, watch = watched
    shapes = set()
    for _ in range(140):
        train_step()
    expect(watch, faulty, "graph_leak", "shown", "register_hook(")


@pytest.mark.parametrize("steps", [70, 300])
def test_a_harmless_window_does_not_hide_an_unknown_holder(watched, monkeypatch, steps):
    model, opt, watch = watched
    recent = collections.deque(maxlen=20)
    monkeypatch.setattr(sys, "hidden_from_search", [], raising=False)
    for _ in range(steps):
        recent.append(step(model, opt))
        sys.hidden_from_search.append(recent[-1])
    watch.detach()
    assert [finding.subject for finding in alarms(watch)] == ["unknown holder"]
