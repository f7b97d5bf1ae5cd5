"""What the softmax loops share: a row's running statistics, and the step from those to its loss."""

from typing import NamedTuple

from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import INFINITY, NAN, ONE, ZERO, exp_nonpositive
from rawmask._backends.jit.formulas import times
from rawmask._backends.jit.intrinsics import pointer
from rawmask._backends.jit.kinds import Pointer, Real, RealType, Storage, Traits
from rawmask._backends.jit.logits import logit_of, transform_of
from rawmask._backends.jit.operands import class_weight_of, real_or, row_weight
from rawmask._backends.jit.softmax import (
    RowGradient,
    Saved,
    Statistics,
    evaluate_row,
    fill_stats,
    nothing_saved,
    save_row,
    saved_row,
    weighted_below_max,
    write_stats,
)
from rawmask._backends.jit.summary import gradient_scale
from rawmask._backends.numba_cuda.reduce import add, group_reduce, maximum
from rawmask._problem.record import MASKED, CallRecord


class Running(NamedTuple):
    """`Statistics` of the classes seen so far.

    Soft targets have no label. There, all classes at the maximum are kept apart in its place.
    """

    maximum: Real
    label_logit: Real
    others: Real
    label_weight: Real
    other_weight: Real
    below_max_sum: Real
    ties: Real  # classes at the maximum: of soft targets, or for an entropy before the label
    negatives: Real  # soft targets: the bad ones


@inline
def nothing_seen(storage: Storage) -> Running:
    zero = storage.real(0)
    # The maximum is finite, so that a run of -inf logits gives exp(-inf), not exp(-inf + inf).
    return Running(storage.lowest, zero, zero, zero, zero, zero, zero, zero)


@inline
def _raise_maximum(seen: Running, x: Real, formula: Traits) -> Running:
    old, label_logit, others, label_weight, other_weight, below_max_sum, ties, negatives = seen
    new = max(old, x)
    if formula.weighs_classes:
        below_max_sum += times(label_weight + other_weight, new - old)
    if formula.is_soft and new > old:
        others, other_weight = others + ties, other_weight + label_weight
        ties = label_weight = ZERO
    shrink = exp_nonpositive(old - new)
    others *= shrink
    if formula.has_entropy:
        below_max_sum = below_max_sum * shrink + times(others, new - old)
        ties = ZERO if new > old else ties
    return Running(
        new, label_logit, others, label_weight, other_weight, below_max_sum, ties, negatives
    )


@inline
def _add_class(seen: Running, x: Real, weight: Real, offset: int, formula: Traits) -> Running:
    """For an `x` that is not above the maximum. `offset` is its class less the label."""
    is_label = offset == 0
    top, label_logit, others, label_weight, other_weight, below_max_sum, ties, negatives = seen
    apart = x == top if formula.is_soft else is_label
    label_logit = x if is_label else label_logit
    term = ZERO if apart else exp_nonpositive(x - top)
    others += term
    if formula.has_entropy:
        below_max_sum += times(term, top - x)
        ties = ties + (ONE if offset < 0 and x == top else ZERO)
    if formula.weighs_classes:
        label_weight += weight if apart else ZERO
        other_weight += ZERO if apart else weight
        below_max_sum += weighted_below_max(weight, top - x, formula)
    if formula.is_soft:
        ties = ties + (ONE if apart else ZERO)
        negatives = negatives + (ONE if weight < ZERO else ZERO)
    return Running(
        top, label_logit, others, label_weight, other_weight, below_max_sum, ties, negatives
    )


@inline
def add_one(
    call: CallRecord, seen: Running, stored: Real, weight: Real, offset: int, formula: Traits
) -> Running:
    x, _ = logit_of(stored, transform_of(call, type(stored)), formula)
    return _add_class(_raise_maximum(seen, x, formula), x, weight, offset, formula)


@inline
def add_many(
    call: CallRecord,
    seen: Running,
    x: Pointer,
    weights: Pointer,
    count: int,
    is_before_label: bool,
    formula: Traits,
) -> Running:
    """Add stored numbers that are not the label's, and rescale once for all of them."""
    for i in range(count):
        x[i], _ = logit_of(x[i], transform_of(call, type(x[0])), formula)
    largest = x[0]
    for i in range(1, count):
        largest = max(largest, x[i])
    seen = _raise_maximum(seen, largest, formula)
    for i in range(count):
        seen = _add_class(
            seen,
            x[i],
            weights[i] if formula.weighs_classes else ONE,
            -1 if is_before_label else 1,
            formula,
        )
    return seen


