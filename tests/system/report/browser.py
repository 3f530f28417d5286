"""Chromium, and ways to look at a page in it."""

import os

from selenium import webdriver

from gradwatch.cli import main
from gradwatch.sinks import endpoints
from tests.report.samples import save
from tests.support import program, wait_for


def start_browser(profile):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "disable-dev-shm-usage", f"user-data-dir={profile}"]:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


def emulate(browser, width=1200, scheme="light", height=900):
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(n => n.textContent)", selector
    )


def follow(browser, watch):
    """Opens the live page, and waits until it holds the answer open by which it learns of the end."""
    browser.get(watch.url)
    wait_for(lambda: any(client.more for client in list(endpoints._shared._listener._clients.values())))


def open_saved(browser, folder, *runs):
    for run in runs:
        save(run, folder)
    assert main(["report", str(folder), "--html", str(folder / "page.html")]) == 0
    # A live page that was open has logged that its job went.
    browser.get("about:blank")
    browser.get_log("browser")
    browser.get((folder / "page.html").as_uri())
    assert browser.get_log("browser") == []
