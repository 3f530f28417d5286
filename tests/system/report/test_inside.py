"""A finding's picture, and the page's questions to a live job, in Chromium."""

import pytest
import torch

import gradwatch
from gradwatch.cli import main
from tests.kit import MIB, mlp, step, train
from tests.sinks.servers import http_server
from tests.support import wait_for
from tests.system.report.browser import emulate, texts


def press(browser, words):
    browser.find_element("xpath", f"//section[@id='inside']//button[contains(., '{words}')]").click()


@pytest.mark.parametrize("width", [1200, 390])
def test_a_leak_leads_to_its_picture_live_and_saved(browser, tmp_path, width):
    emulate(browser, width)
    model = mlp()
    opt, total = torch.optim.Adam(model.parameters()), 0

    def look():
        (card,) = wait_for(lambda: browser.find_elements("css selector", "#findings details"))
        for words in ("total", "head", "body", "times, each tied to the last", "body.weight"):
            assert words in card.text
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width

    with gradwatch.attach(model, opt, log_dir="logs") as watch:
        for _ in range(40):
            total += step(model, opt)
        browser.get(watch.url)
        look()
        browser.get("about:blank")
    assert main(["report", "logs", "--html", "page.html"]) == 0
    browser.get((tmp_path / "page.html").as_uri())
    look()
    assert not browser.find_element("id", "inside").is_displayed()


def test_the_page_asks_for_a_snapshot_for_what_grows_and_for_a_peak(browser, watched):
    model, opt, watch = watched
    features = [torch.empty(64 * MIB, dtype=torch.uint8)]
    train(model, opt, 3)
    browser.get(watch.url)

    def train_until_it_says(words):
        def has_said():
            features.append(step(model, opt).detach().repeat(256))
            return words in texts(browser, "#inside [role=status]")[0]

        wait_for(has_said)

    press(browser, "alive")
    train_until_it_says("Tensors alive")
    assert texts(browser, "#inside td")[:2] == ["features", "cpu"]
    assert "test_inside.py" in texts(browser, "#inside .stacks pre")[0]
    press(browser, "grow")
    train_until_it_says("What grew")
    assert texts(browser, "#inside td") == ["features", "cpu", "20.0 KiB", "20", "0"]
    press(browser, "peak")
    train_until_it_says("will be measured")
    train(model, opt, 3)
    assert watch.profile.peak_bytes is not None


def test_another_page_cannot_ask(browser, watched):
    _, _, watch = watched
    script = """
        const [url, done] = arguments;
        Promise.allSettled([
          fetch(url, { method: "POST", mode: "no-cors", headers: { "X-Gradwatch": "1" } }),
          fetch(url, { method: "POST", headers: { "X-Gradwatch": "1" } }),
        ]).then((results) => done(results.map((result) => result.status)));
    """
    with http_server(lambda *request: (200, "<p>another site</p>")) as other:
        browser.get(other)
        browser.execute_async_script(script, f"{watch.url}/inspect")
    assert watch._agent.questions._question is None
    browser.get(watch.url)
    press(browser, "alive")
    wait_for(lambda: watch._agent.questions._question)
