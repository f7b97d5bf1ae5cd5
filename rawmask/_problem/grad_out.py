"""The checks that make it safe to write a gradient into a caller's array."""

from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np

from rawmask._arrays.device import Array, on_device
from rawmask._arrays.dtypes import INTEGERS, native
from rawmask._arrays.errors import ShapeError
from rawmask._arrays.foreign import Loan
from rawmask._arrays.placement import float_dtype
from rawmask._problem.layout import memory_order


def check_grad_out(grad_out: Array, arguments: Mapping[str, Array], loan: Loan | None) -> None:
    input = arguments["input"]
    dtype = float_dtype(input, "input") if native(input.dtype) in INTEGERS else input.dtype
    if grad_out.shape != input.shape:
        raise ShapeError(
            f"grad_out has shape {grad_out.shape}; expected the input's, {input.shape}."
        )
    if grad_out.dtype != dtype:
        raise TypeError(f"grad_out has dtype {grad_out.dtype}; expected the input's, {dtype}.")
    if not grad_out.flags.c_contiguous and not _is_dense_like(grad_out, input):
        raise ValueError("grad_out is not C-contiguous. Make it with empty(input.shape, dtype).")
    if not getattr(grad_out.flags, "writeable", True) or (loan and loan.is_read_only):
        raise ValueError("grad_out is read-only; expected an array that can be written.")

    footprint = _footprint(grad_out)
    for name, argument in arguments.items():
        other = _footprint(argument)
        if name == "input" and _same_elements(footprint, other):
            continue
        if np.shares_memory(footprint, other):
            raise ValueError(
                f"grad_out overlaps {name}, which would be overwritten while it is read. "
                "It may be the input itself, or memory of its own."
            )


def _is_dense_like(grad_out: Array, input: Array) -> bool:
    """As an earlier call's `loss.grad` may be."""
    order = memory_order(input.shape, input.strides)
    return bool(order) and grad_out.transpose(order).flags.c_contiguous


def _footprint(array: Array) -> np.ndarray:
    """A NumPy array with the same addresses. Its data, which may be a GPU's, is never read."""
    if not on_device(array):
        return array
    if array.size == 0:
        return np.empty(0)
    interface = {
        "version": 3,
        "data": (array.data.ptr, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _same_elements(grad_out: np.ndarray, input: np.ndarray) -> bool:
    same_start = grad_out.ctypes.data == input.ctypes.data
    steps = zip(input.shape, input.strides, grad_out.strides, strict=True)
    return (
        same_start and input.dtype == grad_out.dtype and all(n < 2 or a == b for n, a, b in steps)
    )
