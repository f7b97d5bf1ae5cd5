"""Turning what callers pass into NumPy or device arrays, without moving an array."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from rawmask._device import Array, get_device, on_device
from rawmask._dlpack import from_dlpack
from rawmask._dtypes import FLOAT64, INTEGERS, DType, is_float, native
from rawmask._errors import BackendError

_SCALARS = (int, float, complex, np.generic)
_LITERALS = (*_SCALARS, list, tuple, range)


def namespace(array: Array) -> Any:
    """NumPy, or the device's stand-in for it."""
    return get_device().xp if on_device(array) else np


def beside(array: Array) -> AbstractContextManager[Any]:
    """A context in which new arrays are made where `array` lives."""
    return get_device().beside(array) if on_device(array) else nullcontext()


def to_host(array: Array) -> np.ndarray:
    return get_device().read(array) if on_device(array) else np.asarray(array)


def is_literal(value: object) -> bool:
    """Python numbers and lists live nowhere yet, so they may follow the arrays to a GPU."""
    return isinstance(value, _LITERALS)


def is_scalar(value: object) -> bool:
    return isinstance(value, _SCALARS)


def scalar_beside(neighbour: Array, value: Any, dtype: DType | None = None) -> Array:
    """A 0-d array where `neighbour` lives. It is filled, so nothing is transferred to a GPU."""
    scalar = np.asarray(value, dtype)
    with beside(neighbour):
        return namespace(neighbour).full((), scalar.item(), scalar.dtype)


def as_array(value: Any, name: str) -> Array:
    if type(value) is np.ndarray or on_device(value):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a numpy.ma array, whose mask is True where rawmask's is False. "
            f"Pass {name}.data, with mask=~np.ma.getmaskarray({name})."
        )
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return from_dlpack(value, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} is {type(value).__name__}; expected an array of numbers.")
    return array


def as_arrays(values: Mapping[str, Any], prefer_device: bool = False) -> dict[str, Array]:
    """Arrays for `values`, all in one place. `prefer_device` decides if all are literals."""
    arrays = {name: as_array(value, name) for name, value in values.items()}
    placed = [name for name, value in values.items() if not is_literal(value)]
    for name in placed[1:]:
        here, there = _place(arrays[placed[0]]), _place(arrays[name])
        if here != there:
            raise BackendError(
                f"{placed[0]} is on {here} but {name} is on {there}. Arrays are never moved "
                "unasked: use cupy.asarray or cupy.asnumpy to put them in one place."
            )
    if on_device(arrays[placed[0]]) if placed else prefer_device:
        with beside(arrays[placed[0]]) if placed else nullcontext():
            for name in values.keys() - placed:
                arrays[name] = get_device().upload(arrays[name])
    return arrays


def _place(array: Array) -> str:
    return f"GPU {array.device.id}" if on_device(array) else "the host"


def converted(array: Array, dtype: DType) -> Array:
    """`array.astype(dtype)`, except that broadcast axes stay broadcast."""
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    with beside(array):
        return namespace(array).broadcast_to(distinct.astype(dtype), array.shape)


def float_dtype(array: Array, name: str) -> DType:
    """The float type that `array` is computed from: its own, or float64 for integers."""
    dtype = native(array.dtype)
    if is_float(dtype):
        return dtype
    if dtype in INTEGERS:
        return FLOAT64
    raise TypeError(
        f"{name} has dtype {array.dtype}; expected float16, bfloat16, float32 or float64."
    )
