"""The kept rows of a linear layer and its cross-entropy, a chunk at a time.

For each chunk: gather the rows, multiply them with BLAS, let the softmax loop turn the logits into
their gradient in place, and multiply that back. No step reads a device value.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rawmask._arrays import float_dtype, namespace
from rawmask._backends.rounding import divide_up
from rawmask._device import Array, get_device, on_device
from rawmask._dtypes import FLOAT32, FLOAT64, bfloat16
from rawmask._evaluate import evaluate
from rawmask._losses import labelled_operands
from rawmask._problem import Task
from rawmask._record import MASKED

CHUNK_BYTES = 2**27  # of logits
BLOCK_BYTES = 2**24  # of the weight's gradient, added at a time


class Projection:
    def __init__(
        self,
        task: Task,
        backend: str,
        matrices: dict[str, Array],
        class_weight: Array | None,
        labels: Array,
        max_kept: int | None,
    ) -> None:
        """`labels` is what the counting pass left: a label, MASKED or BAD for each row."""
        self.task, self.backend = task._replace(sentinels=(MASKED,)), backend
        self.matrices, self.class_weight, self.labels = matrices, class_weight, labels
        self.xp, self.rows = namespace(labels), labels.size
        dtypes = {float_dtype(matrix, name) for name, matrix in matrices.items()}
        self.real = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        # cuBLAS multiplies bfloat16 from sm_80 on. float16 could overflow in a chunk's sums, and
        # NumPy has no fast product for either.
        is_narrow = (
            on_device(labels)
            and all(x.name == "bfloat16" for x in dtypes)
            and get_device().properties().architecture >= 80
        )
        self.dtype = bfloat16() if is_narrow else self.real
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

        buffer = None
        for number, order in enumerate(self._chunks(classes)):
            buffer = xp.empty((order.size, classes), self.dtype) if buffer is None else buffer
            rows, is_used = xp.minimum(order, self.rows - 1), order < self.rows
            hidden = self._gather(rows, is_used)
            logits = xp.matmul(hidden, weight.T, out=buffer[: order.size])
            if "linear_bias" in self.matrices:
                logits += self.matrices["linear_bias"].astype(self.dtype, copy=False)
            labels = xp.where(is_used, self.labels[rows], MASKED)
            losses[order] = self._softmax(logits, labels, gains[rows] if wanted else None)

            if "input" in wanted:
                d_input[order] = (logits @ weight).astype(self.real, copy=False)
            if "linear_bias" in wanted:
                gradients["linear_bias"] += logits.sum(axis=0, dtype=self.real)
            if "linear_weight" in wanted:
                self._accumulate(gradients["linear_weight"], logits.T, hidden, is_first=number == 0)
        return xp.where(self.left_out, math.nan, losses[:-1]), gradients

    def scale(self, gradients: dict[str, Array], upstream: Any) -> None:
        """Multiply in place. If rows were left out the gradients are wrong, so they become NaN."""
        xp = self.xp
        if xp is np and upstream == 1:
            return
        factor = (xp.where(self.left_out.any(), math.nan, 1.0) * upstream).astype(self.real)
        for name, gradient in gradients.items():
            if name == "input":  # masked rows stay 0 even for a NaN
                by_row = xp.where(self.labels != MASKED, factor, 0)
                gradient *= by_row.reshape(*gradient.shape[:-1], 1)
            else:
                gradient *= factor

    def _chunks(self, classes: int) -> Iterator[Array]:
        """Of equal size, so that none is too small for BLAS to be efficient."""
        most = max(1, CHUNK_BYTES // (classes * self.dtype.itemsize))
        if slots := self.order.size:
            size = divide_up(slots, divide_up(slots, most))
            yield from (self.order[start : start + size] for start in range(0, slots, size))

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
        options = {"reduction": "none", "backend": self.backend}
        if gains is not None:
            options |= {"grad_out": logits, "_upstream": gains}
        operands = labelled_operands(logits, labels, self.class_weight)
        return evaluate(self.task, operands, options).value

    def _accumulate(self, total: Array, left: Array, right: Array, is_first: bool) -> None:
        """`total += left @ right`. On the CPU, in blocks, which saves an array of that size."""
        if is_first and self.dtype == self.real:
            self.xp.matmul(left, right, out=total)
        elif self.xp is not np:  # cuBLAS would copy a block of a transposed matrix
            product = (left @ right).astype(self.real, copy=False)
            if is_first:
                total[...] = product
            else:
                total += product
        else:
            step = max(1, BLOCK_BYTES // max(1, total[0].nbytes))
            for start in range(0, len(total), step):
                total[start : start + step] += left[start : start + step] @ right
