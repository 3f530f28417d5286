import torch
from torch import nn

import gradwatch
from gradwatch import Finding
from gradwatch.config import Settings
from gradwatch.core.findings import MOST_FINDINGS, Findings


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
