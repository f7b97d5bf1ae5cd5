"""The exceptions that rawmask adds to Python's own."""

from typing import Any

import numpy as np


class ShapeError(ValueError):
    """Two arrays' shapes do not fit together."""

    __module__ = "rawmask"


class DataError(ValueError):
    """An array holds a value that the loss has no meaning for."""

    __module__ = "rawmask"


class BackendError(RuntimeError):
    """A backend is missing, has no GPU, or cannot reach the arrays."""

    __module__ = "rawmask"


def integer(name: str, value: Any) -> int:
    if type(value) is not int and not isinstance(value, np.integer):
        raise TypeError(f"{name} is {value!r}; expected an integer.")
    return int(value)
