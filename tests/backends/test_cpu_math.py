"""The CPU's own elementary functions and half-precision conversions, against NumPy's."""

import numba
import numpy as np
import pytest

import rawmask as rm
from rawmask._backends.cpu import storage
from rawmask._backends.jit import conversions, cpu_internals, elementary
from rawmask._backends.jit.intrinsics import pointer
from tests.table import BFLOAT16


def apply(function, values, dtype=None):
    out = np.empty(values.size, dtype or values.dtype)
    given, result = numba.from_dtype(values.dtype), numba.from_dtype(out.dtype)

    def loop(source, destination, count):
        for i in range(count):
            pointer(destination, result)[i] = function(pointer(source, given)[i])

    kernel = cpu_internals.build(loop, (numba.int64,) * 3, False, None)
    kernel(values.ctypes.data, out.ctypes.data, values.size)
    return out


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_exp_log_and_log1p(dtype):
    info, special = np.finfo(dtype), [0, -0.0, np.nan, -np.inf]
    sizes = np.exp(
        np.linspace(np.log(float(info.smallest_subnormal)), np.log(float(info.max)) - 1, 10**5)
    )
    near_one = np.linspace(0, 3, 10**5)
    for function, expected, values in (
        (elementary.exp_nonpositive, np.exp, [-sizes, -300 * near_one, special]),
        (
            elementary.exp,
            np.exp,
            [sizes, -sizes, 300 * near_one, -300 * near_one, [np.inf], special],
        ),
        (elementary.log1p_of_fraction, np.log1p, [sizes[sizes < 1], near_one / 3, [np.nan]]),
        (elementary.log, np.log, [sizes, near_one, [-1, np.inf], special]),
        (elementary.log1p, np.log1p, [sizes, -sizes, near_one - 1, [np.inf], special]),
    ):
        values = np.concatenate(values).astype(dtype)
        exact = expected(values.astype(np.longdouble))
        exact[exact > info.max] = np.inf
        np.testing.assert_allclose(
            apply(function, values), exact, rtol=3 * info.eps, atol=info.tiny
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_tanh_and_pow(dtype):
    info, special = np.finfo(dtype), [0, 1, 2, 0.5, np.inf, np.nan]
    sizes = np.concatenate([np.exp(np.linspace(-100, 88, 3001)), np.linspace(0, 9, 3001), special])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    exact = np.tanh(x.astype(np.longdouble))
    rtol = 3 * info.eps if dtype == np.float32 else 1e-14
    np.testing.assert_allclose(apply(elementary.tanh, x), exact, rtol=rtol, atol=info.tiny)

    power = rm.fused_loss(lambda x, y: x**y)
    for y in np.array([*special, 1.5, 3, 7.3, 2**24 + 2, 1e-9], dtype):
        for exponent in (np.full_like(x, y), np.full_like(x, -y)):
            exact = (x.astype(np.longdouble) ** exponent).astype(dtype)
            found = power(x, exponent, reduction="none").value
            rtol = (3 + min(y, 100) / 2 if y == y else 0) * info.eps
            np.testing.assert_allclose(found, exact, rtol=rtol, atol=info.tiny)


@pytest.mark.parametrize(
    ("dtype", "widen", "narrow"),
    [
        (BFLOAT16, conversions.bfloat16_value, conversions.bfloat16_bits),
        (np.float16, storage.portable_float16_value, storage.portable_float16_bits),
        (np.float16, storage._float16_value, storage._float16_bits),
    ],
)
@np.errstate(all="ignore")
def test_half_precision(dtype, widen, narrow):
    every = np.arange(2**16, dtype=np.uint16)
    exact = every.view(dtype).astype(np.float32)
    np.testing.assert_array_equal(apply(widen, every, np.float32), exact)

    ties = (exact[:-1].astype(np.float64) / 2 + exact[1:] / 2).astype(np.float32)
    odd_nans = np.uint32([0x7F800001, 0xFFFFFFFF]).view(np.float32)
    values = np.concatenate(
        [
            exact,
            ties,
            np.nextafter(ties, 0),
            np.nextafter(ties, np.inf),
            odd_nans,
            np.float32([65519.9, 65520, 3.4e38]),
        ]
    )
    rounded = apply(narrow, values, np.uint16).view(dtype)
    np.testing.assert_array_equal(
        rounded.astype(np.float32), values.astype(dtype).astype(np.float32)
    )
