"""How an array's elements lie in memory, in the form that the kernels address."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rawmask._arrays.dtypes import FLOAT64, DType, is_float
from rawmask._arrays.errors import ShapeError
from rawmask._problem import record as _record

Shape = tuple[int, ...]

FLOAT_KINDS = {
    "float16": _record.FLOAT16,
    "bfloat16": _record.BFLOAT16,
    "float32": _record.FLOAT32,
    "float64": _record.FLOAT64,
}


class Layout(NamedTuple):
    """Maps a flat position, and a class if there are any, to a byte offset.

    It leaves out the outermost axis's size, so that batches of all sizes share one layout.
    """

    dtype: DType
    inner_sizes: Shape
    strides: Shape
    step: int  # from one class to the next

    @property
    def has_contiguous_rows(self) -> bool:
        return self.step == self.dtype.itemsize

    def is_packed(self, classes: int) -> bool:
        """Are its rows contiguous, and side by side?"""
        return self.has_contiguous_rows and self.strides == (classes * self.step,)

    def holds_vectors(self, width: int) -> bool:
        """Is every run of `width` positions, from a multiple of `width`, one aligned vector?"""
        size = width * self.dtype.itemsize
        return (
            self.strides[-1] == self.dtype.itemsize
            and self._divides_into(width)
            and all(stride % size == 0 for stride in (*self.strides[:-1], self.step))
        )

    def repeats_over_vectors(self, width: int) -> bool:
        return self.strides[-1] == 0 and self._divides_into(width)

    def _divides_into(self, width: int) -> bool:
        return not self.inner_sizes or self.inner_sizes[-1] % width == 0


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def without(values: Shape, axis: int | None) -> Shape:
    return values if axis is None else values[:axis] + values[axis + 1 :]


def permuted(values: Shape, order: Shape) -> Shape:
    """An `order` of () leaves them as they are."""
    return tuple([values[axis] for axis in order]) if order else values


def memory_order(shape: Shape, strides: Shape) -> Shape:
    """The axes from the outermost in memory to the innermost, or () if that is their own order."""
    steps = {axis: abs(strides[axis]) for axis, size in enumerate(shape) if size > 1}
    order = sorted(steps, key=lambda axis: -steps[axis])
    if order == list(steps) or not all(steps.values()) or 0 in shape:
        return ()
    return tuple([order.pop(0) if axis in steps else axis for axis in range(len(shape))])


def unless_sorted(order: Shape) -> Shape:
    return () if list(order) == sorted(order) else order


def side_by_side(order: Shape, axes: Shape) -> tuple[Shape, Shape]:
    """`order` with these axes together, where the innermost of them was; and the axes after it."""
    end = max(map(order.index, axes)) + 1
    outer = [axis for axis in order[:end] if axis not in axes]
    return unless_sorted((*outer, *axes, *order[end:])), order[end:]


def lay_out(
    shape: Shape,
    strides: Shape,
    dtype: DType,
    positions: Shape,
    class_axis: int | None,
    order: Shape = (),
) -> Layout:
    """The layout of an array that, without its class axis, broadcasts to `positions`."""
    step, row_bytes = 0, dtype.itemsize
    if class_axis is not None:
        step = strides[class_axis] if shape[class_axis] > 1 else row_bytes
        row_bytes *= shape[class_axis]
        shape, strides = without(shape, class_axis), without(strides, class_axis)

    sizes: Shape = ()
    merged: Shape = ()
    for axis in permuted(tuple(range(-len(positions), 0)), order):
        if (size := positions[axis]) == 1:
            continue
        stride = strides[axis] if -axis <= len(shape) and shape[axis] > 1 else 0
        if merged and merged[-1] == size * stride:
            sizes, merged = (*sizes[:-1], sizes[-1] * size), (*merged[:-1], stride)
        else:
            sizes, merged = (*sizes, size), (*merged, stride)
    if not merged or 0 in positions:
        sizes, merged = (), (row_bytes,)
    elif len(merged) > _record.MAX_AXES:
        raise ShapeError(
            f"an array of shape {shape} has more than {_record.MAX_AXES} axes that cannot be "
            "merged. Pass a contiguous copy of it at full size."
        )
    return Layout(dtype, sizes[1:], merged, step)


def c_order_layout(dtype: DType, classes: int, inner: int) -> Layout:
    """Of a contiguous array whose class axis is followed by `inner` positions."""
    size = dtype.itemsize
    if inner <= 1:
        return Layout(dtype, (), (max(classes, 1) * size,), size if classes else 0)
    if classes == 1:
        return Layout(dtype, (), (size,), size)
    return Layout(dtype, (inner,), (classes * inner * size, size), inner * size)


def bits_of(value: float, dtype: DType) -> int:
    return int(np.array(value, dtype).view(f"u{dtype.itemsize}"))


@functools.lru_cache(maxsize=1024)
def encode(layout: Layout) -> _record.Words:
    """The OPERAND record for `layout`, with no address yet."""
    dtype, axes = layout.dtype, len(layout.strides)
    operand = np.zeros((), _record.OPERAND)
    operand["itemsize"], operand["step"], operand["axes"] = dtype.itemsize, layout.step, axes
    operand["sizes"][1:axes], operand["strides"][:axes] = layout.inner_sizes, layout.strides
    if is_float(dtype):
        operand["kind"] = FLOAT_KINDS[dtype.name]
        operand["one"], operand["infinity"] = bits_of(1, dtype), bits_of(math.inf, dtype)
    else:
        operand["kind"] = _record.SIGNED if dtype.kind == "i" else _record.UNSIGNED
        operand["one"], operand["infinity"] = dtype.kind == "b", 2**64 - 1
    if operand["kind"] != _record.UNSIGNED:
        operand["sign"] = 1 << (8 * dtype.itemsize - 1)
    return _record.words_of(operand)


def _through_float32(sentinel: float) -> float:
    """The same fill value, where either it or the float64 data was once a float32."""
    if not 2**-126 <= abs(sentinel) < 3.4028235677973366e38:  # it would round to 0 or inf
        return sentinel
    narrow = np.float32(sentinel)
    return float(str(narrow)) if float(narrow) == sentinel else float(narrow)


def sentinel_bits(sentinels: Sequence[float], dtype: DType) -> list[int]:
    """The bit patterns of `dtype` that equal one of `sentinels`. NaN has too many to list."""
    patterns = set()
    twins = [_through_float32(x) for x in sentinels if dtype == FLOAT64 and type(x) is float]
    for sentinel in (*sentinels, *twins):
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
