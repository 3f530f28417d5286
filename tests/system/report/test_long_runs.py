"""The page of a long run, of a GAN and of several ranks, on a desktop and on a phone."""

import re

import pytest
import torch
from torch import nn

import gradwatch
from gradwatch.cli import main
from gradwatch.report import standing
from tests.kit import mlp, replace_units, step, train
from tests.support import wait_for
from tests.system.ranks.jobs import SCRIPTS, ranks
from tests.system.report.browser import emulate, open_saved, texts
from tests.system.scripts import RUN

PLOT = "const plot = charts.plots.find((each) => each.root.parentNode.firstChild.textContent.startsWith(arguments[0]));"


@pytest.fixture(params=[1200, 390])
def page(browser, request):
    emulate(browser, request.param)
    return browser


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model, kept = nn.Linear(6, 2), []
    opt = torch.optim.SGD(model.parameters(), lr=1e-3)
    with gradwatch.attach(model, opt, log_dir=folder):
        for number in range(1, 30_001):
            if 5000 <= number < 5020:
                kept.append(step(model, opt))
            else:
                step(model, opt)
                kept.clear()
    with gradwatch.attach(model, opt, log_dir=folder, run="another"):
        pass
    (path,) = [path for path in folder.iterdir() if "another" not in path.name]
    assert main(["report", str(path), "--html", str(folder / "page.html")]) == 0
    assert main(["report", str(folder), "--html", str(folder / "latest.html")]) == 0
    return folder


def of_plot(page, title, expression):
    return page.execute_script(f"{PLOT} return {expression}", title)


def test_a_brief_peak_outlasts_the_thinning_which_is_told(page, long_run):
    page.get((long_run / "page.html").as_uri())
    assert of_plot(page, "Retained graphs", "Math.max(...plot.data[1])") == 20
    assert re.match(r"[\d,]+ of 30,000 steps are drawn", page.find_element("id", "thinned").text)


def test_a_window_with_no_sample_has_its_neighbours_level_and_steps_that_differ(page, long_run):
    page.get((long_run / "page.html").as_uri())
    page.execute_script("charts.zoomTo([15026, 15036])")
    wait_for(lambda: of_plot(page, "Host memory", "plot.scales.x.min") == 15026)
    assert of_plot(page, "Host memory", "plot.scales.y.max") > 2**26
    labels = of_plot(page, "Host memory", "plot.axes[0]._values")
    assert len(set(labels)) == len(labels) > 1
    legends = texts(page, "#charts .u-series:first-child .u-value")
    assert legends and all(text == "before 15,026" or "15,026" <= text <= "15,036" for text in legends)


def test_a_finger_that_drags_zooms(page, long_run):
    page.get((long_run / "page.html").as_uri())
    page.execute_script("document.querySelector('.u-over').scrollIntoView({block: 'center'})")
    box = page.execute_script("return document.querySelector('.u-over').getBoundingClientRect()")
    for kind, share in (("touchStart", 0.2), ("touchMove", 0.4), ("touchMove", 0.6), ("touchEnd", None)):
        points = [{"x": box["x"] + share * box["width"], "y": box["y"] + 20}] if share else []
        page.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert wait_for(lambda: page.execute_script("return charts.zoom")) == pytest.approx([6000, 18_000], abs=300)


def test_a_saved_page_has_no_hint_for_a_shell(page, long_run):
    for name in ("page.html", "latest.html"):
        page.get((long_run / name).as_uri())
        assert not re.search(r"--\w|gradwatch (profile|report)|watch\.\w+\(", page.find_element("id", "content").text)


def test_a_gan_has_a_choice_that_outlasts_a_zoom_and_a_reload(page):
    generator, critic = nn.Linear(6, 6), mlp()
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in (generator, critic)]
    watch = gradwatch.attach([generator, critic], optimizers)
    for _ in range(1200):
        step(critic, optimizers[1])
        step(lambda rows: generator(rows)[:, :2], optimizers[0])
    page.get(watch.url)
    assert texts(page, "#watch option")[:2] == ["generator · 1,200 updates", "critic · 1,200 updates"]
    page.execute_script("charts.zoomTo([2, 5])")
    page.find_elements("css selector", "#watch option")[1].click()
    for _ in ("chosen", "reloaded"):
        built = of_plot(page, "Graph nodes", "plot.data.at(-1)")
        assert len(set(filter(None, built))) == 1 and len(built) > 100
        assert sum(step < 1000 for step in of_plot(page, "Graph nodes", "plot.data[0]")) > 100
        assert page.execute_script("return charts.zoom") is None
        assert texts(page, "#tiles dd")[:4:3] == ["1,200", "110"]
        page.refresh()


def test_a_stall_hides_no_finding_and_a_second_round_resolves_none(page, monkeypatch):
    model = nn.Sequential()
    model.add_module("a_rather_long_name_for_one_part_of_a_model", inner := mlp())
    opt, total = torch.optim.Adam(model.parameters()), 0
    watch = gradwatch.attach(model, opt)
    for keep in ([0, 1, 2, 3], [0, 1]):
        replace_units(inner, keep)
        for _ in range(50):
            total += step(model, opt)
    stale = [finding for finding in watch.findings if finding.kind == "stale_parameter"]
    assert [finding.resolved_step for finding in stale] == [None] * 2
    monkeypatch.setattr(standing, "stalled_seconds", lambda _: -1)
    page.get(watch.url)
    assert texts(page, "#verdict")[0].startswith("Stalled, with 2 critical")
    assert "critical" in page.find_element("id", "standing").get_attribute("class")
    assert texts(page, ".now") == [f"by step 100, {texts(page, '#tiles dd')[2]} graphs in all"]
    table = page.find_element("css selector", "#changes .scroll")
    assert table.get_property("scrollWidth") <= table.get_property("clientWidth")
    watch.resync()
    train(model, opt, 3)
    assert all(finding.resolved_step for finding in watch.findings if finding.kind == "stale_parameter")


def test_the_slowest_rank_is_named_and_shown_first(page, tmp_path):
    with ranks(*[[*RUN, "--log-dir", "logs", SCRIPTS / "loop.py", "slow"]] * 2) as both:
        assert [rank.wait() for rank in both] == [0, 0]
    open_saved(page, tmp_path / "logs")
    assert "Slowestrank 1" in texts(page, "#outliers dt")
    assert texts(page, "#watch option:checked")[0].startswith("rank 1")
    assert page.execute_script("return document.documentElement.scrollWidth <= innerWidth")
