"""Which axes of a loss's arguments are paired, so that their labels can be compared."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rawmask._arrays.labels import axes_of, check_pairs
from rawmask._problem.catalogue import Task

Roles = list[int | str]  # for each axis: its place among the positions' axes, or what else it is
_OF_LAYERS: dict[str, Roles] = {
    "linear_weight": ["class", "feature"],
    "teacher_weight": ["class", "teacher's feature"],
    **{x: ["class"] for x in ("linear_bias", "teacher_bias", "class_weight")},
}


def check_labelled_axes(task: Task, values: Mapping[str, Any]) -> None:
    """An argument with the wrong number of axes is left to the checks of the shapes."""
    axes = {name: found for name, x in values.items() if (found := axes_of(name, x))}
    if len(axes) > 1:
        roles = {name: _roles(name, len(x), task, values) for name, x in axes.items()}
        check_pairs(axes, {name: x for name, x in roles.items() if len(x) == len(axes[name])})


def _ndim(value: Any) -> int:
    return len(value.shape) if hasattr(value, "shape") else np.ndim(value)


def _roles(name: str, ndim: int, task: Task, values: Mapping[str, Any]) -> Roles:
    if name in _OF_LAYERS:
        return _OF_LAYERS[name]
    of_input: Roles = list(range(_ndim(values.get("input", values.get("target")))))
    # Beside labels, an input of their shape holds predictions.
    has_classes = task.axis is not None and "input" in values
    has_classes &= not (task.formula.has_labels and len(of_input) == _ndim(values["target"]))
    positions = of_input[: len(of_input) - has_classes]
    if "linear_weight" in values:
        of_input = [*positions, "feature"]
    elif has_classes:
        axis = (task.axis or 0) % max(len(of_input), 1)
        of_input = [*positions[:axis], "class", *positions[axis:]]
    if name == "teacher_input":
        return [*positions, "teacher's feature"]
    if ndim == 1 and name in ("class_mask", "pos_weight"):
        return ["class"] if name == "class_mask" else positions[-1:]
    is_like_input = name in ("input", "class_mask") or (
        name == "target" and not task.formula.has_labels
    )
    return of_input if is_like_input else [] if name == "denominator" else positions
