"""One GRPO step that rewards distilgpt2 for short words. Only the completions reach the head."""

import sys

import torch
from text import load_model, load_tokenizer

import rawmask.torch as F

PROMPT, GROUP, LENGTH, TEMPERATURE = "A Python program is", 8, 12, 0.8


def main() -> None:
    torch.manual_seed(0)
    tokenizer, model = load_tokenizer(), load_model()
    prompt = tokenizer([PROMPT] * GROUP, return_tensors="pt")
    tokens = model.generate(
        **prompt, do_sample=True, temperature=TEMPERATURE, top_k=0, max_new_tokens=LENGTH
    )
    start = prompt["input_ids"].shape[1]
    rewards = -torch.tensor([float(len(x)) for x in tokenizer.batch_decode(tokens[:, start:])])
    advantages = ((rewards - rewards.mean()) / rewards.std())[:, None]

    is_completion = torch.zeros_like(tokens, dtype=torch.bool)
    is_completion[:, start:] = F.eos_mask(tokens[:, start:], tokenizer.eos_token_id)
    labels = F.next_token_labels(tokens.where(is_completion, -100))

    def statistics() -> tuple[torch.Tensor, ...]:
        hidden = model(tokens, output_hidden_states=True, logits_to_keep=1).hidden_states[-1]
        return F.linear_token_stats(
            hidden, model.lm_head.weight, labels, logit_scale=1 / TEMPERATURE
        )

    log_prob, entropy, _, kept = statistics()
    ratio = (log_prob - log_prob.detach()).exp()  # against the policy that sampled
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) + 0.01 * entropy
    F.masked_mean(-gain, mask=kept, reduction="sequence_mean").backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5).step()

    with torch.no_grad():
        change = (statistics()[0] - log_prob).sum(1)
    print(f"Mean entropy {F.masked_mean(entropy, mask=kept).item():.2f}")
    for advantage, moved in sorted(zip(advantages[:, 0].tolist(), change.tolist(), strict=True)):
        print(f"advantage {advantage:+.2f}  log-probability {moved:+.2f}")
    if not change @ advantages[:, 0] > 0:
        sys.exit("The better completions did not become more likely.")


if __name__ == "__main__":
    main()
