"""A linear form's checks, its counting pass and its result. The products are in `projection.py`."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rawmask._arrays.device import Array, on_device
from rawmask._arrays.errors import (
    ARGUMENT_ERRORS,
    Advice,
    DataError,
    Message,
    ShapeError,
    integer,
    named,
)
from rawmask._arrays.placement import device_of, float_dtype
from rawmask._losses.calls import gather, start
from rawmask._losses.layer import FACTORS, TEACHERS, Multiply
from rawmask._losses.masks import absent_input
from rawmask._losses.projection import Gradients, Projection
from rawmask._losses.result import Loss
from rawmask._problem.call import Call
from rawmask._problem.catalogue import CATALOGUE, Task, task_for
from rawmask._problem.options import MEANS, VALUE_OPTIONS
from rawmask._problem.record import MASKED, summary_field
from rawmask._problem.shapes import check_vector

_SUM = task_for(CATALOGUE["masked_mean"], {})


class LinearCall:
    """Checks the arguments and counts the kept rows. `run` then multiplies."""

    def __init__(
        self,
        task: Task,
        operands: Mapping[str, object],
        options: Mapping[str, object],
        max_kept: int | None,
        multiply: Multiply | None = None,
        is_watched: bool = False,
    ) -> None:
        name = f"linear_{task.formula.loss}"
        try:
            if max_kept is not None and integer("max_kept", max_kept) < 0:
                raise ValueError(f"max_kept is {max_kept}; expected 0 or more.")
            arrays, self.settings, library = gather(
                task, operands, options, VALUE_OPTIONS, None, is_watched
            )
            matrices = {key: arrays.pop(key) for key in FACTORS + TEACHERS if key in arrays}
            input = absent_input(matrices["input"], _logits_shape(matrices, arrays))
        except ARGUMENT_ERRORS as error:
            raise named(name, error) from None

        arrays = {"input": input, "target": input} | arrays
        self.read_again = [*matrices.values(), *map(arrays.get, ("class_weight", "class_mask"))]
        self.counted, backend = start(name, task, arrays, self.settings, library)
        with device_of(arrays["target"]):
            backend.count(self.counted, name)
            labels = arrays["labels"]
            by_class: dict[str, Array] = {
                x: arrays[x] for x in ("class_weight", "class_mask") if x in arrays
            }
            if not on_device(labels):
                _refuse_too_many(name, labels, max_kept, self.counted.positions)
            kept = backend.compact(self.counted, max_kept)
            self.projection = Projection(task, backend, library, matrices, by_class, kept, multiply)

    def run(
        self, wanted: Sequence[str], upstream: Array | None = None, of_total: bool = False
    ) -> tuple[Loss, Gradients]:
        """`upstream` has the value's shape, and goes with the reduction "none".

        The gradients are the value's, or else those `of_total`.
        """
        projection, kept, size = self.projection, self.projection.kept, self.counted.size
        xp, planes, values = projection.xp, projection.planes, None
        with device_of(kept.rows), np.errstate(all="ignore"):
            if self.settings.reduction == "none":
                values = xp.empty((*planes, len(kept.rows)), projection.real)
            if upstream is not None:
                upstream = upstream.reshape(*planes, size)[..., kept.rows]
            summaries, gradients = projection.run(
                wanted, kept.nan_if_left_out if of_total else kept.scale, upstream, values
            )
            loss = self._loss(summaries)
            if values is not None:
                loss.value = xp.empty(planes + self.counted.positions, projection.real)
                by_slot, by_row = (
                    x.reshape(math.prod(planes), n).T
                    for x, n in ((values, len(kept.rows)), (loss.value, size))
                )
                projection.backend.take(by_slot, kept.slots, by_row, None)
            return loss, gradients

    def _loss(self, summaries: Array) -> Loss:
        """The chunks' totals are added up, and divided, as any loss's terms are."""
        counted, is_mean = self.counted.arrays["summary"], self.settings.reduction in MEANS
        kept = self.projection.kept
        arrays = {"input": summary_field(summaries, "total")}
        arrays["sample_weight"] = kept.nan_if_left_out[None]
        arrays |= {"denominator": summary_field(counted, "divisor")} if is_mean else {}
        settings = self.settings._replace(reduction="mean" if is_mean else "sum")
        adding = Call(_SUM, arrays, settings, self.counted.library)
        self.projection.backend.forward(adding, False, False)
        by_chunk = (summary_field(summaries[i], "invalid") for i in range(len(summaries)))
        value, invalid = summary_field(arrays["summary"], "value"), sum(by_chunk, kept.left_out)
        if "denominator" in self.counted.arrays:  # which no chunk sees
            invalid = self.projection.xp.maximum(invalid, summary_field(counted, "invalid"))
        return Loss(
            value=value.astype(self.projection.real, copy=False),
            _total=summary_field(arrays["summary"], "total"),
            invalid=self.projection.xp.asarray(invalid),
            _summary=counted,
            _task=self.counted.task,
            _settings=self.settings,
        )


def _logits_shape(matrices: dict[str, Array], arrays: dict[str, Array]) -> tuple[int, ...]:
    for name, matrix in matrices.items():
        float_dtype(matrix, name)
    shape = _layer_shape(matrices, *FACTORS)
    if "target" in arrays and arrays["target"].shape != shape[:-1]:
        raise ShapeError(
            f"input has shape {matrices['input'].shape}, so target should have shape {shape[:-1]}, "
            f"not {arrays['target'].shape}."
        )
    if "teacher_input" in matrices and (teachers := _layer_shape(matrices, *TEACHERS)) != shape:
        raise ShapeError(f"the student's logits have shape {shape}, but the teacher's {teachers}.")
    if "class_mask" in arrays:
        check_vector("class_mask", arrays["class_mask"].shape, shape[-1], "class")
    return shape


def _layer_shape(matrices: dict[str, Array], x: str, w: str, b: str) -> tuple[int, ...]:
    input, weight = matrices[x].shape, matrices[w].shape
    if not input or len(weight) != 2 or weight[1] != input[-1]:
        is_turned = len(weight) == 2 and weight[:1] == input[-1:]
        advice = Advice(f" Pass {w}.T.", f" Save {w} transposed.") if is_turned else ""
        expected = "expected (..., features) and (classes, features)."
        raise ShapeError(Message(f"{x} has shape {input} and {w} {weight}; {expected}", advice))
    if b in matrices:
        check_vector(b, matrices[b].shape, weight[0], "class")
    return (*input[:-1], weight[0])


def _refuse_too_many(
    name: str, labels: np.ndarray, max_kept: int | None, positions: tuple[int, ...]
) -> None:
    if max_kept is not None and len(kept := np.flatnonzero(labels != MASKED)) > max_kept:
        first = [int(i) for i in np.unravel_index(kept[max_kept], positions)]
        raise DataError(
            f"{name}: {len(kept)} rows are kept, but max_kept is {max_kept}. The first beyond it "
            f"is at {first}. Raise max_kept, or leave it out."
        )
