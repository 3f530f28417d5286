"""The live page and the saved report, in Chromium."""

import dataclasses
import urllib.error
import urllib.request
from collections import OrderedDict

import pytest
import torch
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select

import gradwatch
from gradwatch.records import Check, ShapeChange
from tests.kit import loss_of, mlp, train
from tests.report.samples import LEAK, NOTICE, PRUNED, Run
from tests.support import needs_saved_tensors, wait_for
from tests.system.report.browser import emulate, follow, open_saved, texts

MARKUP = "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"><!--{{script}}"


def test_the_profile_zooms_into_a_module_and_out_again(browser, tmp_path):
    needs_saved_tensors()
    model = torch.nn.Sequential(OrderedDict([("body", mlp(64)), (MARKUP.replace(".", ""), torch.nn.Tanh())]))
    opt = torch.optim.Adam(model.parameters())
    with gradwatch.attach(model, opt, log_dir=tmp_path) as watch:
        train(model, opt, 2)
        watch.profile_next_step()
        loss_of(model, rows=4096).backward()
        opt.step()
        browser.get(watch.url)
        live = texts(browser, "#profile")
    open_saved(browser, tmp_path)
    assert texts(browser, "#profile") == live and browser.title != "ran"
    assert "in backward" in texts(browser, "#profile .when")[0] and "Saves" in texts(browser, ".advice li")[0]
    assert len(texts(browser, ".levels i")) == len(watch.profile.levels)

    def share(name):
        cell, chart = (browser.find_element("css selector", each) for each in (f"[data-name='{name}']", ".icicle"))
        return cell, cell.rect["width"] / chart.rect["width"]

    sizes = {each.name: each.bytes for each in watch.profile.modules}
    cell, before = share("body.body")
    assert before == pytest.approx(sizes["body.body"] / sum(sizes.values()), abs=0.005)
    cell.send_keys("\n")
    assert share("body.body")[1] == pytest.approx(1, abs=0.005)
    share("")[0].click()
    assert share("body.body")[1] == before


def test_the_saved_report_shows_findings_charts_and_changes_with_no_request(browser, tmp_path):
    resolved = dataclasses.replace(NOTICE, resolved_step=9)
    open_saved(browser, tmp_path, Run(100_000, [resolved, LEAK], [(7, PRUNED)]))
    (card,) = texts(browser, "#findings article")
    assert all(part in card for part in ("graph_leak", "train.py:31 in train", LEAK.source, "add loss.item() instead"))
    assert texts(browser, "#resolved summary") == ["1 resolved"]
    titles = ["Tensor memory, cuda:0", "Retained graphs", "Graph nodes", "Step time", "Parameters", "Host memory"]
    assert texts(browser, "figure:has(canvas) figcaption") == titles
    steps = browser.execute_script("return charts.plots[1].data[0]")
    assert steps[0] <= 128 and steps[-1] == 100_000 and len(steps) <= 2048
    assert texts(browser, "#key span") == ["▲shape change", "▼graph_leak", "▼tensor_leak"]
    assert texts(browser, "#changes td") == ["conv.weight", "(8, 3)", "(6, 3)", "resized", ""]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_the_checks_and_a_withdrawn_finding_are_shown(browser, tmp_path):
    run = Run(50, [LEAK, dataclasses.replace(NOTICE, resolved_step=9, withdrawn=True)])
    run.checks = (("updates", Check("held", MARKUP)), ("memory", Check("unchecked", "too few steps")))
    open_saved(browser, tmp_path, run)
    assert texts(browser, "#checks .pill") == ["held", "unchecked", "broken", *["unchecked"] * 3, "held"]
    assert texts(browser, "#checks dd")[0] == MARKUP
    assert texts(browser, "#resolved summary, #resolved .pill") == ["1 withdrawn", "withdrawn"]


