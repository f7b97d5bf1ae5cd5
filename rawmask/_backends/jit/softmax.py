"""From a row's statistics to its loss and gradient: the part of a softmax loop that runs once."""

from typing import Any, NamedTuple

from rawmask._backends.jit import Real, Record, inline
from rawmask._backends.jit.elementary import ONE, ZERO, exp, log, log1p
from rawmask._backends.jit.formulas import Row, times
from rawmask._backends.jit.intrinsics import pointer
from rawmask._backends.jit.operands import parameters_of
from rawmask._problem.record import SLOPE_FIELDS


class Statistics(NamedTuple):
    """What one pass over a row finds. `gap[j]` is `maximum - x[j]`."""

    maximum: Real
    label_logit: Real
    others: Real  # the sum of exp(-gap[j]) without the label, which would round the rest away
    label_weight: Real
    other_weight: Real
    weighted_gaps: Real  # the sum of `weighted_gap` over all classes


class Slope(NamedTuple):
    """A row's gradient: `label` at the label, else `a * exp(x[j] - maximum) + b * weight[j]`."""

    maximum: Real
    a: Real
    b: Real
    label: Real


@inline
def weighted_gap(weight: Real, gap: Real, formula: Any) -> Real:
    if formula.subtracts_entropy:
        gap += log(weight) if weight > ZERO else ZERO
    return times(weight, gap)


@inline
def evaluate_row(call: Record, formula: Any, found: Statistics) -> tuple[Real, Slope]:
    real = type(found.maximum)
    gap = found.maximum - found.label_logit
    own = exp(-gap)
    log_sum = log1p(found.others + (own - ONE))  # exact in `others` when the label is the maximum
    reciprocal = ONE / (found.others + own)
    row = Row(
        own * reciprocal,
        min(found.others * reciprocal, ONE),
        gap + log_sum,
        found.maximum + log_sum,
        found.label_weight,
        real(call.classes),
        found.other_weight,
        found.weighted_gaps + (found.label_weight + found.other_weight) * log_sum,
    )
    loss, a, b, label = formula.function(row, parameters_of(call, real))
    return loss, Slope(found.maximum, a * reciprocal, real(b), label)


@inline
def no_slope(real: Any) -> Slope:
    """What is saved for a row that is not kept."""
    return Slope(real(0), real(0), real(0), real(0))


@inline
def scaled(slope: Slope, gain: Real) -> Slope:
    return Slope(slope.maximum, slope.a * gain, slope.b * gain, slope.label * gain)


@inline
def save_slope(call: Record, row: int, slope: Slope) -> None:
    saved, at = pointer(call.slopes, type(slope.a)), row * SLOPE_FIELDS
    saved[at], saved[at + 1], saved[at + 2], saved[at + 3] = slope


@inline
def saved_slope(call: Record, row: int, real: Any) -> Slope:
    saved, at = pointer(call.slopes, real), row * SLOPE_FIELDS
    return Slope(saved[at], saved[at + 1], saved[at + 2], saved[at + 3])
