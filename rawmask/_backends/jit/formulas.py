"""The losses' mathematics, for both Numba targets. `formulas.cuh` has the same in C++.

A formula is scalar code that never sees a mask, a reduction or a storage type. Its last arguments
are its parameters, as the catalogue lists them. Use the typed constants and the functions of
`elementary.py`: in Numba, a bare 0.5 makes float32 arithmetic float64.
"""

from typing import NamedTuple

from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import (
    INFINITY,
    ONE,
    TWO,
    ZERO,
    exp_nonpositive,
    log,
    log1p_of_fraction,
)
from rawmask._backends.jit.kinds import Real


@inline
def times(factor: Real, x: Real) -> Real:
    """`factor * x`, where a factor of 0 also cancels an infinite x. A NaN still shows."""
    return ZERO if (factor == ZERO) & (abs(x) == INFINITY) else factor * x


@inline
def power(base: Real, exponent: Real) -> Real:
    """For a base from 0 to 1, and an exponent of 0 or more."""
    return exp_nonpositive(times(exponent, log(base)))


# Pointwise formulas: (input, target, *parameters) -> (loss, d loss / d input). These two need the
# functions above to be fast and right at infinity. The others are in `_fusion/formulas.py`.


@inline
def logistic(x: Real, y: Real, pos_weight: Real) -> tuple[Real, Real]:
    """Binary cross-entropy on a logit."""
    positive, negative = pos_weight * y, ONE - y
    # The weights of the answer that x leans to, and of the other, which costs |x| more.
    favoured, other = (negative, positive) if x < ZERO else (positive, negative)
    odds = exp_nonpositive(-abs(x))
    loss = (positive + negative) * log1p_of_fraction(odds) + times(other, abs(x))
    outward = (other - favoured * odds) / (ONE + odds)  # d loss / d |x|
    return loss, -outward if x < ZERO else outward


@inline
def sigmoids(x: Real) -> tuple[Real, Real, Real, Real]:
    """sigmoid(x), sigmoid(-x), and minus their logarithms, all accurate when saturated."""
    odds = exp_nonpositive(-abs(x))
    likely, excess = ONE / (ONE + odds), log1p_of_fraction(odds)
    if x < ZERO:
        return odds * likely, likely, excess - x, excess
    return likely, odds * likely, excess, excess + x


@inline
def sigmoid_focal(x: Real, y: Real, alpha: Real, gamma: Real) -> tuple[Real, Real]:
    """`miss**gamma * entropy`, where `miss` is the probability of the wrong answer.

    A negative `alpha` means none.
    """
    yes, no, nll_of_yes, nll_of_no = sigmoids(x)
    entropy = times(y, nll_of_yes) + times(ONE - y, nll_of_no)
    miss = y * no + (ONE - y) * yes
    d_log_miss = ZERO if miss == ZERO else (ONE - TWO * y) * yes * no / miss
    factor = power(miss, gamma) * (ONE if alpha < ZERO else alpha * y + (ONE - alpha) * (ONE - y))
    grad = (ONE - y) * yes - y * no + times(gamma * d_log_miss, entropy)
    return factor * entropy, factor * grad


# Softmax formulas: (row, *parameters) -> (loss, a, b, label_gradient), where the gradient of every
# class j but the label is `a * p[j] + b * weight[j]`.


class Row(NamedTuple):
    """What a softmax formula knows of its row.

    `weight[j]` is the class weight, or the soft target. Soft targets have no label, so there the
    largest logit stands in: it is the one class whose p can be too near 1 to subtract from.
    """

    p: Real  # the label's probability
    q: Real  # 1 - p, summed from the other classes, so it is accurate when tiny
    nll: Real  # -log p
    log_sum_exp: Real
    label_weight: Real
    classes: Real
    # Only for formulas with `weighs_classes`:
    other_weight: Real  # the sum of weight[j] over the other classes
    weighted_nll: Real  # the sum of -weight[j] * log p[j]; for KL, less the target's entropy


SoftmaxResult = tuple[Real, Real, Real, Real]


@inline
def cross_entropy(row: Row, label_smoothing: Real, z_loss: Real) -> SoftmaxResult:
    z_term = z_loss * row.log_sum_exp  # d log_sum_exp / d x[j] is p[j]
    loss = row.label_weight * (row.nll + z_term * row.log_sum_exp)
    a = row.label_weight * (ONE + TWO * z_term)
    return loss, a, ZERO, row.label_weight * (TWO * z_term * row.p - row.q)


@inline
def soft_cross_entropy(row: Row) -> SoftmaxResult:
    label_gradient = row.other_weight * row.p - row.label_weight * row.q
    return row.weighted_nll, row.label_weight + row.other_weight, -ONE, label_gradient


@inline
def kl_divergence(row: Row) -> SoftmaxResult:
    """Unless the target adds up to less than 1, only rounding can take it below 0."""
    loss, mass, b, label_gradient = soft_cross_entropy(row)
    is_rounding = (loss < ZERO) & (mass > type(mass)(0.99999))
    return ZERO if is_rounding else loss, mass, b, label_gradient


@inline
def smoothed_cross_entropy(row: Row, label_smoothing: Real, z_loss: Real) -> SoftmaxResult:
    """A blend of the label's cross-entropy with that of a uniform target, plus the z-loss."""
    hard, soft = (ONE - label_smoothing) * row.label_weight, label_smoothing / row.classes
    soft_loss, soft_a, _, soft_label_gradient = soft_cross_entropy(row)
    z_term = row.label_weight * z_loss * row.log_sum_exp
    loss = times(hard, row.nll) + soft * soft_loss + z_term * row.log_sum_exp
    label_gradient = soft * soft_label_gradient - hard * row.q + TWO * z_term * row.p
    return loss, hard + soft * soft_a + TWO * z_term, -soft, label_gradient


@inline
def focal(row: Row, gamma: Real) -> SoftmaxResult:
    """The gradient is cross-entropy's, times `a` = d loss / d nll."""
    factor = row.label_weight * power(row.q, gamma)
    ratio = ONE if row.q == ZERO else times(row.p, row.nll) / row.q  # 1 is the limit
    a = factor * (ONE + gamma * ratio)
    return factor * row.nll, a, ZERO, -a * row.q


@inline
def likelihood(row: Row) -> SoftmaxResult:
    return row.label_weight * row.nll, ZERO, ZERO, -row.label_weight


@inline
def log_likelihood(row: Row) -> SoftmaxResult:
    return -row.nll, -ONE, ZERO, row.q