@inline
def merge(a: Running, b: Running, formula: Traits) -> Running:
    a, b = _raise_maximum(a, b.maximum, formula), _raise_maximum(b, a.maximum, formula)
    return Running(
        a.maximum,
        a.label_logit + b.label_logit,
        a.others + b.others,
        a.label_weight + b.label_weight,
        a.other_weight + b.other_weight,
        a.below_max_sum + b.below_max_sum,
        a.ties + b.ties,
        a.negatives + b.negatives,
    )


@inline
def merge_group(seen: Running, group: int, formula: Traits) -> Running:
    seen = _raise_maximum(seen, group_reduce(seen.maximum, group, maximum), formula)
    top, label_logit, others, label_weight, other_weight, below_max_sum, ties, negatives = seen
    others = group_reduce(others, group, add)
    if formula.is_soft or formula.has_entropy:
        ties = group_reduce(ties, group, add)
    if formula.is_soft:
        negatives = group_reduce(negatives, group, add)
    else:
        label_logit = group_reduce(label_logit, group, add)
    if formula.weighs_classes:
        label_weight = group_reduce(label_weight, group, add)
        other_weight = group_reduce(other_weight, group, add)
    if formula.weighs_classes or formula.has_entropy:
        below_max_sum = group_reduce(below_max_sum, group, add)
    return Running(
        top, label_logit, others, label_weight, other_weight, below_max_sum, ties, negatives
    )


@inline
def _statistics(call: CallRecord, seen: Running, label: int, formula: Traits) -> Statistics:
    top, label_logit, others, label_weight, other_weight, below_max_sum, ties, _ = seen
    if formula.is_soft:
        label_logit, others = top if ties else -INFINITY, others + max(ties - ONE, ZERO)
    elif not formula.weighs_classes:
        label_weight = class_weight_of(call, label, type(top))
    return Statistics(top, label_logit, others, label_weight, other_weight, below_max_sum)


@inline
def _of_bad_data(real: RealType) -> Saved:
    return real(NAN), real(NAN), real(NAN), real(NAN)


@inline
def conclude_row(
    call: CallRecord,
    row: int,
    label: int,
    seen: Running,
    classes: int,
    owner: bool,
    formula: Traits,
) -> tuple[Saved, Real, bool]:
    """Evaluate a row whose `label` may be MASKED or BAD. One thread, the `owner`, records it.

    Returns what is saved of it, this thread's share of the total, and whether that found bad data.
    """
    real = type(seen.maximum)
    loss, saved = real(NAN), _of_bad_data(real)
    is_bad = label >= 0 and (seen.negatives > ZERO or (formula.masks_classes and classes == 0))
    if label >= 0 and not is_bad:
        found = _statistics(call, seen, label, formula)
        loss, saved = evaluate_row(call, formula, found, classes)
        # A shared maximum has p <= 1/2, where the expression for the other classes is accurate.
        if formula.is_soft and seen.ties != ONE:
            saved = saved[0], saved[1], saved[2], real(NAN)
        if formula.has_entropy and owner and not call.is_backward:
            write_stats(call, row, found, seen.ties == ZERO, formula)
    elif formula.has_entropy and owner and not call.is_backward:
        fill_stats(call, row, real(0) if label == MASKED else real(NAN))
    if not owner or call.is_backward:
        return saved, real(0), False
    loss = real(0) if label == MASKED else row_weight(call, row, real) * loss
    if call.values:
        pointer(call.values, real)[row] = loss
    if call.saved_rows:
        save_row(call, row, saved if label >= 0 else nothing_saved(real))
    return saved, loss, is_bad


@inline
def saved_by_forward(call: CallRecord, row: int, label: int, real: RealType) -> Saved:
    return saved_row(call, row, real) if label >= 0 else _of_bad_data(real)


@inline
def row_grad_factor(call: CallRecord, row: int, real: RealType) -> Real:
    scale = real(gradient_scale(call))
    return row_weight(call, row, real) * scale * real_or(call.upstream, row, real(1))


@inline
def gradient_at(
    call: CallRecord, grad: RowGradient, stored: Real, weight: Real, is_label: bool, formula: Traits
) -> Real:
    x, derivative = logit_of(stored, transform_of(call, type(stored)), formula)
    if formula.is_soft:  # a maximum that is not shared stands in for the label
        is_label = x == grad.maximum and grad.at_label == grad.at_label
    term = exp_nonpositive(x - grad.maximum)
    elsewhere = grad.per_term * term
    if formula.weighs_classes:
        elsewhere += grad.per_weight * weight
    gradient = grad.at_label if is_label else elsewhere
    if formula.has_entropy:
        gradient += grad.per_moment * times(term, grad.maximum - x)
    return gradient * derivative
