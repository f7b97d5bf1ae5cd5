"""Train a small next-character model on padded lines of Python's own documentation."""

from pydoc_data.topics import topics

import numpy as np
from common import Array, Parameters, biases, compare, options, rng, train, weights, xp

import rawmask as rm

WIDTH, CONTEXT, EMBEDDING, HIDDEN, BATCH = 72, 8, 16, 256, 32
PADDING, START, CHARACTERS = -100, 0, 128


def padded_lines() -> np.ndarray:
    """Each distinct line's ASCII codes, then PADDING."""
    lines = {line.strip()[:WIDTH] for text in topics.values() for line in text.splitlines()}
    lines = {line for line in lines if line.isascii() and any(map(str.isalpha, line))}
    labels = np.full((len(lines), WIDTH), PADDING)
    for row, line in zip(labels, sorted(lines), strict=True):
        row[: len(line)] = list(line.encode())
    return rng.permutation(labels)


def contexts(labels: np.ndarray) -> np.ndarray:
    """The CONTEXT characters before each position."""
    shifted = np.pad(np.maximum(labels, START), ((0, 0), (CONTEXT, 0)), constant_values=START)
    return np.lib.stride_tricks.sliding_window_view(shifted, CONTEXT, axis=1)[:, :WIDTH].copy()


def logits(p: Parameters, context: Array) -> Array:
    features = p["embedding"][context].reshape(len(context), WIDTH, CONTEXT * EMBEDDING)
    return rm.relu(features @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]


def main() -> None:
    steps = 100 if options(__doc__).quick else 1200
    lines = padded_lines()
    print(f"{len(lines):,} lines of {WIDTH} positions, {(lines == PADDING).mean():.0%} padding.")
    labels, context, held_out = xp.asarray(lines), xp.asarray(contexts(lines)), len(lines) // 10
    parameters = {
        "embedding": weights(CHARACTERS, EMBEDDING, scale=1.0),
        "w1": weights(CONTEXT * EMBEDDING, HIDDEN),
        "b1": biases(HIDDEN),
        "w2": weights(HIDDEN, CHARACTERS),
        "b2": biases(CHARACTERS),
    }

    def objective(p: Parameters) -> rm.Loss:
        batch = xp.random.randint(held_out, len(lines), BATCH)
        return rm.cross_entropy(logits(p, context[batch]), labels[batch], ignore_index=PADDING)

    train(objective, parameters, steps, rate=0.01)

    seen = lines[held_out:]
    counts = np.bincount(seen[seen != PADDING], minlength=CHARACTERS) + 1
    log_counts = xp.asarray(np.log(counts, dtype=np.float32))
    unigram = xp.broadcast_to(log_counts, (held_out, WIDTH, CHARACTERS))
    model, baseline = (
        float(rm.cross_entropy(x, labels[:held_out], ignore_index=PADDING))
        for x in (logits(parameters, context[:held_out]), unigram)
    )
    compare("loss in nats a character", model, baseline, "a unigram model")


if __name__ == "__main__":
    main()
