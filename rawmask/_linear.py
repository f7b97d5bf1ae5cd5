"""`linear_cross_entropy`: the arguments, the counting pass and the tape node.

The products themselves are in `_projection`.
"""

import math
from typing import Any, Unpack

import numpy as np

from rawmask._arrays import beside, float_dtype, namespace
from rawmask._backends import Outcome
from rawmask._device import Array, on_device
from rawmask._dtypes import FLOAT64
from rawmask._errors import DataError, ShapeError
from rawmask._evaluate import REFUSALS, gather, make_call, named
from rawmask._losses import cross_entropy_task, labelled_operands
from rawmask._masks import absent_input
from rawmask._options import MEANS, VALUE_OPTIONS, IgnoreIndex, ValueOptions, integer
from rawmask._problem import Call
from rawmask._projection import Projection
from rawmask._record import MASKED, summary_field
from rawmask._result import Loss, mean_value
from rawmask._shapes import check_vector
from rawmask._tape import record
from rawmask._variable import is_watched, value_of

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
    given `max_kept`, an upper bound on their number. Gradients come through the tape.

    >>> loss = linear_cross_entropy([[1.0], [float("nan")]], [[2.0], [2.0]], [0, -100])
    >>> round(float(loss), 4)
    0.6931
    """
    task = cross_entropy_task(-1, ignore_index, label_smoothing, z_loss)
    factors = {"input": input, "linear_weight": linear_weight}
    if linear_bias is not None:
        factors["linear_bias"] = linear_bias
    operands = labelled_operands(input, target, class_weight) | {
        name: value_of(x) for name, x in factors.items()
    }
    try:
        if max_kept is not None and integer("max_kept", max_kept) < 0:
            raise ValueError(f"max_kept is {max_kept}; expected 0 or more.")
        arrays, settings, backend = gather(task, operands, options, VALUE_OPTIONS)
        matrices = {name: arrays.pop(name) for name in factors}
        logits_shape = _logits_shape(matrices, arrays["target"].shape)
        arrays["input"] = absent_input(arrays["target"], logits_shape)
        call = make_call(task, arrays, settings)
    except REFUSALS as error:
        raise named(_NAME, error) from None

    counted = backend.count(call, _NAME)
    labels, summary = counted.saved["labels"], counted.summary
    if not on_device(labels):
        _refuse_too_many(labels, max_kept, call.problem.positions)
    wanted = [name for name, x in factors.items() if is_watched(x)]
    with beside(labels), np.errstate(all="ignore"):
        projection = Projection(
            task, backend.name, matrices, call.arrays.get("class_weight"), labels, max_kept
        )
        weights = _row_weights(call, counted)
        gains = weights * summary_field(summary, "scale")
        # A reduced loss has one number upstream, so its gradients can be computed now, while each
        # chunk's logits exist, and be scaled later. That saves a product.
        is_reduced = settings.reduction != "none"
        losses, gradients = projection.run(gains, wanted if is_reduced else [])
        loss = _make_loss(call, summary, projection, weights * losses)
    unclaimed = [gradients]

    def backward(upstream: Array) -> list[Array | None]:
        with np.errstate(all="ignore"):
            if is_reduced:  # the first call takes the stored gradients; a later one recomputes
                found = unclaimed.pop() if unclaimed else projection.run(gains, wanted)[1]
            else:
                found = projection.run(gains * upstream.reshape(-1), wanted)[1]
            projection.scale(found, upstream if is_reduced else 1.0)
        return [found.get(name) for name in factors]

    loss._node = record(list(factors.values()), loss.dtype, backward)
    return loss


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


def _row_weights(call: Call, counted: Outcome) -> Array:
    """What each row's loss is multiplied by in the total; 0 where it is masked."""
    saved, sequences = counted.saved, call.problem.sequences
    weights = (saved["labels"] != MASKED).astype(FLOAT64)
    if "weights" in saved:
        weights = namespace(weights).where(weights != 0, saved["weights"], 0.0)
    if sequences and weights.size:
        weights = (weights.reshape(sequences, -1) * saved["sequence_scales"][:, None]).reshape(-1)
    return weights


def _make_loss(call: Call, summary: Array, projection: Projection, losses: Array) -> Loss:
    xp, settings = namespace(summary), call.settings
    weight, count, invalid, divisor = (
        summary_field(summary, name) for name in ("weight", "count", "invalid", "divisor")
    )
    invalid = xp.asarray(invalid + projection.left_out.sum())
    total = xp.where(invalid == 0, losses.sum(), math.nan)
    if settings.reduction == "none":
        value = losses.reshape(call.problem.positions)
    else:
        value = mean_value(total, divisor, settings.empty) if settings.reduction in MEANS else total
    fields = {"total": total, "weight": weight, "count": count, "invalid": invalid}
    return Loss(value=value.astype(projection.real), _reduction=settings.reduction, **fields)
