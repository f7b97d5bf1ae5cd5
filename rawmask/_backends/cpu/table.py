"""From a table of sums to a loss's `results`: the means of `by_axis`, or Dice and its grads."""

from numba import float64, int64, uint64

from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import advanced, pointer
from rawmask._backends.jit.kinds import Pointer, Storage, Traits
from rawmask._backends.jit.operands import class_weight_of
from rawmask._backends.jit.summary import mean_of, reciprocal_or_zero
from rawmask._problem.record import (
    COUNT,
    CROSS_ENTROPY,
    DICE_FIELDS,
    FN,
    FP,
    KEPT_WEIGHT,
    MAX_LEFT_OUT,
    TOTAL,
    TP,
    WEIGHT,
    CallRecord,
)


@inline
def _write_result(
    call: CallRecord, entry: int, length: int, fields: tuple[float, ...], storage: Storage
) -> None:
    """`fields` are the first five of a SUMMARY."""
    pointer(call.results, storage.real)[entry] = fields[0]
    for i in range(1, 5):
        pointer(call.results, float64)[i * length + entry] = fields[i]


@inline
def conclude_indices(
    call: CallRecord, first: int, last: int, formula: Traits, storage: Storage
) -> None:
    sums, n = pointer(call.table, float64), call.indices
    for i in range(n):
        total, weight = sums[TOTAL * n + i], sums[WEIGHT * n + i]
        value, divisor, scale = mean_of(call, total, weight, call.table_mean)
        _write_result(call, i, n, (value, total, weight, divisor, scale), storage)
        pointer(call.results, int64)[5 * n + i] = sums[COUNT * n + i]


@inline
def _missed_and_found(call: CallRecord, sums: Pointer, j: int) -> tuple[float, float]:
    """A class's loss is `missed / (found + missed)`."""
    n, options = call.indices, call.parameters
    smooth, alpha, beta = options[1], options[2], options[3]
    return 2 * (alpha * sums[FP * n + j] + beta * sums[FN * n + j]), 2 * sums[TP * n + j] + smooth


@inline
def _weight_in_mean(call: CallRecord, sums: Pointer, j: int) -> float:
    """It is a factor even where it is 0, so that a NaN still shows."""
    n, include_absent = call.indices, call.parameters[5] != 0
    # With a softmax, a class that is nobody's label still has false positives.
    is_scored = call.has_labels != 0 or sums[KEPT_WEIGHT * n + j] != 0
    for i in range(MAX_LEFT_OUT):
        is_scored &= call.left_out[uint64(i)] != j
    is_scored &= include_absent or sums[TP * n + j] + sums[FN * n + j] != 0
    return class_weight_of(call, j, float64) if is_scored else 0.0


@inline
def _dice_of(call: CallRecord, sums: Pointer) -> tuple[float, float, float, float]:
    """One sample's loss and kept weight; and the loss's grads by a class's ratio and cost."""
    n, cost_weight = call.indices, call.parameters[4]
    kept = cost = cost_divisor = ratios = scored = 0.0
    for j in range(n):
        kept += sums[KEPT_WEIGHT * n + j]
        cost += class_weight_of(call, j, float64) * sums[CROSS_ENTROPY * n + j]
        cost_divisor += class_weight_of(call, j, float64) * sums[KEPT_WEIGHT * n + j]
        (missed, found), counts = _missed_and_found(call, sums, j), _weight_in_mean(call, sums, j)
        ratios += counts * missed * reciprocal_or_zero(found + missed)
        scored += counts
    each = reciprocal_or_zero(scored)
    of_cost = cost_weight * reciprocal_or_zero(cost_divisor) if cost_weight else 0.0
    loss = ratios * each + (of_cost * cost if of_cost else 0.0) + 0 * kept  # NaN for bad data
    return loss, kept if each or cost_weight else 0 * kept, each, of_cost


@inline
def conclude_dice(
    call: CallRecord, first: int, last: int, formula: Traits, storage: Storage
) -> None:
    n, table, total, weight, samples = call.indices, pointer(call.table, float64), 0.0, 0.0, 0.0
    for sample in range(call.samples):
        loss, kept, _, _ = _dice_of(call, advanced(table, sample * DICE_FIELDS * n))
        total, weight, samples = total + loss, weight + kept, samples + (kept != 0)
    value, divisor, scale = mean_of(call, total, samples, True)
    # Pooled, the total is the value times the kept weight, so that their ratio is the value.
    total, weight = (total * weight, weight) if call.table_mean else (total, samples)
    _write_result(call, 0, 1, (value, total, weight, divisor, scale), storage)

    scale *= call.grad_scale
    for sample in range(call.samples if call.table_gradient else 0):
        sums = advanced(table, sample * DICE_FIELDS * n)
        grads = advanced(pointer(call.table_gradient, storage.real), sample * DICE_FIELDS * n)
        _, _, each, of_cost = _dice_of(call, sums)
        for j in range(n):
            missed, found = _missed_and_found(call, sums, j)
            share = reciprocal_or_zero(found + missed)
            factor = 2 * scale * each * _weight_in_mean(call, sums, j) * share
            grads[TP * n + j], grads[KEPT_WEIGHT * n + j] = -factor * (missed * share), 0
            grads[FP * n + j] = call.parameters[2] * factor * (found * share)
            grads[FN * n + j] = call.parameters[3] * factor * (found * share)
            grads[CROSS_ENTROPY * n + j] = scale * of_cost * class_weight_of(call, j, float64)
