"""The exceptions that rawmask adds to Python's own."""


class ShapeError(ValueError):
    """Two arrays' shapes do not fit together."""

    __module__ = "rawmask"


class DataError(ValueError):
    """An array holds a value that the loss has no meaning for."""

    __module__ = "rawmask"


class BackendError(RuntimeError):
    """A backend is missing, has no GPU, or cannot reach the arrays."""

    __module__ = "rawmask"
