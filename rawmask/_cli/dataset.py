"""The stored arguments of one loss, fitted to each other and cut into matching blocks."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from rawmask._arrays.dtypes import INTEGERS
from rawmask._arrays.errors import Finding, ShapeError
from rawmask._cli.stored import Block, FileError, StoredArray
from rawmask._cli.wording import in_flags
from rawmask._losses.sequences import ADDITIVE
from rawmask._problem import shapes as _shapes
from rawmask._problem.catalogue import Formula
from rawmask._problem.layout import Shape, without
from rawmask._problem.record import PARAMETER_ARRAYS

BLOCK_ELEMENTS = 2**22
OF_BOTH_STEPS = ("attention_mask", "position_ids")
MAX_ROW = 2**28  # elements, since a block holds at least one row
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


def _vector_or_mask(array: StoredArray, positions: Shape) -> StoredArray:
    """A `pos_weight` that cannot be shaped as a mask is may have spare axes of size 1."""
    sizes = tuple(size for size in array.shape if size != 1) or (1,)
    last = positions[-1:] or (1,)
    if len(array.shape) == len(positions) > 1:
        if sizes != last or all(x in (1, n) for x, n in zip(array.shape, positions, strict=True)):
            return array
    _shapes.check_vector("pos_weight", sizes, last[0], "index of the last axis")
    return array.with_shape((1,) * (len(positions) - 1) + positions[-1:])


def _holds_predictions(input: StoredArray, target: StoredArray) -> bool:
    return [n for n in input.shape if n != 1] == [n for n in target.shape if n != 1]


class Dataset:
    """`axis` is the input's class axis, if it has one. Blocks are given by their positions."""

    def __init__(
        self,
        arrays: dict[str, StoredArray],
        formula: Formula,
        axis: int | None,
        is_linear: bool,
        shift: bool,
        ignores_nan: bool,
        takes_predictions: bool,
    ) -> None:
        input = arrays["input"]
        if takes_predictions and _holds_predictions(input, arrays["target"]):
            axis = None
        self.axis = None if axis is None else _shapes.class_axis(input.shape, axis)
        self.has_labels, self.arrays = formula.has_labels, dict(arrays)
        self.ignores_nan, self.soft_loss = ignores_nan, formula.for_probabilities
        if self.axis is not None and input.shape[self.axis] > MAX_ROW:
            raise ShapeError(
                f"a row has {input.shape[self.axis]:,} elements; "
                f"the command takes at most {MAX_ROW:,}."
            )
        positions = without(input.shape, self.axis)
        self.steps = len(positions) - 1  # the axis that `shift` moves along
        for name, array in arrays.items():
            self.arrays[name] = self._checked(name, array, positions, is_linear)
            if (
                len(array.shape) == len(self.arrays[name].shape) - 1
                and name not in PARAMETER_ARRAYS
            ):
                self.steps = max(len(positions) - 2, 0)  # the input's last axis is a spare one
        if shift and not (positions and positions[self.steps]):
            raise ShapeError(
                f"--shift needs an axis of steps, but the positions have shape {positions}."
            )
        # What a model gives belongs to its own step, and what it is scored against to the next.
        is_teacher = formula.kind == "pairs" and formula.takes_logits
        self.shifted = (
            arrays.keys() - {"input", "var", "class_mask", is_teacher and "target"}
            if shift
            else set()
        )
        self.shifts_first_axis = shift and self.steps == 0
        self.positions = tuple(n - (shift and i == self.steps) for i, n in enumerate(positions))

    def _checked(
        self, name: str, stored: StoredArray, positions: Shape, is_linear: bool
    ) -> StoredArray:
        input = self.arrays["input"].shape
        if name == "pos_weight":
            stored = _vector_or_mask(stored, positions)
        if name == "class_mask":
            _shapes.check_class_mask(stored.shape, input, self.axis or 0)
            return stored
        wanted = input if self._has_classes(name) else positions
        if is_linear and self._has_classes(name):  # the two models may differ in width
            wanted = positions + stored.shape[-1:]
        if name in PARAMETER_ARRAYS and not stored.shape:
            return stored.with_shape((1,) * len(positions))
        array = _fitted(stored, wanted, self.axis)
        if name not in ("input", "target"):
            _shapes.check_per_position(name, array.shape, positions, is_file=True)
        elif name == "target" and self.has_labels and self.axis is not None:
            # An error shows the shape in the file, not the one that it was fitted to.
            _shapes.check_labels(
                input, wanted if array.shape == wanted else stored.shape, self.axis, self.soft_loss
            )
        elif array.shape != wanted:
            _shapes.check_same(input, array.shape)
        return array

    def is_shared(self, name: str) -> bool:
        """Is the array the same for each index of the positions' first axis?"""
        first = int(self.axis == 0 and self._has_classes(name))
        return self.arrays[name].shape[first : first + 1] == (1,)

    def _has_classes(self, name: str) -> bool:
        return name in ("input", "class_mask") or (name == "target" and not self.has_labels)

    def blocks(self, singly: bool = False) -> list[Block]:
        """Runs along the first axis; where one index of it is too large, along later ones.

        `singly` takes one index at a time anyway, as another shard must.
        """
        room = BLOCK_ELEMENTS
        if self.axis is not None:
            shape = self.arrays["input"].shape
            image = math.prod(shape[self.axis :])  # whole, it is one run in its file
            room = (max(room, image) if image <= 4 * room else room) // shape[self.axis]
        steps = [
            max(1, room // max(1, math.prod(self.positions[axis + 1 :])))
            for axis in range(len(self.positions))
        ]
        steps[: int(singly)] = [1] * singly
        return list(itertools.product(*map(_slices, self.positions, steps)))

    def region(self, name: str, block: Block, is_shifted: bool = True) -> Block:
        """Where a block's positions lie in one array."""
        region, shape = list(block), self.arrays[name].shape
        if is_shifted and name in self.shifted:
            region[self.steps] = slice(block[self.steps].start + 1, block[self.steps].stop + 1)
        if self.axis is not None and self._has_classes(name):
            region.insert(self.axis, slice(0, shape[self.axis]))
        if name in ("input", "target"):
            return tuple(region)
        return tuple(
            slice(0, 1) if size == 1 else part for part, size in zip(region, shape, strict=True)
        )

    def read_all(self, block: Block, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Of `names`, those that there are. What looks at both steps becomes part of the mask."""
        arrays = {
            x: self.read(x, block) for x in names if x in self.arrays and x not in OF_BOTH_STEPS
        }
        for name in sorted(self.arrays.keys() & OF_BOTH_STEPS):
            stored = self.arrays[name]
            this, following = (stored.read(self.region(name, block, x)) for x in (False, True))
            if name == "position_ids":
                keeps = following.astype(np.float64) == this.astype(np.float64) + 1
            elif (this >= 0).all() and (following >= 0).all():
                keeps = (this != 0) & (following != 0)
            else:
                raise FileError(f"{stored.label}: attention_mask is negative or NaN; {ADDITIVE}")
            mask = arrays.get("mask", np.True_)
            arrays["mask"] = np.where(keeps, mask, mask.dtype.type(0))
        return arrays

    def read(self, name: str, block: Block) -> np.ndarray:
        values = self.arrays[name].read(self.region(name, block))
        if values.dtype in INTEGERS:
            return values
        if name == "mask":  # as images are saved
            return np.where(values == 255, values.dtype.type(1), values)
        if name == "target" and self.has_labels and not self.ignores_nan:
            # Labels saved as floats. One that is not whole is bad data only where it is kept.
            values = values.astype(np.float64)
            is_whole = (values == np.rint(values)) & (abs(values) < 2.0**63)
            return np.where(is_whole, values, _NO_LABEL).astype(np.int64)
        if name == "input" and self.has_labels and self.axis is None:  # predictions, or scores
            if ((values == np.rint(values)) | (values != values)).all():
                return np.where(abs(values) < 2.0**63, values, _NO_LABEL).astype(np.int64)
        return values

    def describe(self, finding: Finding, block: Block) -> str:
        """Bad data that was found in a block, by its place in the file."""
        name = finding.argument if finding.argument in self.arrays else "input"
        array, region = self.arrays[name], self.region(name, block)
        if len(finding.position) != len(region):
            return f"{array.label}: {in_flags(finding)}"
        position = tuple(
            min(part.start + i, part.stop - 1)
            for part, i in zip(region, finding.position, strict=True)
        )
        value = array.read(tuple(slice(i, i + 1) for i in position)).reshape(-1)[0]
        expected = "a whole number." if finding.value == _NO_LABEL else in_flags(finding.expected)
        where = array.position_in_file(position)
        return f"{array.label}: {name}{where} is {value!s}; expected {expected}"


def _slices(size: int, step: int) -> Iterator[slice]:
    """At least one, so that an empty array is still checked."""
    return (slice(start, min(start + step, size)) for start in range(0, max(size, 1), step))
