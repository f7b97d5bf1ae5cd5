"""Dice's terms and their gradient, for both Numba targets. The C++ is in the two Dice kernels."""

from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import ONE
from rawmask._backends.jit.formulas import sigmoids, times
from rawmask._backends.jit.kinds import Real


@inline
def sigmoid_terms(x: Real, y: Real) -> tuple[Real, Real, Real, Real]:
    """TP, FP, FN and the cross-entropy of one element."""
    yes, no, nll_of_yes, nll_of_no = sigmoids(x)
    return yes * y, yes * (ONE - y), no * y, times(y, nll_of_yes) + times(ONE - y, nll_of_no)


@inline
def sigmoid_gradient(
    x: Real, y: Real, of_tp: Real, of_fp: Real, of_fn: Real, of_cost: Real
) -> Real:
    """From the gradients of the class's four sums."""
    yes, no, _, _ = sigmoids(x)
    of_yes = y * (of_tp - of_fn) + (ONE - y) * of_fp
    return yes * no * of_yes + of_cost * ((ONE - y) * yes - y * no)


@inline
def softmax_gradient(p: Real, q: Real, rest: Real, of_p: Real, of_cost: Real) -> tuple[Real, Real]:
    """Another class j has the gradient `p[j] * (of_fp[j] + offset)`. Gives that and the label's.

    `p` is the label's probability, `of_p` its gradient, and `rest` the others' `p[j] * of_fp[j]`.
    """
    return of_cost - rest - p * of_p, p * (of_p * q - rest) - of_cost * q
