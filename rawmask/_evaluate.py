"""The way of every loss: arguments, checked `Call`, backend, `Loss`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rawmask._arrays import as_arrays, beside, converted, float_dtype, is_literal, namespace
from rawmask._backends import Backend, Outcome, choose_backend
from rawmask._device import Array, on_device
from rawmask._dtypes import FLOAT32, FLOAT64, INTEGERS, DType, is_float, native
from rawmask._errors import BackendError, ShapeError
from rawmask._grad_out import check_grad_out
from rawmask._options import ALL_OPTIONS, Settings, check_options
from rawmask._problem import Call, Task, describe
from rawmask._record import MAX_AXES
from rawmask._result import Loss
from rawmask._tape import record
from rawmask._variable import Variable, is_watched

REFUSALS = (TypeError, ValueError, ShapeError, BackendError)


def evaluate(task: Task, operands: dict[str, Any], options: Mapping[str, Any]) -> Loss:
    """Compute the loss that `task` describes. `operands` are the loss's own arrays."""
    input = operands["input"]
    watched = is_watched(input)
    try:
        arrays, settings, backend = gather(task, operands, options, ALL_OPTIONS)
        if watched and settings.grad:
            raise ValueError(
                "grad=True and grad_out are for plain arrays, but input is watched. "
                "Use tape.gradient, or pass input.value."
            )
        grad_out = arrays.pop("grad_out", None)
        call = make_call(task, arrays, settings, c_order_gradient=grad_out is not None)
        if grad_out is not None:
            check_grad_out(grad_out, _checked_for_overlap(task, arrays))
    except REFUSALS as error:
        raise named(task.formula.loss, error) from None

    # The kernels write native, aligned numbers; for any other grad_out they get a stand-in.
    direct = grad_out if grad_out is None or _is_loadable(grad_out) else None
    outcome = backend.forward(call, direct, watched)
    loss = make_loss(call, outcome)
    if settings.grad:
        loss.grad = _deliver(outcome.gradient, grad_out, arrays["input"].dtype)
    if watched:
        loss._node = record(
            [input], call.problem.real, lambda upstream: [backend.backward(call, outcome, upstream)]
        )
    return loss


def named(name: str, error: Exception) -> Exception:
    """Start a refusal's message with the function that refuses."""
    if type(error) in REFUSALS:
        error.args = (f"{name}: {error}",)
    return error


def gather(
    task: Task, operands: Mapping[str, Any], options: Mapping[str, Any], known: frozenset[str]
) -> tuple[dict[str, Array], Settings, Backend]:
    """A call's arrays, all in one place; its other options; and who will compute."""
    settings = check_options(options, known)
    values = dict(operands)
    for name in ("mask", "sample_weight", "grad_out"):
        if options.get(name) is not None:
            values[name] = options[name]
    if "_upstream" in options:
        values["upstream"] = options["_upstream"]
    if settings.denominator is None and options.get("denominator") is not None:
        values["denominator"] = options["denominator"]
    for value in values.values():
        if type(value) is not np.ndarray:
            values = _placed(values, prefer_device=settings.backend not in (None, "cpu"))
            break
    backend = choose_backend(settings.backend, next(iter(values.values())), task.formula)
    return values, settings, backend


def _placed(values: dict[str, Any], prefer_device: bool) -> dict[str, Array]:
    if "grad_out" in values and is_literal(values["grad_out"]):
        raise TypeError(f"grad_out is {type(values['grad_out']).__name__}; expected an array.")
    for name, value in values.items():
        if isinstance(value, Variable):
            if is_watched(value) and name not in ("input", "mask"):
                raise TypeError(
                    f"{name} is watched, but a loss has no gradient for it. Pass {name}.value."
                )
            values[name] = value.value
    return as_arrays(values, prefer_device)


def make_call(
    task: Task, arrays: Mapping[str, Array], settings: Settings, c_order_gradient: bool = False
) -> Call:
    loadable, specs = {}, []
    for name, array in arrays.items():
        if array.ndim > MAX_AXES or not _is_loadable(array, name != "input"):
            array = _loadable(name, array)
        loadable[name] = array
        specs.append((name, array.shape, array.strides, array.dtype))
    return Call(describe(task, settings.reduction, c_order_gradient, *specs), loadable, settings)


def make_loss(call: Call, outcome: Outcome) -> Loss:
    loss = Loss(
        _summary=outcome.summary,
        _is_float32=call.problem.real == FLOAT32,
        _reduction=call.settings.reduction,
    )
    if outcome.values is not None:
        loss.value = outcome.values
    return loss


def _is_loadable(array: Array, or_integers: bool = False) -> bool:
    dtype = array.dtype
    if not ((dtype.isnative and is_float(dtype)) or (or_integers and dtype in INTEGERS)):
        return False
    if type(array) is np.ndarray:
        return True
    offsets = (array.data.ptr, *array.strides)
    return all(offset % dtype.itemsize == 0 for offset in offsets)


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


def _checked_for_overlap(task: Task, arrays: dict[str, Array]) -> dict[str, Array]:
    # masked_mean compares its sentinels with the input: that target is not a second argument.
    hidden = None if task.formula.has_target else "target"
    return {name: x for name, x in arrays.items() if name != hidden}


def _deliver(gradient: Array, grad_out: Array | None, input_dtype: DType) -> Array:
    if not input_dtype.isnative and is_float(input_dtype):
        gradient = gradient.astype(input_dtype)
    if grad_out is None or gradient is grad_out:
        return gradient
    with beside(grad_out):
        _as_bytes(grad_out)[...] = _as_bytes(gradient)
    return grad_out
