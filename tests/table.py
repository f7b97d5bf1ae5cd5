"""The table of losses that every backend is tested on. A new loss adds a row."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from tests.reference import LABELLED, SOFT

BFLOAT16 = ml_dtypes.bfloat16
DTYPES = (np.float32, BFLOAT16, np.float16, np.float64)


class Row(NamedTuple):
    name: str
    options: dict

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
        if self.name in SOFT:
            target = placed(rng.dirichlet(np.full(classes, 0.5), positions))
        return (x, np.asarray(target)), {**self.options, "axis": axis}


CROSS_ENTROPY, MSE = Row("cross_entropy", {}), Row("mse_loss", {})
SMOOTHED = Row("cross_entropy", {"label_smoothing": 0.1, "z_loss": 0.01})
KL = Row("kl_divergence", {})
LOSSES = [
    CROSS_ENTROPY,
    MSE,
    SMOOTHED,
    KL,
    Row("focal_loss", {"gamma": 1.5}),
    Row("soft_cross_entropy", {}),
    Row("l1_loss", {}),
    Row("huber_loss", {"delta": 0.7}),
    Row("binary_cross_entropy", {}),
    Row("binary_cross_entropy_with_logits", {"pos_weight": 2.5}),
    Row("sigmoid_focal_loss", {"alpha": 0.3, "gamma": 1.5}),
    Row("masked_mean", {}),
]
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