def test_markup_in_names_and_source_stays_text(browser, tmp_path):
    fields = dict.fromkeys(("kind", "subject", "message", "fix", "location", "function", "source"), MARKUP)
    finding = dataclasses.replace(LEAK, notes=(f"`{MARKUP}`",), **fields)
    change = ShapeChange("<script>", "added", None, (1,))
    open_saved(browser, tmp_path, Run(8, [finding], [(2, change)], run=MARKUP, model=MARKUP))
    assert texts(browser, "#run, .message, .note code") == [MARKUP] * 3
    assert texts(browser, "#changes td")[0] == "<script>"
    assert (len(texts(browser, "script")), texts(browser, "img")) == (2, [])
    assert browser.title == "1 critical finding open · " + MARKUP


def test_ranks_share_the_findings_and_each_has_its_charts(browser, tmp_path):
    open_saved(browser, tmp_path, Run(8, world_size=2), Run(12, [LEAK], rank=1, world_size=2))
    assert texts(browser, ".labels .quiet") == ["rank 1 · since step 12"]
    assert texts(browser, "#tiles dd")[0] == "12"
    Select(browser.find_element("id", "watch")).select_by_index(0)
    assert browser.execute_script("return charts.plots[1].data[1]") == list(range(1, 9))


def test_dragging_zooms_every_chart_and_a_double_click_resets(browser, tmp_path):
    def ranges():
        return {tuple(each) for each in browser.execute_script("return charts.plots.map(p => p.series[0].idxs)")}

    open_saved(browser, tmp_path, Run(400))
    chart = browser.find_element("css selector", ".u-over")
    ActionChains(browser).drag_and_drop_by_offset(chart, 60, 0).perform()
    ((first, last),) = wait_for(lambda: ranges() != {(0, 399)} and ranges())
    assert 180 < first < last < 320
    ActionChains(browser).double_click(chart).perform()
    wait_for(lambda: ranges() == {(0, 399)})


def test_the_page_fits_a_phone_and_follows_the_dark_scheme(browser, tmp_path):
    def background():
        return browser.execute_script("return getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")

    long = dataclasses.replace(LEAK, source="x" * 300, location="/a" * 100 + ":3")
    open_saved(browser, tmp_path, Run(40, [long], [(7, dataclasses.replace(PRUNED, name="w" * 200))], run="r" * 200))
    assert int(background()) > 200
    emulate(browser, 360, "dark")
    wait_for(lambda: browser.execute_script("return charts.plots[0].width") < 320)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    assert int(background()) < 50
    assert browser.get_log("browser") == []


def test_a_run_with_no_step_says_so(browser, tmp_path):
    open_saved(browser, tmp_path, Run(0))
    assert texts(browser, "#charts") == ["No optimizer step has been seen."]


def test_the_live_page_follows_a_real_run(browser):
    model = torch.nn.Linear(4, 4)
    model.register_parameter("<script>", torch.nn.Parameter(torch.full((3,), 7654321.0)))
    opt = torch.optim.SGD(model.parameters(), lr=1e-3)
    kept = ["a private string"]

    def train(leak):
        for _ in range(100):
            loss = model(torch.ones(2, 4)).square().sum()
            opt.zero_grad()
            loss.backward()
            opt.step()
            kept.append(loss if leak else None)

    with gradwatch.attach(model, opt) as watch:
        train(leak=False)
        follow(browser, watch)
        assert texts(browser, "#state, #verdict") == ["running", "Running"]
        model.get_parameter("<script>").data = torch.full((2,), 7654321.0)
        train(leak=True)
        wait_for(lambda: texts(browser, "#tiles dd")[0] == "200")
        assert "kept.append(loss if leak else None)" in texts(browser, "#findings article")[0]
        assert texts(browser, "#changes td")[:3] == ["<script>", "(3,)", "(2,)"]
        assert browser.execute_script("return charts.plots.every(p => p.data[0].includes(200))")
        assert browser.get_log("browser") == []
        with urllib.request.urlopen(watch.url + "/view.json") as response:
            served = response.read().decode()
        assert "other cpu" not in served and "parameters cpu" in served
        assert "7654321.0" not in served and "a private string" not in served
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(urllib.request.Request(watch.url + "/view.json", headers={"Host": "other.example"}))
    wait_for(lambda: "The job has gone" in texts(browser, "#standing")[0])
    assert texts(browser, "#findings article")
