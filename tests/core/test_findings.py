import contextlib

import pytest
import torch
from torch import nn

import gradwatch
from gradwatch import Finding
from gradwatch.commands.gate import give_verdict
from gradwatch.config import Settings
from gradwatch.core import listeners
from gradwatch.core.findings import MOST_FINDINGS, Findings
from gradwatch.report import summary
from gradwatch.report.reader import read_logs
from gradwatch.rules.base import Rule
from gradwatch.rules.leaks import hook_leak
from gradwatch.status import Ending
from gradwatch.support import messages
from gradwatch.testing import expect_healthy


def test_a_new_finding_on_every_step():
    model, found = nn.ModuleDict(), []
    opt = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)
    watch = gradwatch.attach(model, opt, on_finding=found.append)
    for index in range(MOST_FINDINGS + 20):
        model.clear()
        model[f"layer{index}"] = layer = nn.Linear(2, 2, bias=False)
        layer.weight.grad = torch.zeros(2, 2)
        layer.weight.data = torch.ones(1, 2)
        (layer.weight @ torch.ones(2)).sum().backward()
        opt.step()
    assert len(found) == MOST_FINDINGS + 20
    assert [each.subject for each in watch.findings] == [each.subject for each in found[20:]]


def test_an_open_finding_that_is_dropped_for_room_is_not_told_again():
    findings = Findings(Settings(), lambda: 1)
    wrong = {str(n): Finding("hook_leak", "warning", str(n), "message", "fix") for n in range(MOST_FINDINGS + 10)}
    for _ in range(3):
        findings.report("scope", wrong)
    assert (len(findings.all), len(findings.news)) == (MOST_FINDINGS, len(wrong))


class Doubt(Rule):
    """Suspects the run in step 3, and in step 6 takes that back or sees it fixed."""

    kind = hook_leak.KIND
    is_disproved = True

    def before_update(self, step, update):
        if update.step == 3:
            self.report({"cause": self.kind.finding("critical", "`head`", "it looks wrong", fix="mend it")}, "doubt")
        if update.step >= 6:
            if self.is_disproved:
                self.withdraw("`head` had its turn", "doubt")
            self.report({}, "doubt")


@pytest.fixture
def doubt(monkeypatch):
    monkeypatch.setattr(listeners, "RULES", (*listeners.RULES, Doubt))


def test_a_withdrawn_finding_no_longer_counts(doubt, tmp_path, caplog):
    model = nn.Linear(4, 2)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradwatch.attach(model, opt, sample_every=1, log_dir=tmp_path) as watch:
        _train(model, opt, 4)
        assert watch.verdict == "findings"
        _train(model, opt, 6)
    (finding,) = watch.findings
    assert (finding.severity, finding.step, finding.resolved_step) == ("info", 3, 6)
    assert str(finding).count("note: withdrawn: `head` had its turn") == 1
    assert watch.verdict == "clean"
    (recording,) = read_logs([tmp_path], [])
    assert recording.status.findings == (finding,)
    assert "withdrawn at step 6: `head` had its turn" in summary.as_text([recording])
    assert give_verdict([recording.status], 0, Ending(), "info", None) == 0
    messages.flush()
    assert caplog.text.count("gradwatch withdrawn[hook_leak] step 6: `head`: `head` had its turn") == 1


@pytest.mark.parametrize("is_disproved", [True, False])
def test_only_a_withdrawn_finding_passes_a_test(doubt, monkeypatch, is_disproved):
    monkeypatch.setattr(Doubt, "is_disproved", is_disproved)
    model = nn.Linear(4, 2)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    outcome = contextlib.nullcontext() if is_disproved else pytest.raises(AssertionError, match="it looks wrong")
    with outcome, expect_healthy(model, opt, fail_on="info"):
        _train(model, opt, 10)


def test_a_fixed_finding_counts_though_its_return_is_withdrawn():
    findings = Findings(Settings(), lambda: 1)
    wrong = {"cause": Finding("hook_leak", "warning", "subject", "message", "fix")}
    for stated in (wrong, {}, wrong):
        findings.report("scope", stated)
    findings.withdraw("scope", "it was not so")
    (finding,) = findings.all
    assert finding.counts_as("warning") and finding.resolved_step


def test_a_withdrawn_finding_that_returns_is_news_again():
    findings = Findings(Settings(), lambda: 1)
    wrong = {"cause": Finding("hook_leak", "warning", "subject", "message", "fix")}
    findings.report("scope", wrong)
    findings.withdraw("scope", "it was not so")
    findings.report("scope", wrong)
    assert [(news.finding.withdrawn, news.loud) for news in findings.news] == [(True, False), (False, True)]
    assert findings.all[0].notes == ()


def _train(model, opt, steps):
    for _ in range(steps):
        opt.zero_grad()
        model(torch.randn(3, 4)).sum().backward()
        opt.step()
