"""Fine-tune distilgpt2 with transformers' Trainer: as it is, and then with the one line."""

import sys
import tempfile

import torch
from text import PARAGRAPHS, load_model, load_tokenizer
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

from rawmask.transformers import patch


def loss_curve(model: torch.nn.Module) -> list[float]:
    tokenizer = load_tokenizer()
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model,
            TrainingArguments(
                folder,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=2,
                max_steps=6,
                logging_steps=1,
                save_strategy="no",
                disable_tqdm=True,
            ),
            DataCollatorForLanguageModeling(tokenizer, mlm=False),
            [tokenizer(text, truncation=True, max_length=64) for text in PARAGRAPHS],
        )
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    curves = loss_curve(load_model()), loss_curve(patch(load_model()))
    for step, (theirs, ours) in enumerate(zip(*curves, strict=True), 1):
        print(f"step {step}  unpatched {theirs:.6f}  patched {ours:.6f}")
    if not torch.allclose(*map(torch.tensor, curves), rtol=1e-4):
        sys.exit("The curves differ.")


if __name__ == "__main__":
    main()
