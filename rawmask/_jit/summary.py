"""Writing the SUMMARY: the divisor once the positions are counted, the value once summed."""

import math

from numba import float32, float64

from rawmask._jit import Record, inline
from rawmask._jit.intrinsics import PARTIAL, SUMMARY, pointer, record_at
from rawmask._jit.operands import real_or
from rawmask._record import PARTIAL_WORDS


@inline
def partial_at(call: Record, index: int) -> Record:
    return record_at(call.partials + index * PARTIAL_WORDS * 8, PARTIAL)


@inline
def close_sequence(call: Record, sequence: int, weight: float) -> float:
    """Store what turns a sequence's sum into its mean. Returns its share of the divisor."""
    pointer(call.sequence_scales, float64)[sequence] = 1.0 / weight if weight != 0 else 0.0
    return 1.0 if weight != 0 else 0.0


@inline
def open_summary(call: Record, weight: float, count: int, invalid: int) -> None:
    summary = record_at(call.summary, SUMMARY)
    divisor = real_or(call.denominator, 0, weight)
    if call.fixed_denominator >= 0:
        divisor = call.fixed_denominator
    summary.weight, summary.count, summary.invalid = weight, count, invalid
    summary.divisor = divisor
    summary.scale = 1.0 if not call.averages else 1.0 / divisor if divisor != 0 else 0.0
    summary.value, summary.value32, summary.total, summary.ticket = 0.0, 0.0, 0.0, 0


@inline
def close_summary(call: Record, total: float) -> None:
    summary = record_at(call.summary, SUMMARY)
    value = total = math.nan if summary.invalid else total
    if call.averages:
        if summary.divisor != 0:
            value = total / summary.divisor
        elif abs(total) < math.inf:
            value = call.empty
    summary.total, summary.value, summary.value32 = total, value, float32(value)


@inline
def gradient_scale(call: Record) -> float:
    """What every position's gradient is multiplied by, besides its weight and its upstream."""
    return record_at(call.summary, SUMMARY).scale * call.grad_scale
