"""Writes docs/profile.png, the page of `gradwatch profile` for distilgpt2. Needs Chromium, and downloads the model.

python -m tools.profile_picture
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from selenium import webdriver

PICTURE = Path(__file__).resolve().parent.parent / "docs" / "profile.png"
SCRIPT = """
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


def main() -> None:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or sys.exit("needs chromium on PATH")
    # The sandbox does not start as root, and the page is our own.
    for flag in ("headless", "no-sandbox", "disable-background-networking", "window-size=1100,1300"):
        options.add_argument(f"--{flag}")
    with tempfile.TemporaryDirectory() as folder:
        script, page = Path(folder, "train.py"), Path(folder, "page.html")
        script.write_text(SCRIPT)
        subprocess.run([sys.executable, "-m", "gradwatch", "profile", "--html", page, script], check=True)
        with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
            browser.get(page.as_uri())
            browser.execute_script("document.getElementById('profile').style = 'margin: 0 -12px; padding: 12px'")
            browser.find_element("id", "profile").screenshot(str(PICTURE))


if __name__ == "__main__":
    main()
