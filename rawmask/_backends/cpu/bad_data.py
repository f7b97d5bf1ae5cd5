"""Explaining bad data. The kernels find the first bad position; this says what is wrong there."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rawmask._arrays.dtypes import FLOAT32, is_float
from rawmask._arrays.errors import Advice, DataError, Finding, Keyword, Message
from rawmask._problem.call import Call, Problem
from rawmask._problem.layout import Shape, permuted
from rawmask._problem.record import (
    COUNT,
    INPUTS,
    LARGEST_WEIGHT,
    LEAST_WEIGHT,
    MISSING,
    PARAMETER_ARRAYS,
    WEIGHT,
    summary_field,
)

Diagnosis = tuple[str, Shape, Any, str]  # the argument, the index, its value, what was expected
_A_PREDICTION = "a prediction for every kept position. Fill it in, or mask the position."
_IN_RANGE = (
    "weights from 1e-30 to 1e30 for float32 arithmetic. Rescale them, or pass float64 input."
)


def explain(call: Call, flat_position: int, loss: str) -> DataError:
    """A DataError whose one argument, a Finding, prints as its message."""
    return DataError(Finding(loss, *_diagnose(call, flat_position)))


def check_factors(call: Call, loss: str) -> None:
    """Those that belong to no one position. It follows the counting pass."""
    arrays, view = call.arrays, call.library.view
    fits = (LEAST_WEIGHT, LARGEST_WEIGHT) if call.problem.real == FLOAT32 else (0, math.inf)
    if "denominator" in arrays and not 0 <= (x := view(arrays["denominator"]).item()) < math.inf:
        raise DataError(Finding(loss, "denominator", (), x, "a finite number, 0 or more."))
    if "class_weight" in arrays:  # an infinite one may go unused
        w = view(arrays["class_weight"]).astype(float, copy=False)
        if not (w.min() >= fits[0] and w.max() <= fits[1]):
            is_odd = ((w < fits[0]) & (w != 0)) | ((w > fits[1]) & (w < math.inf))
            for j in np.flatnonzero(is_odd)[:1].tolist():
                expected = _not_negative("class_weight", w[j]) if w[j] < 0 else _IN_RANGE
                raise DataError(Finding(loss, "class_weight", (j,), w[j], expected))
    if call.problem.table and "sample_weight" in arrays:  # whose terms are rounded
        weight, count = (summary_field(view(arrays["summary"]), x) for x in ("weight", "count"))
        if call.problem.formula.by_index:
            weight, count = view(arrays["table"])[0, [WEIGHT, COUNT]]
        means = weight[weight > 0] / count[weight > 0]
        for mean in means[(means < fits[0]) | (means > fits[1])][:1]:
            raise DataError(Finding(loss, "sample_weight", (), f"{mean:g} on average", _IN_RANGE))


def _not_negative(name: str, weight: float) -> Message:
    is_rounding = -1e-6 < float(weight) < 0
    advice = Advice(f" If that is rounding, pass {name}.clip(0).", " Clip the weights at 0.")
    return Message("a weight of 0 or more.", advice if is_rounding else "")


def _diagnose(call: Call, flat_position: int) -> Diagnosis:
    problem = call.problem
    arrays = {name: call.library.view(x) for name, x in call.arrays.items() if name in INPUTS}
    in_order = np.unravel_index(flat_position, permuted(call.positions, problem.order))
    position = permuted(tuple(map(int, in_order)), tuple(np.argsort(problem.order)))

    def entry(name: str) -> tuple[str, tuple[int, ...], Any]:
        own = position[len(position) - arrays[name].ndim :]  # a vector lies along the last axis
        index = tuple(min(i, n - 1) for i, n in zip(own, arrays[name].shape, strict=False))
        return name, index, arrays[name][index]

    if "mask" in arrays and is_float(arrays["mask"].dtype) and entry("mask")[2] != 1:
        return *entry("mask"), Message(
            "0 or 1 in a float mask. Weights go in ", Keyword("sample_weight"), "."
        )
    if "sample_weight" in arrays and not float(entry("sample_weight")[2]) >= 0:
        weight = entry("sample_weight")[2]
        for name in (name for name, bits in MISSING.items() if bits.tobytes() == weight.tobytes()):
            return name, position if name == "input" else entry(name)[1], "missing", _A_PREDICTION
        return *entry("sample_weight"), _not_negative("sample_weight", weight)
    if problem.axis is not None:
        return _diagnose_row(problem, arrays, position)
    if "weight" in arrays and not float(entry("weight")[2]) >= 0:
        return *entry("weight"), _not_negative("weight", entry("weight")[2])
    for name in arrays.keys() & PARAMETER_ARRAYS:
        if entry(name)[2] < 0:
            return *entry(name), "0 or more."
    x = float(entry("input")[2])
    if problem.formula.unit_input and (x < 0 or x > 1):
        advice = "For logits, use binary_cross_entropy_with_logits."
        return *entry("input"), f"a probability from 0 to 1. {advice}"
    return *entry("target"), _or_ignore("0 to 1", "ignore_value", entry("target")[2])


def _diagnose_row(problem: Problem, arrays: dict[str, Any], position: Shape) -> Diagnosis:
    axis, classes = problem.axis or 0, problem.classes

    def row_of(name: str) -> tuple[np.ndarray, Callable[[Any], Shape]]:
        """Its values, and where one of them is in the array."""
        array = arrays[name]
        if array.ndim == 1:
            return np.broadcast_to(array, classes), lambda j: (min(int(j), len(array) - 1),)

        def index(j: Any) -> Shape:
            full = (*position[:axis], int(j), *position[axis:])
            return tuple(min(i, n - 1) for i, n in zip(full, array.shape, strict=True))

        row = array[(*index(0)[:axis], slice(None), *index(0)[axis + 1 :])]
        return np.broadcast_to(row, classes), index

    target, excluded = arrays["target"], np.zeros(classes, bool)
    if problem.formula.has_labels and not float(target[position]).is_integer():
        return "target", position, target[position], "a whole number."
    if problem.formula.has_labels and not 0 <= target[position] < classes:
        advice = _or_ignore(
            f"a label from 0 to {classes - 1}", "ignore_index", int(target[position])
        )
        return "target", position, target[position], advice
    if "class_mask" in arrays:
        flags, index = row_of("class_mask")
        excluded = flags == 0
        if is_float(flags.dtype) and (odd := np.flatnonzero(~excluded & (flags != 1))).size:
            return "class_mask", index(odd[0]), flags[odd[0]], "1 to allow a class, or 0."
        if excluded.all():
            return "class_mask", index(0), flags[0], "a kept row to allow at least one class."
    if "prediction" in arrays:
        return (
            "input",
            position,
            arrays["prediction"][position],
            f"a class from 0 to {classes - 1}.",
        )
    if problem.formula.has_labels and excluded[int(target[position])]:
        return "target", position, target[position], "a label that class_mask allows."
    if problem.formula.has_labels:
        row, index = row_of("input")
        return "input", index((row != row).argmax()), np.nan, "a number, so that a class wins."
    row, index = row_of("target")
    for j in np.flatnonzero(np.where(excluded, row.astype(float) > 0, row.astype(float) < 0))[:1]:
        expected = "0 where class_mask excludes." if excluded[j] else "a probability, 0 or more."
        return "target", index(j), row[j], expected
    weights, index = row_of("weight")
    return "weight", index(weights.argmin()), weights.min(), _not_negative("weight", weights.min())


def _or_ignore(expected: str, option: str, value: object) -> Message:
    return Message(f"{expected}. To ignore it, pass ", Keyword(option, value), ".")
