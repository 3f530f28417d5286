"""The requests that make a job work: who may ask, and how often."""

import json
import time
from types import SimpleNamespace

import pytest
import torch

import gradwatch
from gradwatch.cli import main
from gradwatch.sinks import questions
from gradwatch.sinks.listener import Request
from tests.kit import MIB, counting_calls, mlp, step, train
from tests.sinks.parts import get

ASKING = {"X-Gradwatch": "1"}


def post(watch, path="inspect", headers=ASKING):
    status, body = get(f"{watch.url}/{path}", headers, "POST")
    return status, json.loads(body) if status == 200 else body.decode()


def answer(watch, question):
    return post(watch, f"inspect/answer?id={question['id']}")[1]


@pytest.mark.parametrize("steps_before", [2, 700])
def test_stacks_come_at_once_and_tensors_at_the_next_event(watched, steps_before):
    model, opt, watch = watched
    cache = [torch.empty(MIB)]
    train(model, opt, steps_before)
    _, question = post(watch)
    assert any("post(watch)" in frame["source"] for frame in question["stacks"][0]["frames"])
    assert answer(watch, question) == {"is_pending": True, "step": steps_before}
    train(model, opt, 2)
    holders = {holder["name"]: holder["bytes"] for holder in answer(watch, question)["snapshot"]["holders"]}
    assert holders["cache"] == cache[0].nbytes


def test_what_grows_is_told_from_what_each_step_makes(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    _, question = post(watch, "inspect?steps=4")
    kept = []
    for _ in range(8):
        kept.append(step(model, opt).detach().repeat(100))
    assert [(h["name"], h["bytes"]) for h in answer(watch, question)["snapshot"]["holders"]] == [("kept", 4 * 400)]


def test_a_job_that_takes_no_step_says_so(watched, monkeypatch):
    monkeypatch.setattr(questions, "_PATIENCE_SECONDS", 0)
    _, _, watch = watched
    assert "no forward, backward or step" in answer(watch, post(watch)[1])["why_not"]


def test_a_stack_has_no_value_and_its_lines_are_masked(watched):
    _, _, watch = watched
    private = "a value" + " in memory"
    _, question = post(watch, headers={**ASKING, "password": "hunter2hunter2"})
    assert "password" in str(question)
    assert "hunter2" not in str(question)
    assert private not in str(question)


def test_one_question_at_a_time_until_its_asker_has_gone(watched, monkeypatch):
    _, _, watch = watched
    assert [post(watch)[0], post(watch)[0]] == [200, 409]
    assert post(watch, "inspect/answer?id=guess")[0] == 404
    monkeypatch.setattr(questions, "_ABANDONED_SECONDS", 0)
    assert post(watch)[0] == 200


def test_only_its_asker_can_withdraw_a_question(watched):
    _, _, watch = watched
    _, question = post(watch, "inspect?steps=5000")
    post(watch, "inspect/withdraw?id=guess")
    assert post(watch)[0] == 409
    post(watch, f"inspect/withdraw?id={question['id']}")
    assert post(watch)[0] == 200


def test_the_command_says_when_no_step_comes_and_ctrl_c_frees_the_job(watched, monkeypatch, capsys):
    def sleep(seconds):
        raise KeyboardInterrupt

    _, _, watch = watched
    monkeypatch.setattr(questions, "_PATIENCE_SECONDS", 600)
    monkeypatch.setattr("gradwatch.commands.inspect._SECONDS_BEFORE_HINT", -1)
    monkeypatch.setattr("gradwatch.commands.inspect.time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))
    assert main(["inspect", watch.url, "--steps", "3"]) == 130
    assert "has taken no step" in capsys.readouterr().err
    assert post(watch)[0] == 200


def test_questions_have_a_budget(watched):
    _, _, watch = watched
    assert [post(watch, "inspect/peak")[0], post(watch, "inspect/peak")[0]] == [200, 429]
    watch._agent.questions._budget.charge(60)
    assert post(watch)[0] == 429


@pytest.mark.parametrize("steps", ["-1", "1.5", "many", "100001", "9" * 5000, "%C2%B2"])
def test_a_bad_number_of_steps_is_refused(watched, steps):
    assert post(watched[2], f"inspect?steps={steps}") == (400, "steps must be a whole number from 0 to 100,000\n")


@pytest.mark.parametrize("path", questions.PATHS_OF_QUESTIONS)
def test_no_link_form_or_other_page_can_ask(watched, path):
    _, _, watch = watched
    assert get(watch.url + path, ASKING)[0] == get(watch.url + path, ASKING, "OPTIONS")[0] == 405
    for headers in ({}, {**ASKING, "Sec-Fetch-Site": "same-site"}, {**ASKING, "Host": "rebound.example"}):
        assert post(watch, path[1:], headers)[0] == 403


def test_the_token_is_needed_where_one_is_set(monkeypatch):
    monkeypatch.setenv("GRADWATCH_METRICS_TOKEN", "a-long-enough-token")
    model = mlp()
    watch = gradwatch.attach(model)
    assert post(watch)[0] == post(watch, headers={**ASKING, "Authorization": "Bearer wrong"})[0] == 401
    assert post(watch, headers={**ASKING, "Authorization": "Bearer a-long-enough-token"})[0] == 200


@pytest.mark.parametrize(
    ("client", "has_token", "is_served"),
    [("192.0.2.7", False, False), ("192.0.2.7", True, True), ("::1", False, True), ("::ffff:127.0.0.1", False, True)],
)
def test_beyond_loopback_it_takes_a_token(client, has_token, is_served):
    request = Request("/inspect", {"x-gradwatch": "1"}, client, "POST")
    assert (questions.refusal_of(request, has_token, is_local_name=True) is None) == is_served


def test_a_job_that_is_never_asked_does_no_such_work(watched):
    model, opt, _ = watched
    with counting_calls() as calls:
        train(model, opt, 100)
    assert calls
    assert not {"snapshot", "fold", "live_tensors"} & set(calls)
