"""A user's scalar function as a formula, and what to say when Numba cannot compile it."""

import inspect
import itertools
from typing import Any

from rawmask._backends.jit import Real, inline
from rawmask._backends.jit.formulas import Formula, Parameters

_NOISE = ("During:", "File ", "Failed in", "TypingError: Failed in", "raised from", "^", "<source")


def from_user(function: Any) -> Formula:
    function = getattr(function, "py_func", function)  # it may be wrapped by numba.njit
    if not inspect.isfunction(function):
        raise TypeError(f"pointwise_loss needs a Python function, not {type(function).__name__}.")
    try:
        inspect.signature(function).bind(0.0, 0.0)
    except TypeError:
        raise TypeError(
            f"pointwise_loss: {function.__name__} must take two scalars, the input and the target."
        ) from None
    compiled = inline(function)

    @inline
    def formula(x: Real, y: Real, parameters: Parameters) -> tuple[Real, Real]:
        loss, slope = compiled(x, y)
        return type(x)(loss), type(x)(slope)

    return Formula(function.__name__, formula, None)


def uncompilable(formula: Formula, error: Exception) -> TypeError:
    """One line in place of Numba's many: the innermost cause that it reports."""
    lines = [line.strip(" >") for line in str(error).splitlines()]
    causes = [
        line
        for previous, line in itertools.pairwise(["", *lines])
        if line and not line.startswith(_NOISE) and "Failed in" in previous
    ]
    cause = (causes or lines or [type(error).__name__])[-1][:200]
    return TypeError(
        f"pointwise_loss: Numba cannot compile {formula.loss}: {cause.rstrip('.:')}. It must use "
        "only scalar arithmetic and `math`, and return (loss, d loss / d input)."
    )
