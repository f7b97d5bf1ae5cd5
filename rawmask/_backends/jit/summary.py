"""Writing the SUMMARY: the divisor, the value, and what they mean for the gradient."""

import math

from numba import float32, float64

from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import PARTIAL, SUMMARY, pointer, record_at
from rawmask._backends.jit.operands import real_or
from rawmask._problem.record import FLOAT64, PARTIAL_WORDS, CallRecord, Partial


@inline
def partial_at(call: CallRecord, index: int) -> Partial:
    return record_at(call.partials + index * PARTIAL_WORDS * 8, PARTIAL)


@inline
def reciprocal_or_zero(x: float) -> float:
    return 1.0 / x if x != 0 else 0.0


@inline
def close_sequence(call: CallRecord, sequence: int, weight: float) -> float:
    """Store what turns a sequence's sum into its mean. Returns its share of the divisor."""
    pointer(call.sequence_scales, float64)[sequence] = reciprocal_or_zero(weight)
    return 1.0 if weight != 0 else 0.0


@inline
def has_denominator(call: CallRecord) -> bool:
    return call.fixed_denominator >= 0 or call.denominator.address != 0


@inline
def denominator_of(call: CallRecord) -> float:
    """NaN for one that is bad data."""
    given = real_or(call.denominator, 0, call.fixed_denominator)
    return given if 0 <= given < math.inf else math.nan


@inline
def mean_of(
    call: CallRecord, total: float, weight: float, averages: int
) -> tuple[float, float, float]:
    """The value, its divisor, and d value / d total."""
    divisor = denominator_of(call) if has_denominator(call) else weight
    if not averages:
        return total, divisor, 1.0
    value = total / divisor if divisor != 0 else call.empty if abs(total) < math.inf else total
    return value, divisor, reciprocal_or_zero(divisor)


@inline
def write_summary(call: CallRecord, total: float, weight: float, count: int, invalid: int) -> None:
    total = math.nan if invalid else total
    value, divisor, scale = mean_of(call, total, weight, call.averages)
    summary = record_at(call.summary, SUMMARY)
    summary.value, summary.total, summary.weight, summary.divisor = value, total, weight, divisor
    summary.scale, summary.count, summary.invalid = scale, count, invalid
    if call.value and call.input.kind == FLOAT64:
        pointer(call.value, float64)[0] = value
    elif call.value:
        pointer(call.value, float32)[0] = value


@inline
def gradient_scale(call: CallRecord) -> float:
    """What every position's gradient is multiplied by, besides its weight and its upstream.

    A mean's divisor is given, or is the number of positions, or was counted by an earlier pass.
    """
    if not call.averages:
        return call.grad_scale
    if has_denominator(call):
        return call.grad_scale * reciprocal_or_zero(denominator_of(call))
    if call.keeps_all:
        return call.grad_scale * reciprocal_or_zero(float64(call.positions))
    return call.grad_scale * record_at(call.summary, SUMMARY).scale
