"""Writes the pictures in docs/, from real runs. It needs Chromium, and downloads distilgpt2.

python -m tools.pictures
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from selenium import webdriver

ROOT = Path(__file__).resolve().parent.parent
FINE_TUNING = """
import torch, transformers

model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
opt = torch.optim.AdamW(model.parameters(), lr=5e-5)
while True:
    tokens = torch.randint(model.config.vocab_size, (8, 256))
    loss = model(tokens, labels=tokens, use_cache=False).loss
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
TWO_BUGS = """
import torch
from torch import nn

net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
opt, epoch_total = torch.optim.Adam(net.parameters()), 0
for step in range(600):
    loss = nn.functional.cross_entropy(net(torch.randn(128, 64)), torch.randint(10, (128,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
    epoch_total += loss
    if step == 400:
        net[2].weight, net[2].bias = nn.Parameter(net[2].weight[:10].clone()), nn.Parameter(net[2].bias.clone())
"""
CARRIED_STATE = """
import torch
from torch import nn

model = nn.ModuleDict({"embed": nn.Embedding(50, 32), "lstm": nn.LSTM(32, 64), "head": nn.Linear(64, 50)})
state = None
for step in range(40):
    tokens = torch.randint(50, (10, 16))
    output, state = model.lstm(model.embed(tokens), state)
    loss = nn.functional.cross_entropy(model.head(output).flatten(0, 1), tokens.flatten())
    model.zero_grad()
    loss.backward(retain_graph=True)
    for parameter in model.parameters():
        parameter.data -= 0.01 * parameter.grad
"""


def main() -> None:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or sys.exit("needs chromium on PATH")
    # The sandbox does not start as root, and the page is our own.
    for flag in ("headless", "no-sandbox", "disable-background-networking", "hide-scrollbars", "window-size=1200,1560"):
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with tempfile.TemporaryDirectory() as folder, webdriver.Chrome(options, service) as browser:

        def open_page(script: str, *commands: str) -> None:
            Path(folder, "train.py").write_text(script)
            for command in commands:
                environment = {**os.environ, "PYTHONPATH": str(ROOT)}
                subprocess.run(
                    [sys.executable, "-m", "gradwatch", *command.split()], cwd=folder, env=environment, check=True
                )
            browser.get(Path(folder, "page.html").as_uri())

        open_page(TWO_BUGS, "run train.py", "report --html page.html")
        browser.save_screenshot(str(ROOT / "docs/page.png"))
        open_page(CARRIED_STATE, "run train.py", "report --html page.html")
        browser.execute_script("document.getElementById('findings').style = 'width: 680px'")
        browser.find_element("id", "findings").screenshot(str(ROOT / "docs/graph.png"))
        open_page(FINE_TUNING, "profile --html page.html train.py")
        browser.execute_script("document.getElementById('profile').style = 'margin: 0 -12px; padding: 12px'")
        browser.find_element("id", "profile").screenshot(str(ROOT / "docs/profile.png"))


if __name__ == "__main__":
    main()
