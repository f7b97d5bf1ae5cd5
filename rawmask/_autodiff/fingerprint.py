"""The tape copies no array. So it keeps a few elements of each, and notices if one is refilled."""

import functools
from collections.abc import Iterable

import numpy as np

_SAMPLES, _STRIDE = 48, 2654435761  # a prime, so it meets every row and column


@functools.lru_cache(maxsize=256)
def _places(size: int) -> np.ndarray:
    return np.arange(_SAMPLES) * _STRIDE % size


def _sample(array: np.ndarray) -> bytes:
    return (array if array.size <= 4 * _SAMPLES else array.flat[_places(array.size)]).tobytes()


class Fingerprint:
    """Of those `values` that are host arrays. `name` is the operation's, for the message."""

    def __init__(self, name: str, values: Iterable[object]) -> None:
        self.name = name
        self.samples = [(x, _sample(x)) for x in values if isinstance(x, np.ndarray)]

    def check(self) -> None:
        for array, sample in self.samples:
            if _sample(array) != sample:
                raise ValueError(
                    f"gradient: an array of shape {array.shape} has changed since {self.name} used "
                    "it. Pass a copy of an array that you refill, or take the gradient first."
                )
