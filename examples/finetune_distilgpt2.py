"""Fine-tunes distilgpt2 for 60 steps, three times: unwatched, watched, and watched with a leak put in.

Needs `transformers`, and downloads distilbert/distilgpt2. The text is Python's own help topics.
"""

from __future__ import annotations

import hashlib
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradwatch

MODEL = "distilbert/distilgpt2"
STEPS, ROWS, TOKENS = 60, 2, 32


def finetune(batches: torch.Tensor, watched: bool, leaks: bool) -> tuple[str, list[gradwatch.Finding]]:
    """Returns a digest of the trained weights, and the findings."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    watch = gradwatch.attach(model, optimizer) if watched else None

    total, losses = torch.zeros(()), []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if leaks:
            total += loss

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy())
    first, last = sum(losses[:10]) / 10, sum(losses[-10:]) / 10
    print(f"watched={watched}, leaks={leaks}: loss {first:.2f} -> {last:.2f}, weights {digest.hexdigest()[:12]}")
    if watch:
        watch.detach()
    return digest.hexdigest(), watch.findings if watch else []


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(" ".join(topics.values()).split())
    tokens = tokenizer(text, truncation=True, max_length=STEPS * ROWS * TOKENS, return_tensors="pt").input_ids
    batches = tokens.view(STEPS, ROWS, TOKENS)

    bare, _ = finetune(batches, watched=False, leaks=False)
    assert finetune(batches, watched=True, leaks=False) == (bare, [])
    leaking, (finding,) = finetune(batches, watched=True, leaks=True)
    assert (leaking, finding.kind, finding.subject, finding.source) == (bare, "graph_leak", "total", "total += loss")
    print("The weights are the same to the bit, the correct loop was quiet, and the leak was named.")


if __name__ == "__main__":
    main()
