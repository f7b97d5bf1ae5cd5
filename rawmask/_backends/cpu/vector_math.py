"""Elementary functions as branch-free polynomials, which LLVM vectorises where it cannot a call."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numba import float32, float64, int32, int64, types
from numba.extending import overload

from rawmask._backends.cpu.intrinsics import multiply_add
from rawmask._backends.jit import INLINED, Static, elementary, inline
from rawmask._backends.jit.cpu_internals import processor_features
from rawmask._backends.jit.elementary import HALF, INFINITY, NAN, ONE, TWO, ZERO, constant
from rawmask._backends.jit.intrinsics import bit_cast
from rawmask._backends.jit.kinds import Real
from rawmask._backends.jit.logits import tanh_and_derivative


def _float_format(
    real: types.Float,
    integer: types.Integer,
    exp: Sequence[float],
    atanh: Sequence[float],
    power: int = 0,
) -> Static:
    """`exp` holds the coefficients of exp(r), and `atanh` those of atanh(s) / s in s**2.

    Exponentials come out multiplied by `2**power`.
    """
    number, info = np.dtype(real.name).type, np.finfo(real.name)
    ln2_high = 0.693359375  # few bits, so that its product with an exponent is exact
    return Static(
        f"{real}_format{power}",
        real=real,
        integer=integer,
        mantissa_bits=info.nmant,
        bias=info.maxexp - 1,
        smallest=number(info.smallest_normal),
        subnormal_scale=number(2.0**info.nmant),
        sqrt_half_bits=int(number(math.sqrt(0.5)).view(integer.name)),
        # Adding this rounds to an integer, and leaves it, biased, in the lowest bits.
        rounder=number(1.5 * 2**info.nmant + info.maxexp - 1 + power),
        # There, 2**n has the bits of 0.
        underflow=number(math.log(info.smallest_normal) - (1 + power) * math.log(2)),
        limit=number(1.5 * info.maxexp * math.log(2)),  # beyond which exp is 0 or inf
        log2_e=number(1 / math.log(2)),
        # A fused product is not rounded. What ln 2 loses is nearly the same for similar terms.
        reduces_once=power != 0 and "+fma" in processor_features().split(","),
        ln2=number(math.log(2)),
        ln2_high=number(ln2_high),
        ln2_low=number(-2.1219444005469058277e-4),
        exp_series=tuple(number(x) for x in reversed(exp)),
        atanh_series=tuple(number(2 * x) for x in reversed(atanh)),
    )


# Fitted for the least relative error (minimax), which saves terms: 9e-8 for |r| <= ln(2) / 2,
# and 5e-9 for |s| <= 1 / 3.
_EXP = 1, 0.99999970719, 0.49999149531, 0.16667636195, 0.04189792930, 0.00829031468
_ATANH = 1, 0.33333208143, 0.20010763601, 0.14000902914, 0.14005992161
_RAISED, RAISED_BY = _float_format(float32, int32, _EXP, _ATANH, 28), constant(28 * math.log(2))
_LN2 = math.log(2)
FORMATS = {
    float32: _float_format(float32, int32, _EXP, _ATANH),
    # Taylor series.
    float64: _float_format(
        float64,
        int64,
        exp=[1 / math.factorial(k) for k in range(13)],
        atanh=[1 / (2 * k + 1) for k in range(16)],
    ),
}


@inline
def horner(coefficients: tuple[Real, ...], x: Real) -> Real:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, coefficient)
    return total


@inline
def _split_exp(x: Real, format: Static) -> tuple[Real, Real]:
    """exp(r) and `n + rounder`, where x = n ln 2 + r and r is small enough for a polynomial."""
    rounded = multiply_add(x, format.log2_e, format.rounder)
    n = rounded - format.rounder
    if format.reduces_once:
        r = multiply_add(n, -format.ln2, x)
    else:
        r = multiply_add(n, -format.ln2_low, multiply_add(n, -format.ln2_high, x))
    return horner(format.exp_series, r), rounded


@inline
def _power_of_two(biased: int, format: Static) -> Real:
    return bit_cast(format.integer(biased << format.mantissa_bits), format.real)


@inline
def polynomial_exp(x: Real, format: Static) -> Real:
    """For an x whose result does not overflow."""
    fraction, rounded = _split_exp(format.underflow if x < format.underflow else x, format)
    return fraction * _power_of_two(bit_cast(rounded, format.integer), format)


@inline
def full_range_exp(x: Real, format: Static) -> Real:
    """2**n comes in two factors, so that the product overflows and underflows as it should."""
    fraction, rounded = _split_exp(
        -format.limit if x < -format.limit else format.limit if x > format.limit else x, format
    )
    n = format.integer(bit_cast(rounded, format.integer) - bit_cast(format.rounder, format.integer))
    half = format.integer(n >> 1)
    low, high = format.integer(half + format.bias), format.integer(n - half + format.bias)
    return fraction * _power_of_two(low, format) * _power_of_two(high, format)


@inline
def raised_exp(x: Real) -> Real:
    """`exp(x + RAISED_BY)` in float32, without rounding that sum. For x up to 68."""
    return polynomial_exp(x, _RAISED)


@inline
def rough_log(x: Real) -> Real:
    """From a float32's exponent alone, so too low by up to ln 2."""
    return float32(int32((bit_cast(x, int32) >> 23) - 127)) * _RAISED.ln2


