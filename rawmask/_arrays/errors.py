"""The exceptions that rawmask adds to Python's own."""

import inspect
import warnings
from typing import Any, NamedTuple

import numpy as np


class ShapeError(ValueError):
    """Two arrays' shapes do not fit together."""

    __module__ = "rawmask"


class DataError(ValueError):
    """An array holds a value that the loss has no meaning for."""

    __module__ = "rawmask"


class Finding(NamedTuple):
    """The argument of a DataError that knows where the bad value is."""

    loss: str
    argument: str
    position: tuple[int, ...]
    value: Any
    expected: str

    def __str__(self) -> str:
        where = f"[{', '.join(map(str, self.position))}]" if self.position else ""
        return f"{self.loss}: {self.argument}{where} is {self.value!s}; expected {self.expected}"


class BackendError(RuntimeError):
    """A backend is missing, has no GPU, or cannot reach the arrays."""

    __module__ = "rawmask"


def warn(message: str) -> None:
    """From the line of the caller's code."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("rawmask", "torch"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def integer(name: str, value: Any) -> int:
    if type(value) is not int and not isinstance(value, np.integer):
        raise TypeError(f"{name} is {value!r}; expected an integer.")
    return int(value)
