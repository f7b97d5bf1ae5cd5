"""The kernel for two rows at once: a student's and a teacher's logits, or two vectors' cosine.

A group of threads takes one pair. A thread keeps its first elements in shared memory for the later
passes.
"""

from typing import NamedTuple

from numba import cuda, float64, int32, int64

from rawmask._backends.jit import inline
from rawmask._backends.jit import pairs as formulas
from rawmask._backends.jit.elementary import INFINITY, NAN, exp_nonpositive
from rawmask._backends.jit.intrinsics import pointer, quotient
from rawmask._backends.jit.kinds import Real, Storage, Traits
from rawmask._backends.jit.logits import logit_of, teachers_transform, transform_of
from rawmask._backends.jit.operands import allows, load_real, locate, parameters_of, row_weight
from rawmask._backends.jit.pairs import Moments, PairGradient, weighted
from rawmask._backends.numba_cuda.intrinsics import keep_rolled, row_caches
from rawmask._backends.numba_cuda.reduce import add, any_in_warp, group_reduce, maximum
from rawmask._backends.numba_cuda.row_passes import lane_of
from rawmask._backends.numba_cuda.selection import allowed_classes, label_of
from rawmask._backends.numba_cuda.softmax import row_grad_factor
from rawmask._backends.numba_cuda.storage import store
from rawmask._backends.numba_cuda.summary import Sums, count_position, finish, plus
from rawmask._problem.catalogue import FORWARD_KL
from rawmask._problem.record import BAD, MASKED, CallRecord, Operand


class PairView(NamedTuple):
    input: int
    target: int
    flags: int
    rounds: int  # this thread's classes


@inline
def _read(
    call: CallRecord, operand: Operand, address: int, slot: int, is_new: bool, storage: Storage
) -> Real:
    if operand.kind != storage.kind or slot * storage.size >= call.thread_cache_bytes:
        return load_real(operand, address, storage.real)
    cache, at = pointer(row_caches(), storage.element), slot * cuda.blockDim.x + cuda.threadIdx.x
    if is_new:
        cache[at] = pointer(address, storage.element)[0]
    return storage.widen(cache[at])


@inline
def _class_at(
    call: CallRecord, view: PairView, round: int, is_new: bool, formula: Traits, storage: Storage
) -> tuple[Real, Real, Real]:
    """Both logits, and the first one's derivative."""
    real, j = storage.real, lane_of(call) + round * call.group
    if formula.masks_classes and not allows(call.class_mask, view.flags, j):
        return real(-INFINITY), real(-INFINITY), real(0)
    x = _read(call, call.input, view.input + j * call.input.step, 2 * round, is_new, storage)
    y = _read(call, call.target, view.target + j * call.target.step, 2 * round + 1, is_new, storage)
    x, derivative = logit_of(x, transform_of(call, real), formula)
    return x, logit_of(y, teachers_transform(call, real), formula.teacher)[0], derivative


@inline
def _raise_maxima(seen: Moments, x: Real, y: Real, formula: Traits) -> Moments:
    if formula.is_cosine:
        return seen
    x, y = max(seen.top_x, x), max(seen.top_y, y)
    shrink_x, shrink_y = exp_nonpositive(seen.top_x - x), exp_nonpositive(seen.top_y - y)
    sum_x, sum_y = seen.sum_x * shrink_x, seen.sum_y * shrink_y
    shift = (x - seen.top_x) - (y - seen.top_y)
    if formula.pairing == FORWARD_KL:
        return Moments(x, y, sum_x, sum_y, weighted(shrink_y, seen.cross) + weighted(sum_y, shift))
    return Moments(x, y, sum_x, sum_y, weighted(shrink_x, seen.cross) - weighted(sum_x, shift))


