"""A linear layer's products for a chunk of rows, in the types that suit the hardware."""

import itertools
from collections.abc import Callable

import numpy as np

from rawmask._arrays.device import Array, get_device
from rawmask._arrays.dtypes import FLOAT32, FLOAT64, DType, is_half
from rawmask._arrays.placement import address_of, float_dtype, namespace
from rawmask._backends import Backend
from rawmask._backends.rounding import round_up
from rawmask._problem.library import loadable

FACTORS = ("input", "linear_weight", "linear_bias")
TEACHERS = ("teacher_input", "teacher_weight", "teacher_bias")

BLOCK_BYTES = 2**24  # of the weight's gradient, which NumPy adds at a time
ALIGNED_CLASSES = 8  # tensor cores want rows of a multiple of this

# (left, right, out, accumulate): `out = left @ right`, or `+=`.
Multiply = Callable[[Array, Array, Array, bool], None]


class Layer:
    def __init__(
        self, input: Array, weight: Array, bias: Array | None, multiply: Multiply | None
    ) -> None:
        self.input, self.stored_weight, self.bias = loadable("a factor", input), weight, bias
        self.xp, self.classes = namespace(input), len(weight)
        is_on_host = self.xp is np
        self.multiply = multiply or (_multiply if is_on_host else get_device().multiply)
        dtypes = {float_dtype(x, "a factor") for x in (input, weight, bias) if x is not None}
        self.real = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        self.dtype = dtypes.pop() if not is_on_host and _suit_tensor_cores(dtypes) else self.real
        if bias is not None and is_on_host:  # where NumPy would convert it for each row
            self.bias = bias.astype(self.real)
        # float16 has too little range for the logits' gradient, unless that is scaled.
        self.is_float16 = self.dtype.name == "float16"
        # On a GPU the rows are padded, and the classes past the last multiple multiplied apart.
        self.multiple = 1 if is_on_host else ALIGNED_CLASSES
        edges = sorted({0, self.classes - self.classes % self.multiple, self.classes})
        self.parts = [slice(*pair) for pair in itertools.pairwise(edges)]

    def weight(self, class_mask: Array | None = None) -> Array:
        """As BLAS needs it. An excluded class's row may hold NaN, which 0 would not cancel."""
        weight = self.stored_weight.astype(self.dtype, copy=False)
        if class_mask is not None:
            bits = self.xp.ascontiguousarray(weight).view(f"u{self.dtype.itemsize}")
            return (bits * (class_mask != 0)[:, None]).view(self.dtype)  # `where` has no bfloat16
        is_dense = weight.flags.c_contiguous or weight.flags.f_contiguous
        return weight if is_dense else self.xp.ascontiguousarray(weight)

    def is_own_copy(self, weight: Array) -> bool:
        return weight.flags.c_contiguous and address_of(weight) != address_of(self.stored_weight)

    def buffer(self, rows: int, dtype: DType) -> Array:
        padded = self.xp.empty((rows, round_up(self.classes, self.multiple)), dtype)
        return padded[:, : self.classes]

    def project(self, backend: Backend, weight: Array, rows: Array, logits: Array) -> Array:
        """Write these rows' logits, and return their inputs. A spare slot gets zeros."""
        hidden = self.xp.empty((len(rows), self.input.shape[-1]), self.dtype)
        backend.take(self.input, rows, hidden, None)
        for part in self.parts:
            self.multiply(hidden, weight[part].T, logits[:, part], False)
        if self.bias is not None:
            logits += self.bias
        return hidden


def _suit_tensor_cores(dtypes: set[DType]) -> bool:
    """cuBLAS multiplies bfloat16 only from sm_80 on."""
    dtype, *others = dtypes
    if others or not is_half(dtype):
        return False
    return dtype.name == "float16" or get_device().properties().architecture >= 80


def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray, accumulate: bool) -> None:
    """It adds in blocks, which saves an array of the size of `out`."""
    if not accumulate:
        np.matmul(left, right, out=out)
        return
    step = max(1, BLOCK_BYTES // max(1, out[0].nbytes))
    for start in range(0, len(out), step):
        out[start : start + step] += left[start : start + step] @ right
