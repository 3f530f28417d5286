"""A forward's stage follows from whether a backward goes through it, whatever the script has forgotten to call."""

import itertools
import time

import pytest
import torch

import gradwatch
from gradwatch.profiling import calls, trace
from tests.kit import loss_of, mlp, step
from tests.support import needs_saved_tensors

TRAINING_ROWS = 2**10
VALIDATION_ROWS = 2**15


def profile_of(work):
    """Profiles as `gradwatch profile` does. `work` gets the model and a function that updates it with a loss."""

    def update(loss):
        opt.zero_grad()
        loss.backward()
        opt.step()

    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    with gradwatch.attach(model, opt) as watch:
        update(loss_of(model))
        agent = watch._agent
        agent.profile_next(3, ends_job=True)
        work(model, update)
    return agent.status().best_profile


def peaks(profile):
    return {peak.stage: peak.bytes for peak in profile.stages}


def epochs(calls_eval=True, calls_no_grad=True, calls_train=True, batches=3):
    """Has one step in each epoch, so that every step follows a validation."""

    def work(model, update):
        for _ in range(3):
            if calls_eval:
                model.eval()
            with torch.set_grad_enabled(not calls_no_grad):
                for _ in range(batches):
                    loss_of(model, VALIDATION_ROWS).item()
            if calls_train:
                model.train()
            update(loss_of(model, TRAINING_ROWS))

    return work


@pytest.mark.parametrize("batches", [1, 6])
@pytest.mark.parametrize("habits", list(itertools.product([True, False], repeat=3))[1:], ids=str)
def test_the_training_has_the_same_profile_whatever_is_forgotten(habits, batches):
    needs_saved_tensors()
    right, profile = profile_of(epochs()), profile_of(epochs(*habits, batches))
    assert (profile.modules, profile.batch_size) == (right.modules, TRAINING_ROWS)
    assert peaks(profile)["train"] == pytest.approx(peaks(right)["train"], rel=0.02)
    assert max(phase.peak_bytes or 0 for phase in profile.phases) == peaks(profile)["train"]
    _, calls_no_grad, _ = habits
    assert profile.stages[0].stage == "evaluate"
    assert profile.advice[0].kind == ("evaluation_batch" if calls_no_grad else "no_grad")


def test_steps_in_eval_mode_are_no_evaluation():
    needs_saved_tensors()
    right, profile = (
        profile_of(lambda model, update, mode=mode: [update(loss_of(model.train(mode), 999)) for _ in range(3)])
        for mode in (True, False)
    )
    assert (peaks(profile), profile.modules, profile.outcomes) == (peaks(right), right.modules, right.outcomes)


def test_a_model_that_is_never_put_in_training_mode_trains_after_its_validation():
    """So it is with a model from `from_pretrained`."""
    model = mlp().eval()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    for _ in range(2):
        watch.profile_next_step()
        with torch.no_grad():
            loss_of(model, 4)
        loss_of(model, TRAINING_ROWS).backward()
        opt.step()
    assert [peak.stage for peak in watch.profile.stages][:1] == ["train"]
    assert watch.profile.batch_size == TRAINING_ROWS
    assert peaks(watch.profile)["evaluate"] < peaks(watch.profile)["train"] / 5


def test_a_long_validation_with_graphs_leaves_room_for_the_step_after_it(monkeypatch):
    needs_saved_tensors()
    right = profile_of(epochs())
    monkeypatch.setattr(calls, "_MAX_ENTRIES", 100)
    assert profile_of(epochs(calls_no_grad=False, calls_train=False, batches=40)).modules == right.modules


def detached_target(model, update):
    target = loss_of(model, TRAINING_ROWS).detach()
    update(loss_of(model, TRAINING_ROWS) - target)


def last_forward_has_the_first_backward(model, update):
    first, second, last = (loss_of(model, TRAINING_ROWS) for _ in range(3))
    last.backward()
    update(first + second)


def another_part_runs_unused(model, update):
    for _ in range(2):
        model.head(torch.ones(VALIDATION_ROWS, model.head.in_features))
    update(model.body(torch.ones(TRAINING_ROWS, 6)).sum())


def burn_in(model, update):
    for _ in range(4):
        model(torch.ones(TRAINING_ROWS, 6))
    update(loss_of(model, TRAINING_ROWS))


def skipped_batches(model, update):
    for _ in range(3):
        loss = loss_of(model, TRAINING_ROWS)
    update(loss)


@pytest.mark.parametrize(
    "train_step",
    [detached_target, last_forward_has_the_first_backward, another_part_runs_unused, burn_in, skipped_batches],
)
def test_other_forwards_of_a_step_are_no_evaluation(train_step):
    profile = profile_of(lambda *both: [train_step(*both) for _ in range(3)])
    assert set(peaks(profile)) == {"train", "other"}


def test_a_validation_with_the_trainings_batch_size_shows_in_its_line():
    def work(model, update):
        update(loss_of(model, TRAINING_ROWS))
        sum(model(torch.ones(TRAINING_ROWS, 6)).sum() for _ in range(20))
        for _ in range(2):
            update(loss_of(model, TRAINING_ROWS))

    profile = profile_of(work)
    assert (profile.stages[0].stage, profile.advice[0].kind) == ("evaluate", "no_grad")


def test_a_validation_that_is_too_long_to_record_is_not_said_to_be_absent(monkeypatch):
    def work(model, update):
        for validations in (0, 40, 0, 0):
            for _ in range(validations):
                loss_of(model, VALIDATION_ROWS)
            update(loss_of(model))

    monkeypatch.setattr(trace, "_MAX_STRETCHES", 40)
    notes = " ".join(profile_of(work).notes)
    assert "step 3 and what ran before it may need more memory" in notes and "no evaluation" not in notes


@pytest.mark.parametrize(("forwards", "stage"), [(2, "train"), (5, "evaluate")])
def test_last_forwards_are_a_validation_only_if_they_are_more_than_a_step_has(forwards, stage):
    def work(model, update):
        update(loss_of(model) + loss_of(model))
        for _ in range(forwards):
            loss_of(model, VALIDATION_ROWS)

    profile = profile_of(work)
    assert profile.stages[0].stage == stage
    assert any("did not end" in note for note in profile.notes) == (stage == "train")


@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_validations_time_is_not_the_next_steps(watched, has_gradients):
    model, opt, watch = watched
    step(model, opt)
    watch.profile_next_step()
    with torch.set_grad_enabled(has_gradients):
        for _ in range(4):
            loss_of(model, 2**17)
    began = time.perf_counter()
    loss_of(model).backward()
    seconds = time.perf_counter() - began
    opt.step()
    data, forward, *_ = watch.profile.phases
    assert data.seconds is None
    assert 0 < forward.seconds < seconds
