"""The checked description of a call: everything about it that does not depend on the data.

A training loop asks for the same few problems again and again, so they are cached. A new batch size
has its shapes checked, and then finds the problem that the other sizes have.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import INTEGERS, DType, arithmetic_dtype
from rawmask._arrays.errors import ShapeError
from rawmask._arrays.placement import address_of
from rawmask._problem import shapes
from rawmask._problem.catalogue import Formula, Task, variant
from rawmask._problem.layout import (
    Layout,
    Shape,
    c_order_layout,
    encode,
    lay_out,
    sentinel_bits,
    without,
)
from rawmask._problem.options import MEANS, Settings
from rawmask._problem.record import CALL, PARAMETER_ARRAYS, WORD_OF, Words, with_numbers, words_of

# Up to this many classes, a backward pass computes a row's statistics again. That moves fewer
# bytes than saving them.
SHORT_ROW = 96


@dataclass(frozen=True, eq=False, slots=True)
class Problem:
    """All that decides which kernels run. The number of positions is no part of it."""

    formula: Formula
    dtype: DType
    real: DType  # the type of the arithmetic
    axis: int | None
    classes: int  # 0 for a pointwise loss
    reduction: str
    has_sentinels: bool
    keeps_all: bool  # so a mean's divisor is the number of positions
    channels_last: bool  # a new gradient keeps the input's contiguous rows
    layouts: dict[str, Layout]
    record: Words  # a CALL without addresses and sizes


class Call:
    """A problem with its data: what a backend is given.

    A backend needs only the addresses in the record. Where it finds none for an output, it
    allocates one and attaches it.
    """

    __slots__ = ("arrays", "has_denominator", "positions", "problem", "record", "size")

    def __init__(self, described: "Described", settings: Settings, arrays: dict[str, Any]) -> None:
        """`arrays` go by their names in the record, to which the caller writes their addresses."""
        self.problem, self.positions, self.size, length = described
        _, _, denominator, empty, _, grad_scale = settings
        self.record = with_numbers(
            self.problem.record, self.size, length, denominator, empty, grad_scale
        )
        self.arrays, self.has_denominator = arrays, denominator >= 0 or "denominator" in arrays

    def attach(self, name: str, array: Array) -> None:
        self.arrays[name], self.record[WORD_OF[name]] = array, address_of(array)

    @property
    def sequences(self) -> int:
        return self.positions[0] if self.problem.reduction == "sequence_mean" else 0


# The problem, the positions' shape, their number, and a sequence's length.
Described = tuple[Problem, Shape, int, int]


@functools.lru_cache(maxsize=512)
def describe(task: Task, reduction: str, *arrays: tuple[str, Shape, Shape, DType]) -> Described:
    """Each array is given by its name, shape, strides and dtype. The input comes first."""
    input = arrays[0][1]
    axis = None if task.axis is None else shapes.class_axis(input, task.axis)
    positions = without(input, axis)
    size = length = math.prod(positions)
    if reduction == "sequence_mean":
        if not positions:
            raise ShapeError("reduction='sequence_mean' needs positions with at least one axis.")
        length = math.prod(positions[1:])

    layouts = []
    for name, shape, strides, dtype in arrays:
        class_axis = axis if name == "input" else _checked(name, shape, dtype, task, input, axis)
        layout = lay_out(shape, strides, dtype, positions, class_axis)
        if name == "class_mask" and shape[class_axis or 0] == 1:
            layout = layout._replace(step=0)
        layouts.append((name, layout))
    classes, inner = (0, 1) if axis is None else (input[axis], math.prod(input[axis + 1 :]))
    problem = _problem(task, reduction, axis, classes, inner, *layouts)
    return problem, positions, size, length or 1


def _checked(
    name: str, shape: Shape, dtype: DType, task: Task, input: Shape, axis: int | None
) -> int | None:
    """Check an argument against the input. Returns its class axis, if it has one."""
    positions = without(input, axis)
    if name == "target" and task.formula.has_labels:
        assert axis is not None
        _check_label_dtype(shape, dtype, input)
        shapes.check_labels(input, shape, axis)
    elif name in ("target", "gradient"):
        shapes.check_same(input, shape, "teacher" if task.formula.pairing else "target")
        return axis
    elif name == "class_weight":
        assert axis is not None
        shapes.check_vector(name, shape, input[axis], "class")
        return 0
    elif name == "class_mask":
        assert axis is not None
        if shape == (input[axis],):
            return 0
        shapes.check_class_mask(shape, input, axis)
        return axis
    elif name == "weight" and axis is not None:
        shapes.check_vector(name, shape, input[axis], "class")
        return 0
    elif name in PARAMETER_ARRAYS:
        if shape not in ((), positions):
            last = positions[-1] if positions else 1
            shapes.check_vector(name, shape, last, "index of the last axis")
    elif name == "denominator":
        if math.prod(shape) != 1:
            raise ShapeError(f"denominator has shape {shape}; expected one number.")
    elif name == "upstream":
        return 0 if len(shape) > len(positions) else None
    else:
        shapes.check_per_position(name, shape, positions)
    return None


def _check_label_dtype(shape: Shape, dtype: DType, input: Shape) -> None:
    # NumPy makes an empty list float.
    if dtype not in INTEGERS and not (0 in shape and shape != input):
        raise TypeError(
            f"target has dtype {dtype}; expected integer labels. Cast them with "
            "target.astype(np.int64), or use soft_cross_entropy for probabilities."
        )


@functools.lru_cache(maxsize=512)
def _problem(
    task: Task,
    reduction: str,
    axis: int | None,
    classes: int,
    inner: int,
    *named_layouts: tuple[str, Layout],
) -> Problem:
    """`inner` is the number of positions after the class axis."""
    layouts, formula = dict(named_layouts), task.formula
    dtype = layouts["input"].dtype
    if "class_mask" in layouts:
        formula = variant(formula, masks_classes=True)
    if formula.is_soft and ("weight" in layouts or task.parameters):
        formula = variant(formula, adjusts_target=True)
    channels_last = classes > 1 and inner > 1 and layouts["input"].has_contiguous_rows
    layouts.setdefault("gradient", c_order_layout(dtype, classes, 1 if channels_last else inner))
    keeps_all = not (
        formula.has_labels or task.sentinels or "mask" in layouts or "sample_weight" in layouts
    )

    call = np.zeros((), CALL)
    call["classes"], call["has_labels"] = classes, formula.has_labels
    call["averages"], call["keeps_all"] = reduction in MEANS, keeps_all and reduction == "mean"
    with np.errstate(over="ignore"):
        for name, values in (("parameters", task.parameters), ("transform", task.transform)):
            call[name][: len(values)] = call[f"{name}32"][: len(values)] = values
    if task.sentinels:
        patterns = sentinel_bits(task.sentinels, layouts["target"].dtype)
        call["sentinel_count"] = len(patterns)
        call["sentinels"][: len(patterns)] = patterns
        call["ignores_nan"] = any(x != x for x in task.sentinels)
    record = words_of(call)
    for name, layout in layouts.items():
        operand = encode(layout)
        record[WORD_OF[name] : WORD_OF[name] + len(operand)] = operand

    return Problem(
        formula=formula,
        dtype=dtype,
        real=arithmetic_dtype(dtype),
        axis=axis,
        classes=classes,
        reduction=reduction,
        has_sentinels=bool(task.sentinels),
        keeps_all=keeps_all,
        channels_last=channels_last,
        layouts=layouts,
        record=record,
    )
