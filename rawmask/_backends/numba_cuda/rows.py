"""The softmax loop: a group of threads takes one row at a time.

A group is one thread, a few lanes or a whole block, as the row's length suits. It serves every
layout.
"""

from numba import cuda, int32, int64, uint32

from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import NAN
from rawmask._backends.jit.kinds import Storage, Traits
from rawmask._backends.jit.operands import locate
from rawmask._backends.jit.softmax import RowGradient, row_gradient
from rawmask._backends.numba_cuda.reduce import group_barrier
from rawmask._backends.numba_cuda.row_passes import (
    fill_gradient,
    lane_of,
    piece_of,
    scan,
    view_row,
    write_gradient,
)
from rawmask._backends.numba_cuda.selection import allowed_classes, label_of
from rawmask._backends.numba_cuda.softmax import conclude_row, row_grad_factor, saved_by_forward
from rawmask._backends.numba_cuda.storage import store
from rawmask._backends.numba_cuda.summary import Sums, count_rows, finish, plus
from rawmask._problem.record import BAD, MASKED, CallRecord


@inline
def rows(call: CallRecord, formula: Traits, storage: Storage, gradient: bool) -> None:
    real, group, items = storage.real, int32(call.group), call.positions * call.pieces
    bits = cuda.popc(uint32(group - 1))
    groups, group_index = int32(cuda.blockDim.x >> bits), int32(cuda.threadIdx.x >> bits)
    cache = int32(group_index * call.group_cache_bytes if gradient else -1)
    # A backward pass finds long rows saved. Short rows it scans again.
    has_saved_rows = gradient and call.is_backward != 0 and call.saved_rows != 0
    total, invalid, turn = 0.0, int32(0), uint32(cuda.blockIdx.x)

    # The groups of a warp shuffle together, so one without work goes along with an empty range.
    while int64(turn) * groups < items:
        first = int64(turn) * groups
        has_row = first + group_index < items
        row, begin, end = piece_of(call, first + group_index if has_row else 0)
        label = int32(label_of(call, row, formula) if has_row else MASKED)
        classes = allowed_classes(call, row, label >= 0, formula)
        if has_saved_rows:
            saved = saved_by_forward(call, row, label, real)
        else:
            read_to = end if label >= 0 else begin
            view = view_row(call, row, label, begin, read_to, cache, classes, formula, storage)
            seen, owner = scan(call, view, formula, storage), has_row and lane_of(call) == 0
            saved, loss, is_bad = conclude_row(call, row, label, seen, classes, owner, formula)
            total, invalid = total + loss, int32(invalid + is_bad)

        if gradient:
            group_barrier(group)  # the cache is complete, and the gradient may overwrite the logits
            grad = RowGradient(real(0), real(0), real(0), real(0), real(0))
            if label >= 0:
                grad = row_gradient(call, row, saved, row_grad_factor(call, row, real), formula)
            # Only now, because the divisions above need the registers.
            view = view_row(call, row, label, begin, end, cache, classes, formula, storage)
            out = locate(call.gradient, row)
            if label >= 0 and not formula.picks_label:
                write_gradient(call, view, out, grad, formula, storage)
            elif has_row:
                fill_gradient(call, view, out, real(NAN) if label == BAD else real(0), storage)
            group_barrier(group)  # the cache is free
            if formula.picks_label and label >= 0 and lane_of(call) == 0:
                store(out + label * call.gradient.step, grad.at_label, storage)
        turn = uint32(turn + cuda.gridDim.x)
    if not call.is_backward:  # counting comes last: the passes above have no registers to spare
        thread = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
        counted = count_rows(call, thread, cuda.gridDim.x * cuda.blockDim.x, formula)
        finish(call, plus(counted, Sums(total, 0.0, 0, int64(invalid))))
