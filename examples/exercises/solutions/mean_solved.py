"""A solution to examples/exercises/mean.py."""

import numpy as np


def masked_mean(losses: np.ndarray, mask: np.ndarray) -> float:
    """The mean of the losses where `mask` is True, or 0 if there are none."""
    return np.where(mask, losses, 0).sum() / max(mask.sum(), 1)
