"""Score padded batches of real text with distilgpt2, and compare with transformers' own loss.

With a GPU, each batch is also scored there, and its loss and gradient are compared with the CPU's.
"""

import argparse
import math
import sys
from importlib.util import find_spec

import torch
from text import PARAGRAPHS, load_model, load_tokenizer

import rawmask as rm

BATCH = 8


def difference_on_the_gpu(logits: torch.Tensor, labels: torch.Tensor) -> float:
    on_cpu = rm.cross_entropy(logits, labels, grad=True)
    on_gpu = rm.cross_entropy(logits.cuda(), labels.cuda(), grad=True)  # cuda/cross_entropy.cu
    in_loss = abs(float(on_gpu) / float(on_cpu) - 1)
    gradient = torch.from_dlpack(on_gpu.grad).cpu().numpy()
    in_gradient = abs(gradient - on_cpu.grad).max() / abs(on_cpu.grad).max()
    print(f"     on the {torch.cuda.get_device_name()}: {float(on_gpu):.6f}")
    return float(torch.tensor([in_loss, in_gradient]).max())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paragraphs", type=int, help="how many to score; by default, all")
    paragraphs = PARAGRAPHS[: parser.parse_args().paragraphs]
    tokenizer, model = load_tokenizer(), load_model()
    losses, differences = [], []
    for start in range(0, len(paragraphs), BATCH):
        batch = tokenizer(paragraphs[start : start + BATCH], padding=True, return_tensors="pt")
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        output = model(**batch, labels=tokens.masked_fill(mask == 0, -100))
        # The tensors are read through DLPack, without a copy.
        labels = rm.next_token_labels(tokens, mask)
        losses.append(rm.cross_entropy(output.logits, labels))
        ours, theirs = float(losses[-1]), float(output.loss)
        differences.append(abs(ours - theirs) / theirs)
        print(
            f"{1 - mask.float().mean():4.0%} padding  rawmask {ours:.6f}  transformers {theirs:.6f}"
        )
        if torch.cuda.is_available() and find_spec("cupy"):
            differences.append(difference_on_the_gpu(output.logits, torch.from_numpy(labels)))

    whole = rm.merge(losses)  # weighs each batch by its tokens, unlike a mean of the means
    worst = torch.tensor(differences).max()
    print(f"Perplexity {math.exp(float(whole)):.2f} on {whole.count} tokens.")
    print(f"The largest relative difference is {worst:.1e}.")
    if not worst <= 1e-5:
        sys.exit("That is more than 1e-5.")


if __name__ == "__main__":
    main()
