"""`linear_cross_entropy`: the arguments, the counting pass and the tape node.

The products themselves are in `_projection`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from rawmask._arrays.device import Array, on_device
from rawmask._arrays.dtypes import FLOAT64
from rawmask._arrays.errors import DataError, ShapeError
from rawmask._arrays.placement import beside, float_dtype, namespace
from rawmask._autodiff.tape import new_node
from rawmask._autodiff.variable import is_watched, value_of
from rawmask._losses.evaluate import REFUSALS, gather, make_call, named
from rawmask._losses.functions import labelled_operands
from rawmask._losses.masks import absent_input
from rawmask._losses.projection import Multiply, Projection
from rawmask._losses.result import Loss, mean_value
from rawmask._problem.call import Call
from rawmask._problem.catalogue import CATALOGUE, Task, task_for
from rawmask._problem.options import MEANS, VALUE_OPTIONS, IgnoreIndex, ValueOptions, integer
from rawmask._problem.record import MASKED, summary_field
from rawmask._problem.shapes import check_vector

FACTORS = ("input", "linear_weight", "linear_bias")
_NAME = "linear_cross_entropy"


def linear_cross_entropy(
    input: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    max_kept: int | None = None,
    ignore_index: IgnoreIndex = -100,
    class_weight: Any = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    **options: Unpack[ValueOptions],
) -> Loss:
    """`cross_entropy(input @ linear_weight.T + linear_bias, target)`, without the logits.

    Only kept rows are multiplied, a chunk at a time. A GPU can skip the others only if it is
    given `max_kept`, an upper bound on their number. Gradients come through the tape, not
    from `grad`. It takes `mask`, `sample_weight`, `reduction`, `denominator`, `empty`, `backend`.

    >>> loss = linear_cross_entropy([[1.0], [float("nan")]], [[2.0], [2.0]], [0, -100])
    >>> round(float(loss), 4)
    0.6931
    """
    task = task_for(
        CATALOGUE["cross_entropy"],
        {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "z_loss": z_loss},
    )
    factors = {"input": input, "linear_weight": linear_weight}
    if linear_bias is not None:
        factors["linear_bias"] = linear_bias
    operands = labelled_operands(input, target, class_weight) | {
        name: value_of(x) for name, x in factors.items()
    }
    call = LinearCall(task, operands, options, max_kept)
    wanted = [name for name, x in factors.items() if is_watched(x)]
    # A reduced loss has one number upstream, so its gradients can be computed now, while each
    # chunk's logits exist, and be scaled later. That saves a product.
    is_reduced = call.settings.reduction != "none"
    loss, gradients = call.run(wanted if is_reduced else [])
    unclaimed, names = [gradients], list(factors)

    def backward(upstream: Array) -> list[Array | None]:
        if is_reduced:  # the first call takes the stored gradients; a later one recomputes
            found = unclaimed.pop() if unclaimed else call.run(wanted)[1]
            call.projection.scale(found, upstream)
        else:
            found = call.run(wanted, upstream)[1]
        return [found.get(name) for name in names]

    loss._node = new_node(list(factors.values()), loss.dtype, backward)
    return loss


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
        try:
            if max_kept is not None and integer("max_kept", max_kept) < 0:
                raise ValueError(f"max_kept is {max_kept}; expected 0 or more.")
            arrays, self.settings, backend = gather(task, operands, options, VALUE_OPTIONS)
            matrices = {name: arrays.pop(name) for name in FACTORS if name in arrays}
            logits_shape = _logits_shape(matrices, arrays["target"].shape)
            arrays = {"input": absent_input(arrays["target"], logits_shape), **arrays}
            self.counted = make_call(task, arrays, self.settings)
        except REFUSALS as error:
            raise named(_NAME, error) from None

        with beside(arrays["target"]):
            backend.count(self.counted, _NAME)
            labels, class_weight = arrays["labels"], arrays.get("class_weight")
            if not on_device(labels):
                _refuse_too_many(labels, max_kept, self.counted.positions)
            self.weights = _row_weights(self.counted)
            self.projection = Projection(
                task, backend, matrices, class_weight, labels, max_kept, multiply
            )

    def run(
        self, wanted: Sequence[str], upstream: Array | None = None
    ) -> tuple[Loss, dict[str, Array]]:
        """The loss, and the `wanted` factors' gradients in at least float32."""
        with beside(self.weights), np.errstate(all="ignore"):
            gains = self.weights * summary_field(self.counted.arrays["summary"], "scale")
            if upstream is not None:
                gains = gains * upstream.reshape(-1)
            losses, gradients = self.projection.run(gains, wanted)
            return self._loss(self.weights * losses), gradients

    def _loss(self, losses: Array) -> Loss:
        xp, reduction = namespace(losses), self.settings.reduction
        weight, count, invalid, divisor = (
            summary_field(self.counted.arrays["summary"], name)
            for name in ("weight", "count", "invalid", "divisor")
        )
        invalid = xp.asarray(invalid + self.projection.left_out.sum())
        total = xp.where(invalid == 0, losses.sum(), math.nan)
        if reduction == "none":
            value = losses.reshape(self.counted.positions)
        else:
            value = mean_value(total, divisor, self.settings.empty) if reduction in MEANS else total
        fields = {"total": total, "weight": weight, "count": count, "invalid": invalid}
        return Loss(value=value.astype(self.projection.real), _reduction=reduction, **fields)


def _logits_shape(matrices: dict[str, Array], labels: tuple[int, ...]) -> tuple[int, ...]:
    for name, matrix in matrices.items():
        float_dtype(matrix, name)
    input, weight = matrices["input"].shape, matrices["linear_weight"].shape
    if not input or len(weight) != 2 or weight[1] != input[-1]:
        advice = " Pass linear_weight.T." if len(weight) == 2 and weight[:1] == input[-1:] else ""
        raise ShapeError(
            f"input has shape {input} and linear_weight {weight}; expected (..., features) and "
            f"(classes, features).{advice}"
        )
    if labels != input[:-1]:
        raise ShapeError(
            f"input has shape {input}, so target should have shape {input[:-1]}, not {labels}."
        )
    if "linear_bias" in matrices:
        check_vector("linear_bias", matrices["linear_bias"].shape, weight[0], "class")
    return (*labels, weight[0])


def _refuse_too_many(labels: np.ndarray, max_kept: int | None, positions: tuple[int, ...]) -> None:
    if max_kept is not None and len(kept := np.flatnonzero(labels != MASKED)) > max_kept:
        first = [int(i) for i in np.unravel_index(kept[max_kept], positions)]
        raise DataError(
            f"{_NAME}: {len(kept)} rows are kept, but max_kept is {max_kept}. The first beyond it "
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
