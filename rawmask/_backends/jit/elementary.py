"""The elementary functions that formulas use. Each Numba target supplies its own version.

The CPU's are in `cpu/vector_math.py`, and the GPU's in `numba_cuda/intrinsics.py`.
"""

import math
from typing import cast

import numpy as np

from rawmask._backends.jit.kinds import Real


def constant(x: float) -> Real:
    """A float32, which promotes no arithmetic."""
    return cast(Real, np.float32(x))


# In Numba, a bare 0.5, or even 2, would promote float32 arithmetic to float64.
ZERO, HALF, ONE, TWO, INFINITY, NAN = map(constant, (0, 0.5, 1, 2, math.inf, math.nan))


def exp(x: Real) -> Real:
    return math.exp(x)


def exp_nonpositive(x: Real) -> Real:
    """Faster, but only for x <= 0, or NaN. It may round a subnormal result to 0."""
    return math.exp(x)


def log(x: Real) -> Real:
    return math.log(x)


def log1p(x: Real) -> Real:
    return math.log1p(x)


def log1p_of_fraction(x: Real) -> Real:
    """Only for 0 <= x <= 1, or NaN, which needs no reduction of the range."""
    return math.log1p(x)


def tanh(x: Real) -> Real:
    return math.tanh(x)


def pow(x: Real, y: Real) -> Real:
    return math.pow(x, y)


def float16_value(bits: int) -> Real:
    return float(np.uint16(bits).view(np.float16))
