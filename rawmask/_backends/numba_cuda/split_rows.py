"""The forward pass for a few very long rows, which would leave most of the GPU idle.

Each block scans one piece of a row, and the last block merges them. `rows` then writes the
gradient.
"""

from numba import cuda, float64, int64

from rawmask._backends.gpu.plan import WARP
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import pointer
from rawmask._backends.jit.kinds import Pointer, Storage, Traits
from rawmask._backends.numba_cuda.intrinsics import keep_rolled
from rawmask._backends.numba_cuda.row_passes import piece_of, scan, view_row
from rawmask._backends.numba_cuda.selection import label_of
from rawmask._backends.numba_cuda.softmax import (
    Running,
    conclude_row,
    merge,
    merge_group,
    nothing_seen,
)
from rawmask._backends.numba_cuda.summary import Sums, count_rows, is_last_block, plus, publish
from rawmask._problem.record import STATISTICS_FIELDS, CallRecord


@inline
def _result_of(call: CallRecord, piece: int, storage: Storage) -> Pointer:
    return pointer(call.piece_results + piece * STATISTICS_FIELDS * storage.real_size, storage.real)


@inline
def split_rows(call: CallRecord, formula: Traits, storage: Storage, gradient: bool) -> None:
    row, begin, end = piece_of(call, int64(cuda.blockIdx.x))
    label = label_of(call, row, formula)
    if label >= 0:
        view = view_row(call, row, label, begin, end, -1, call.classes, formula, storage)
        seen = scan(call, view, formula, storage)
        if cuda.threadIdx.x == 0:
            for field in range(STATISTICS_FIELDS):
                _result_of(call, cuda.blockIdx.x, storage)[field] = seen[field]
    if not is_last_block(call):
        return

    sums, row, lane = Sums(0.0, 0.0, 0, 0), cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
    while row < call.positions:
        label, seen, piece = label_of(call, row, formula), nothing_seen(storage), lane
        while label >= 0 and piece < call.pieces:
            keep_rolled()
            x = _result_of(call, row * call.pieces + piece, storage)
            seen = merge(seen, Running(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]), formula)
            piece += WARP
        seen = merge_group(seen, WARP, formula)
        _, loss, is_bad = conclude_row(call, row, label, seen, call.classes, lane == 0, formula)
        sums = plus(sums, Sums(float64(loss), 0.0, 0, int64(is_bad)))
        row += cuda.blockDim.x // WARP
    publish(
        call, plus(sums, count_rows(call, int64(cuda.threadIdx.x), int64(cuda.blockDim.x), formula))
    )
