"""From a caller's arguments to a checked `Call`."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rawmask._arrays.device import Array, on_device
from rawmask._arrays.dtypes import FLOAT64, INTEGERS, DType, is_float, native
from rawmask._arrays.errors import BackendError, ShapeError, warn
from rawmask._arrays.foreign import Loan
from rawmask._arrays.placement import (
    address_of,
    are_in_one_place,
    as_arrays,
    beside,
    converted,
    float_dtype,
    is_literal,
    namespace,
)
from rawmask._autodiff.variable import Variable, is_watched
from rawmask._backends import Backend, choose_backend
from rawmask._problem.call import WEIGHT_CANCELS, Call, describe
from rawmask._problem.catalogue import Task
from rawmask._problem.options import Settings, check_options
from rawmask._problem.record import MAX_AXES, WORD_OF

REFUSALS = (TypeError, ValueError, ShapeError, BackendError)


def named(name: str, error: Exception) -> Exception:
    """Start a refusal's message with the function that refuses."""
    if type(error) in REFUSALS:
        error.args = (f"{name}: {error}",)
    return error


def gather(
    task: Task,
    operands: Mapping[str, Any],
    options: Mapping[str, Any],
    known: frozenset[str],
    loans: dict[str, Loan] | None = None,
) -> tuple[dict[str, Array], Settings, Backend]:
    """A call's arrays, all in one place; its other options; and who will compute."""
    values = dict(operands)
    settings = check_options(options, known, values, task.formula)
    first = next(iter(values.values()))
    if not are_in_one_place(first, values.values()):
        values = _placed(
            values, settings.backend not in (None, "cpu"), loans, task.formula.second_input
        )
        first = next(iter(values.values()))
    return (
        values,
        settings,
        choose_backend(settings.backend, type(first) is np.ndarray, task.formula),
    )


def _placed(
    values: dict[str, Any],
    prefer_device: bool,
    loans: dict[str, Loan] | None,
    second_input: str | None,
) -> dict[str, Array]:
    if "grad_out" in values and is_literal(values["grad_out"]):
        raise TypeError(f"grad_out is {type(values['grad_out']).__name__}; expected an array.")
    for name, value in values.items():
        if isinstance(value, Variable):
            if is_watched(value) and name not in ("input", "mask", second_input):
                raise TypeError(
                    f"{name} is watched, but a loss has no gradient for it. Pass {name}.value."
                )
            values[name] = value.value
    return as_arrays(values, prefer_device, loans)


def make_call(task: Task, arrays: dict[str, Array], settings: Settings) -> Call:
    """The call takes `arrays` over. The input comes first."""
    if task.sentinels and "target" not in arrays:  # without a target, the input holds them
        arrays["target"] = arrays["input"]
    specs = []
    for name, array in arrays.items():
        if array.ndim > MAX_AXES or not is_loadable(array, name != "input"):
            arrays[name] = array = loadable(name, array)
        specs.append((name, array.shape, array.strides, array.dtype))
    call = Call(describe(task, settings.reduction, *specs), settings, arrays)
    for name, array in arrays.items():
        call.record[WORD_OF[name]] = address_of(array)
    return call


def warn_of_traps(name: str, call: Call, weights: Array | None) -> None:
    """`weights` is the sample weight, if the reduction is "sequence_mean"."""
    warning = call.problem.warning
    if type(weights) is np.ndarray and not warning and _weighs_only_sequences(weights):
        warning = WEIGHT_CANCELS
    if warning:
        warn(f"{name}: {warning}")


def _weighs_only_sequences(weights: np.ndarray) -> bool:
    """Has each sequence one weight besides 0, and not all the same one?"""
    if weights.ndim < 2 or weights.size <= len(weights):
        return False
    for part in (weights[:1], weights):  # the first sequence nearly always settles it
        axes = tuple(range(1, part.ndim))
        largest = part.max(axis=axes, keepdims=True)
        if not ((part == largest) | (part == 0)).all():
            return False
    return len(np.unique(largest[largest != 0])) > 1


def is_loadable(array: Array, or_integers: bool = False) -> bool:
    size = _readable_size(array.dtype, or_integers)
    if not size or type(array) is np.ndarray:
        return size > 0
    return not math.gcd(array.data.ptr, *array.strides) % size


@functools.cache
def _readable_size(dtype: DType, or_integers: bool) -> int:
    is_readable = (or_integers and dtype in INTEGERS) or (is_float(dtype) and dtype.isnative)
    return dtype.itemsize * is_readable


def loadable(name: str, array: Array) -> Array:
    """`array`, or a copy of it if the kernels cannot read it as it lies."""
    if array.ndim > MAX_AXES and 0 not in array.strides:
        with beside(array):
            array = namespace(array).ascontiguousarray(array)
    if is_loadable(array, or_integers=name != "input"):
        return array
    dtype = float_dtype(array, name) if name == "input" else native(array.dtype)
    if not (is_float(dtype) or dtype in INTEGERS):
        if not np.can_cast(dtype, FLOAT64, "same_kind"):
            raise TypeError(f"{name} has dtype {dtype}; expected real numbers or booleans.")
        dtype = FLOAT64
    if on_device(array) and array.dtype == dtype:  # misaligned, so only its bytes can be copied
        with beside(array):
            return as_bytes(array).copy().view(dtype)[..., 0]
    return converted(array, dtype)


def as_bytes(array: Array) -> Array:
    return array[..., None].view(np.uint8)
