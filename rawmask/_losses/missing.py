"""What a container marks as missing: a target is masked, and a prediction is bad data."""

from collections.abc import Mapping

import numpy as np

from rawmask._arrays.device import Array, get_device, on_device
from rawmask._arrays.placement import device_of, namespace, refuse_missing
from rawmask._problem.catalogue import Task
from rawmask._problem.record import MISSING
from rawmask._problem.shapes import class_axis


def mask_missing(task: Task, arrays: dict[str, Array], missing: Mapping[str, np.ndarray]) -> None:
    formula = task.formula
    # Weights come first, because a missing one masks a missing prediction.
    for name, marks in sorted(missing.items(), key=lambda x: x[0] != "sample_weight"):
        if name == "grad_out":
            raise TypeError("grad_out can mark values as missing; expected a plain array.")
        if not marks.any():
            continue
        if name in ("mask", "sample_weight"):
            arrays[name] = _replaced(arrays[name], marks, arrays[name].dtype.type(0))
            continue
        # Beside labels, an input of their shape holds predictions, not logits.
        has_logits = task.axis is not None and not (
            formula.has_labels and "target" in arrays and arrays["target"].shape == marks.shape
        )
        if (name == "input" and has_logits) or (name == "target" and formula.pairing):
            refuse_missing(name if name == "input" else "teacher", marks)
        if name not in ("input", "target", formula.second_input):
            refuse_missing(name, marks)
        if "input" in arrays and marks.ndim == 0:
            marks = marks.reshape([1] * arrays["input"].ndim * (task.axis is None))
        elif task.axis is not None and not formula.has_labels:  # a row needs all of its numbers
            marks = np.asarray(marks.any(class_axis(marks.shape, task.axis)))
        if name in MISSING and formula.has_target:  # a zero weight still masks it
            weights = arrays.get("sample_weight", _placed(np.ones(marks.shape), arrays[name]))
            arrays["sample_weight"] = _replaced(weights, marks, MISSING[name].view(float))
        else:
            mask = arrays.get("mask", _placed(~marks, arrays[name]))
            arrays["mask"] = _replaced(mask, marks, mask.dtype.type(0))


def _placed(host: np.ndarray, like: Array) -> Array:
    """A list follows the other arguments to a GPU, and so do its marks."""
    with device_of(like):
        return get_device().upload(np.asarray(host)) if on_device(like) else np.asarray(host)


def _replaced(array: Array, marks: np.ndarray, value: np.generic) -> Array:
    """With `value` for each marked number but 0."""
    sizes = zip(array.shape, marks.shape, strict=False)
    if array.ndim != marks.ndim or any(a != b and 1 not in (a, b) for a, b in sizes):
        return array  # one of the two does not fit the positions, which the call will say
    with device_of(array):
        return namespace(array).where(_placed(marks, array) & (array != 0), value, array)
