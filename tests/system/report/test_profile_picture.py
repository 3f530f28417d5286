"""The profile's picture hides nothing, on a desktop and on a phone."""

import dataclasses
import os
import re
from collections import Counter, OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwatch
from benchmarks import profile_accuracy as bench
from benchmarks.plans import WithLora
from gradwatch.profiles import module_rows
from tests.profiling.test_accuracy import MODELS
from tests.support import needs_saved_tensors
from tests.system.forks import forked
from tests.system.report.browser import emulate, open_saved, texts
from tests.system.scripts import GRADWATCH, write

CELLS = """return [...document.querySelectorAll(".icicle button")].map((cell) => ({
    ...cell.dataset, width: cell.offsetWidth, label: getComputedStyle(cell.firstChild).visibility == "visible",
}))"""


def with_lora():
    model = MODELS["gpt"].build().requires_grad_(False)
    for block in model.transformer.h:
        block.attn.c_attn = WithLora(block.attn.c_attn)
    return model


def deep():
    return nn.Sequential(OrderedDict((f"layer_{index}", nn.Linear(8, 8)) for index in range(600)))


JOBS = {
    **MODELS,
    "lora": dataclasses.replace(MODELS["gpt"], build=with_lora),
    "600 layers": bench.Job(deep, lambda model, rows: model(torch.ones(rows, 8)).sum(), 2),
}


@pytest.mark.parametrize("name", JOBS)
def test_cells_add_up_and_the_largest_row_has_a_label(browser, tmp_path, name):
    needs_saved_tensors()
    model, opt = JOBS[name].start()
    with gradwatch.attach(model, opt, log_dir=tmp_path) as watch:
        JOBS[name].step(model, opt)
        watch.profile_next_step()
        JOBS[name].step(model, opt)
    rows = [row[0].strip() for row in module_rows(watch.profile.modules)][2:]
    for width in (1200, 390):
        emulate(browser, width)
        open_saved(browser, tmp_path)
        cells = browser.execute_script(CELLS)
        sizes, sums = {cell["name"]: int(cell["bytes"]) for cell in cells}, Counter()
        for cell in cells[1:]:
            sums[cell["parent"]] += int(cell["bytes"])
        assert sums and sums == {parent: sizes[parent] for parent in sums}
        assert sizes[""] == sum(module.bytes for module in watch.profile.modules)
        in_table = {re.sub(r" \(\w+\)$", "", row) for row in rows}
        named = (cell for cell in cells if cell["name"] in in_table or "smaller" in cell["name"])
        largest = max(named, key=lambda cell: int(cell["bytes"]))
        assert largest["label"] and len(cells) < 100
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        assert len(texts(browser, ".axis span")) == 3
        if folder := os.environ.get("SCREENSHOTS"):
            emulate(browser, width, height=1800)
            browser.find_element("id", "profile").screenshot(str(Path(folder, f"{name} {width}.png")))
    # Each part can be reached through the list, however narrow its cell.
    smallest = browser.find_elements("css selector", ".parts button")[-1]
    smallest.send_keys("\n")
    assert texts(browser, ".icicle .above")


def test_a_script_that_was_stopped_has_not_finished_clean(browser, tmp_path):
    script = "import torch\nfrom tests.kit import *\ntrain(model := mlp(), torch.optim.Adam(model.parameters()), 99)"
    assert forked(*GRADWATCH, "profile", "--html", "page.html", write("train.py", script)).returncode == 0
    browser.get((tmp_path / "page.html").as_uri())
    assert texts(browser, "#verdict") == ["Profiled"]
