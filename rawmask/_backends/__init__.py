"""What a backend is, and which one serves a call. No backend falls back to another."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from rawmask._arrays.device import Array, get_device
from rawmask._arrays.dtypes import FLOAT64, DType
from rawmask._arrays.errors import BackendError
from rawmask._problem.call import SHORT_ROW, Call
from rawmask._problem.catalogue import Formula
from rawmask._problem.layout import Shape, permuted
from rawmask._problem.record import STATS, SUMMARY_WORDS

_INT32 = np.dtype(np.int32)


class KeptRows(NamedTuple):
    """A linear form's kept rows, in slots. A spare slot has the row and label MASKED."""

    slots: Array  # of each row: its slot, MASKED, or BAD if it is kept but found none
    rows: Array  # this and the next two are by slot
    labels: Array
    weights: Array  # what a row's loss is multiplied by in the total; NaN for bad data
    left_out: Array  # the number of kept rows that found no slot
    poison: Array  # NaN if there are any, or else 1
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


def choose_backend(name: str | None, is_on_host: bool, formula: Formula) -> Backend:
    if name is None:
        name = "cpu" if is_on_host else "numba-cuda" if formula.function else "cupy"
    if name == "cpu":
        if not is_on_host:
            raise BackendError(
                "backend='cpu' needs host arrays, but these are on the GPU. "
                "Leave backend out, or move them to the host, as cupy.asnumpy and Tensor.cpu do."
            )
    elif is_on_host:
        get_device()  # raises if there is none
        raise BackendError(
            f"backend={name!r} needs arrays on the GPU, but these are on the host. "
            "Move them, as cupy.asarray and Tensor.cuda do, or pass backend='cpu'."
        )
    elif name == "cupy" and formula.function:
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
    """Those that the caller has not brought."""
    problem = call.problem
    if labels or slopes or problem.reduction == "sequence_mean":
        sequences = call.positions[0] if problem.reduction == "sequence_mean" else None
        fields = slopes * problem.formula.saved_fields
        saved = saved_arrays(call.size, problem.classes, sequences, problem.real, labels, fields)
        for name, (length, dtype) in saved.items():
            if name not in call.arrays:
                call.attach(name, empty(length, dtype))
    elif "summary" not in call.arrays:
        call.attach("summary", empty(SUMMARY_WORDS, FLOAT64))


def allocate_values(call: Call, empty: Callable[..., Array]) -> None:
    if "values" not in call.arrays:
        problem = call.problem
        shape = (len(STATS),) * problem.formula.has_entropy + call.positions
        call.attach("values", _in_order(empty, shape, problem.real, problem.order))


def table_of(call: Call, allocate: Callable[..., Array]) -> Array:
    """Unlike the other outputs, a caller must bring this one as an array, not an address."""
    if "table" not in call.arrays:
        call.attach("table", allocate((call.samples, *call.problem.table), FLOAT64))
    return call.arrays["table"]


def new_gradient(call: Call, allocate: Callable[..., Array]) -> Array:
    problem = call.problem
    return _in_order(allocate, call.arrays["input"].shape, problem.dtype, problem.gradient_order)


def _in_order(allocate: Callable[..., Array], shape: Shape, dtype: DType, order: Shape) -> Array:
    if not order:
        return allocate(shape, dtype)
    return allocate(permuted(shape, order), dtype).transpose(np.argsort(order).tolist())
