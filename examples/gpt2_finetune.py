"""Fine-tune distilgpt2 for a few steps with PyTorch's cross-entropy, then with rawmask's.

Needs torch and transformers, and downloads distilbert/distilgpt2.
"""

import sys
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rawmask.torch

MODEL, BATCH, STEPS = "distilbert/distilgpt2", 4, 6


def loss_curve(cross_entropy: Callable[..., torch.Tensor]) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    optimiser, curve = torch.optim.AdamW(model.parameters(), lr=5e-5), []
    texts = [" ".join(text.split()) for text in topics["execmodel"].split("\n\n") if len(text) > 80]
    for start in range(0, STEPS * BATCH, BATCH):
        batch = tokenizer(
            texts[start : start + BATCH],
            padding=True,
            truncation=True,
            max_length=64,
            return_tensors="pt",
        )
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        loss = cross_entropy(model(**batch).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return curve


def main() -> None:
    curves = loss_curve(torch.nn.functional.cross_entropy), loss_curve(rawmask.torch.cross_entropy)
    for step, (theirs, ours) in enumerate(zip(*curves, strict=True), 1):
        print(f"step {step}  PyTorch {theirs:.6f}  rawmask {ours:.6f}")
    if not torch.allclose(*map(torch.tensor, curves), rtol=1e-4):
        sys.exit("The curves differ.")


if __name__ == "__main__":
    main()
