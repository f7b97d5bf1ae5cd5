"""The kept rows of a linear layer and its cross-entropy, a chunk at a time.

For each chunk: gather the rows, multiply them with BLAS, let the softmax loop turn the logits into
their gradient in place, and multiply that back. No step reads a device value.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rawmask._arrays.device import Array, get_device, on_device
from rawmask._arrays.dtypes import FLOAT32, FLOAT64, DType, is_half
from rawmask._arrays.placement import float_dtype, namespace
from rawmask._backends import Backend
from rawmask._backends.rounding import divide_up, round_up
from rawmask._losses.evaluate import make_call
from rawmask._losses.functions import labelled_operands
from rawmask._problem.catalogue import Task
from rawmask._problem.options import Settings
from rawmask._problem.record import MASKED

CHUNK_BYTES = 2**27  # of logits
CHUNK_ROWS = 2048  # on a GPU: fewer would not pay for a pass over the weight's gradient
BLOCK_BYTES = 2**24  # of the weight's gradient, which NumPy adds at a time
ALIGNED_CLASSES = 8  # tensor cores want rows of a multiple of this

# (left, right, out, accumulate): `out = left @ right`, or `+=`.
Multiply = Callable[[Array, Array, Array, bool], None]

_EACH_ROW = Settings("none", None, -1.0, 0.0, False, 1.0)


class Projection:
    def __init__(
        self,
        task: Task,
        backend: Backend,
        matrices: dict[str, Array],
        class_weight: Array | None,
        labels: Array,
        max_kept: int | None,
        multiply: Multiply | None,
    ) -> None:
        """`labels` is what the counting pass left: a label, MASKED or BAD for each row."""
        self.task, self.backend = task._replace(sentinels=(MASKED,)), backend
        self.matrices, self.class_weight, self.labels = matrices, class_weight, labels
        self.xp, self.rows = namespace(labels), labels.size
        self.multiply = multiply or (_multiply if self.xp is np else get_device().multiply)
        dtypes = {float_dtype(matrix, name) for name, matrix in matrices.items()}
        self.real = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        self.dtype = dtypes.pop() if on_device(labels) and _suit_tensor_cores(dtypes) else self.real
        # float16 has too little range for logits, and for their gradient unless that is scaled.
        self.is_float16 = self.dtype.name == "float16"
        self.logits_dtype = FLOAT32 if self.is_float16 else self.dtype
        self.order, self.left_out = self._compact(labels != MASKED, max_kept)

    def _compact(self, is_kept: Array, max_kept: int | None) -> tuple[Array, Array]:
        """The kept rows' numbers in order, and which kept rows found no slot among them.

        On a GPU the number of slots must be known to the host. Spare slots hold `self.rows`.
        """
        xp = self.xp
        if xp is np:
            return np.flatnonzero(is_kept), np.zeros(self.rows, bool)
        slots = self.rows if max_kept is None else min(max_kept, self.rows)
        rank = xp.cumsum(is_kept) - 1
        order = xp.full(slots + 1, self.rows, np.int64)  # the last takes all that is not wanted
        order[xp.where(is_kept & (rank < slots), rank, slots)] = xp.arange(self.rows)
        return order[:slots], is_kept & (rank >= slots)

    def run(self, gains: Array, wanted: Sequence[str]) -> tuple[Array, dict[str, Array]]:
        """Each row's loss, and the `wanted` matrices' gradients of `sum(gains * losses)`."""
        xp, input = self.xp, self.matrices["input"]
        weight = self.matrices["linear_weight"].astype(self.dtype, copy=False)
        if not (weight.flags.c_contiguous or weight.flags.f_contiguous):
            weight = xp.ascontiguousarray(weight)
        (classes, features), gradients = weight.shape, {}
        # One row more, which spare slots write to.
        losses = xp.zeros(self.rows + 1, self.real)
        if "input" in wanted:
            d_input = xp.zeros((self.rows + 1, features), self.real)
            gradients["input"] = d_input[:-1].reshape(input.shape)
        if "linear_bias" in wanted:
            gradients["linear_bias"] = xp.zeros(classes, self.real)
        if "linear_weight" in wanted:
            allocate = xp.empty if self.order.size else xp.zeros  # the first chunk overwrites it
            gradients["linear_weight"] = allocate(weight.shape, self.real)
        if xp is not np:  # if rows were left out the gradients would be wrong, so they become NaN
            gains = xp.where(self.left_out.any(), math.nan, gains)
        boost = self._float16_boost(gains) if self.is_float16 and wanted and self.rows else 1

        # On a GPU the rows are padded, and the classes past the last multiple multiplied apart.
        multiple = 1 if xp is np else ALIGNED_CLASSES
        edges = sorted({0, classes - classes % multiple, classes})
        parts = [slice(*pair) for pair in itertools.pairwise(edges)]
        chunks = self._chunks(weight, "linear_weight" in wanted)
        shape = max(map(len, chunks), default=0), round_up(classes, multiple)
        buffer = xp.empty(shape, self.logits_dtype)[:, :classes]
        narrow = xp.empty(shape, self.dtype)[:, :classes] if self.is_float16 and wanted else None

        for number, order in enumerate(chunks):
            rows, is_used = xp.minimum(order, self.rows - 1), order < self.rows
            hidden, logits = self._gather(rows, is_used), buffer[: order.size]
            for part in parts:
                self.multiply(hidden, weight[part].T, logits[:, part], False)
            if "linear_bias" in self.matrices:
                logits += self.matrices["linear_bias"].astype(logits.dtype, copy=False)
            labels = xp.where(is_used, self.labels[rows], MASKED)
            losses[order] = self._softmax(logits, labels, gains[rows] * boost if wanted else None)

            if "linear_bias" in wanted:
                gradients["linear_bias"] += logits.sum(axis=0, dtype=self.real)
            if narrow is not None:
                narrow[: order.size] = logits
                logits = narrow[: order.size]
            if "input" in wanted:
                d_hidden = xp.empty(hidden.shape, self.real)
                for part in parts:
                    self.multiply(logits[:, part], weight[part], d_hidden, part.start > 0)
                d_input[order] = d_hidden
            for part in parts if "linear_weight" in wanted else ():
                d_weight = gradients["linear_weight"][part]
                self.multiply(logits[:, part].T, hidden, d_weight, number > 0)
        if self.is_float16:
            self.scale(gradients, 1 / boost)
        if "input" in wanted and self.order.size < self.rows and xp is not np:
            gradients["input"] += xp.where(self.left_out, math.nan, 0).reshape(*input.shape[:-1], 1)
        return xp.where(self.left_out, math.nan, losses[:-1]), gradients

    def scale(self, gradients: dict[str, Array], upstream: Any) -> None:
        """Multiply in place."""
        xp = self.xp
        if xp is np and upstream == 1:
            return
        with np.errstate(all="ignore"):
            for name, gradient in gradients.items():
                if name == "input":  # masked rows stay 0 even for a NaN
                    by_row = xp.where(self.labels != MASKED, upstream, 0).astype(self.real)
                    gradient *= by_row.reshape(*gradient.shape[:-1], 1)
                else:
                    gradient *= upstream

    def _float16_boost(self, gains: Array) -> Array:
        """What brings the logits' gradient, whatever it is, up to about 2^10 at the most."""
        xp, z_loss = self.xp, self.task.parameters[1]
        bound = 1 + 2**10 * z_loss
        for factor in (gains, self.class_weight):
            if factor is not None:
                factor = abs(factor.astype(FLOAT64))
                bound = bound * xp.where(xp.isfinite(factor), factor, 0).max()
        return xp.where(bound > 2**-100, 2**10 / bound, 1).astype(FLOAT32)

    def _chunks(self, weight: Array, adds_up_gradient: bool) -> list[Array]:
        """Of equal size, so that none is too small for BLAS to be efficient."""
        slots, row_bytes = self.order.size, len(weight) * self.logits_dtype.itemsize
        number = divide_up(slots, max(1, CHUNK_BYTES // row_bytes))
        if adds_up_gradient and self.xp is not np:  # but none larger than that gradient, for this
            as_large = max(1, weight.size * self.real.itemsize // row_bytes)
            number = min(number, max(slots // CHUNK_ROWS, divide_up(slots, as_large)))
        return [self.order[i * slots // number : (i + 1) * slots // number] for i in range(number)]

    def _gather(self, rows: Array, is_used: Array) -> Array:
        input = self.matrices["input"]
        index: list[Array] = []
        for size in reversed(input.shape[1:-1]):  # reshaping a sliced input would copy all of it
            index.insert(0, rows % size)
            rows = rows // size
        hidden = (input if input.ndim > 1 else input[None])[(rows, *index)]
        hidden = hidden.astype(self.dtype, copy=False)
        if self.xp is np:
            return hidden
        # A spare slot may have fetched a masked NaN. CuPy's `where` takes no bfloat16.
        bits = self.xp.ascontiguousarray(hidden).view(f"u{self.dtype.itemsize}")
        return (bits * is_used[:, None]).view(self.dtype)

    def _softmax(self, logits: Array, labels: Array, gains: Array | None) -> Array:
        """The rows' losses. With `gains`, the logits become their gradient."""
        arrays = labelled_operands(logits, labels, self.class_weight)
        if gains is not None:
            arrays |= {"gradient": logits, "upstream": gains}
        call = make_call(self.task, arrays, _EACH_ROW)
        self.backend.forward(call, with_gradient=gains is not None, for_backward=False)
        return arrays["values"]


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
