"""The peak of each stage, the advice for the highest, and plans for a budget."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch
from benchmarks import plans
from benchmarks import profile_accuracy as bench
from gradwatch.module_tree import ModuleProfile
from gradwatch.plans import Lever, Outcome, make_plan
from gradwatch.profiles import module_rows, plan_for
from tests.kit import MIB, loss_of, step, train
from tests.profiling.test_accuracy import MODELS
from tests.support import needs_saved_tensors


def profile_after(watched, between, rows=8):
    model, opt, watch = watched
    train(model, opt, 2)
    watch.profile_next_step()
    between()
    loss_of(model.train(), rows).backward()
    opt.step()
    return watch.profile


def kinds(profile):
    return [tip.kind for tip in profile.advice if tip.kind != "data"]


@pytest.mark.parametrize("batches", [1, 4])
def test_an_evaluation_leads_with_its_line_its_tensors_and_its_own_advice(watched, batches):
    def evaluate(rows=2**16):
        with torch.no_grad():
            for _ in range(batches):
                watched[0].eval()(torch.ones(rows, 6))

    profile = profile_after(watched, evaluate)
    top = profile.stages[0]
    assert (top.stage, top.step, top.bytes) == ("evaluate", 2, profile.peak_bytes)
    assert top.bytes == pytest.approx(2**16 * 4 * (6 + 12 + 12), rel=0.01)
    assert top.location.endswith(f":{evaluate.__code__.co_firstlineno + 3}")
    assert {"`body`", "`act`"} <= {allocation.maker for allocation in profile.largest}
    assert (kinds(profile)[0], profile.largest_batch) == ("evaluation_batch", None)
    assert "halve_batch" not in kinds(profile)
    halved = profile_after(watched, lambda: evaluate(2**15))
    assert profile.peak_bytes - halved.peak_bytes == pytest.approx(profile.advice[0].saves_bytes, rel=0.05)


def test_predictions_that_pile_up_are_told_from_the_batch(watched):
    def evaluate():
        with torch.no_grad():
            return [watched[0].eval()(torch.ones(512, 6)).repeat(1, 100) for _ in range(12)]

    assert kinds(profile_after(watched, evaluate)) == ["predictions"]


def test_what_is_made_after_an_evaluation_is_not_its_predictions(watched):
    def evaluate():
        with torch.no_grad():
            features = torch.cat([watched[0].eval()(torch.ones(256, 6)) for _ in range(8)])
            (features @ features.T).max()

    profile = profile_after(watched, evaluate)
    assert (profile.stages[0].stage, kinds(profile)) == ("evaluate", [])


def test_the_advice_names_the_largest_batch_of_an_evaluation(watched):
    def evaluate():
        with torch.no_grad():
            for rows in [8] * 6 + [2**16, 100]:
                watched[0].eval()(torch.ones(rows, 6))

    assert profile_after(watched, evaluate).advice[0].text == "evaluate in batches of 32,768, not 65,536"


def test_an_evaluation_that_builds_graphs_is_told_so(watched):
    profile = profile_after(watched, lambda: [loss_of(watched[0].eval(), 2**14) for _ in range(3)] and None)
    assert (profile.stages[0].stage, kinds(profile)) == ("evaluate", ["no_grad"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("part", ["", "body"])
def test_an_evaluation_needs_no_eval_mode_and_may_call_only_a_part(watched, mode, part):
    def evaluate():
        with mode():
            watched[0].get_submodule(part)(torch.ones(2**16, 6))

    profile = profile_after(watched, evaluate)
    assert (profile.stages[0].stage, kinds(profile)[0]) == ("evaluate", "evaluation_batch")


def test_a_reentrant_checkpoint_around_the_model_is_part_of_the_training(watched):
    model, opt, watch = watched
    for _ in range(3):
        watch.profile_next_step()
        checkpoint(model, torch.ones(999, 6, requires_grad=True), use_reentrant=True).mean().backward()
        opt.step()
    assert {peak.stage for peak in watch.profile.stages} == {"train", "other"}


@pytest.mark.parametrize("is_in_training_mode", [False, True])
def test_a_teacher_is_part_of_the_training(is_in_training_mode):
    student, teacher = nn.Linear(4, 4), nn.Linear(4, 4).train(is_in_training_mode)
    opt = torch.optim.SGD(student.parameters(), lr=0.1)
    watch = gradwatch.attach([student, teacher], opt)
    for _ in range(3):
        watch.profile_next_step()
        with torch.no_grad():
            target = teacher(torch.ones(999, 4))
        (student(torch.ones(999, 4)) - target).mean().backward()
        opt.step()
    assert {peak.stage for peak in watch.profile.stages} == {"train", "other"}


def test_a_copy_between_steps_gets_no_advice_on_the_batch(watched):
    profile = profile_after(watched, lambda: torch.ones(MIB).numpy().tobytes(), rows=1000)
    assert (profile.stages[0].stage, kinds(profile), profile.largest_batch) == ("other", ["other_work"], None)


def test_a_smaller_evaluation_leaves_the_advice_to_the_training(watched):
    needs_saved_tensors()
    profile = profile_after(watched, torch.no_grad()(lambda: loss_of(watched[0].eval())), rows=2**14)
    assert profile.stages[0].stage == "train" and "halve_batch" in kinds(profile) and profile.largest_batch


def test_the_state_is_named_where_it_is_much_of_the_peak():
    model = nn.Sequential(nn.Linear(6, 4096), nn.Linear(4096, 2))
    opt = torch.optim.AdamW(model.parameters())
    watch = gradwatch.attach(model, opt)
    step(model, opt)
    watch.profile_next_step()
    loss_of(model, rows=1).backward()
    opt.step()
    assert {"fused_update", "smaller_state"} <= set(kinds(watch.profile))
    assert watch.profile.largest_batch is None


@pytest.mark.parametrize(("name", "shares"), [("gpt", (0.8, 0.35)), ("resnet", (0.8, 0.6))])
def test_a_plan_that_is_followed_fits_and_keeps_its_promise(name, shares):
    needs_saved_tensors()
    job = dataclasses.replace(MODELS[name], clears_first=False)
    for plan in plans.plans_for(job, shares):
        peak = bench.allocator_peak(plans.followed(job, plan))
        assert plan.fits and peak <= plan.budget_bytes
        assert peak == pytest.approx(plan.moves[-1].peak_bytes, rel=0.1)


def profile_for_a_plan(model, optimizers, train_step):
    with gradwatch.attach(model, optimizers) as watch:
        for index in range(5):
            if index == 2:
                watch._agent.profile_next(3, ends_job=True)
            train_step()
    return watch.profile


def plan_at(profile, share):
    return plan_for(profile, int(share * profile.peak_bytes))


@pytest.mark.parametrize(("copied", "fits"), [(0, True), (8 * MIB, False)])
def test_the_last_steps_output_is_no_floor_for_a_plan_but_a_copy_between_steps_is(copied, fits):
    def train_step():
        nonlocal logits
        torch.ones(copied, dtype=torch.uint8)
        logits = model(torch.ones(512, 6))
        opt.zero_grad()
        nn.functional.cross_entropy(logits, torch.zeros(512, dtype=torch.long)).backward()
        opt.step()

    needs_saved_tensors()
    model, logits = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4000)), None
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    profile = profile_for_a_plan(model, opt, train_step)
    assert profile.stages[1].bytes > 0.2 * profile.peak_bytes
    assert plan_at(profile, 0.2).fits == fits


def test_a_second_optimizers_update_is_training():
    def profile_of(**options):
        def train_step():
            model.zero_grad()
            model(torch.ones(1, 1000)).sum().backward()
            for opt in optimizers:
                opt.step()

        model = nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 1000))
        optimizers = [torch.optim.Adam(layer.parameters(), **options) for layer in model]
        return profile_for_a_plan(model, optimizers, train_step)

    plan = plan_at(profile_of(), 0.9)
    assert [move.lever.kind for move in plan.moves] == ["fused_update"]
    assert plan.moves[0].peak_bytes == pytest.approx(profile_of(fused=True).peak_bytes, rel=0.05)


def test_a_list_of_images_is_a_batch():
    class Detector(nn.Sequential):
        def forward(self, images):
            return super().forward(torch.stack(images)).mean()

    def train_step():
        model([torch.ones(3, 8, 8) for _ in range(16)]).backward()
        opt.step()

    model = Detector(nn.Conv2d(3, 4, 3))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    assert profile_for_a_plan(model, opt, train_step).batch_size == 16


LEVERS = [Lever("cheap", "", 1), Lever("dear", "", 5), Lever("scoring", "", 1)]
OUTCOMES = [
    Outcome("train", ("cheap",), 800),
    Outcome("train", ("dear",), 600),
    Outcome("train", ("cheap", "dear"), 400),
    Outcome("evaluate", ("scoring",), 300),
]


@pytest.mark.parametrize(
    ("budget", "moves", "fits"),
    [
        (1000, [], True),
        (900, [("cheap", 800)], True),
        (810, [("dear", 700)], True),
        (500, [("dear", 700), ("cheap", 700), ("scoring", 400)], True),
        (200, [("dear", 700), ("cheap", 700), ("scoring", 400)], False),
    ],
)
def test_a_plan_takes_the_cheapest_changes_that_make_every_stage_fit(budget, moves, fits):
    plan = make_plan(budget, {"train": 1000, "evaluate": 700}, LEVERS, OUTCOMES)
    assert ([(move.lever.kind, move.peak_bytes) for move in plan.moves], plan.fits) == (moves, fits)
    assert ("no change with" in str(plan)) != fits


def test_a_heavy_block_has_a_row_and_small_ones_share_one():
    blocks = [ModuleProfile(f"blocks.{index}", 1, 9000 if index == 27 else 100, kind="Block") for index in range(40)]
    others = [ModuleProfile(f"layer_{index}", 1, 10) for index in range(600)]
    rows = {row[0].strip(): row[3] for row in module_rows([*blocks, *others])}
    assert (rows["blocks.27 (Block)"], rows["(600 smaller)"]) == ("8.8 KiB", "5.9 KiB")
