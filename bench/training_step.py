"""Time a training step of distilgpt2 with and without `patch`, in turn. It downloads the model."""

import copy
import functools
import os
import statistics
import sys

import torch
from transformers import AutoModelForCausalLM

from bench.__main__ import FAIR_ENVIRONMENT
from bench.measure import HostClock
from bench.report import markdown
from rawmask.transformers import patch

MODEL, BATCH, LENGTH, LABELLED, ROUNDS = "distilbert/distilgpt2", 4, 256, 0.25, 5


def main() -> None:
    plain = AutoModelForCausalLM.from_pretrained(MODEL).train()
    tokens = torch.randint(plain.config.vocab_size, (BATCH, LENGTH))
    labels = tokens.masked_fill(torch.arange(LENGTH) < (1 - LABELLED) * LENGTH, -100)

    def step(model: torch.nn.Module, optimiser: torch.optim.Optimizer) -> None:
        model(input_ids=tokens, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    steps = {
        name: functools.partial(step, model, torch.optim.AdamW(model.parameters(), fused=True))
        for name, model in (("unpatched", plain), ("patched", patch(copy.deepcopy(plain))))
    }
    clock, lines = HostClock(), [["", "Median", "Peak memory, beyond the model and its optimiser"]]
    times = [{name: clock.seconds(run, 1) for name, run in steps.items()} for _ in range(ROUNDS)]
    for name, run in steps.items():
        seconds = statistics.median(x[name] for x in times)
        lines.append([name, f"{seconds:.2f} s", f"{(clock.peak_bytes(run) or 0) / 1e6:.0f} MB"])
    print(markdown(lines))


if __name__ == "__main__":
    # So that freed memory leaves the resident set, and one step's peak does not hide the other's.
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        os.execve(
            sys.executable,
            sys.orig_argv,
            FAIR_ENVIRONMENT | {"MALLOC_MMAP_THRESHOLD_": "1048576", **os.environ},
        )
    main()
