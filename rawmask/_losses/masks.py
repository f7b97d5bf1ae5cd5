"""Helpers that build masks and count them, where their input lives."""

from typing import Any

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import FLOAT64, INTEGERS, native
from rawmask._arrays.errors import ShapeError
from rawmask._arrays.placement import as_array, beside, namespace
from rawmask._autodiff.variable import value_of
from rawmask._losses.evaluate import REFUSALS, gather, make_call, named
from rawmask._problem.catalogue import CATALOGUE, Task
from rawmask._problem.options import (
    VALUE_OPTIONS,
    IgnoreIndex,
    IgnoreValue,
    Reduction,
    ignored_indices,
    ignored_values,
    integer,
)
from rawmask._problem.record import summary_field


def length_mask(lengths: Any, size: int) -> Array:
    """True before each length, on a new last axis of `size`.

    >>> length_mask([1, 3], 3).tolist()
    [[True, False, False], [True, True, True]]
    """
    lengths = _integers("length_mask", "lengths", lengths)
    if integer("size", size) < 0:
        raise ValueError(f"length_mask: size is {size}; expected 0 or more.")
    with beside(lengths):
        return namespace(lengths).arange(size) < lengths[..., None]


def eos_mask(tokens: Any, eos: int) -> Array:
    """True up to and including the first `eos` on the last axis.

    >>> eos_mask([[5, 0, 7, 0], [5, 6, 7, 8]], eos=0).tolist()
    [[True, True, False, False], [True, True, True, True]]
    """
    tokens, eos = _integers("eos_mask", "tokens", tokens), integer("eos", eos)
    if tokens.ndim == 0:
        raise ShapeError("eos_mask: tokens has shape (); expected at least one axis.")
    xp = namespace(tokens)
    with beside(tokens):
        limits = np.iinfo(np.uint8 if tokens.dtype.kind == "b" else tokens.dtype)
        if not limits.min <= eos <= limits.max:
            return xp.ones(tokens.shape, bool)
        is_eos = tokens == eos
        return xp.cumsum(is_eos, axis=-1) == is_eos  # no eos so far, other than this one


def _integers(function: str, name: str, value: Any) -> Array:
    array = as_array(value_of(value), name)
    if native(array.dtype) not in INTEGERS and array.size:
        raise TypeError(f"{function}: {name} has dtype {array.dtype}; expected integers.")
    with beside(array):
        return array if array.size else array.astype(np.int64)


def denominator(
    target: Any,
    *,
    mask: Any = None,
    ignore_index: IgnoreIndex = -100,
    ignore_value: IgnoreValue = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    reduction: Reduction = "mean",
) -> Array:
    """The `weight` that a loss on this target would have, before any prediction exists.

    Add these up over micro-batches or workers, and pass the sum as `denominator=`.
    `ignore_index` applies to integer targets, and only when `ignore_value` is not given.
    On a GPU, bad data gives NaN.

    >>> float(denominator([3, -100, 1]))
    2.0
    """
    operands = {"target": target} | ({} if class_weight is None else {"class_weight": class_weight})
    options = {"mask": mask, "sample_weight": sample_weight, "reduction": reduction}
    task = (
        Task(CATALOGUE["masked_mean"])
        if class_weight is None
        else Task(CATALOGUE["cross_entropy"], axis=-1)
    )
    try:
        arrays, settings, backend = gather(task, operands, options, VALUE_OPTIONS)
        target = arrays["target"]
        if ignore_value is not None:
            task = task._replace(sentinels=ignored_values(ignore_value))
        elif native(target.dtype) in INTEGERS:
            task = task._replace(sentinels=ignored_indices(ignore_index))
        classes = () if class_weight is None else (arrays["class_weight"].size,)
        arrays = {"input": absent_input(target, target.shape + classes), **arrays}
        call = make_call(task, arrays, settings)
    except REFUSALS as error:
        raise named("denominator", error) from None
    with beside(target):
        backend.count(call, "denominator")
        summary = call.arrays["summary"]
        weight, invalid = summary_field(summary, "weight"), summary_field(summary, "invalid")
        return namespace(summary).where(invalid == 0, weight, np.nan)


def absent_input(neighbour: Array, shape: tuple[int, ...]) -> Array:
    """Stands for an input in the counting pass, which needs its shape but never reads it."""
    xp = namespace(neighbour)
    with beside(neighbour):
        return xp.broadcast_to(xp.zeros((), FLOAT64), shape)
