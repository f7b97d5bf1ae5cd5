"""The table of losses that every backend is tested on. A new loss adds a row."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

BFLOAT16 = ml_dtypes.bfloat16
DTYPES = (np.float32, BFLOAT16, np.float16, np.float64)
LABELLED = ("cross_entropy", "focal_loss", "nll_loss")
SOFT = ("soft_cross_entropy", "kl_divergence", "distillation_loss", "cosine_loss")  # no labels


class Row(NamedTuple):
    name: str
    options: dict
    textbook: object = None  # of a pointwise loss: its values, then the terms of its gradient

    def __str__(self):
        return "-".join([self.name, *self.options])

    @property
    def has_classes(self):
        return self.name in LABELLED + SOFT

    def sample(self, rng, positions, dtype=np.float32, classes=7, axis=-1):
        """Valid arguments, and the options that go with them."""
        if not self.has_classes:
            x, y = 2 * rng.normal(size=(2, *positions))
            if self.name == "masked_mean":
                return (abs(x).astype(dtype),), dict(self.options)
            if "binary" in self.name or "sigmoid" in self.name:
                y = rng.choice([0, 1, 0.25], positions)
            if self.name == "binary_cross_entropy":
                x = rng.uniform(0.01, 0.99, positions)
            return (np.asarray(x, dtype), np.asarray(y, dtype)), dict(self.options)

        def placed(array):
            return np.ascontiguousarray(np.moveaxis(array, -1, axis), dtype)

        x = placed(3 * rng.normal(size=(*positions, classes)))
        target = rng.integers(0, classes, positions)
        if self.name == "nll_loss":
            x = -abs(x)
        if self.name in ("distillation_loss", "cosine_loss"):
            target = placed(3 * rng.normal(size=(*positions, classes)))
        elif self.name in SOFT:
            target = placed(rng.dirichlet(np.full(classes, 0.5), positions))
        return (x, np.asarray(target)), {**self.options, "axis": axis}


def huber_loss(x, y, delta=1.0):
    near = abs(x - y) <= delta
    loss = np.where(near, (x - y) ** 2 / 2, delta * (abs(x - y) - delta / 2))
    return loss, np.where(near, x - y, delta * np.sign(x - y))


def smooth_l1_loss(x, y, beta=1.0):
    return tuple(term / beta for term in huber_loss(x, y, beta))


def gaussian_nll_loss(x, y, var, full=False, eps=1e-6):
    var = np.maximum(var, eps)
    return (np.log(var) + (x - y) ** 2 / var + full * np.log(2 * np.pi)) / 2, (x - y) / var


def binary_cross_entropy(x, y):
    loss = -y * np.maximum(np.log(x), -100) - (1 - y) * np.maximum(np.log1p(-x), -100)
    return loss, (x - y) / np.maximum(x * (1 - x), 1e-12)


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def binary_cross_entropy_with_logits(x, y, pos_weight=1.0):
    loss = pos_weight * y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x)
    return loss, (1 - y) * _sigmoid(x), -pos_weight * y * _sigmoid(-x)


def sigmoid_focal_loss(x, y, alpha=0.25, gamma=2.0):
    entropy, *d_entropy = binary_cross_entropy_with_logits(x, y)
    miss = y * _sigmoid(-x) + (1 - y) * _sigmoid(x)
    d_miss = (1 - 2 * y) * _sigmoid(x) * _sigmoid(-x)
    balance = 1 if alpha is None else alpha * y + (1 - alpha) * (1 - y)
    d_factor = np.where(miss > 0, gamma * miss ** (gamma - 1) * d_miss, 0)
    factor = balance * miss**gamma
    return factor * entropy, *(factor * term for term in d_entropy), balance * d_factor * entropy


CROSS_ENTROPY = Row("cross_entropy", {})
MSE = Row("mse_loss", {}, lambda x, y: ((x - y) ** 2, 2 * (x - y)))
SMOOTHED = Row("cross_entropy", {"label_smoothing": 0.1, "z_loss": 0.01})
KL = Row("kl_divergence", {})
DISTILLATION = Row("distillation_loss", {"temperature": 2.0, "beta": 0.3})
LOSSES = [
    CROSS_ENTROPY,
    MSE,
    SMOOTHED,
    KL,
    Row("focal_loss", {"gamma": 1.5}),
    Row("soft_cross_entropy", {}),
    Row("l1_loss", {}, lambda x, y: (abs(x - y), np.sign(x - y))),
    Row("huber_loss", {"delta": 0.7}, huber_loss),
    Row("binary_cross_entropy", {}, binary_cross_entropy),
    Row("binary_cross_entropy_with_logits", {"pos_weight": 2.5}, binary_cross_entropy_with_logits),
    Row("sigmoid_focal_loss", {"alpha": 0.3, "gamma": 1.5}, sigmoid_focal_loss),
    Row("masked_mean", {}, lambda x, y: (x, np.ones_like(x))),
    Row("nll_loss", {}),
    DISTILLATION,
    Row("smooth_l1_loss", {"beta": 0.7}, smooth_l1_loss),
    Row("cosine_loss", {}),
    Row("gaussian_nll_loss", {"var": 1.7, "full": True}, gaussian_nll_loss),
]
TEXTBOOK = {row.name: row.textbook for row in LOSSES}
CLASS_LOSSES = [row for row in LOSSES if row.has_classes]
POINTWISE_LOSSES = [row for row in LOSSES if not row.has_classes]


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=str)


def each_with_dtypes(rows):
    """Each compiles a kernel. So without --all, only the two main losses meet every dtype; the
    others get float32, and every other one a second dtype in turn."""
    cases = []
    for row in rows:
        index = LOSSES.index(row)
        usual = (
            DTYPES if index < 2 else (np.float32, DTYPES[1 + index // 2 % 3] if index % 2 else None)
        )
        for dtype in DTYPES:
            marks = [] if dtype in usual else [pytest.mark.exhaustive]
            cases.append(pytest.param(row, dtype, id=f"{row}-{np.dtype(dtype)}", marks=marks))
    return pytest.mark.parametrize(("row", "dtype"), cases)


def spoiled(arguments, kept, axis=-1):
    """The arguments with NaN, inf and wild labels at every position that is not kept."""
    results = []
    for argument in arguments:
        argument = argument.copy()
        by_position = np.moveaxis(argument, axis, -1) if argument.ndim > kept.ndim else argument
        junk = [2**40, -7] if argument.dtype.kind == "i" else [np.nan, np.inf, -np.inf, -3]
        by_position[~kept] = np.resize(junk, by_position[~kept].shape)
        results.append(argument)
    return results
