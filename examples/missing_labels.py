"""Multi-label training where the label 2 means unknown, through a hand-written ReLU."""

import sys
from collections.abc import Callable

import numpy as np
from common import (
    Array,
    Parameters,
    biases,
    compare,
    digits,
    new_figure,
    options,
    rng,
    save,
    train,
    weights,
    xp,
)

import rawmask as rm

UNKNOWN, HIDDEN, BATCH, HELD_OUT = 2, 128, 128, 1000
TRAITS = {
    "even": [0, 2, 4, 6, 8],
    "above 4": [5, 6, 7, 8, 9],
    "prime": [2, 3, 5, 7],
    "has a loop": [0, 6, 8, 9],
}


@rm.primitive
def my_relu(x: Array) -> tuple[Array, Callable[[Array], Array]]:
    def backward(grad: Array) -> Array:
        grad[x < 0] = 0  # the mask is a plain array, and `grad` is ours to write to
        return grad

    return x.clip(min=0), backward


def logits(p: Parameters, images: Array, relu: Callable[[Array], Array] = my_relu) -> Array:
    return relu(images @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]


def loss(
    p: Parameters, images: Array, labels: Array, relu: Callable[[Array], Array] = my_relu
) -> rm.Loss:
    return rm.binary_cross_entropy_with_logits(
        logits(p, images, relu), labels, ignore_value=UNKNOWN
    )


def show_that_clip_needs_no_backward(p: Parameters, images: Array, labels: Array) -> None:
    by_hand = rm.value_and_grad(loss)(p, images, labels)[1]
    built_in = rm.value_and_grad(loss)(p, images, labels, lambda x: x.clip(min=0))[1]
    if not all((by_hand[name] == built_in[name]).all() for name in p):
        sys.exit("The two gradients differ.")
    print("x.clip(min=0) gives the same gradient as my_relu, with no backward written.")


def show_the_silent_mistake(p: Parameters, images: Array, labels: Array) -> None:
    """Broadcast, (7, 1) against (7,) makes 49 pairs, and the model can learn only their mean."""
    try:
        rm.binary_cross_entropy_with_logits(logits(p, images[:7])[:, :1], labels[:7, 0])
    except rm.ShapeError as error:
        print(f"A column against a vector is refused:\n  {error}")
    else:
        sys.exit("The mistake went unnoticed.")


def main() -> None:
    settings = options(__doc__)
    pixels, values = digits()
    known = np.stack([np.isin(values, members) for members in TRAITS.values()], axis=1)
    images, truth = xp.asarray(pixels), xp.asarray(known)
    labels = xp.asarray(np.where(rng.random(known.shape) < 0.6, UNKNOWN, known).astype(np.uint8))
    print(f"{float((labels == UNKNOWN).mean()):.0%} of the labels are unknown.")
    p = {
        "w1": weights(784, HIDDEN),
        "b1": biases(HIDDEN),
        "w2": weights(HIDDEN, len(TRAITS)),
        "b2": biases(len(TRAITS)),
    }
    show_that_clip_needs_no_backward(p, images, labels)
    show_the_silent_mistake(p, images, labels)

    def objective(p: Parameters) -> rm.Loss:
        batch = xp.random.randint(HELD_OUT, len(images), BATCH)
        return loss(p, images[batch], labels[batch])

    train(objective, p, steps=100 if settings.quick else 2000, rate=0.002)

    model = ((logits(p, images[:HELD_OUT]) > 0) == truth[:HELD_OUT]).mean(axis=0).tolist()
    baseline = ((known[HELD_OUT:].mean(axis=0) > 0.5) == known[:HELD_OUT]).mean(axis=0)
    compare(
        "accuracy",
        float(np.mean(model)),
        baseline.mean(),
        "the commoner answer",
        higher_is_better=True,
    )
    figure = new_figure(6, 3.5)
    axes = figure.subplots()
    axes.bar(list(TRAITS), model, label="model, 60% of labels unknown")
    axes.bar(list(TRAITS), baseline, width=0.5, label="the commoner answer")
    axes.set(ylabel="held-out accuracy", ylim=(0, 1))
    figure.legend(loc="outside upper center", ncols=2)
    save(figure, settings.out / "missing_labels.png")


if __name__ == "__main__":
    main()
