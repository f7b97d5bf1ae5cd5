"""The stored arguments of one loss, fitted to each other and cut into matching blocks."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from rawmask._arrays.dtypes import INTEGERS
from rawmask._arrays.errors import Finding
from rawmask._cli.stored import Block, StoredArray
from rawmask._problem import shapes as _shapes
from rawmask._problem.layout import Shape, without

BLOCK_ELEMENTS = 2**22
_NO_LABEL = np.iinfo(np.int64).min


def _fitted(array: StoredArray, shape: Shape, axis: int | None) -> StoredArray:
    """Forgive one axis of size 1, as in (N, 1) beside (N,), at the end or in the classes' place."""
    if len(array.shape) == len(shape) + 1:
        for spare in (len(shape), axis):
            if spare is not None and array.shape[spare] == 1:
                return array.with_shape(without(array.shape, spare))
    if len(array.shape) == len(shape) - 1 and shape[-1] == 1:
        return array.with_shape((*array.shape, 1))
    return array


def _along_last_axis(array: StoredArray, positions: Shape) -> StoredArray:
    """A `pos_weight` as a vector, whatever axes of size 1 its file has."""
    sizes = tuple(size for size in array.shape if size != 1) or (1,)
    length = positions[-1] if positions else 1
    _shapes.check_vector("pos_weight", sizes, length, "index of the last axis")
    return array.with_shape(positions[-1:])


class Dataset:
    """`axis` is the input's class axis, if it has one. Blocks are given by their positions."""

    def __init__(
        self, arrays: dict[str, StoredArray], axis: int | None, has_labels: bool, shift: bool
    ) -> None:
        input = arrays["input"]
        self.axis = None if axis is None else _shapes.class_axis(input.shape, axis)
        self.has_labels = has_labels
        self.arrays = dict(arrays)
        positions = without(input.shape, self.axis)
        for name, array in arrays.items():
            if name == "pos_weight":
                self.arrays[name] = _along_last_axis(array, positions)
                continue
            wanted = input.shape if self._has_classes(name) else positions
            array = self.arrays[name] = _fitted(array, wanted, self.axis)
            if name in ("mask", "sample_weight"):
                _shapes.check_per_position(name, array.shape, positions)
            elif name == "target" and has_labels and self.axis is not None:
                # An error shows the shape in the file, not the one that it was fitted to.
                shape = wanted if array.shape == wanted else arrays[name].shape
                _shapes.check_labels(input.shape, shape, self.axis)
            else:
                _shapes.check_same(input.shape, array.shape)
        if shift and not (positions and positions[-1]):
            raise ValueError(
                f"--shift needs an axis of steps, but the positions have shape {positions}."
            )
        self.shift = int(shift)
        self.positions = (*positions[:-1], positions[-1] - 1) if shift else positions

    def _has_classes(self, name: str) -> bool:
        return name == "input" or (name == "target" and not self.has_labels)

    def blocks(self) -> list[Block]:
        """Runs along the first axis; where one index of it is too large, along later ones."""
        room = BLOCK_ELEMENTS // (1 if self.axis is None else self.arrays["input"].shape[self.axis])
        steps = [
            max(1, room // max(1, math.prod(self.positions[axis + 1 :])))
            for axis in range(len(self.positions))
        ]
        return list(itertools.product(*map(_slices, self.positions, steps)))

    def region(self, name: str, block: Block) -> Block:
        """Where a block's positions lie in one array."""
        region, shape = list(block), self.arrays[name].shape
        if self.shift and name != "input":
            region[-1] = slice(block[-1].start + 1, block[-1].stop + 1)
        if self.axis is not None and self._has_classes(name):
            region.insert(self.axis, slice(0, shape[self.axis]))
        if name == "pos_weight":
            return tuple(region[-1:])
        if name in ("mask", "sample_weight"):  # which may be broadcast
            return tuple(
                slice(0, 1) if size == 1 else part for part, size in zip(region, shape, strict=True)
            )
        return tuple(region)

    def read(self, name: str, block: Block) -> np.ndarray:
        values = self.arrays[name].read(self.region(name, block))
        if values.dtype in INTEGERS:
            return values
        if name == "mask":  # as images are saved
            return np.where(values == 255, values.dtype.type(1), values)
        if name == "target" and self.has_labels:
            # Labels saved as floats. One that is not whole is bad data only where it is kept.
            values = values.astype(np.float64)
            is_whole = (values == np.rint(values)) & (abs(values) < 2.0**63)
            return np.where(is_whole, values, _NO_LABEL).astype(np.int64)
        return values

    def describe(self, finding: Finding, block: Block) -> str:
        """Bad data that was found in a block, by its place in the file."""
        name = finding.argument if finding.argument in self.arrays else "input"
        array, region = self.arrays[name], self.region(name, block)
        position = tuple(part.start + i for part, i in zip(region, finding.position, strict=True))
        value = array.read(tuple(slice(i, i + 1) for i in position)).reshape(-1)[0]
        expected = "a whole number." if finding.value == _NO_LABEL else finding.expected
        where = array.position_in_file(position)
        return f"{array.label}: {name}{where} is {value!s}; expected {expected}"


def _slices(size: int, step: int) -> Iterator[slice]:
    """At least one, so that an empty array is still checked."""
    return (slice(start, min(start + step, size)) for start in range(0, max(size, 1), step))
