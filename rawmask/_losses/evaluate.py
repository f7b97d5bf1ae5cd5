"""The way of every loss: arguments, checked `Call`, backend, `Loss`."""

from collections.abc import Mapping
from typing import Any

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import FLOAT64, DType, is_float
from rawmask._arrays.foreign import Loan
from rawmask._arrays.placement import beside
from rawmask._autodiff.tape import new_node
from rawmask._autodiff.variable import is_watched
from rawmask._backends import Backend
from rawmask._losses import tables
from rawmask._losses.backward import Backward, with_second_gradient
from rawmask._losses.calls import (
    REFUSALS,
    as_bytes,
    gather,
    is_loadable,
    make_call,
    named,
    warn_of_traps,
)
from rawmask._losses.result import Loss
from rawmask._problem.call import Call
from rawmask._problem.catalogue import Task
from rawmask._problem.grad_out import check_grad_out
from rawmask._problem.options import ALL_OPTIONS, Settings, documenting
from rawmask._problem.record import MAX_AXES

takes_options = documenting("""
    Options of every loss (docs/losses.md has the details):
        mask: True keeps a position. What is masked may hold anything.
        sample_weight: a weight for each position; 0 masks it.
        reduction: "mean" (the default), "sum", "none" or "sequence_mean".
        by_axis: an axis of the positions, for each index of which there is a mean or a sum.
        denominator, empty: what a mean divides by instead, and its value for a divisor of 0.
        grad: also compute `loss.grad`, into `grad_out` and times `grad_scale` if those are given.
        backend: "cpu", "cupy" or "numba-cuda". By default it follows the arrays.
    """)


def evaluate(task: Task, operands: dict[str, Any], options: Mapping[str, Any]) -> Loss:
    """Compute the loss that `task` describes. `operands` are the loss's own arrays."""
    formula, input = task.formula, operands["input"]
    second = operands.get(formula.second_input or "")
    watched = (input, second) if is_watched(input) or is_watched(second) else ()
    loans: dict[str, Loan] = {}
    try:
        arrays, settings, backend = gather(task, operands, options, ALL_OPTIONS, loans)
        if watched and settings.grad:
            raise ValueError(
                "grad=True and grad_out are for plain arrays, but "
                f"{'input' if is_watched(input) else formula.second_input} is watched. "
                "Use tape.gradient, or pass its .value."
            )
        input_dtype, grad_out = arrays["input"].dtype, arrays.pop("grad_out", None)
        if grad_out is not None:
            check_grad_out(grad_out, arrays, loans.get("grad_out"))
            # The kernels write native, aligned numbers, in their order; or they get a stand-in.
            is_in_order = task.axis is None and settings.reduction != "sequence_mean"
            is_in_order |= grad_out.flags.c_contiguous
            if is_in_order and is_loadable(grad_out) and grad_out.ndim <= MAX_AXES:
                arrays["gradient"] = grad_out
        if settings.by_axis is not None or formula.has_overlaps:
            task = tables.checked(task, settings, "denominator" in arrays)
        elif watched and is_watched(second) and _has_early_gradients(task, settings, backend):
            task = with_second_gradient(task)
        call = make_call(task, arrays, settings)
    except REFUSALS as error:
        raise named(formula.loss, error) from None

    if call.problem.warning or settings.reduction == "sequence_mean":
        by_sequence = settings.reduction == "sequence_mean"
        warn_of_traps(formula.loss, call, arrays.get("sample_weight") if by_sequence else None)
    with beside(arrays["input"]):
        compute = tables.compute if call.problem.table else _compute
        loss = compute(task, settings, backend, call, watched)
    if settings.grad:
        loss.grad = _deliver(arrays["gradient"], grad_out, input_dtype)
    for name, loan in loans.items():
        loan.give_back(is_done=not watched and name != "grad_out")
    return loss


def _has_early_gradients(task: Task, settings: Settings, backend: Backend) -> bool:
    """One pass saves reading three arrays again, but only the host can tell an upstream of 1."""
    is_scalar = settings.reduction != "none"
    return is_scalar and task.formula.kind == "pointwise" and backend.name == "cpu"


def _compute(
    task: Task, settings: Settings, backend: Backend, call: Call, watched: tuple[Any, ...]
) -> Loss:
    backend.forward(call, settings.grad or task.formula.second_gradient, bool(watched))
    problem, arrays = call.problem, call.arrays
    loss = Loss(_summary=arrays["summary"], _real=problem.real, _reduction=problem.reduction)
    if problem.reduction == "none":
        loss.value = arrays["values"]
    if watched:
        backward = Backward(task, settings, backend, call, is_watched(watched[1]))
        loss._node = new_node(watched, problem.real, backward)
        loss._total_node = new_node(watched, FLOAT64, backward.of_total)
    return loss


def _deliver(gradient: Array, grad_out: Array | None, input_dtype: DType) -> Array:
    if not input_dtype.isnative and is_float(input_dtype):
        gradient = gradient.astype(input_dtype)
    if grad_out is None or gradient is grad_out:
        return gradient
    with beside(grad_out):
        as_bytes(grad_out)[...] = as_bytes(gradient)
    return grad_out
