"""Score padded batches of real text with distilgpt2, and compare with transformers' own loss.

Needs torch and transformers, and downloads distilbert/distilgpt2.
"""

import math
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rawmask as rm

MODEL, BATCH = "distilbert/distilgpt2", 8


@torch.no_grad()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [
        " ".join(text.split()) for text in topics["execmodel"].split("\n\n") if len(text) > 80
    ]

    losses, worst = [], 0.0
    for start in range(0, len(paragraphs), BATCH):
        batch = tokenizer(paragraphs[start : start + BATCH], padding=True, return_tensors="pt")
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        output = model(**batch, labels=tokens.masked_fill(mask == 0, -100))
        # Position t predicts token t + 1. The tensors are read through DLPack, without a copy.
        losses.append(rm.cross_entropy(output.logits[:, :-1], tokens[:, 1:], mask=mask[:, 1:]))
        ours, theirs = float(losses[-1]), float(output.loss)
        worst = max(worst, abs(ours - theirs) / theirs)
        print(
            f"{1 - mask.float().mean():4.0%} padding  rawmask {ours:.6f}  transformers {theirs:.6f}"
        )

    whole = rm.merge(losses)  # weighs each batch by its tokens, unlike a mean of the means
    print(f"Perplexity {math.exp(float(whole)):.2f} on {whole.count} tokens.")
    print(f"The largest relative difference is {worst:.1e}.")
    if not worst <= 1e-5:
        sys.exit("That is more than 1e-5.")


if __name__ == "__main__":
    main()
