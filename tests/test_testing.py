import contextlib
import os

import pytest
import torch
from torch import nn

from gradwatch.testing import expect_healthy
from tests.kit import mlp, step


@pytest.fixture
def model():
    return nn.Linear(4, 4)


def train(model, leak=False, steps=60):
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    history = []
    for _ in range(steps):
        loss = model(torch.ones(4)).square().sum()
        opt.zero_grad(set_to_none=False)
        loss.backward()
        opt.step()
        history.append(loss if leak else loss.item())


def test_a_healthy_loop_passes(model):
    with expect_healthy(model) as watch:
        train(model)
    assert (watch.latest.step, watch.url) == (60, None)


def test_a_leak_fails_with_the_diagnosis_and_leaves_no_file(model, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWATCH_LOG_DIR", "logs")
    with pytest.raises(AssertionError, match=r"(?s)graph_leak.*`history`.*history\.append"), expect_healthy(model):
        train(model, leak=True)
    assert os.listdir(tmp_path) == []


def test_an_ignored_finding_passes(model):
    with expect_healthy(model, ignore="graph_leak:hist*") as watch:
        train(model, leak=True)
    assert watch.latest.retained_graphs > 50


def test_a_crash_that_gradwatch_can_explain_fails_with_both(model):
    with pytest.raises(AssertionError, match="grad_mismatch") as caught, expect_healthy(model):
        train(model, steps=2)
        model.weight.data, model.bias.data = model.weight.data[:3].clone(), model.bias.data[:3].clone()
        train(model, steps=2)
    assert isinstance(caught.value.__cause__, RuntimeError)


def test_any_other_error_passes_through(model):
    with pytest.raises(KeyError), expect_healthy(model):
        raise KeyError


def test_a_block_that_never_uses_the_model_cannot_pass(model):
    with pytest.raises(AssertionError, match="saw no forward"), expect_healthy(model):
        train(nn.Linear(4, 4), steps=3)


def test_validation_alone_can_be_checked_whatever_the_environment_says(model, monkeypatch):
    monkeypatch.setenv("GRADWATCH_DISABLE", "1")
    monkeypatch.setenv("GRADWATCH_IGNORE", "graph_leak")
    model.eval()
    with expect_healthy(model), torch.no_grad():
        outputs = [model(torch.ones(4)) for _ in range(100)]
    with pytest.raises(AssertionError, match="graph_leak"), expect_healthy(model):
        for _ in range(100):
            outputs.append(model(torch.ones(4)))


def test_a_bad_severity_is_refused(model):
    with pytest.raises(ValueError, match="fail_on must be one of"), expect_healthy(model, fail_on="fatal"):
        pass


def test_with_no_arguments_it_watches_whatever_trains(faulty):
    kept = []
    with pytest.raises(AssertionError, match="`kept` keeps") if faulty else contextlib.nullcontext(), expect_healthy():
        model = mlp()
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(60):
            loss = step(model, opt)
            kept.append(loss if faulty else loss.item())


def test_with_no_arguments_a_block_that_trains_nothing_fails():
    with pytest.raises(AssertionError, match="of any model, so nothing was checked"), expect_healthy():
        pass
