"""The formulas on a pair of rows, for both Numba targets. `pairs.cuh` has the same in C++.

In distillation x holds the student's logits and y the teacher's, and s and t are their softmaxes.
With `below = maximum - logit`, `log(t[j] / s[j]) = below_x[j] - below_y[j] + log(sum_x / sum_y)`.
So one pass finds either KL divergence. Their mixture needs both sums first, and takes a second.
"""

import math
from typing import NamedTuple

from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import ONE, ZERO, exp_nonpositive, log
from rawmask._backends.jit.intrinsics import pointer
from rawmask._backends.jit.kinds import Real, RealType, Traits
from rawmask._problem.catalogue import FORWARD_KL, REVERSE_KL
from rawmask._problem.record import CallRecord


class Moments(NamedTuple):
    """Both rows' maxima, and the sums of `terms`."""

    top_x: Real
    top_y: Real
    sum_x: Real
    sum_y: Real
    cross: Real


class PairGradient(NamedTuple):
    """All that the gradient needs of a pair of rows."""

    top_x: Real
    top_y: Real
    a: Real  # 1 / sum_x; the cosine's gradient is a * x + b * y
    b: Real  # 1 / sum_y
    centre: Real  # the mean under s of what s multiplies in the gradient
    log_ratio: Real  # log(sum_x / sum_y)


@inline
def weighted(weight: Real, x: Real) -> Real:
    """`weight * x`, where a weight of 0 cancels any x."""
    return weight if weight == ZERO else weight * x


@inline
def _not_negative(loss: Real) -> Real:
    """Only rounding can take these losses below 0. A NaN stays."""
    return type(loss)(0) if loss < ZERO else loss


@inline
def terms(x: Real, y: Real, top_x: Real, top_y: Real, formula: Traits) -> tuple[Real, Real, Real]:
    if formula.is_cosine:
        return x * x, y * y, x * y
    below_x, below_y = top_x - x, top_y - y
    term_x, term_y = exp_nonpositive(-below_x), exp_nonpositive(-below_y)
    if formula.pairing == FORWARD_KL:
        return term_x, term_y, weighted(term_y, below_x - below_y)
    return term_x, term_y, weighted(term_x, below_y - below_x)


@inline
def conclude(found: Moments, eps: Real, formula: Traits) -> tuple[Real, PairGradient]:
    """For the mixture, the loss and the centre are still to be replaced."""
    top_x, top_y, sum_x, sum_y, cross = found
    if formula.is_cosine:  # as in PyTorch, the gradient passes through a length's lower bound
        length = math.sqrt(sum_x)
        scale = ONE / max(length, eps)
        both = scale / max(math.sqrt(sum_y), eps)
        a = length if length == ZERO else cross * both * scale / length
        both += ZERO * (sum_x + sum_y)  # squares that overflow give NaN, not a cosine of 0
        return _not_negative(ONE - cross * both), PairGradient(top_x, top_y, a, -both, top_x, top_x)
    log_ratio, centre = log(sum_x / sum_y), cross / sum_x
    loss = cross / sum_y + log_ratio if formula.pairing == FORWARD_KL else centre - log_ratio
    pair = PairGradient(top_x, top_y, ONE / sum_x, ONE / sum_y, centre, log_ratio)
    return _not_negative(loss), pair


@inline
def from_mixture(x: Real, y: Real, pair: PairGradient, beta: Real) -> tuple[Real, Real, Real]:
    """`s log(s / m)`, `t log(t / m)` and s. The logarithm of the larger over m serves both."""
    below_x, below_y = pair.top_x - x, pair.top_y - y
    s = pair.a * exp_nonpositive(-below_x)
    t = pair.b * exp_nonpositive(-below_y)
    log_odds = below_x - below_y + pair.log_ratio
    smaller, s_is_larger = exp_nonpositive(-abs(log_odds)), log_odds < ZERO
    excess = -log(ONE - beta + beta * smaller if s_is_larger else beta + (ONE - beta) * smaller)
    student = weighted(s, excess if s_is_larger else excess - log_odds)
    return student, weighted(t, excess + log_odds if s_is_larger else excess), s


@inline
def with_mixture(
    pair: PairGradient, student: Real, teacher: Real, beta: Real
) -> tuple[Real, PairGradient]:
    """From the two divergences from the mixture."""
    top_x, top_y, a, b, _, log_ratio = pair
    loss = _not_negative(beta * teacher + (ONE - beta) * student)
    return loss, PairGradient(top_x, top_y, a, b, student, log_ratio)


@inline
def gradient_at(x: Real, y: Real, pair: PairGradient, beta: Real, formula: Traits) -> Real:
    if formula.is_cosine:
        return pair.a * x + pair.b * y
    if formula.is_mixture:
        student, _, s = from_mixture(x, y, pair, beta)
        return (ONE - beta) * (student - s * pair.centre)
    below_x, below_y = pair.top_x - x, pair.top_y - y
    s = pair.a * exp_nonpositive(-below_x)
    if formula.pairing == REVERSE_KL:
        return weighted(s, below_y - below_x - pair.centre)
    return s - pair.b * exp_nonpositive(-below_y)


@inline
def save_row(call: CallRecord, row: int, pair: PairGradient) -> None:
    out, at = pointer(call.saved_rows, type(pair.a)), 6 * row
    out[at], out[at + 1], out[at + 2], out[at + 3], out[at + 4], out[at + 5] = pair


@inline
def saved_row(call: CallRecord, row: int, real: RealType) -> PairGradient:
    x, at = pointer(call.saved_rows, real), 6 * row
    return PairGradient(x[at], x[at + 1], x[at + 2], x[at + 3], x[at + 4], x[at + 5])


@inline
def nothing_saved(real: RealType) -> PairGradient:
    return PairGradient(real(0), real(0), real(0), real(0), real(0), real(0))
