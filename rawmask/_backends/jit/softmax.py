"""From a row's statistics to its loss and gradient: the part of a softmax loop that runs once."""

from typing import NamedTuple

from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import ONE, ZERO, exp_nonpositive, log, log1p
from rawmask._backends.jit.formulas import Row, times
from rawmask._backends.jit.intrinsics import advanced, pointer
from rawmask._backends.jit.kinds import Real, RealType, Traits
from rawmask._backends.jit.operands import load_real, locate, parameters_of
from rawmask._problem.record import CORRECT, INCORRECT, SAVED_FIELDS, CallRecord


class Statistics(NamedTuple):
    """What one pass over a row finds. `below_max[j]` is `maximum - x[j]`."""

    maximum: Real
    label_logit: Real
    others: Real  # the sum of exp(-below_max[j]) without the label, which would round the rest away
    label_weight: Real
    other_weight: Real
    below_max_sum: Real  # of `weighted_below_max`; for an entropy, of `others` times `below_max`


# What a row's gradient needs of the forward pass: four numbers, and no probability.
# `evaluate_row` makes them, and `row_gradient` takes them apart.
Saved = tuple[Real, Real, Real, Real]


class RowGradient(NamedTuple):
    """A row's gradient is `at_label` at the label, and elsewhere `per_term * term[j] + per_weight *
    weight[j]`, with `term[j] = exp(x[j] - maximum)`.
    """

    maximum: Real
    per_term: Real
    per_weight: Real
    at_label: Real
    per_moment: Real  # an entropy adds `per_moment * term[j] * below_max[j]`, at the label too


@inline
def weighted_below_max(weight: Real, below_max: Real, formula: Traits) -> Real:
    if formula.subtracts_entropy:
        below_max += log(weight) if weight > ZERO else ZERO
    return times(weight, below_max)


@inline
def describe_row(found: Statistics, classes: int, formula: Traits) -> tuple[Row, Real, Real, Real]:
    """With the logarithm and the reciprocal of the terms' sum, and the mean `below_max`."""
    real = type(found.maximum)
    below_max = found.maximum - found.label_logit
    own = exp_nonpositive(-below_max)
    log_sum = log1p(found.others + (own - ONE))  # exact in `others` when the label is the maximum
    reciprocal, mean_below_max = ONE / (found.others + own), real(0)
    if formula.picks_label:
        log_sum = real(0)
    if formula.has_entropy:
        mean_below_max = (found.below_max_sum + times(own, below_max)) * reciprocal
    row = Row(
        own * reciprocal,
        min(found.others * reciprocal, ONE),
        below_max + log_sum,
        found.maximum + log_sum,
        found.label_weight,
        real(classes),
        found.other_weight,
        found.below_max_sum + (found.label_weight + found.other_weight) * log_sum,
    )
    return row, log_sum, reciprocal, mean_below_max


@inline
def evaluate_row(
    call: CallRecord, formula: Traits, found: Statistics, classes: int
) -> tuple[Real, Saved]:
    """`classes` is the number that are allowed."""
    real = type(found.maximum)
    row, _, reciprocal, mean_below_max = describe_row(found, classes, formula)
    loss, a, b, at_label = formula.function(row, parameters_of(call, real))
    if formula.has_entropy:
        return loss, (found.maximum, reciprocal, mean_below_max, row.q / row.p)
    return loss, (found.maximum, a * reciprocal, real(b), at_label)


@inline
def stats_of(found: Statistics, is_first: bool, formula: Traits) -> tuple[Real, Real, Real, Real]:
    """The planes of STATS after the first. `is_first`: no earlier class ties with the label."""
    described, log_sum, _, mean_below_max = describe_row(found, 0, formula)
    is_correct = (found.label_logit == found.maximum) & is_first & (log_sum == log_sum)
    outcome = type(log_sum)(CORRECT if is_correct else INCORRECT)
    return log_sum + mean_below_max, described.log_sum_exp, found.maximum, outcome


@inline
def write_stats(
    call: CallRecord, row: int, found: Statistics, is_first: bool, formula: Traits
) -> None:
    out, plane = advanced(pointer(call.values, type(found.maximum)), row), call.positions
    out[plane], out[2 * plane], out[3 * plane], out[4 * plane] = stats_of(found, is_first, formula)


@inline
def fill_stats(call: CallRecord, row: int, value: Real) -> None:
    """For a row that is masked, with 0, or bad, with NaN."""
    out = advanced(pointer(call.values, type(value)), row)
    for plane in range(1, 5):
        out[plane * call.positions] = INCORRECT if plane == 4 and value != value else value


@inline
def nothing_saved(real: RealType) -> Saved:
    """For a row that is not kept."""
    return real(0), real(0), real(0), real(0)


@inline
def row_gradient(
    call: CallRecord, row: int, saved: Saved, factor: Real, formula: Traits
) -> RowGradient:
    """`factor` is the product of the row's weight, the call's scale and the first upstream."""
    upstream, real = call.upstream, type(factor)
    if not formula.has_entropy:
        maximum, per_term, per_weight, at_label = saved
        return RowGradient(
            maximum, per_term * factor, per_weight * factor, at_label * factor, real(0)
        )
    of_entropy = load_real(upstream, locate(upstream, row) + upstream.step, real)
    of_sum = load_real(upstream, locate(upstream, row) + 2 * upstream.step, real)
    return stats_gradient(saved, (factor, of_entropy, of_sum))


@inline
def stats_gradient(saved: Saved, upstreams: tuple[Real, Real, Real]) -> RowGradient:
    """The entropy's gradient is p[j] * (below_max[j] - its mean), and the log-sum-exp's is p[j]."""
    (maximum, reciprocal, mean_below_max, odds), (factor, of_entropy, of_sum) = saved, upstreams
    of_p = of_sum - of_entropy * mean_below_max
    at_label = factor / (ONE + ONE / odds) + of_p / (ONE + odds)
    per_term, per_moment = reciprocal * (of_p - factor), reciprocal * of_entropy
    return RowGradient(maximum, per_term, type(factor)(0), at_label, per_moment)


@inline
def target_adjustment(call: CallRecord, j: int, classes: int, real: RealType) -> tuple[Real, Real]:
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
def save_row(call: CallRecord, row: int, saved: Saved) -> None:
    out, at = pointer(call.saved_rows, type(saved[0])), row * SAVED_FIELDS
    out[at], out[at + 1], out[at + 2], out[at + 3] = saved


@inline
def saved_row(call: CallRecord, row: int, real: RealType) -> Saved:
    saved, at = pointer(call.saved_rows, real), row * SAVED_FIELDS
    return saved[at], saved[at + 1], saved[at + 2], saved[at + 3]
