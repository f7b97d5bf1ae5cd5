"""A linear form's checks, its counting pass and its result. The products are in `projection.py`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rawmask._arrays.device import Array, on_device
from rawmask._arrays.dtypes import FLOAT64
from rawmask._arrays.errors import DataError, ShapeError, integer
from rawmask._arrays.placement import beside, float_dtype, namespace
from rawmask._losses.calls import REFUSALS, gather, make_call, named, warn_of_traps
from rawmask._losses.layer import FACTORS, TEACHERS, Multiply
from rawmask._losses.masks import absent_input
from rawmask._losses.projection import Projection
from rawmask._losses.result import Loss, mean_value
from rawmask._problem.call import Call
from rawmask._problem.catalogue import Task
from rawmask._problem.options import MEANS, VALUE_OPTIONS
from rawmask._problem.record import MASKED, summary_field
from rawmask._problem.shapes import check_vector


class LinearCall:
    """Checks the arguments and counts the kept rows. `run` then multiplies."""

    def __init__(
        self,
        task: Task,
        operands: Mapping[str, Any],
        options: Mapping[str, Any],
        max_kept: int | None,
        multiply: Multiply | None = None,
    ) -> None:
        name = f"linear_{task.formula.loss}"
        try:
            if max_kept is not None and integer("max_kept", max_kept) < 0:
                raise ValueError(f"max_kept is {max_kept}; expected 0 or more.")
            arrays, self.settings, backend = gather(task, operands, options, VALUE_OPTIONS)
            matrices = {key: arrays.pop(key) for key in FACTORS + TEACHERS if key in arrays}
            input = absent_input(matrices["input"], _logits_shape(matrices, arrays))
            arrays = {"input": input, "target": input} | arrays
            self.counted = make_call(task, arrays, self.settings)
        except REFUSALS as error:
            raise named(name, error) from None

        by_sequence = self.settings.reduction == "sequence_mean"
        warn_of_traps(name, self.counted, arrays.get("sample_weight") if by_sequence else None)
        with beside(arrays["target"]):
            backend.count(self.counted, name)
            labels = arrays["labels"]
            by_class: dict[str, Array] = {
                x: arrays[x] for x in ("class_weight", "class_mask") if x in arrays
            }
            if not on_device(labels):
                _refuse_too_many(name, labels, max_kept, self.counted.positions)
            self.weights = _row_weights(self.counted)
            self.projection = Projection(
                task, backend, matrices, by_class, labels, max_kept, multiply
            )

    def run(
        self, wanted: Sequence[str], upstream: Array | None = None
    ) -> tuple[Loss, dict[str, Array]]:
        """The loss, and the `wanted` factors' gradients in at least float32."""
        with beside(self.weights), np.errstate(all="ignore"):
            gains = self.weights * summary_field(self.counted.arrays["summary"], "scale")
            if upstream is not None:
                gains = gains * upstream.reshape(
                    *upstream.shape[: self.projection.has_planes],
                    self.weights.size if self.settings.reduction == "none" else 1,
                )
            losses, invalid, gradients = self.projection.run(gains, wanted)
            return self._loss(self.weights * losses, invalid), gradients

    def _loss(self, losses: Array, invalid: Array) -> Loss:
        xp, reduction = namespace(losses), self.settings.reduction
        weight, count, divisor = (
            summary_field(self.counted.arrays["summary"], name)
            for name in ("weight", "count", "divisor")
        )
        invalid = xp.asarray(invalid)
        total = xp.where(invalid == 0, losses.sum(), math.nan)
        if reduction == "none":
            value = losses.reshape(losses.shape[:-1] + self.counted.positions)
        else:
            value = mean_value(total, divisor, self.settings.empty) if reduction in MEANS else total
        fields = {"total": total, "weight": weight, "count": count, "invalid": invalid}
        return Loss(
            value=value.astype(self.projection.real),
            _reduction=reduction,
            _divisor=divisor,
            **fields,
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
        advice = f" Pass {w}.T." if len(weight) == 2 and weight[:1] == input[-1:] else ""
        raise ShapeError(
            f"{x} has shape {input} and {w} {weight}; expected (..., features) and "
            f"(classes, features).{advice}"
        )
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


def _row_weights(call: Call) -> Array:
    """What each row's loss is multiplied by in the total; 0 where it is masked."""
    arrays, sequences = call.arrays, call.sequences
    is_kept = (arrays["labels"] != MASKED).reshape(call.positions)
    weights = is_kept.astype(FLOAT64)
    if "sample_weight" in arrays:
        weights = namespace(is_kept).where(is_kept, arrays["sample_weight"].astype(FLOAT64), 0.0)
    if sequences and weights.size:
        weights = weights.reshape(sequences, -1) * arrays["sequence_scales"][:, None]
    return weights.reshape(-1)
