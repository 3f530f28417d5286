import pytest
import torch

import gradwatch
from gradwatch.config import read_settings
from gradwatch.core.agent import agents
from tests.kit import mlp, train


def test_a_bad_variable_warns_and_falls_back(monkeypatch, caplog):
    monkeypatch.setenv("GRADWATCH_SAMPLE_EVERY", "often")
    monkeypatch.setenv("GRADWATCH_RUN", "night-job")
    watch = gradwatch.attach(model := mlp())
    assert "GRADWATCH_SAMPLE_EVERY must be a whole number" in caplog.text
    assert watch._agent.identity.run == "night-job"
    assert model


def test_disabled(monkeypatch):
    monkeypatch.setenv("GRADWATCH_DISABLE", "1")
    with gradwatch.attach(mlp()) as watch:
        assert (watch.findings, watch.latest, watch.url, agents()) == ([], None, None, [])


@pytest.mark.parametrize(
    ("ignore", "subjects"),
    [
        ("untracked_parameter", []),
        (["untracked_parameter:body.*"], []),
        ("untracked_parameter:*.weight", ["body.bias"]),
    ],
)
def test_ignore(ignore, subjects):
    model = mlp()
    opt = torch.optim.SGD(model.head.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt, ignore=ignore)
    train(model, opt, 5)
    assert [finding.subject for finding in watch.findings] == subjects


@pytest.mark.parametrize(
    ("variable", "value", "setting", "expected"),
    [
        ("GRADWATCH_OOM_SNAPSHOT", " True ", "oom_snapshot", True),
        ("GRADWATCH_OOM_SNAPSHOT", "y", "oom_snapshot", True),
        ("GRADWATCH_OOM_SNAPSHOT", "Off", "oom_snapshot", False),
        ("GRADWATCH_RAISE_ON", "Critical ", "raise_on", "critical"),
        ("GRADWATCH_METRICS_PORT", "OFF", "port", None),
        ("GRADWATCH_SAMPLE_EVERY", '"8"', "sample_every", 8),
        ("GRADWATCH_IGNORE", "Graph_Leak , hook_leak: Head.* ,", "ignore", ("graph_leak", "hook_leak:Head.*")),
    ],
)
def test_a_variable_as_people_type_it(monkeypatch, caplog, variable, value, setting, expected):
    monkeypatch.setenv(variable, value)
    assert getattr(read_settings(), setting) == expected
    assert not caplog.text


@pytest.mark.parametrize(
    ("variable", "value", "warning"),
    [
        ("GRADWATCH_DISABLE", "enabled", "must be 1 or 0"),
        ("GRADWATCH_DISABLED", "1", "did you mean GRADWATCH_DISABLE?"),
        ("gradwatch_disable", "1", "did you mean GRADWATCH_DISABLE?"),
        ("GRADWACH_IGNORE", "graph_leak", "did you mean GRADWATCH_IGNORE?"),
        ("GRAD_WATCH_RUN", "night", "did you mean GRADWATCH_RUN?"),
        ("GRADWATCH_LOGDIR", "logs", "did you mean GRADWATCH_LOG_DIR?"),
        ("GRADWATCH_PORT", "9000", "did you mean GRADWATCH_METRICS_PORT?"),
        ("GRADWATCH_IGNORE", "graph_leak hook_leak", "unknown kind"),
    ],
)
def test_a_variable_that_has_no_effect_is_named(monkeypatch, caplog, variable, value, warning):
    monkeypatch.setenv(variable, value)
    read_settings()
    assert f"gradwatch: {variable} " in caplog.text
    assert warning in caplog.text


def test_what_kubernetes_sets_for_a_service_is_no_mistake(monkeypatch, caplog):
    for service in ("GRADWATCH", "GRADWATCH_GRAFANA"):
        monkeypatch.setenv(f"{service}_PORT", "tcp://127.0.0.1:80")
        for suffix in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_80_TCP", "PORT_80_TCP_ADDR"):
            monkeypatch.setenv(f"{service}_{suffix}", "80")
    read_settings()
    assert not caplog.text
