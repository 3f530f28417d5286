import pytest
import torch

from tests.kit import expect, mlp, notes_of, slice_units, step, train


def test_the_error_in_a_step_has_the_note(watched):
    model, opt, watch = watched
    train(model, opt, 200)
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError, match="size of tensor a") as raised:
        step(model, opt)
    assert notes_of(raised, watch) == ["state_mismatch"]
    assert "(12, 6) to (3, 6) after step 200" in str(watch.findings[0])


def test_a_finding_resolves_after_a_repair_by_hand(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError):
        step(model, opt)
    train(model, torch.optim.Adam(model.parameters()), 3)
    assert expect(watch, True, "state_mismatch", "body.weight", ".data =").resolved_step


def test_a_checkpoint_of_another_size_in_the_optimizer(watched):
    model, opt, watch = watched
    train(model, opt, 300)
    wide = mlp(20)
    wide_opt = torch.optim.Adam(wide.parameters())
    step(wide, wide_opt)
    opt.load_state_dict(wide_opt.state_dict())
    with pytest.raises(RuntimeError):
        step(model, opt)
    expect(watch, True, "state_mismatch", "body.weight", "opt.step()")
