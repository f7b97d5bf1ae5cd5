"""From a row's statistics to its loss and gradient: the part of a softmax loop that runs once."""

from typing import Any, NamedTuple

from rawmask._backends.jit import Real, Record, inline
from rawmask._backends.jit.elementary import ONE, ZERO, exp, log, log1p
from rawmask._backends.jit.formulas import Row, times
from rawmask._backends.jit.intrinsics import advanced, pointer
from rawmask._backends.jit.operands import load_real, locate, parameters_of
from rawmask._problem.record import CORRECT, INCORRECT, SLOPE_FIELDS


class Statistics(NamedTuple):
    """What one pass over a row finds. `gap[j]` is `maximum - x[j]`."""

    maximum: Real
    label_logit: Real
    others: Real  # the sum of exp(-gap[j]) without the label, which would round the rest away
    label_weight: Real
    other_weight: Real
    weighted_gaps: Real  # the sum of `weighted_gap`; for an entropy, of `others` terms times gaps


class Slope(NamedTuple):
    """A row's gradient: `label` at the label, else `a * exp(x[j] - maximum) + b * weight[j]`.

    With an entropy, every class gets `b * exp(-gap[j]) * gap[j]`, the label too.
    """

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
def describe_row(found: Statistics, classes: int, formula: Any) -> tuple[Row, Real, Real]:
    """With the logarithm and the reciprocal of the exponentials' sum."""
    real = type(found.maximum)
    gap = found.maximum - found.label_logit
    own = exp(-gap)
    log_sum = log1p(found.others + (own - ONE))  # exact in `others` when the label is the maximum
    reciprocal, mean_gap = ONE / (found.others + own), real(0)
    if formula.picks_label:
        log_sum = real(0)
    if formula.has_entropy:
        mean_gap = (found.weighted_gaps + times(own, gap)) * reciprocal
    row = Row(
        own * reciprocal,
        min(found.others * reciprocal, ONE),
        gap + log_sum,
        found.maximum + log_sum,
        found.label_weight,
        real(classes),
        found.other_weight,
        found.weighted_gaps + (found.label_weight + found.other_weight) * log_sum,
        mean_gap,
    )
    return row, log_sum, reciprocal


@inline
def evaluate_row(call: Record, formula: Any, found: Statistics, classes: int) -> tuple[Real, Slope]:
    """`classes` is the number that are allowed."""
    real = type(found.maximum)
    row, _, reciprocal = describe_row(found, classes, formula)
    loss, a, b, label = formula.function(row, parameters_of(call, real))
    return loss, Slope(found.maximum, a * reciprocal, real(b), label)


@inline
def write_stats(call: Record, row: int, found: Statistics, is_first: bool, formula: Any) -> None:
    """The planes of STATS after the first. `is_first`: no earlier class ties with the label."""
    described, log_sum, _ = describe_row(found, 0, formula)
    out, plane = advanced(pointer(call.values, type(log_sum)), row), call.positions
    out[plane], out[2 * plane] = log_sum + described.mean_gap, described.log_sum_exp
    is_correct = found.label_logit == found.maximum and is_first and log_sum == log_sum
    out[3 * plane], out[4 * plane] = found.maximum, CORRECT if is_correct else INCORRECT


@inline
def fill_stats(call: Record, row: int, value: Real) -> None:
    """For a row that is masked, with 0, or bad, with NaN."""
    out = advanced(pointer(call.values, type(value)), row)
    for plane in range(1, 5):
        out[plane * call.positions] = INCORRECT if plane == 4 and value != value else value


@inline
def no_slope(real: Any) -> Slope:
    """What is saved for a row that is not kept."""
    return Slope(real(0), real(0), real(0), real(0))


@inline
def with_gain(call: Record, row: int, slope: Slope, gain: Real, formula: Any) -> Slope:
    """`gain` is the product of the row's weight, the call's scale and the first upstream."""
    maximum, a, b, label = slope
    if not formula.has_entropy:
        return Slope(maximum, a * gain, b * gain, label * gain)
    # Here `a` is 1 / sum, `b` the mean gap, and `label` the odds against the label. The entropy's
    # gradient is p[j] * (gap[j] - mean gap), and that of the log-sum-exp is p[j].
    upstream, real = call.upstream, type(gain)
    of_entropy = load_real(upstream, locate(upstream, row) + upstream.step, real)
    of_p = load_real(upstream, locate(upstream, row) + 2 * upstream.step, real) - of_entropy * b
    at_label = gain / (ONE + ONE / label) + of_p / (ONE + label)
    return Slope(maximum, a * (of_p - gain), a * of_entropy, at_label)


@inline
def target_adjustment(call: Record, j: int, classes: int, real: Any) -> tuple[Real, Real]:
    """PyTorch's class weight and label smoothing make a soft target `factor * target + offset`."""
    weights, smoothing = call.weight, parameters_of(call, real)[0]
    weight = (
        load_real(weights, weights.address + j * weights.step, real) if weights.address else real(1)
    )
    return weight * (ONE - smoothing), weight * smoothing / real(classes)


@inline
def adjusted_target(target: Real, factor: Real, offset: Real) -> Real:
    """A negative one stays so, for it is bad data."""
    return target if target < ZERO else factor * target + offset


@inline
def save_slope(call: Record, row: int, slope: Slope) -> None:
    saved, at = pointer(call.slopes, type(slope.a)), row * SLOPE_FIELDS
    saved[at], saved[at + 1], saved[at + 2], saved[at + 3] = slope


@inline
def saved_slope(call: Record, row: int, real: Any) -> Slope:
    saved, at = pointer(call.slopes, real), row * SLOPE_FIELDS
    return Slope(saved[at], saved[at + 1], saved[at + 2], saved[at + 3])
