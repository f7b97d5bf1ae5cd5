"""Sums for each index of one axis of the positions: for `by_axis`, and Dice with a sigmoid."""

from collections.abc import Callable

from numba import cuda, float64, int64

from rawmask._backends.jit import inline
from rawmask._backends.jit.dice import sigmoid_gradient, sigmoid_terms
from rawmask._backends.jit.elementary import NAN
from rawmask._backends.jit.intrinsics import advanced, local_array, pointer, quotient
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Traits
from rawmask._backends.jit.operands import as_real, index_of, locate
from rawmask._backends.numba_cuda.intrinsics import keep_rolled
from rawmask._backends.numba_cuda.reduce import add, group_reduce
from rawmask._backends.numba_cuda.row_passes import lane_of
from rawmask._backends.numba_cuda.selection import ANY_FORMULA, label_of, sample_weight_of, select
from rawmask._backends.numba_cuda.storage import load, store
from rawmask._backends.numba_cuda.summary import Sums, count_position, finish
from rawmask._problem.record import (
    BAD_DATA,
    COUNT,
    CROSS_ENTROPY,
    DICE_FIELDS,
    DROPPED,
    FN,
    FP,
    INDEX_FIELDS,
    KEPT,
    KEPT_WEIGHT,
    TOTAL,
    TP,
    WEIGHT,
    CallRecord,
)


@inline
def _sum_by_index(
    call: CallRecord, add_terms: Callable[..., int], fields: int, storage: Storage
) -> Sums:
    """A group of lanes takes one piece of one index's positions, and leaves its sums in a table.

    Neighbouring groups have neighbouring indices, so the last axis is read in order too.
    `add_terms` returns the position's state, and this thread's states are counted.
    """
    indices, run, length, group = call.indices, call.index_run, call.sequence_length, call.group
    items = call.samples * call.pieces * indices
    groups = quotient(cuda.blockDim.x, group)
    sums, first, kept, invalid = local_array(float64, DICE_FIELDS), cuda.blockIdx.x * groups, 0, 0
    while first < items:
        item = first + quotient(cuda.threadIdx.x, group)
        part = quotient(item, indices)
        sample, index = quotient(part, call.pieces), item - part * indices
        begin = (part - sample * call.pieces) * call.chunk
        k, end = begin + lane_of(call), min(begin + call.chunk, quotient(length, indices))
        for field in range(fields):
            sums[field] = 0
        while item < items and k < end:
            keep_rolled()
            position = sample * length + k + run * (index + quotient(k, run) * (indices - 1))
            state = add_terms(call, position, sums, storage)
            kept, invalid, k = kept + (state != DROPPED), invalid + (state == BAD_DATA), k + group
        for field in range(fields):
            total = group_reduce(sums[field], group, add)
            if lane_of(call) == 0 and item < items:
                entry = (part * fields + field) * indices + index
                pointer(call.piece_results, float64)[entry] = total
        first += cuda.gridDim.x * groups
    return Sums(0.0, 0.0, kept, invalid)


@inline
def _add_value(call: CallRecord, position: int, sums: Pointer, storage: Storage) -> int:
    if call.values:
        sums[TOTAL] += pointer(call.values, storage.real)[position]
    if not call.is_counted:
        own = count_position(call, position, label_of(call, position, ANY_FORMULA))
        sums[WEIGHT] += own.weight
        sums[COUNT] += own.kept
    return KEPT


@inline
def by_index(call: CallRecord, formula: Traits, storage: Storage, gradient: bool) -> None:
    """This reads no input: the loss's own kernel has left each position's value."""
    _sum_by_index(call, _add_value, INDEX_FIELDS, storage)


@inline
def _element_at(call: CallRecord, position: int, storage: Storage) -> tuple[int, Real, Real, Real]:
    """Its state, logit, target and weight. Bad data has a weight of NaN."""
    real, selection = storage.real, select(call, position, True)
    y = as_real(call.target, selection.target, real)
    if selection.state == DROPPED:
        return DROPPED, real(0), real(0), real(0)
    if selection.state == BAD_DATA or y < 0 or y > 1:
        return BAD_DATA, real(0), real(0), real(NAN)
    return (
        KEPT,
        load(locate(call.input, position), storage),
        y,
        sample_weight_of(call, selection, real),
    )


@inline
def _add_sums(call: CallRecord, position: int, sums: Pointer, storage: Storage) -> int:
    state, x, y, weight = _element_at(call, position, storage)
    tp, fp, fn, cost = sigmoid_terms(x, y)
    sums[TP] += weight * tp
    sums[FP] += weight * fp
    sums[FN] += weight * fn
    sums[CROSS_ENTROPY] += weight * cost
    sums[KEPT_WEIGHT] += weight
    return state


@inline
def sigmoid_dice(call: CallRecord, formula: Traits, storage: Storage, gradient: bool) -> None:
    """The first pass adds up each class's TP, FP and FN. The second gets their gradients."""
    if not gradient:
        finish(call, _sum_by_index(call, _add_sums, DICE_FIELDS, storage))
        return
    position, n = int64(cuda.grid(1)), call.indices
    while position < call.positions:
        state, x, y, weight = _element_at(call, position, storage)
        at = quotient(position, call.sequence_length) * DICE_FIELDS * n + index_of(call, position)
        of = advanced(pointer(call.table_gradient, storage.real), at)
        grad = sigmoid_gradient(x, y, of[TP * n], of[FP * n], of[FN * n], of[CROSS_ENTROPY * n])
        store(
            locate(call.gradient, position), weight if state == DROPPED else weight * grad, storage
        )
        position += cuda.gridsize(1)
