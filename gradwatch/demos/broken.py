"""Sums the loss with its graph, and prunes behind the optimizer's back."""

import torch

import gradwatch
from gradwatch.demos.shapes import Net, accuracy, batch, prune

torch.manual_seed(0)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

with gradwatch.attach(model, optimizer, log_dir=globals().get("LOG_DIR")) as watch:
    total = torch.zeros(())
    for step in range(1, 301):
        images, labels = batch()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss
        if step == 60:
            print(f"\n{watch.graph(total)}")
            print(f"\nAccuracy {accuracy(model):.0%}. Pruning 16 filters to 2.\n", flush=True)
            prune(model, 2)

print(f"\nAccuracy {accuracy(model):.0%} after 240 more steps; findings: {len(watch.findings)}.")
