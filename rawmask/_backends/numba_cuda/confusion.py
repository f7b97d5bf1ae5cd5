"""The confusion matrix: a group of lanes finds a row's first maximum, and counts it atomically.

A block counts in shared memory if the matrix fits there.
"""

from numba import cuda, int32, int64, uint32, uint64

from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import INFINITY
from rawmask._backends.jit.intrinsics import advanced, atomic_add, pointer, quotient
from rawmask._backends.jit.kinds import Storage, Traits
from rawmask._backends.jit.operands import as_integer, load_bits, locate
from rawmask._backends.numba_cuda.intrinsics import row_caches
from rawmask._backends.numba_cuda.reduce import group_reduce, maximum
from rawmask._backends.numba_cuda.row_passes import lane_of
from rawmask._backends.numba_cuda.selection import label_of
from rawmask._backends.numba_cuda.storage import load
from rawmask._backends.numba_cuda.summary import Sums, finish
from rawmask._problem.record import BAD, MASKED, CallRecord


@inline
def _first_maximum(call: CallRecord, row: int, is_kept: bool, storage: Storage) -> int:
    """BAD for a row with a NaN. The whole warp must call this."""
    logits, classes = locate(call.input, row), call.classes if is_kept else 0
    best, first, has_nan = storage.real(-INFINITY), int64(lane_of(call)), False
    for j in range(lane_of(call), classes, call.group):
        x = load(logits + j * call.input.step, storage)
        has_nan |= x != x
        if x > best:
            best, first = x, j
    holds_maximum = best == group_reduce(best, call.group, maximum)
    own = BAD if has_nan else first if holds_maximum else classes
    return -group_reduce(int32(-own), call.group, maximum)


@inline
def _given_prediction(call: CallRecord, row: int) -> int:
    given = call.prediction
    prediction = as_integer(given, load_bits(given, locate(given, row)))
    return prediction if uint64(prediction) < uint64(call.classes) else BAD


@inline
def confusion(call: CallRecord, formula: Traits, storage: Storage, gradient: bool) -> None:
    n, thread, threads = call.classes, cuda.threadIdx.x, cuda.blockDim.x
    matrix, block_counts = pointer(call.matrix, uint64), pointer(row_caches(), uint32)
    groups, on_chip = quotient(threads, call.group), n * n if call.sums_on_chip else 0
    for i in range(thread, on_chip, threads):
        block_counts[i] = 0
    cuda.syncthreads()

    kept = invalid = 0
    for first in range(cuda.blockIdx.x * groups, call.positions, cuda.gridDim.x * groups):
        row = first + quotient(thread, call.group)
        label = int64(label_of(call, row, formula) if row < call.positions else MASKED)
        if call.prediction.address:
            prediction = _given_prediction(call, row) if label >= 0 else 0
        else:
            prediction = _first_maximum(call, row, label >= 0, storage)
        if label == MASKED or lane_of(call) != 0:
            continue
        kept += 1
        if label == BAD or prediction == BAD:
            invalid += 1
        elif on_chip:
            atomic_add(advanced(block_counts, label * n + prediction), 1)
        else:
            atomic_add(advanced(matrix, label * n + prediction), 1)

    cuda.syncthreads()
    for i in range(thread, on_chip, threads):
        if block_counts[i]:
            atomic_add(advanced(matrix, i), block_counts[i])
    finish(call, Sums(0.0, 0.0, kept, invalid))
