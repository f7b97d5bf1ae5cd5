"""What a backend is, and which one serves a call. No backend falls back to another."""

import functools
from typing import NamedTuple, Protocol

import numpy as np

from rawmask._arrays.device import Array, get_device
from rawmask._arrays.dtypes import FLOAT64, DType
from rawmask._arrays.errors import BackendError
from rawmask._problem.call import Call
from rawmask._problem.library import Allocate
from rawmask._problem.record import SHORT_ROW, SUMMARY_WORDS

_INT32 = np.dtype(np.int32)


class KeptRows(NamedTuple):
    """A linear form's kept rows, in slots. A spare slot has the row and label MASKED."""

    slots: Array  # of each row: its slot, MASKED, or BAD if it is kept but found none
    rows: Array  # this and the next two are by slot
    labels: Array
    weights: Array  # what a row's loss is multiplied by in the total; NaN for bad data
    left_out: Array  # the number of kept rows that found no slot
    nan_if_left_out: Array  # or else 1
    scale: Array  # the call's d value / d total, times that
    largest: Array  # of the finite weights, or 1 if that is 0


class Backend(Protocol):
    """Its passes work on the current device, and attach the outputs that the call lacks."""

    name: str

    def count(self, call: Call, loss: str) -> None:
        """The counting pass alone, which reads no input. `loss` is the name for messages."""

    def forward(self, call: Call, with_gradient: bool, for_backward: bool) -> None:
        """The loss, and with it the gradient or what a backward pass needs."""

    def backward(self, call: Call) -> None:
        """The gradient, from an `upstream` and the arrays that `forward` saved."""

    def compact(self, call: Call, max_kept: int | None) -> KeptRows:
        """From what `count` left."""

    def take(self, source: Array, index: Array | None, out: Array, factor: Array | None) -> None:
        """`out[i] = factor * source[index[i]]`, by rows. The source may be overwritten.

        An index of MASKED gives zeros, and BAD gives NaN. A 0 stays 0, whatever the factor.
        """


def choose_backend(call: Call) -> Backend:
    name, is_on_host, formula = call.settings.backend, call.library.is_on_host, call.task.formula
    if name is None:
        return load_backend("cpu" if is_on_host else "numba-cuda" if formula.function else "cupy")
    if name == "cpu" and not is_on_host:
        raise BackendError(
            "backend='cpu' needs host arrays, but these are on the GPU. "
            "Leave backend out, or move them to the host, as cupy.asnumpy and Tensor.cpu do."
        )
    if name != "cpu" and is_on_host:
        get_device()  # raises if there is none
        raise BackendError(
            f"backend={name!r} needs arrays on the GPU, but these are on the host. "
            "Move them, as cupy.asarray and Tensor.cuda do, or pass backend='cpu'."
        )
    if name == "cupy" and formula.function:
        raise BackendError("a loss written in Python has no CUDA C++. Pass backend='numba-cuda'.")
    return load_backend(name)


@functools.cache
def load_backend(name: str) -> Backend:
    if name == "cpu":
        from rawmask._backends.jit import refuse_switches

        refuse_switches(name, "DISABLE_JIT")
        from rawmask._backends.cpu import CpuBackend

        return CpuBackend()
    from rawmask._backends.gpu import GpuBackend, cpp

    if name == "cupy":
        return GpuBackend(name, cpp.build, has_tuned_kernels=True)
    from rawmask._backends import numba_cuda

    return GpuBackend(name, numba_cuda.load_compiler(), has_tuned_kernels=False)


def saved_arrays(
    size: int, classes: int, sequences: int | None, real: DType, labels: bool, row_fields: int
) -> dict[str, tuple[int, DType]]:
    """The length and type of each array that a pass leaves for the later ones."""
    saved = {"summary": (SUMMARY_WORDS, FLOAT64)}
    if labels and classes:
        saved["labels"] = size, _INT32
    if row_fields and classes > SHORT_ROW:
        saved["saved_rows"] = size * row_fields, real
    if sequences is not None:
        saved["sequence_scales"] = sequences, FLOAT64
    return saved


def allocate_saved(call: Call, labels: bool, rows: bool) -> None:
    problem = call.problem
    sequences = call.sequences if problem.reduction == "sequence_mean" else None
    if not (labels or rows) and sequences is None:  # the usual GPU call, whose time counts
        return call.allocate("summary", (SUMMARY_WORDS,), FLOAT64)
    fields = rows * problem.formula.saved_fields
    saved = saved_arrays(call.size, problem.classes, sequences, problem.real, labels, fields)
    for name, (length, dtype) in saved.items():
        call.allocate(name, (length,), dtype)


def allocate_values(call: Call, name: str = "values") -> None:
    problem = call.problem
    call.allocate(name, problem.formula.plane_shape + call.positions, problem.real, problem.order)


def allocate_gradient(call: Call, by: Allocate | None = None) -> None:
    problem, shape = call.problem, call.arrays["input"].shape
    call.allocate("gradient", shape, problem.dtype, problem.gradient_order, by)
    if problem.formula.second_gradient:
        allocate_values(call, "second_gradient")


def allocate_table(call: Call) -> None:
    call.allocate("table", (call.samples, call.problem.table_shape[0], *call.index_shape), FLOAT64)
