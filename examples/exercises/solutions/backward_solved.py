"""A solution to examples/exercises/backward.py."""

from collections.abc import Callable

import numpy as np


def masked_mse(x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> tuple[float, Callable]:
    """The loss, and a function from the loss's gradient to that of `x`."""
    error, count = x - y, max(mask.sum(), 1)

    def backward(upstream: float) -> np.ndarray:
        return np.where(mask, upstream * 2 * error / count, 0)

    return np.where(mask, error**2, 0).sum() / count, backward
