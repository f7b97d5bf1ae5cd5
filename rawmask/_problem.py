"""The checked description of a call: everything about it that does not depend on the data.

A training loop asks for the same few problems again and again, so they are cached.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rawmask import _shapes
from rawmask._device import Array
from rawmask._dtypes import INTEGERS, DType, arithmetic_dtype
from rawmask._errors import ShapeError
from rawmask._formulas import Formula
from rawmask._layout import (
    Layout,
    Shape,
    Spec,
    contiguous_strides,
    encode,
    lay_out,
    sentinel_bits,
    without,
)
from rawmask._options import MEANS, Settings
from rawmask._record import CALL, Words, set_operand, set_settings, words_of


class Task(NamedTuple):
    """What a public function asks for, apart from its arrays and the common options."""

    formula: Formula
    sentinels: tuple[float, ...] = ()
    axis: int | None = None  # None for a pointwise loss
    parameters: tuple[float, float] = (0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Problem:
    formula: Formula
    dtype: DType
    real: DType  # the type of the arithmetic
    shape: Shape
    axis: int | None
    classes: int  # 0 for a pointwise loss
    positions: Shape
    size: int  # the number of positions
    reduction: str
    sentinels: tuple[float, ...]
    channels_last: bool  # a new gradient keeps the input's contiguous rows
    layouts: dict[str, Layout]
    record: Words  # a CALL without addresses

    @property
    def sequences(self) -> int:
        return self.positions[0] if self.reduction == "sequence_mean" else 0


@dataclass(slots=True)
class Call:
    """A problem with its data: what a backend is given."""

    problem: Problem
    arrays: dict[str, Array]  # by their names in the CALL record
    settings: Settings

    def new_record(self, template: Words) -> Words:
        """A copy of the problem's record, with the settings written in."""
        record, settings = template[:], self.settings
        denominator = -1.0 if settings.denominator is None else settings.denominator
        set_settings(record, denominator, settings.empty, settings.grad_scale)
        return record


@functools.lru_cache(maxsize=512)
def describe(
    task: Task, reduction: str, c_order_gradient: bool, *arrays: tuple[str, Shape, Shape, DType]
) -> Problem:
    specs = {name: Spec(shape, strides, dtype) for name, shape, strides, dtype in arrays}
    input = specs["input"]
    axis = None if task.axis is None else _shapes.class_axis(input.shape, task.axis)
    classes = 0 if axis is None else input.shape[axis]
    positions = without(input.shape, axis)
    if reduction == "sequence_mean" and not positions:
        raise ShapeError("reduction='sequence_mean' needs positions with at least one axis.")

    layouts = _lay_out_arguments(specs, task.formula, positions, axis)
    channels_last = (
        classes > 1
        and axis != len(positions)
        and layouts["input"].has_contiguous_rows
        and not c_order_gradient
    )
    shape, gradient_axis = input.shape, axis
    if channels_last:
        shape, gradient_axis = (*positions, classes), len(positions)
    gradient = Spec(shape, contiguous_strides(shape, input.dtype.itemsize), input.dtype)
    layouts["gradient"] = lay_out(gradient, positions, gradient_axis)

    return Problem(
        formula=task.formula,
        dtype=input.dtype,
        real=arithmetic_dtype(input.dtype),
        shape=input.shape,
        axis=axis,
        classes=classes,
        positions=positions,
        size=math.prod(positions),
        reduction=reduction,
        sentinels=task.sentinels,
        channels_last=channels_last,
        layouts=layouts,
        record=_encode_call(task, reduction, positions, classes, layouts),
    )


def _lay_out_arguments(
    specs: dict[str, Spec], formula: Formula, positions: Shape, axis: int | None
) -> dict[str, Layout]:
    input = specs["input"]
    layouts = {}
    for name, spec in specs.items():
        class_axis = None
        if name == "input":
            class_axis = axis
        elif name == "target" and formula.has_labels:
            assert axis is not None
            _check_label_dtype(spec, input)
            _shapes.check_labels(input.shape, spec.shape, axis)
        elif name == "target":
            _shapes.check_same(input.shape, spec.shape)
            class_axis = axis
        elif name == "class_weight":
            assert axis is not None
            _shapes.check_vector(name, spec.shape, input.shape[axis], "class")
            class_axis = 0
        elif name == "pos_weight":
            if spec.shape not in ((), positions):
                last = positions[-1] if positions else 1
                _shapes.check_vector(name, spec.shape, last, "index of the last axis")
        elif name == "denominator":
            if spec.shape:
                raise ShapeError(f"denominator has shape {spec.shape}; expected one number.")
        elif name != "upstream":
            _shapes.check_per_position(name, spec.shape, positions)
        layouts[name] = lay_out(spec, positions or (1,), class_axis)
    return layouts


def _check_label_dtype(labels: Spec, input: Spec) -> None:
    is_empty_list = 0 in labels.shape and labels.shape != input.shape  # which NumPy makes float
    if labels.dtype not in INTEGERS and not is_empty_list:
        raise TypeError(
            f"target has dtype {labels.dtype}; expected integer labels. Cast them with "
            "target.astype(np.int64), or use soft_cross_entropy for probabilities."
        )


def _encode_call(
    task: Task, reduction: str, positions: Shape, classes: int, layouts: dict[str, Layout]
) -> Words:
    call = np.zeros((), CALL)
    call["positions"], call["classes"] = math.prod(positions), classes
    call["has_labels"] = task.formula.has_labels
    sequence = positions[1:] if reduction == "sequence_mean" else positions
    call["sequence_length"] = max(1, math.prod(sequence))
    call["averages"] = reduction in MEANS
    with np.errstate(over="ignore"):
        call["parameters"] = call["parameters32"] = task.parameters
    if task.sentinels:
        patterns = sentinel_bits(task.sentinels, layouts["target"].dtype)
        call["sentinel_count"] = len(patterns)
        call["sentinels"][: len(patterns)] = patterns
        call["ignores_nan"] = any(x != x for x in task.sentinels)
    record = words_of(call)
    for name, layout in layouts.items():
        set_operand(record, name, encode(layout))
    return record
