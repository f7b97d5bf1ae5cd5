"""The four float types, and how other types relate to them.

bfloat16 is known by its name, because importing `ml_dtypes` can take a second, and whoever holds
such an array has done that already.
"""

import functools
from typing import Any

import numpy as np

DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INTEGERS = frozenset(np.dtype(code) for code in "?" + np.typecodes["AllInteger"])


@functools.cache
def named_dtype(name: str) -> DType:
    if not hasattr(np, name):
        import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16 and float8)
    return np.dtype(name)


@functools.lru_cache
def is_float(dtype: DType) -> bool:
    """Is it one of the four, in either byte order?"""
    return dtype.name in ("float16", "bfloat16", "float32", "float64")


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder()


def arithmetic_dtype(dtype: DType) -> DType:
    """The type in which values stored as `dtype` are computed."""
    return FLOAT32 if is_half(dtype) else native(dtype)
