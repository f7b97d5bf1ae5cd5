"""Explaining bad data. The kernels find the first bad position; this says what is wrong there."""

from typing import Any

import numpy as np

from rawmask._arrays.dtypes import is_float
from rawmask._arrays.errors import DataError, Finding
from rawmask._arrays.placement import as_array
from rawmask._problem.call import Call
from rawmask._problem.record import INPUTS


def explain(call: Call, flat_position: int, loss: str) -> DataError:
    """A DataError whose one argument, a Finding, prints as its message."""
    return DataError(Finding(loss, *_diagnose(call, flat_position)))


def _diagnose(call: Call, flat_position: int) -> tuple[str, tuple[int, ...], Any, str]:
    problem = call.problem
    arrays = {name: _as_numpy(x) for name, x in call.arrays.items() if name in INPUTS}
    position = tuple(map(int, np.unravel_index(flat_position, call.positions)))

    def entry(name: str) -> tuple[str, tuple[int, ...], Any]:
        index = tuple(min(i, n - 1) for i, n in zip(position, arrays[name].shape, strict=True))
        return name, index, arrays[name][index]

    if "mask" in arrays and is_float(arrays["mask"].dtype) and entry("mask")[2] != 1:
        return *entry("mask"), "0 or 1 in a float mask. Weights go in sample_weight=."
    if "sample_weight" in arrays and not float(entry("sample_weight")[2]) >= 0:
        return *entry("sample_weight"), "a weight of 0 or more."
    if problem.formula.has_labels:
        advice = f"To ignore it, pass ignore_index={int(entry('target')[2])}."
        return *entry("target"), f"a label from 0 to {problem.classes - 1}. {advice}"
    if problem.formula.is_soft:
        assert problem.axis is not None
        before, after = position[: problem.axis], position[problem.axis :]
        row = arrays["target"][(*before, slice(None), *after)]
        j = int(np.argmax(row.astype(np.float64) < 0))
        return "target", (*before, j, *after), row[j], "a probability, 0 or more."
    x = float(entry("input")[2])
    if problem.formula.unit_input and (x < 0 or x > 1):
        advice = "For logits, use binary_cross_entropy_with_logits."
        return *entry("input"), f"a probability from 0 to 1. {advice}"
    return *entry("target"), f"0 to 1. To ignore it, pass ignore_value={entry('target')[2]!s}."


def _as_numpy(array: Any) -> Any:
    """The adapter's calls hold tensors."""
    return as_array(array.detach() if hasattr(array, "detach") else array, "an argument")