@inline
def _evaluate(
    call: CallRecord, view: PairView, formula: Traits, storage: Storage
) -> tuple[Real, PairGradient]:
    zero, group, (eps, beta) = storage.real(0), call.group, parameters_of(call, storage.real)[:2]
    seen = Moments(storage.lowest, storage.lowest, zero, zero, zero)
    for round in range(view.rounds):
        keep_rolled()
        x, y, _ = _class_at(call, view, round, True, formula, storage)
        top_x, top_y, sum_x, sum_y, cross = _raise_maxima(seen, x, y, formula)
        a, b, c = formulas.terms(x, y, top_x, top_y, formula)
        seen = Moments(top_x, top_y, sum_x + a, sum_y + b, cross + c)
    x, y = group_reduce(seen.top_x, group, maximum), group_reduce(seen.top_y, group, maximum)
    x, y, a, b, c = _raise_maxima(seen, x, y, formula)
    a, b, c = group_reduce(a, group, add), group_reduce(b, group, add), group_reduce(c, group, add)
    loss, pair = formulas.conclude(Moments(x, y, a, b, c), eps, formula)
    if not formula.is_mixture:
        return loss, pair

    student = teacher = zero
    for round in range(view.rounds):
        keep_rolled()
        x, y, _ = _class_at(call, view, round, False, formula, storage)
        a, b, _s = formulas.from_mixture(x, y, pair, beta)
        student, teacher = student + a, teacher + b
    student, teacher = group_reduce(student, group, add), group_reduce(teacher, group, add)
    return formulas.with_mixture(pair, student, teacher, beta)


@inline
def pairs(call: CallRecord, formula: Traits, storage: Storage, gradient: bool) -> None:
    real, group, lane = storage.real, call.group, lane_of(call)
    groups, beta = quotient(cuda.blockDim.x, group), parameters_of(call, real)[1]
    has_saved_rows = gradient and call.is_backward != 0 and call.saved_rows != 0
    rounds = quotient(call.classes + group - 1 - lane, group)
    sums, first = Sums(0.0, 0.0, 0, 0), cuda.blockIdx.x * groups

    # The groups of a warp shuffle together, so one without work goes along with an empty range.
    while first < call.positions:
        own = first + quotient(cuda.threadIdx.x, group)
        row, has_row = min(own, call.positions - 1), own < call.positions
        label = int32(label_of(call, row, formula) if has_row else MASKED)
        if allowed_classes(call, row, label >= 0, formula) == 0 and label >= 0:
            label = int32(BAD)
        flags = locate(call.class_mask, row) if formula.masks_classes else 0
        rows = locate(call.input, row), locate(call.target, row)
        view = PairView(rows[0], rows[1], flags, int64(rounds if label >= 0 else 0))
        otherwise = real(NAN) if label == BAD else real(0)

        if has_saved_rows:
            pair = formulas.saved_row(call, row, real)
        else:
            loss, pair = real(0), formulas.nothing_saved(real)
            if any_in_warp(label >= 0):
                loss, pair = _evaluate(call, view, formula, storage)
            if has_row and lane == 0 and not call.is_backward:
                loss = row_weight(call, row, real) * loss if label >= 0 else otherwise
                sums = plus(
                    plus(sums, count_position(call, row, label)), Sums(float64(loss), 0.0, 0, 0)
                )
                if call.values:
                    pointer(call.values, real)[row] = loss
                if call.saved_rows:
                    formulas.save_row(call, row, pair)

        if gradient and has_row:
            out = locate(call.gradient, row)
            grad_factor = row_grad_factor(call, row, real) if label >= 0 else otherwise
            for round in range(rounds):
                keep_rolled()
                value = otherwise
                if label >= 0:
                    x, y, inner = _class_at(call, view, round, has_saved_rows, formula, storage)
                    value = weighted(
                        inner, grad_factor * formulas.gradient_at(x, y, pair, beta, formula)
                    )
                store(out + (lane + round * group) * call.gradient.step, value, storage)
        first += cuda.gridDim.x * groups
    if not call.is_backward:
        finish(call, sums)
