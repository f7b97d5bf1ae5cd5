"""Label each pixel with its digit by Dice and cross-entropy, ignoring the void label 255."""

import functools
import sys

import numpy as np
from common import (
    Array,
    Parameters,
    biases,
    compare,
    digits,
    image_grid,
    on_host,
    options,
    save,
    train,
    weights,
    xp,
)

import rawmask as rm

SIZE, CLASSES, BACKGROUND, VOID = 28, 11, 10, 255
HIDDEN, BATCH, HELD_OUT = 128, 16, 200

criterion = functools.partial(rm.dice_loss, axis=1, ignore_index=VOID, cross_entropy_weight=1.0)


def scenes() -> tuple[np.ndarray, np.ndarray]:
    """Images of 2 x 2 digits, and uint8 labels that are VOID on the strokes' soft borders."""
    images, values = digits()
    labels = np.where(images > 0.7, values[:, None], np.where(images > 0, VOID, BACKGROUND))

    def compose(tiles: np.ndarray) -> np.ndarray:
        return tiles.reshape(-1, 2, 2, SIZE, SIZE).swapaxes(2, 3).reshape(-1, 2 * SIZE, 2 * SIZE)

    return compose(images)[:, None], compose(labels).astype(np.uint8)


def logits(p: Parameters, images: Array) -> Array:
    """A pixel's logits come from its own value and from a code for its quarter of the image."""
    pixels = images.reshape(-1, 1, 2, SIZE, 2, SIZE)
    quarters = pixels.transpose(0, 1, 2, 4, 3, 5).reshape(-1, SIZE * SIZE)
    scores = rm.relu(quarters @ p["hidden"] + p["hidden_bias"]) @ p["classes"]
    scores = scores.reshape(-1, 2, 2, CLASSES).transpose(0, 3, 1, 2)[:, :, :, None, :, None]
    per_class = (CLASSES, 1, 1, 1, 1)
    combined = (scores + p["ink"].reshape(per_class)) * pixels + p["bias"].reshape(per_class)
    return combined.reshape(-1, CLASSES, 2 * SIZE, 2 * SIZE)


def main() -> None:
    settings = options(__doc__)
    images, labels = map(xp.asarray, scenes())
    print(f"{float((labels == VOID).mean()):.0%} of the pixels are void.")
    p = {
        "hidden": weights(SIZE * SIZE, HIDDEN),
        "hidden_bias": biases(HIDDEN),
        "classes": weights(HIDDEN, CLASSES),
        "ink": biases(CLASSES),
        "bias": biases(CLASSES),
    }

    def objective(p: Parameters) -> rm.Loss:
        batch = xp.random.randint(HELD_OUT, len(images), BATCH)
        return criterion(logits(p, images[batch]), labels[batch])

    train(objective, p, steps=100 if settings.quick else 3000, rate=0.01)

    images, labels = images[:HELD_OUT], labels[:HELD_OUT]
    scores = logits(p, images)
    predicted = scores.argmax(axis=1)
    model = rm.confusion_matrix(scores, labels, axis=1, ignore_index=VOID)
    background = xp.full_like(labels, BACKGROUND)
    baseline = rm.confusion_matrix(background, labels, num_classes=CLASSES, ignore_index=VOID)
    for title, name in (("pixel accuracy", "accuracy"), ("mean IoU", "mean_iou")):
        ours, theirs = (float(getattr(x, name)) for x in (model, baseline))
        compare(title, ours, theirs, "all background", higher_is_better=True)

    loss = criterion(scores, labels, grad=True)
    gradient = abs(loss.grad).sum(axis=1)
    if on_host(gradient)[on_host(labels) == VOID].any():
        sys.exit("A void pixel has a gradient.")
    print("The gradient is exactly 0 on every void pixel.")
    classes = {"cmap": "tab20", "vmin": 0, "vmax": 10}
    rows = {
        "input": (images[:6, 0], {"cmap": "gray"}),
        "labels\n(white: 255)": (xp.where(labels == VOID, np.nan, labels)[:6], classes),
        "prediction": (predicted[:6], classes),
        "gradient\n(white: 0)": (gradient[:6], {"cmap": "viridis", "norm": "log"}),
    }
    save(image_grid(rows), settings.out / "segmentation.png")


if __name__ == "__main__":
    main()
