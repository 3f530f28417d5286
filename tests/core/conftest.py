import sys

import pytest
import torch

import gradwatch


@pytest.fixture(autouse=True)
def clean_process():
    torch.manual_seed(0)
    interval = sys.getswitchinterval()
    yield
    sys.setswitchinterval(interval)


@pytest.fixture(params=[True, False], ids=["faulty", "fixed"])
def faulty(request):
    return request.param


@pytest.fixture
def watched():
    """A small network, its optimizer and their watch."""
    from tests.core.kit import mlp

    model = mlp()
    opt = torch.optim.Adam(model.parameters(), lr=1e-2)
    return model, opt, gradwatch.attach(model, opt)
