"""The way of every loss: arguments, checked `Call`, backend, `Loss`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rawmask._arrays.device import Array, on_device
from rawmask._arrays.dtypes import FLOAT64, INTEGERS, DType, is_float, native
from rawmask._arrays.errors import BackendError, ShapeError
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
from rawmask._autodiff.tape import new_node
from rawmask._autodiff.variable import Variable, is_watched
from rawmask._backends import SAVED, Backend, choose_backend
from rawmask._losses.result import Loss
from rawmask._problem.call import Call, describe
from rawmask._problem.catalogue import Task
from rawmask._problem.grad_out import check_grad_out
from rawmask._problem.options import ALL_OPTIONS, Settings, check_options, documenting
from rawmask._problem.record import INPUTS, MAX_AXES, WORD_OF

REFUSALS = (TypeError, ValueError, ShapeError, BackendError)

takes_options = documenting("""
    Options of every loss (docs/losses.md has the details):
        mask: True keeps a position. What is masked may hold anything.
        sample_weight: a weight for each position; 0 masks it.
        reduction: "mean" (the default), "sum", "none" or "sequence_mean".
        denominator, empty: what a mean divides by instead, and its value for a divisor of 0.
        grad: also compute `loss.grad`, into `grad_out` and times `grad_scale` if those are given.
        backend: "cpu", "cupy" or "numba-cuda". By default it follows the arrays.
    """)


def evaluate(task: Task, operands: dict[str, Any], options: Mapping[str, Any]) -> Loss:
    """Compute the loss that `task` describes. `operands` are the loss's own arrays."""
    input = operands["input"]
    watched = is_watched(input)
    loans: dict[str, Loan] = {}
    try:
        arrays, settings, backend = gather(task, operands, options, ALL_OPTIONS, loans)
        if watched and settings.grad:
            raise ValueError(
                "grad=True and grad_out are for plain arrays, but input is watched. "
                "Use tape.gradient, or pass input.value."
            )
        input_dtype, grad_out = arrays["input"].dtype, arrays.pop("grad_out", None)
        if grad_out is not None:
            check_grad_out(grad_out, arrays, loans.get("grad_out"))
            # The kernels write native, aligned numbers; otherwise they get a stand-in.
            if _is_loadable(grad_out) and grad_out.ndim <= MAX_AXES:
                arrays["gradient"] = grad_out
        call = make_call(task, arrays, settings)
    except REFUSALS as error:
        raise named(task.formula.loss, error) from None

    with beside(arrays["input"]):
        backend.forward(call, settings.grad, watched)
    loss = make_loss(call)
    if settings.grad:
        loss.grad = _deliver(arrays["gradient"], grad_out, input_dtype)
    for name, loan in loans.items():
        loan.give_back(is_done=not watched and name != "grad_out")
    if watched:
        operands = {name: arrays[name] for name in arrays if name in INPUTS}
        saved = {name: arrays[name] for name in arrays if name in SAVED}

        def backward(upstream: Array) -> list[Array]:
            again = make_call(task, operands | {"upstream": upstream}, settings)
            for name, array in saved.items():
                again.attach(name, array)
            backend.backward(again)
            return [again.arrays["gradient"]]

        loss._node = new_node([input], call.problem.real, backward)
    return loss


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
    settings = check_options(options, known, values)
    first = next(iter(values.values()))
    if not are_in_one_place(first, values.values()):
        values = _placed(values, settings.backend not in (None, "cpu"), loans)
        first = next(iter(values.values()))
    return (
        values,
        settings,
        choose_backend(settings.backend, type(first) is np.ndarray, task.formula),
    )


def _placed(
    values: dict[str, Any], prefer_device: bool, loans: dict[str, Loan] | None
) -> dict[str, Array]:
    if "grad_out" in values and is_literal(values["grad_out"]):
        raise TypeError(f"grad_out is {type(values['grad_out']).__name__}; expected an array.")
    for name, value in values.items():
        if isinstance(value, Variable):
            if is_watched(value) and name not in ("input", "mask"):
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
        if array.ndim > MAX_AXES or not _is_loadable(array, name != "input"):
            arrays[name] = array = _loadable(name, array)
        specs.append((name, array.shape, array.strides, array.dtype))
    call = Call(describe(task, settings.reduction, *specs), settings, arrays)
    for name, array in arrays.items():
        call.record[WORD_OF[name]] = address_of(array)
    return call


def make_loss(call: Call) -> Loss:
    problem, arrays = call.problem, call.arrays
    loss = Loss(_summary=arrays["summary"], _real=problem.real, _reduction=problem.reduction)
    if "values" in arrays:
        loss.value = arrays["values"]
    return loss


def _is_loadable(array: Array, or_integers: bool = False) -> bool:
    dtype = array.dtype
    if not ((or_integers and dtype in INTEGERS) or (is_float(dtype) and dtype.isnative)):
        return False
    return (
        type(array) is np.ndarray or not math.gcd(array.data.ptr, *array.strides) % dtype.itemsize
    )


def _loadable(name: str, array: Array) -> Array:
    """`array`, or a copy of it if the kernels cannot read it as it lies."""
    if array.ndim > MAX_AXES and 0 not in array.strides:
        with beside(array):
            array = namespace(array).ascontiguousarray(array)
    if _is_loadable(array, or_integers=name != "input"):
        return array
    dtype = float_dtype(array, name) if name == "input" else native(array.dtype)
    if not (is_float(dtype) or dtype in INTEGERS):
        if not np.can_cast(dtype, FLOAT64, "same_kind"):
            raise TypeError(f"{name} has dtype {dtype}; expected real numbers or booleans.")
        dtype = FLOAT64
    if on_device(array) and array.dtype == dtype:  # misaligned, so only its bytes can be copied
        with beside(array):
            return _as_bytes(array).copy().view(dtype)[..., 0]
    return converted(array, dtype)


def _as_bytes(array: Array) -> Array:
    return array[..., None].view(np.uint8)


def _deliver(gradient: Array, grad_out: Array | None, input_dtype: DType) -> Array:
    if not input_dtype.isnative and is_float(input_dtype):
        gradient = gradient.astype(input_dtype)
    if grad_out is None or gradient is grad_out:
        return gradient
    with beside(grad_out):
        _as_bytes(grad_out)[...] = _as_bytes(gradient)
    return grad_out
