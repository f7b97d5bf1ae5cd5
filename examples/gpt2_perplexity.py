"""Score padded batches of real text with distilgpt2, and compare with transformers' own loss."""

import math
import sys

import torch
from text import PARAGRAPHS, load_model, load_tokenizer

import rawmask as rm

BATCH = 8


@torch.no_grad()
def main() -> None:
    tokenizer, model = load_tokenizer(), load_model()
    losses, worst = [], 0.0
    for start in range(0, len(PARAGRAPHS), BATCH):
        batch = tokenizer(PARAGRAPHS[start : start + BATCH], padding=True, return_tensors="pt")
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        output = model(**batch, labels=tokens.masked_fill(mask == 0, -100))
        # The tensors are read through DLPack, without a copy.
        losses.append(rm.cross_entropy(output.logits, rm.next_token_labels(tokens, mask)))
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
