"""How an array's elements lie in memory, in the form that the kernels address."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rawmask import _record
from rawmask._dtypes import DType, is_float
from rawmask._errors import ShapeError

Shape = tuple[int, ...]

FLOAT_KINDS = {
    "float16": _record.FLOAT16,
    "bfloat16": _record.BFLOAT16,
    "float32": _record.FLOAT32,
    "float64": _record.FLOAT64,
}


class Spec(NamedTuple):
    """All there is to an array, except its data."""

    shape: Shape
    strides: Shape
    dtype: DType


class Layout(NamedTuple):
    """Maps a flat position, and a class if there are any, to a byte offset."""

    dtype: DType
    sizes: Shape
    strides: Shape
    step: int

    @property
    def has_contiguous_rows(self) -> bool:
        return self.step == self.dtype.itemsize

    def holds_vectors(self, width: int) -> bool:
        """Is every run of `width` positions, from a multiple of `width`, one aligned vector?"""
        size = width * self.dtype.itemsize
        return (
            self.strides[-1] == self.dtype.itemsize
            and (len(self.sizes) == 1 or self.sizes[-1] % width == 0)
            and all(stride % size == 0 for stride in (*self.strides[:-1], self.step))
        )

    def repeats_over_vectors(self, width: int) -> bool:
        return self.strides[-1] == 0 and (len(self.sizes) == 1 or self.sizes[-1] % width == 0)


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def without(values: Shape, axis: int | None) -> Shape:
    return values if axis is None else values[:axis] + values[axis + 1 :]


def lay_out(spec: Spec, positions: Shape, class_axis: int | None = None) -> Layout:
    """The layout of an array that, without its class axis, broadcasts to `positions`."""
    shape, strides = without(spec.shape, class_axis), without(spec.strides, class_axis)
    missing = len(positions) - len(shape)
    strides = (0,) * missing + tuple(
        stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)
    )
    axes = _merged_axes(positions, strides) or [(1, spec.dtype.itemsize)]
    if len(axes) > _record.MAX_AXES:
        raise ShapeError(
            f"an array of shape {spec.shape} has more than {_record.MAX_AXES} axes that cannot be "
            "merged. Pass np.broadcast_to(array, shape).copy()."
        )
    if class_axis is None:
        step = 0
    else:
        step = spec.strides[class_axis] if spec.shape[class_axis] > 1 else spec.dtype.itemsize
    sizes, strides = zip(*axes, strict=True)
    return Layout(spec.dtype, sizes, strides, step)


def _merged_axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 0:
            return []
        if size == 1:
            continue
        if axes and axes[-1][1] == size * stride:
            size *= axes.pop()[0]
        axes.append((size, stride))
    return axes


def bits_of(value: float, dtype: DType) -> int:
    return int(np.array(value, dtype).view(f"u{dtype.itemsize}"))


@functools.lru_cache(maxsize=1024)
def encode(layout: Layout) -> _record.Words:
    """The OPERAND record for `layout`, with no address yet."""
    dtype, axes = layout.dtype, len(layout.sizes)
    operand = np.zeros((), _record.OPERAND)
    operand["itemsize"], operand["step"], operand["axes"] = dtype.itemsize, layout.step, axes
    operand["sizes"][:axes], operand["strides"][:axes] = layout.sizes, layout.strides
    if is_float(dtype):
        operand["kind"] = FLOAT_KINDS[dtype.name]
        operand["one"], operand["infinity"] = bits_of(1, dtype), bits_of(math.inf, dtype)
    else:
        operand["kind"] = _record.SIGNED if dtype.kind == "i" else _record.UNSIGNED
        operand["infinity"] = 2**64 - 1
    if operand["kind"] != _record.UNSIGNED:
        operand["sign"] = 1 << (8 * dtype.itemsize - 1)
    return _record.words_of(operand)


def sentinel_bits(sentinels: Sequence[float], dtype: DType) -> list[int]:
    """The bit patterns of `dtype` that equal one of `sentinels`. NaN has too many to list."""
    patterns = set()
    for sentinel in sentinels:
        if is_float(dtype):
            if isinstance(sentinel, int) and sentinel.bit_length() > 1023:
                continue
            with np.errstate(over="ignore"):
                rounded = float(np.array(float(sentinel), dtype))
            if math.isfinite(rounded) or math.isinf(sentinel):
                patterns |= {bits_of(x, dtype) for x in (rounded, -rounded) if x == rounded}
        else:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if low <= sentinel <= high and sentinel == int(sentinel):
                patterns.add(bits_of(int(sentinel), dtype))
    return sorted(patterns)