@inline
def twice_atanh(s: Real, format: Static) -> Real:
    """log((1 + s) / (1 - s)), for |s| <= 1 / 3."""
    return s * horner(format.atanh_series, s * s)


@inline
def _split_log(x: Real, low_part: Real, format: Static) -> tuple[Real, Real]:
    """n and log m, as 2 atanh((m - 1) / (m + 1)), where x + low_part = 2**n * m."""
    is_subnormal = x < format.smallest
    bits = bit_cast(x * format.subnormal_scale if is_subnormal else x, format.integer)
    exponent = format.integer(bits - format.sqrt_half_bits) >> format.mantissa_bits
    m = bit_cast(format.integer(bits - (exponent << format.mantissa_bits)), format.real)
    n = format.real(format.integer(exponent - format.mantissa_bits if is_subnormal else exponent))
    s = ((m - ONE) + (low_part if n == ZERO else ZERO)) / (m + ONE)
    return n, twice_atanh(s, format)


@inline
def polynomial_log(x: Real, low_part: Real, format: Static) -> Real:
    """log(x + low_part)."""
    n, rest = _split_log(x, low_part, format)
    value = multiply_add(n, format.ln2_high, multiply_add(n, format.ln2_low, rest))
    special = -INFINITY if x == ZERO else NAN if x < ZERO else x
    return value if (x > ZERO) & (x < INFINITY) else special


@inline
def polynomial_pow(x: Real, y: Real, format: Static) -> Real:
    """For float32. The exponent is formed in float64, or a large one would cost digits."""
    size = abs(x)
    n, rest = _split_log(size, ZERO, format)
    log_size = float64(n) * _LN2 + float64(rest)
    exponent = float64(y) * (
        log_size if (size > ZERO) & (size < INFINITY) else float64(size - ONE) * math.inf
    )
    high = float32(exponent)
    low = float32(exponent - float64(high)) if abs(high) < format.limit else ZERO
    value = full_range_exp(high, format) * (ONE + low)
    value = ONE if (y == ZERO) | (x == ONE) | ((size == ONE) & (abs(y) == INFINITY)) else value
    is_whole, is_odd = np.floor(y) == y, np.floor(HALF * y) != HALF * y
    value = -value if (bit_cast(x, int32) < 0) & is_whole & is_odd else value
    return NAN if (x < ZERO) & (size < INFINITY) & (not is_whole) else value


MODERATE = 2.0
_TANH_ODD = tuple(constant(x / 135135) for x in (1, 378, 17325, 135135))
_TANH_EVEN = tuple(constant(x / 135135) for x in (28, 3150, 62370, 135135))


@inline
def moderate_tanh(y: Real) -> Real:
    """Its continued fraction, which is as exact as float32 for `abs(y) <= MODERATE`."""
    return y * horner(_TANH_ODD, y * y) / horner(_TANH_EVEN, y * y)


_ON_CPU = {"target": "cpu", "jit_options": INLINED, "strict": False}


@overload(elementary.exp, **_ON_CPU)
def _exp(x: types.Type) -> Callable[..., Real]:
    format = FORMATS[x]
    return lambda x: full_range_exp(x, format)


@overload(elementary.exp_nonpositive, **_ON_CPU)
def _exp_nonpositive(x: types.Type) -> Callable[..., Real]:
    format = FORMATS[x]
    return lambda x: polynomial_exp(x, format)


@overload(elementary.log, **_ON_CPU)
def _log(x: types.Type) -> Callable[..., Real]:
    format = FORMATS[x]
    return lambda x: polynomial_log(x, type(x)(0), format)


@overload(elementary.log1p, **_ON_CPU)
def _log1p(x: types.Type) -> Callable[..., Real]:
    format = FORMATS[x]
    # The second argument is what rounding `1 + x` loses. It matters only while that is near 1.
    return lambda x: polynomial_log(ONE + x, x - ((ONE + x) - ONE), format)


@overload(elementary.log1p_of_fraction, **_ON_CPU)
def _log1p_of_fraction(x: types.Type) -> Callable[..., Real]:
    format = FORMATS[x]
    return lambda x: twice_atanh(x / (TWO + x), format)


@overload(elementary.tanh, **_ON_CPU)
def _tanh(x: types.Type) -> Callable[..., Real]:
    return lambda x: tanh_and_derivative(x)[0]


@overload(elementary.pow, **_ON_CPU)
def _pow(x: types.Type, y: types.Type) -> Callable[..., Real]:
    format = FORMATS[x]
    if x == float64:  # there is no wider type for the exponent
        return lambda x, y: math.pow(x, y)
    return lambda x, y: polynomial_pow(x, y, format)
