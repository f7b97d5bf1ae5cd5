"""The kept rows of a linear layer and its loss, a chunk at a time.

For each chunk: gather the rows, multiply them with BLAS, let the loss's kernel turn the logits into
their gradient in place, and multiply that back. No step reads a device value.
"""

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import FLOAT64, DType
from rawmask._arrays.placement import namespace
from rawmask._backends import Backend, KeptRows
from rawmask._backends.rounding import divide_up
from rawmask._losses.layer import FACTORS, TEACHERS, Layer, Multiply
from rawmask._problem.call import Call
from rawmask._problem.catalogue import Task
from rawmask._problem.library import Library
from rawmask._problem.options import Settings
from rawmask._problem.record import MASKED, SUMMARY_WORDS

CHUNK_BYTES = 2**27  # of logits
CHUNK_ROWS = 2048  # on a GPU: fewer would not pay for a pass over the weight's gradient


class Gradients(NamedTuple):
    """The factors' gradients in at least float32, and that of the input by slot."""

    sums: dict[str, Array]
    factor: Array | None  # by which they are still to be multiplied


class Projection:
    def __init__(
        self,
        task: Task,
        backend: Backend,
        library: Library,
        matrices: dict[str, Array],
        by_class: dict[str, Array],
        kept: KeptRows,
        multiply: Multiply | None,
    ) -> None:
        self.task = task._replace(sentinels=(MASKED,)) if task.formula.has_labels else task
        self.backend, self.library, self.by_class, self.kept = backend, library, by_class, kept
        self.xp, self.planes = namespace(kept.rows), task.formula.plane_shape
        self.layer, *self.teachers = (
            Layer(matrices[x], matrices[w], matrices.get(b), multiply)
            for x, w, b in (FACTORS, TEACHERS)
            if x in matrices
        )
        self.real = self.layer.real

    def run(
        self, wanted: Sequence[str], scale: Array, upstream: Array | None, values: Array | None
    ) -> tuple[Array, Gradients]:
        """A SUMMARY for each chunk, and the gradients.

        `upstream` and `values` have an entry for each slot, if the reduction is "none".
        """
        xp, layer, kept, slots = self.xp, self.layer, self.kept, len(self.kept.rows)
        weight = layer.weight(self.by_class.get("class_mask") if "input" in wanted else None)
        shapes = {"input": (slots, weight.shape[1]), "linear_weight": weight.shape}
        allocate = xp.empty if slots else xp.zeros  # the first chunk overwrites them
        chunks = self._chunks(weight, "linear_weight" in wanted)
        # A copy of the weight has served its purpose when a single chunk's gradient is written.
        is_spare = len(chunks) == 1 and layer.is_own_copy(weight) and weight.dtype == self.real
        sums = {
            name: weight
            if is_spare and name == "linear_weight"
            else allocate(shapes.get(name, len(weight)), self.real)
            for name in wanted
        }
        grad_factor, factor = scale, None
        if layer.is_float16 and wanted and slots:
            grad_factor = self._float16_boost(upstream)
            factor = scale / grad_factor
        grad_factor = grad_factor if upstream is None else grad_factor * upstream

        most = max((x.stop - x.start for x in chunks), default=0)
        buffer = layer.buffer(most, self.real)
        narrow = layer.buffer(most, layer.dtype) if layer.dtype != self.real and wanted else None
        teachers = [(x, x.weight(), x.buffer(most, x.real)) for x in self.teachers]
        summaries = allocate((len(chunks) or 1, SUMMARY_WORDS), FLOAT64)
        settings = Settings("sum" if values is None else "none")

        for number, chunk in enumerate(chunks):
            rows = kept.rows[chunk]
            logits = buffer[: len(rows)]
            hidden = layer.project(self.backend, weight, rows, logits)
            arrays = {"input": logits, "target": kept.labels[chunk], **self.by_class}
            arrays["sample_weight"] = kept.weights[chunk]
            for teacher, its_weight, its_buffer in teachers:
                arrays["target"] = its_buffer[: len(rows)]
                teacher.project(self.backend, its_weight, rows, arrays["target"])
            if wanted:  # the logits become their gradient
                arrays["gradient"] = logits
                arrays["upstream"] = (
                    grad_factor[..., chunk] if grad_factor.ndim else grad_factor[None]
                )
            call = Call(self.task, arrays, settings, self.library)
            call.attach("summary", summaries[number])
            self.backend.forward(call, bool(wanted), False)
            if values is not None:
                values[..., chunk] = arrays["values"]

            if "linear_bias" in wanted and number:
                sums["linear_bias"] += logits.sum(axis=0)
            elif "linear_bias" in wanted:
                sums["linear_bias"] = logits.sum(axis=0)
            if narrow is not None:
                narrow[: len(rows)] = logits
                logits = narrow[: len(rows)]
            for part in layer.parts if "input" in wanted else ():
                layer.multiply(logits[:, part], weight[part], sums["input"][chunk], part.start > 0)
            for part in layer.parts if "linear_weight" in wanted else ():
                layer.multiply(logits[:, part].T, hidden, sums["linear_weight"][part], number > 0)
        return summaries, Gradients(sums, factor)

    def finish(
        self, gradients: Gradients, dtypes: dict[str, DType], upstream: Array | None = None
    ) -> dict[str, Array]:
        """In the factors' shapes and these types. It uses the sums up."""
        (sums, factor), finished = gradients, {}
        if upstream is not None:
            factor = upstream if factor is None else upstream * factor
        for name, dtype in dtypes.items():
            source = out = sums.pop(name)
            index, columns = None, source.shape[1:] or (1,)
            if name == "input":
                index, out = self.kept.slots, self.xp.empty(self.layer.input.shape, dtype)
            elif dtype != source.dtype:
                out = self.xp.empty(source.shape, dtype)
            if out is not source or factor is not None:
                rows = out.reshape(len(source if index is None else index), *columns)
                self.backend.take(source.reshape(len(source), *columns), index, rows, factor)
            finished[name] = out
        return finished

    def reached(self) -> tuple[Array, Array]:
        """Which rows and which classes have a gradient. The others' stays 0 even for a NaN."""
        rows = self.kept.slots != MASKED
        classes = self.by_class.get("class_mask", self.xp.ones(self.layer.classes, bool)) != 0
        return self.xp.asarray(rows.reshape(self.layer.input.shape[:-1])), classes & rows.any()

    def _float16_boost(self, upstream: Array | None) -> Array:
        """What brings the logits' gradient, whatever it is, up to about 2^10 at the most."""
        xp, task = self.xp, self.task
        inner, outer, *_ = task.transform or (1, 1)
        most = 1 + 2**10 * task.parameters[1] if task.formula.has_perplexity else 16
        boost = 2**10 / (inner * (outer or 1) * most) / self.kept.largest
        for factor in (upstream, self.by_class.get("class_weight")):
            if factor is not None:
                factor = abs(factor.astype(FLOAT64))
                boost = boost / xp.maximum(xp.where(xp.isfinite(factor), factor, 0).max(), 2**-60)
        return boost

    def _chunks(self, weight: Array, adds_up_gradient: bool) -> list[slice]:
        """Of equal size, so that none is too small for BLAS to be efficient."""
        slots, row_bytes = len(self.kept.rows), len(weight) * self.real.itemsize
        number = divide_up(slots, max(1, CHUNK_BYTES // row_bytes))
        if adds_up_gradient and self.xp is not np:  # but none larger than that gradient, for this
            number = min(
                number, max(slots // CHUNK_ROWS, divide_up(slots, max(1, weight.shape[1])))
            )
        edges = [i * slots // max(number, 1) for i in range(number + 1)]
        return [slice(*pair) for pair in itertools.pairwise(edges)]


def spread(xp: ModuleType, upstream: Array, rows: Array, classes: Array) -> tuple[Array, ...]:
    """What multiplies each factor's gradient, given what `reached` gives. `xp` may be PyTorch."""
    by_row, by_class = xp.where(rows, upstream, 0), xp.where(classes, upstream, 0)
    return by_row[..., None], by_class[:, None], by_class
