"""Distil distilgpt2 into a narrow student, without holding either model's logits."""

import sys

import torch
from text import PARAGRAPHS, load_model, load_tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

import rawmask.torch as F

BATCH, STEPS = 4, 12

HIDDEN = {"output_hidden_states": True, "logits_to_keep": 1}  # and hardly any logits


def main() -> None:
    torch.manual_seed(0)
    tokenizer, teacher = load_tokenizer(), load_model()
    student = GPT2LMHeadModel(GPT2Config(n_embd=64, n_layer=2, n_head=2))
    optimiser, curve = torch.optim.AdamW(student.parameters(), lr=1e-2), []
    for step in range(STEPS):
        texts = [PARAGRAPHS[i] for i in torch.randperm(len(PARAGRAPHS))[:BATCH]]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt")
        with torch.no_grad():
            teachers = teacher(**batch, **HIDDEN).hidden_states[-1]
        loss = F.linear_distillation_loss(
            student(**batch, **HIDDEN).hidden_states[-1],
            student.lm_head.weight,
            teachers,
            teacher.lm_head.weight,
            mask=batch["attention_mask"],
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
        print(f"step {step + 1:2}  KL(teacher, student) {curve[-1]:.3f}")
    if not curve[-1] < 0.7 * curve[0]:
        sys.exit("The student did not learn.")


if __name__ == "__main__":
    main()
