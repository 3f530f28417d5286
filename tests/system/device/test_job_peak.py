"""`watch.peak` and the profile's stages against the allocator."""

import pytest
import torch
from torch import nn

import gradwatch


@pytest.mark.cuda
def test_the_peak_is_the_allocators_and_outlasts_the_users_reset(device):
    model = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 1)).to(device.first)
    opt = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    watch = gradwatch.attach(model, opt)
    for step in range(1, 41):
        opt.zero_grad()
        model.train()(torch.ones(8, 32, device=device.first)).mean().backward()
        opt.step()
        if step == 30:
            watch.profile_next_step()
            with torch.no_grad():
                model.eval()(torch.ones(40_000, 32, device=device.first))
        if step == 31:
            highest, profile = torch.cuda.max_memory_allocated(), watch.profile
            torch.cuda.reset_peak_memory_stats()
    peak = watch.peak
    assert (peak.bytes, peak.device, peak.stage, peak.step) == (highest, device.first, "evaluate", 30)
    assert torch.cuda.max_memory_allocated() < highest
    assert (profile.stages[0].stage, profile.peak_bytes) == ("evaluate", pytest.approx(highest, rel=0.02))


@pytest.mark.cuda
def test_a_save_after_the_last_evaluation_is_no_step_of_training(device):
    model = nn.Linear(32, 1).to(device.first)
    opt = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    with gradwatch.attach(model, opt) as watch:
        for _ in range(5):
            model(torch.ones(8, 32, device=device.first)).mean().backward()
            opt.step()
        with torch.no_grad():
            model.eval()(torch.ones(8, 32, device=device.first))
        opt.state_dict()
        torch.ones(2**25, device=device.first)
    assert (watch.peak.stage, watch.peak.step) == ("other", 5)
