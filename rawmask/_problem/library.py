"""All that a call needs of an array library. The adapter makes a `Library` of PyTorch too."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from rawmask._arrays.device import Array, CupyDevice, DeviceArray, on_device
from rawmask._arrays.dtypes import FLOAT64, INTEGERS, DType, is_float, native
from rawmask._arrays.errors import about
from rawmask._arrays.placement import address_of, converted, device_of, float_dtype, namespace
from rawmask._problem.layout import Shape
from rawmask._problem.record import MAX_AXES

Spec = tuple[str, Shape, Shape, DType]  # an array's name, shape, strides in bytes, and dtype
Allocate = Callable[[Shape, DType], Array]


def _specs(arrays: dict[str, DeviceArray]) -> list[Spec]:
    specs = []
    for name, array in arrays.items():
        strides, dtype = array.strides, array.dtype
        alignment = _alignment(name, strides, dtype)
        if not alignment or (type(array) is not np.ndarray and array.data.ptr % alignment):
            arrays[name] = array = loadable(name, array)
            strides, dtype = array.strides, array.dtype
        specs.append((name, array.shape, strides, dtype))
    return specs


@functools.lru_cache(maxsize=1024)
def _alignment(name: str, strides: Shape, dtype: DType) -> int:
    """What a GPU array's address must be a multiple of; 0 if the array may need a copy anyway."""
    size = _readable_size(dtype, name != "input")
    return size if size and len(strides) <= MAX_AXES and not math.gcd(*strides) % size else 0


@dataclass(frozen=True, slots=True)
class Library:
    is_on_host: bool
    empty: Allocate
    address_of: Callable[[Array], int]
    # It first replaces each array that the kernels cannot read as it lies.
    specs: Callable[[dict[str, Array]], list[Spec]] = _specs
    transpose: Callable[[Array, Sequence[int]], Array] = lambda array, axes: array.transpose(axes)
    view: Callable[[Array], Array] = lambda array: array  # as NumPy's or CuPy's
    device_of: Callable[[Array], AbstractContextManager[object]] = device_of
    lazy_zeros: Allocate | None = None  # if it gets those from the system without writing them


NUMPY = Library(True, np.empty, address_of, lazy_zeros=np.zeros)


@functools.lru_cache(maxsize=1)
def cupy_library(device: CupyDevice) -> Library:
    address = operator.attrgetter("data.ptr")
    return Library(False, device.xp.empty, address, device_of=device.device_of)


def is_loadable(array: DeviceArray, or_integers: bool = False) -> bool:
    size = _readable_size(array.dtype, or_integers)
    if not size or type(array) is np.ndarray:
        return size > 0
    return not math.gcd(array.data.ptr, *array.strides) % size


@functools.cache
def _readable_size(dtype: DType, or_integers: bool) -> int:
    is_readable = (or_integers and dtype in INTEGERS) or (is_float(dtype) and dtype.isnative)
    return dtype.itemsize * is_readable


def loadable(name: str, array: Array) -> Array:
    """`array`, or a copy of it if the kernels cannot read it as it lies."""
    if array.ndim > MAX_AXES and 0 not in array.strides:
        with device_of(array):
            array = namespace(array).ascontiguousarray(array)
    if is_loadable(array, or_integers=name != "input"):
        return array
    dtype = float_dtype(array, name) if name == "input" else native(array.dtype)
    if not (is_float(dtype) or dtype in INTEGERS):
        if not np.can_cast(dtype, FLOAT64, "same_kind"):
            raise TypeError(about(name, f"has dtype {dtype}; expected real numbers or booleans."))
        dtype = FLOAT64
    if on_device(array) and array.dtype == dtype:  # misaligned, so only its bytes can be copied
        with device_of(array):
            return as_bytes(array).copy().view(dtype)[..., 0]
    return converted(array, dtype)


def as_bytes(array: Array) -> Array:
    return array[..., None].view(np.uint8)
