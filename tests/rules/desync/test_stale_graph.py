import pytest
import torch

import gradwatch
from tests.kit import loss_of, mlp, notes_of, slice_units, step, train


def test_everything_that_a_resize_leaves_behind_is_reported_together(watched):
    model, opt, watch = watched
    loss = step(model, opt)
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError, match="invalid gradient") as raised:
        loss_of(model).backward()
    assert notes_of(raised, watch) == ["stale_graph", "grad_mismatch", "state_mismatch"]
    assert "`del loss`" in watch.findings[0].fix
    assert loss.grad_fn
    watch.resync()
    train(model, opt, 3)
    assert all(finding.resolved_step for finding in watch.findings)


def test_a_resize_between_forward_and_backward(watched):
    model, opt, watch = watched
    train(model, opt, 100)
    opt.zero_grad()
    loss = loss_of(model)
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError) as raised:
        loss.backward()
    assert "stale_graph" in notes_of(raised, watch)


def test_raise_on_comes_before_torchs_error():
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, raise_on="critical")
    total = sum(step(model, opt) for _ in range(40))
    assert [finding.severity for finding in watch.findings] == ["warning"]
    slice_units(model, [0, 1, 2])
    with pytest.raises(gradwatch.FindingError, match="stale_graph") as raised:
        step(model, opt)
    assert raised.value.finding in watch.findings
    assert raised.value.__context__ is None
    assert total.grad_fn


def test_a_holder_of_bare_nodes_is_named(watched):
    model, _, watch = watched
    traced = {"loss": loss_of(model).grad_fn}
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError, match="invalid gradient"):
        loss_of(model).backward()
    assert "an old graph, kept alive by `traced`, still expects" in watch.findings[0].message
    assert traced
