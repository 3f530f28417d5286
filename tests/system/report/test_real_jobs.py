"""What the page and the saved report say of real jobs, in Chromium. $SCREENSHOTS is a folder for each state."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlsplit

import psutil
import pytest
import torch
from selenium.webdriver import Keys
from torch import nn

import gradwatch
from gradwatch.cli import main
from gradwatch.read.graph import READS_SAVED
from gradwatch.support import pacing
from tests.kit import MIB, mlp, step, train
from tests.support import wait_for
from tests.system.forks import forked, started
from tests.system.report.browser import emulate, follow, open_saved, texts
from tests.system.scripts import write

JOB = """
    import sys, torch, gradwatch
    from tests.kit import mlp, train

    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, run="script", log_dir="logs", port=int(sys.argv[1]))
    train(model, opt, 20)
    print(watch.url, flush=True)
    order = input()
    ratio = 1 / 0 if order == "raise" else sys.exit(order)
"""
DETACHING_JOB = """
    import torch, gradwatch
    from tests.kit import mlp, train

    def end(order):
        if order != "return":
            raise OSError if order == "raise" else SystemExit(1)

    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    with gradwatch.attach(model, opt) as watch:
        train(model, opt, 20)
        print(watch.url, flush=True)
        input()
    end(input())
"""


@pytest.fixture
def start():
    with ExitStack() as running:

        def start_job(port=0, script=JOB):
            job = running.enter_context(started(write("train.py", script), port))
            running.callback(job.kill)
            return job, job.stdout.readline().strip()

        yield start_job


def says(browser, word, name=None):
    """Waits for this verdict, and returns all that its card holds."""
    wait_for(lambda: texts(browser, "#state") == [word])
    for width, scheme in [(1200, "light"), (390, "dark"), (1200, "light")] * bool(
        name and os.environ.get("SCREENSHOTS")
    ):
        emulate(browser, width, scheme, 1300)
        time.sleep(0.3)
        browser.save_screenshot(f"{os.environ['SCREENSHOTS']}/{name}-{width}.png")
    is_green = browser.find_element("id", "standing").get_attribute("class") == "card good"
    assert is_green == (word in ("running", "finished clean"))
    return texts(browser, "#standing")[0]


def tiles(browser):
    return dict(zip(texts(browser, "#tiles dt"), texts(browser, "#tiles > div"), strict=True))


def series(browser, column):
    return browser.execute_script("const c = charts.watch.columns; return [c.step, c[arguments[0]]]", column)


def network(**settings):
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    return model, opt, gradwatch.attach(model, opt, **settings)


def test_a_script_that_raises_has_failed_with_its_error_and_line(browser, start, tmp_path, capsys):
    job, url = start()
    browser.get(url)
    assert "20 steps so far" in says(browser, "running", "running")
    job.communicate("raise\n")
    parts = "ZeroDivisionError: division by zero", "train.py:11", "ratio = 1 / 0"
    assert all(part in says(browser, "failed", "failed") for part in parts)
    wait_for(lambda: f"Its log is in {tmp_path / 'logs'}" in says(browser, "failed"))
    open_saved(browser, tmp_path / "logs")
    assert all(part in says(browser, "failed") and part in text for text in [capsys.readouterr().out] for part in parts)


def test_an_exit_with_a_message_is_a_failure_with_that_message(capsys):
    forked(write("train.py", JOB), 0, stdin="no more data\n")
    main(["report", "logs"])
    assert capsys.readouterr().out.startswith(
        "run script: failed: after 20 steps, SystemExit: no more data, at train.py:11"
    )


def test_another_job_on_the_port_is_offered_and_when_it_is_killed_it_is_lost(browser, start, tmp_path):
    model, opt, watch = network(run="first")
    train(model, opt, 5)
    follow(browser, watch)
    watch.detach()
    wait_for(lambda: "It kept no log" in says(browser, "watch ended"))
    job, _ = start(urlsplit(watch.url).port)
    wait_for(
        lambda: texts(browser, "#successor:not([hidden]) span") == ["Another job has used this port: script, running."]
    )
    assert "5 steps" in says(browser, "watch ended", "successor") and texts(browser, "#run") == ["first"]
    browser.find_element("css selector", "#successor button").click()
    # The page may have last heard from the job while it was still stepping.
    wait_for(lambda: "20 steps" in says(browser, "running"))
    assert texts(browser, "#run") == ["script"]
    wait_for(lambda: b'"step":20' in b"".join(map(Path.read_bytes, Path().glob("logs/*.jsonl"))))
    job.kill()
    job.wait()
    assert "20 steps so far" in says(browser, "killed or unreachable", "killed")
    open_saved(browser, tmp_path / "logs")
    assert "the log stops after 20 steps" in says(browser, "killed or unreachable").lower()


@pytest.mark.parametrize(("order", "word"), [("raise", "failed"), ("return", "finished clean"), ("exit", "partial")])
def test_the_page_hears_how_a_job_ends_after_its_watch(browser, start, order, word):
    job, url = start(script=DETACHING_JOB)
    browser.get(url)
    says(browser, "running")
    # The page has to be listening before it can be told that the watch has ended.
    wait_for(lambda: psutil.Process(job.pid).net_connections()[1:])
    print(file=job.stdin, flush=True)
    assert "The job went on" in says(browser, "watch ended", "watch-ended")
    job.communicate(order)
    assert "20 steps" in says(browser, word, f"after-watch-{order}")


def test_a_job_that_hangs_is_stalled_and_for_how_long(browser, monkeypatch):
    monkeypatch.setattr(pacing, "STALLED_SECONDS", 2)
    model, opt, watch = network()
    browser.get(watch.url)
    says(browser, "not watched", "unwatched")
    train(model, opt, 20)
    assert "No forward, backward or step of a watched model for " in says(browser, "stalled", "stalled")
    monkeypatch.undo()
    step(model, opt)
    says(browser, "running")


def test_a_hidden_tab_learns_how_a_short_job_ended(browser, tmp_path):
    model, opt, watch = network()
    follow(browser, watch)
    browser.execute_script("window.seen = []; document.onvisibilitychange = () => seen.push(document.hidden)")
    page = browser.current_window_handle
    browser.switch_to.new_window("tab")
    kept = [step(model, opt) for _ in range(60)]
    watch.detach()
    browser.close()
    browser.switch_to.window(page)
    assert browser.execute_script("return seen")[:1] == [True]
    wait_for(lambda: f"The job has gone. Its log is in {tmp_path / 'gradwatch-logs'}" in says(browser, "findings"))
    assert f"Ended after {len(kept)} steps" in says(browser, "findings", "findings") and texts(
        browser, "#findings article"
    )


def test_a_sample_is_drawn_at_its_own_step_and_says_its_age(browser):
    model, opt, watch = network(sample_every=32)
    train(model, opt, 50)
    browser.get(watch.url)
    assert "at step 32, " in tiles(browser)["Host memory"] and tiles(browser)["Host memory"].endswith(" ago")
    assert max(at for at, value in zip(*series(browser, "host"), strict=True) if value) == 32


@pytest.mark.parametrize("first", [nn.Identity(), nn.Tanh()], ids=["saved", "not saved"])
def test_a_data_set_counts_once_as_data(browser, first, tmp_path):
    data, model = torch.randn(MIB // 4, 6), nn.Sequential(first, mlp())
    opt = torch.optim.Adam(model.parameters())
    with gradwatch.attach(model, opt, log_dir=tmp_path):
        for batch in data[:80].split(8):
            opt.zero_grad()
            (model(batch) * batch[:, :2]).sum().backward()
            opt.step()
    open_saved(browser, tmp_path)
    assert set(series(browser, "data cpu")[1]) - {None} == {6 * MIB}
    assert "data" in texts(browser, ".u-label")
    if READS_SAVED:
        assert max(filter(None, series(browser, "activations cpu")[1])) < 2000


def test_one_slow_step_of_a_long_run_survives(browser, tmp_path):
    _model, opt, watch = network(log_dir=tmp_path)
    for number in range(1, 6001):
        time.sleep(1.5) if number == 1234 else None
        opt.step()
    browser.get(watch.url)
    for _ in ("live", "saved"):
        assert dict(zip(*series(browser, "seconds"), strict=True))[1234] >= 1.5
        assert tiles(browser)["Mean step time"].endswith("step 1,234")
        assert browser.execute_script("return charts.plots.find(p => p.scales.y.distr === 3).scales.y.max") >= 1.5
        watch.detach()
        open_saved(browser, tmp_path)


def test_thousands_of_changes_are_counted_by_round(browser, tmp_path, capsys):
    model = nn.ParameterList(torch.ones(8) for _ in range(1400))
    opt = torch.optim.SGD(model.parameters())
    with gradwatch.attach(model, opt, log_dir=tmp_path):
        for _ in range(3):
            opt.step()
            for each in model:
                each.data = each.data[1:]
            opt.step()
    open_saved(browser, tmp_path)
    says(browser, "finished clean", "changes")
    assert texts(browser, "#changes h2") == ["4,200 shape changes in 3 rounds"]
    assert texts(browser, "#changes summary") == [f"Step {number}: 1,400 changes" for number in (6, 4, 2)]
    assert "4,200 shape changes:\n  step 2: 1,400 changes, the first to 0" in capsys.readouterr().out


def test_each_network_of_a_gan_has_its_name_and_its_updates(browser):
    generator, critic = mlp(), mlp()
    opts = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
    watch = gradwatch.attach([generator, critic], opts)
    for _ in range(50):
        train(critic, opts[1], 2)
        step(generator, opts[0])
    browser.get(watch.url)
    says(browser, "running", "gan")
    browser.find_elements("css selector", "#watch option")[-1].click()
    assert texts(browser, "#tiles dt")[:3] == ["Steps", "Updates of generator", "Updates of critic"]
    assert texts(browser, "#tiles dd")[:3] == ["150", "50", "100"] and watch._agent.identity.model == "Sequential"


def test_watches_have_their_variables_names_and_one_that_detaches_stays_as_ended(browser):
    encoder, decoder, probe = mlp(), mlp(), mlp()
    watches = list(map(gradwatch.attach, (encoder, decoder, probe)))
    for steps, each in enumerate((encoder, decoder, probe), 1):
        train(each, torch.optim.SGD(each.parameters()), steps)
    del each
    watches[1].detach()
    browser.get(watches[0].url)
    says(browser, "running", "watches")
    assert texts(browser, "#watch option") == ["encoder · 1 step", "decoder · 2 steps · ended", "probe · 3 steps"]


def test_a_sweep_does_not_push_its_one_faulty_trial_off_the_page(browser, watched):
    for trial in range(40):
        model = mlp()
        opt = torch.optim.Adam(model.parameters())
        with gradwatch.attach(model, opt):
            kept = [step(model, opt) for _ in range(1 if trial else 60)]
    browser.get(watched[2].url)
    says(browser, "findings")
    assert kept and "graph_leak" in texts(browser, "#findings")[0]


def test_one_ranks_page_says_that_there_are_others(browser, monkeypatch, tmp_path):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    model, opt, watch = network(log_dir="logs")
    step(model, opt)
    browser.get(watch.url)
    says(browser, "running", "rank")
    (note,) = (each for each in texts(browser, "#caveats li") if "rank" in each)
    assert "rank 0 alone, one of 8 ranks" in note and f"gradwatch report {tmp_path / 'logs'}" in note


def test_with_the_token_a_person_gets_in_and_without_it_nobody(browser, monkeypatch):
    monkeypatch.setenv("GRADWATCH_METRICS_TOKEN", token := "sé cret&1")
    model, opt, watch = network(run="private")
    step(model, opt)
    browser.get(watch.url)
    field = browser.find_element("id", "token")
    wait_for(field.is_displayed)
    field.send_keys("wrong\n")
    wait_for(lambda: texts(browser, "[role=alert]") == ["That is not this job's token."])
    says(browser, "", "locked") if os.environ.get("SCREENSHOTS") else None
    assert "private" not in browser.page_source
    field.clear()
    field.send_keys(token + "\n")
    assert "1 step" in says(browser, "running") and not field.is_displayed()
    browser.execute_script("sessionStorage.clear()")
    browser.get(f"{watch.url}/?token={quote(token)}")
    assert "1 step" in says(browser, "running") and "token" not in browser.current_url and not browser.get_cookies()


def test_charts_can_be_zoomed_and_read_by_keyboard_and_by_touch(browser):
    def span():
        return browser.execute_script("return charts.plots.map(p => [p.scales.x.min, p.scales.x.max])")[-1]

    def legend():
        return texts(browser, "figure:nth-child(2) .u-value")

    model, opt, watch = network()
    kept = [step(model, opt) for _ in range(200)]
    browser.get(watch.url)
    chart = browser.find_element("css selector", "figure:nth-child(2)")
    chart.send_keys(Keys.HOME)
    wait_for(lambda: legend() == ["1", "0"])
    chart.send_keys(Keys.ARROW_RIGHT)
    wait_for(lambda: legend() == ["2", "1"])
    chart.send_keys("+")
    wait_for(lambda: span() == [0, len(kept) // 2])
    emulate(browser, 360, height=3000)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True})

    def touch(element, kinds=("touchStart", "touchEnd")):
        box = browser.execute_script("return arguments[0].getBoundingClientRect().toJSON()", element)
        points = [{"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}]
        for kind in kinds:
            browser.execute_cdp_cmd(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": points * (kind != "touchEnd")}
            )

    wait_for(lambda: browser.execute_script("return charts.plots[0].width") < 320)
    touch(browser.find_element("xpath", "//button[.='Later']"))
    wait_for(lambda: span() == [50, 150])
    touch(chart.find_element("css selector", ".u-over"))
    wait_for(lambda: 98 <= int(legend()[0]) <= 102)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False})
