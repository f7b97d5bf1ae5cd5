"""What a backend is, and which one serves a call. No backend falls back to another."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rawmask._arrays.device import Array, get_device
from rawmask._arrays.dtypes import FLOAT64, DType
from rawmask._arrays.errors import BackendError
from rawmask._problem.call import SHORT_ROW, Call
from rawmask._problem.catalogue import Formula
from rawmask._problem.record import STATS, SUMMARY_WORDS

_INT32 = np.dtype(np.int32)


class Backend(Protocol):
    """Its passes work on the current device, and attach the outputs that the call lacks."""

    name: str

    def count(self, call: Call, loss: str) -> None:
        """The counting pass alone, which reads no input. `loss` is the name for messages."""

    def forward(self, call: Call, with_gradient: bool, for_backward: bool) -> None:
        """The loss, and with it the gradient or what a backward pass needs."""

    def backward(self, call: Call) -> None:
        """The gradient, from an `upstream` and the arrays that `forward` saved."""


def choose_backend(name: str | None, is_on_host: bool, formula: Formula) -> Backend:
    if name is None:
        name = "cpu" if is_on_host else "numba-cuda" if formula.function else "cupy"
    if name == "cpu":
        if not is_on_host:
            raise BackendError(
                "backend='cpu' needs host arrays, but these are on the GPU. "
                "Leave backend out, or move them with cupy.asnumpy."
            )
    elif is_on_host:
        get_device()  # raises if there is none
        raise BackendError(
            f"backend={name!r} needs arrays on the GPU, but these are on the host. "
            "Move them with cupy.asarray, or pass backend='cpu'."
        )
    elif name == "cupy" and formula.function:
        raise BackendError("a loss written in Python has no CUDA C++. Pass backend='numba-cuda'.")
    return load_backend(name)


@functools.cache
def load_backend(name: str) -> Backend:
    if name == "cpu":
        from rawmask._backends.cpu import CpuBackend

        return CpuBackend()
    from rawmask._backends.gpu import GpuBackend, cpp

    if name == "cupy":
        return GpuBackend(name, cpp.build, has_tuned_kernels=True)
    from rawmask._backends import numba_cuda

    return GpuBackend(name, numba_cuda.load_compiler(), has_tuned_kernels=False)


def saved_arrays(
    size: int, classes: int, sequences: int | None, real: DType, labels: bool, slopes: int
) -> dict[str, tuple[int, DType]]:
    """The length and type of each array that a pass leaves for the later ones.

    `slopes` is the number of reals to save for each long row.
    """
    saved = {"summary": (SUMMARY_WORDS, FLOAT64)}
    if labels and classes:
        saved["labels"] = size, _INT32
    if slopes and classes > SHORT_ROW:
        saved["slopes"] = size * slopes, real
    if sequences is not None:
        saved["sequence_scales"] = sequences, FLOAT64
    return saved


SAVED = tuple(saved_arrays(0, SHORT_ROW + 1, 0, FLOAT64, labels=True, slopes=True))


def allocate_saved(call: Call, empty: Callable[..., Array], labels: bool, slopes: bool) -> None:
    problem = call.problem
    if "summary" in call.arrays:  # the caller has brought them all
        return
    if not (labels or slopes or problem.reduction == "sequence_mean"):
        return call.attach("summary", empty(SUMMARY_WORDS, FLOAT64))
    sequences = call.positions[0] if problem.reduction == "sequence_mean" else None
    saved = saved_arrays(
        call.size,
        problem.classes,
        sequences,
        problem.real,
        labels,
        slopes * problem.formula.saved_fields,
    )
    for name, (length, dtype) in saved.items():
        call.attach(name, empty(length, dtype))


def allocate_values(call: Call, empty: Callable[..., Array]) -> None:
    if "values" not in call.arrays:
        planes = (len(STATS),) * call.problem.formula.has_entropy
        call.attach("values", empty(planes + call.positions, call.problem.real))


def table_of(call: Call, zeros: Callable[..., Array]) -> Array:
    """Unlike the other outputs, a caller must bring this one as an array, not an address."""
    if "table" not in call.arrays:
        call.attach("table", zeros((call.samples, *call.problem.table), FLOAT64))
    return call.arrays["table"]


def new_gradient(call: Call, allocate: Callable[..., Array]) -> Any:
    problem = call.problem
    if not problem.channels_last:
        return allocate(call.arrays["input"].shape, problem.dtype)
    assert problem.axis is not None
    order = list(range(len(call.positions)))
    order.insert(problem.axis, len(order))
    return allocate((*call.positions, problem.classes), problem.dtype).transpose(order)
