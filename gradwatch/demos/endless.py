"""A job for trying the dashboards and alerts. Its total leaks, but is reset each epoch, so its memory is bounded."""

import itertools
import time

import torch

import gradwatch
from gradwatch.demos.shapes import Net, batch, prune

torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
watch = gradwatch.attach(model, optimizer, log_dir=globals().get("LOG_DIR"))
print(f"Training until Ctrl-C. Live page: {watch.url}", flush=True)

try:
    for epoch in itertools.count():
        epoch_total = torch.zeros(())
        for _ in range(1000):
            images, labels = batch()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            epoch_total += loss
            time.sleep(0.02)
        if epoch < 6:
            prune(model, 14 - 2 * epoch)
            watch.resync()
finally:
    watch.detach()
