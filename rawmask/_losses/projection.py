"""The kept rows of a linear layer and its loss, a chunk at a time.

For each chunk: gather the rows, multiply them with BLAS, let the loss's kernel turn the logits into
their gradient in place, and multiply that back. No step reads a device value.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import FLOAT32, FLOAT64
from rawmask._arrays.placement import namespace
from rawmask._backends import Backend
from rawmask._backends.rounding import divide_up
from rawmask._losses.calls import make_call
from rawmask._losses.layer import FACTORS, TEACHERS, Layer, Multiply
from rawmask._problem.catalogue import Task
from rawmask._problem.options import Settings
from rawmask._problem.record import MASKED, STATS, summary_field

CHUNK_BYTES = 2**27  # of logits
CHUNK_ROWS = 2048  # on a GPU: fewer would not pay for a pass over the weight's gradient

_EACH_ROW = Settings("none", None, -1.0, 0.0, False, 1.0)


class Projection:
    def __init__(
        self,
        task: Task,
        backend: Backend,
        matrices: dict[str, Array],
        by_class: dict[str, Array],
        labels: Array,
        max_kept: int | None,
        multiply: Multiply | None,
    ) -> None:
        """`labels` is what the counting pass left: a label, MASKED or BAD for each row."""
        self.task = task._replace(sentinels=(MASKED,)) if task.formula.has_labels else task
        self.backend, self.by_class, self.labels = backend, by_class, labels
        self.xp, self.rows, self.has_planes = (
            namespace(labels),
            labels.size,
            task.formula.has_entropy,
        )
        self.layer, *self.teachers = (
            Layer(matrices[x], matrices[w], matrices.get(b), multiply)
            for x, w, b in (FACTORS, TEACHERS)
            if x in matrices
        )
        self.real = self.layer.real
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

    def run(self, gains: Array, wanted: Sequence[str]) -> tuple[Array, Array, dict[str, Array]]:
        """Each row's loss, the bad rows' number, and the gradients of `sum(gains * losses)`."""
        xp, layer, input = self.xp, self.layer, self.layer.input
        weight = layer.weight(self.by_class.get("class_mask") if "input" in wanted else None)
        gradients, invalid = {}, self.left_out.sum()
        # One row more, which spare slots write to.
        losses = xp.zeros((len(STATS),) * self.has_planes + (self.rows + 1,), self.real)
        if "input" in wanted:
            d_input = xp.zeros((self.rows + 1, input.shape[-1]), self.real)
            gradients["input"] = d_input[:-1].reshape(input.shape)
        if "linear_bias" in wanted:
            gradients["linear_bias"] = xp.zeros(layer.classes, self.real)
        if "linear_weight" in wanted:
            allocate = xp.empty if self.order.size else xp.zeros  # the first chunk overwrites it
            gradients["linear_weight"] = allocate(weight.shape, self.real)
        if xp is not np:  # if rows were left out the gradients would be wrong, so they become NaN
            gains = xp.where(self.left_out.any(), math.nan, gains)
        boost = self._float16_boost(gains) if layer.is_float16 and wanted and self.rows else 1

        chunks = self._chunks(weight, "linear_weight" in wanted)
        most = max(map(len, chunks), default=0)
        buffer = layer.buffer(most, layer.logits_dtype)
        narrow = layer.buffer(most, layer.dtype) if layer.is_float16 and wanted else None
        teachers = [(x, x.weight(), x.buffer(most, x.logits_dtype)) for x in self.teachers]

        for number, order in enumerate(chunks):
            rows, is_used = xp.minimum(order, self.rows - 1), order < self.rows
            logits, labels = buffer[: order.size], xp.where(is_used, self.labels[rows], MASKED)
            hidden = layer.project(weight, rows, is_used, logits)
            arrays = {"input": logits, "target": labels, **self.by_class}
            for teacher, its_weight, its_buffer in teachers:
                arrays["target"] = its_buffer[: order.size]
                teacher.project(its_weight, rows, is_used, arrays["target"])
                arrays["mask"] = (labels - MASKED).astype(FLOAT32)  # 1, 0, or -1 for bad data
            if wanted:  # the logits become their gradient
                arrays |= {"gradient": logits, "upstream": gains[..., rows] * boost}
            self.backend.forward(make_call(self.task, arrays, _EACH_ROW), bool(wanted), False)
            losses[..., order] = arrays["values"]
            invalid = invalid + summary_field(arrays["summary"], "invalid")

            if "linear_bias" in wanted:
                gradients["linear_bias"] += logits.sum(axis=0, dtype=self.real)
            if narrow is not None:
                narrow[: order.size] = logits
                logits = narrow[: order.size]
            if "input" in wanted:
                d_hidden = xp.empty(hidden.shape, self.real)
                for part in layer.parts:
                    layer.multiply(logits[:, part], weight[part], d_hidden, part.start > 0)
                d_input[order] = d_hidden
            for part in layer.parts if "linear_weight" in wanted else ():
                d_weight = gradients["linear_weight"][part]
                layer.multiply(logits[:, part].T, hidden, d_weight, number > 0)
        if layer.is_float16:
            self.scale(gradients, 1 / boost)
        if "input" in wanted and self.order.size < self.rows and xp is not np:
            gradients["input"] += xp.where(self.left_out, math.nan, 0).reshape(*input.shape[:-1], 1)
        return xp.where(self.left_out, math.nan, losses[..., :-1]), invalid, gradients

    def reached(self) -> tuple[Array, Array]:
        """Which rows and which classes have a gradient. The others' stays 0 even for a NaN."""
        rows = self.labels != MASKED
        classes = self.by_class.get("class_mask", self.xp.ones(self.layer.classes, bool)) != 0
        return self.xp.asarray(rows.reshape(self.layer.input.shape[:-1])), classes & rows.any()

    def scale(self, gradients: dict[str, Array], upstream: Any) -> None:
        """Multiply in place."""
        if self.xp is np and upstream == 1:
            return
        with np.errstate(all="ignore"):
            factors = spread(self.xp, upstream, *self.reached())
            for name, gradient in gradients.items():
                gradient *= factors[FACTORS.index(name)].astype(self.real)

    def _float16_boost(self, gains: Array) -> Array:
        """What brings the logits' gradient, whatever it is, up to about 2^10 at the most."""
        xp, task = self.xp, self.task
        inner, outer, *_ = task.transform or (1, 1)
        bound = (
            inner
            * (outer or 1)
            * (1 + 2**10 * task.parameters[1] if task.formula.has_perplexity else 16)
        )
        for factor in (gains, self.by_class.get("class_weight")):
            if factor is not None:
                factor = abs(factor.astype(FLOAT64))
                bound = bound * xp.where(xp.isfinite(factor), factor, 0).max()
        return xp.where(bound > 2**-100, 2**10 / bound, 1).astype(FLOAT32)

    def _chunks(self, weight: Array, adds_up_gradient: bool) -> list[Array]:
        """Of equal size, so that none is too small for BLAS to be efficient."""
        slots, row_bytes = self.order.size, len(weight) * self.layer.logits_dtype.itemsize
        number = divide_up(slots, max(1, CHUNK_BYTES // row_bytes))
        if adds_up_gradient and self.xp is not np:  # but none larger than that gradient, for this
            as_large = max(1, weight.size * self.real.itemsize // row_bytes)
            number = min(number, max(slots // CHUNK_ROWS, divide_up(slots, as_large)))
        return [self.order[i * slots // number : (i + 1) * slots // number] for i in range(number)]


def spread(xp: Any, upstream: Any, rows: Any, classes: Any) -> tuple[Any, Any, Any]:
    """What multiplies each factor's gradient, given what `reached` gives. `xp` may be PyTorch."""
    by_row, by_class = xp.where(rows, upstream, 0), xp.where(classes, upstream, 0)
    return by_row[..., None], by_class[:, None], by_class
