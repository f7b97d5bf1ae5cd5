"""What a backend is, and which one serves a call. No backend falls back to another."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rawmask._device import Array, get_device, on_device
from rawmask._errors import BackendError
from rawmask._formulas import Formula
from rawmask._layout import Layout, Spec, lay_out
from rawmask._problem import Call, Problem
from rawmask._record import SLOPE_FIELDS, SUMMARY_WORDS


@dataclass(slots=True)
class Outcome:
    """What a pass leaves behind."""

    saved: dict[str, Array]  # what the backward pass reads, by its names in the CALL record
    values: Array | None = None
    gradient: Array | None = None

    @property
    def summary(self) -> Array:
        """A SUMMARY record, as float64 words."""
        return self.saved["summary"]


class Backend(Protocol):
    name: str

    def count(self, call: Call, loss: str) -> Outcome:
        """The counting pass alone, which reads no input. `loss` is the name for messages."""

    def forward(self, call: Call, grad_out: Array | None, for_backward: bool) -> Outcome:
        """The loss, fused with its gradient if `call.settings.grad`."""

    def backward(self, call: Call, outcome: Outcome, upstream: Array) -> Array:
        """The input's gradient, after a `forward` with `for_backward`."""


def choose_backend(name: str | None, array: Array, formula: Formula) -> Backend:
    is_on_host = type(array) is np.ndarray
    if name is None:
        name = "cpu" if is_on_host else "cupy" if formula.cpp_name else "numba-cuda"
    if name == "cpu":
        if not is_on_host:
            raise BackendError(
                "backend='cpu' needs host arrays, but these are on the GPU. "
                "Leave backend out, or move them with cupy.asnumpy."
            )
        return load_backend(name)
    get_device()  # raises if there is none
    if not on_device(array):
        raise BackendError(
            f"backend={name!r} needs arrays on the GPU, but these are on the host. "
            "Move them with cupy.asarray, or pass backend='cpu'."
        )
    if name == "cupy" and not formula.cpp_name:
        raise BackendError("a loss written in Python has no CUDA C++. Pass backend='numba-cuda'.")
    return load_backend(name)


@functools.cache
def load_backend(name: str) -> Backend:
    if name == "cpu":
        from rawmask._backends.cpu import CpuBackend

        return CpuBackend()
    from rawmask._backends.gpu import GpuBackend, cpp

    if name == "cupy":
        return GpuBackend(name, cpp.build)
    from rawmask._backends import numba_cuda

    return GpuBackend(name, numba_cuda.load_compiler())


def counting_buffers(xp: Any, problem: Problem) -> dict[str, Array]:
    """What the counting pass fills, and the later passes read."""
    buffers = {"summary": xp.empty(SUMMARY_WORDS, np.float64)}
    if problem.classes:
        buffers["labels"] = xp.empty(problem.size, np.int32)
        if "sample_weight" in problem.layouts:
            buffers["weights"] = xp.empty(problem.size, np.float64)
    if problem.reduction == "sequence_mean":
        buffers["sequence_scales"] = xp.empty(problem.sequences, np.float64)
    return buffers


def new_slopes(xp: Any, problem: Problem) -> Array:
    return xp.empty((problem.size, SLOPE_FIELDS), problem.real)


def new_values(xp: Any, problem: Problem) -> Array | None:
    return xp.empty(problem.positions, problem.real) if problem.reduction == "none" else None


def new_gradient(allocate: Callable[..., Array], problem: Problem) -> Array:
    if not problem.channels_last:
        return allocate(problem.shape, problem.dtype)
    assert problem.axis is not None
    order = list(range(len(problem.positions)))
    order.insert(problem.axis, len(order))
    return allocate((*problem.positions, problem.classes), problem.dtype).transpose(order)


def upstream_layout(problem: Problem, upstream: Array) -> Layout:
    return lay_out(Spec(upstream.shape, upstream.strides, upstream.dtype), problem.positions)
