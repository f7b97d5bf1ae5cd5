"""What an argument's container marks as missing becomes part of the call's mask."""

from collections.abc import Mapping

import numpy as np

from rawmask._arrays.device import Array, get_device, on_device
from rawmask._arrays.placement import device_of, namespace, refuse_missing
from rawmask._problem.catalogue import Task
from rawmask._problem.shapes import class_axis


def mask_missing(task: Task, arrays: dict[str, Array], missing: Mapping[str, np.ndarray]) -> None:
    formula = task.formula
    for name, marks in missing.items():
        if name == "grad_out":
            raise TypeError("grad_out can mark values as missing; expected a plain array.")
        if not marks.any():
            continue
        if name in ("mask", "sample_weight"):
            arrays[name] = _zeroed(arrays[name], marks)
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
        arrays["mask"] = _zeroed(arrays.get("mask", _placed(~marks, arrays[name])), marks)


def _placed(host: np.ndarray, like: Array) -> Array:
    """A list follows the other arguments to a GPU, and so do its marks."""
    with device_of(like):
        return get_device().upload(np.asarray(host)) if on_device(like) else np.asarray(host)


def _zeroed(array: Array, marks: np.ndarray) -> Array:
    sizes = zip(array.shape, marks.shape, strict=False)
    if array.ndim != marks.ndim or any(a != b and 1 not in (a, b) for a, b in sizes):
        return array  # one of the two does not fit the positions, which the call will say
    with device_of(array):
        return namespace(array).where(_placed(marks, array), array.dtype.type(0), array)
