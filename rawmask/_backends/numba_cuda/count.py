"""The counting pass, which reads masks, labels and weights but no input.

`count` leaves a partial sum for each block, and `tally`, one block, turns those into the divisor.
"""

from typing import Any, NamedTuple

from numba import cuda, float64, int32, int64, uint32, uint64

from rawmask._backends.gpu.plan import WARP
from rawmask._backends.numba_cuda.intrinsics import load_words
from rawmask._backends.numba_cuda.reduce import add, block_sum, team_reduce
from rawmask._backends.numba_cuda.selection import sample_weight_of, select
from rawmask._jit import Record, Static, inline
from rawmask._jit.intrinsics import local_array, pointer
from rawmask._jit.operands import as_integer, class_weight_of, locate, quotient
from rawmask._jit.summary import close_sequence, open_summary, partial_at
from rawmask._record import BAD, BAD_DATA, DROPPED, KEPT, MASKED

_SIXTEEN_BYTES = Static("bytes", word=uint32, words=4, bytes=16)


class Sums(NamedTuple):
    """A PARTIAL record, in registers."""

    sum: float
    kept: int
    invalid: int


@inline
def plus(a: Sums, b: Sums) -> Sums:
    return Sums(a.sum + b.sum, a.kept + b.kept, a.invalid + b.invalid)


@inline
def _block_sums(own: Sums) -> Sums:
    return Sums(block_sum(own.sum), block_sum(own.kept), block_sum(own.invalid))


@inline
def _nonzero_bytes(word: int) -> int:
    return int64(cuda.popc(uint32((((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) & 0x80808080)))


@inline
def _count_position(call: Record, position: int) -> Sums:
    """For a class loss this leaves one int32 for each row, so the softmax loops need no masks."""
    reads_target = (call.has_labels | call.sentinel_count | call.ignores_nan) != 0
    selection = select(call, position, reads_target)
    state = selection.state
    label = as_integer(call.target, selection.target) if call.has_labels else 0
    if state == KEPT and call.has_labels and uint64(label) >= uint64(call.classes):
        state = BAD_DATA

    weight = sample_weight_of(call, selection, float64) if state == KEPT else 0.0
    if call.labels:
        pointer(call.labels, int32)[position] = (
            label if state == KEPT else MASKED if state == DROPPED else BAD
        )
    if call.weights:
        pointer(call.weights, float64)[position] = weight
    if state == KEPT:
        weight *= class_weight_of(call, label, float64)
    return Sums(weight, int64(state != DROPPED), int64(state == BAD_DATA))


@inline
def _count_range(call: Record, begin: int, end: int, lane: int) -> Sums:
    """One lane's share of positions `begin` to `end`."""
    kept = 0
    if call.vectorised and not call.mask.address:  # nothing can drop a position
        kept, begin = end - begin if lane == 0 else 0, end
    elif call.vectorised:  # only a byte mask can
        flags, position = local_array(uint32, 4), begin + 16 * lane
        while position + 16 <= end:
            load_words(locate(call.mask, position), flags, 0, _SIXTEEN_BYTES)
            for i in range(4):
                kept += _nonzero_bytes(flags[i])
            position += 16 * WARP
        begin = end - (end - begin) % 16
    own, position = Sums(float64(kept), kept, 0), begin + lane
    while position < end:
        own = plus(own, _count_position(call, position))
        position += WARP
    return own


@inline
def count(call: Record, formula: Any, storage: Any, gradient: bool) -> None:
    """A warp takes one piece of one sequence at a time. Without sequence_mean, all is one."""
    lane, warps, length = cuda.threadIdx.x % WARP, cuda.blockDim.x // WARP, call.sequence_length
    own, item = Sums(0.0, 0, 0), cuda.blockIdx.x * warps + cuda.threadIdx.x // WARP
    while item < quotient(call.positions, length) * call.pieces:
        sequence = quotient(item, call.pieces)
        start, offset = sequence * length, (item - sequence * call.pieces) * call.chunk
        piece = _count_range(call, start + offset, start + min(offset + call.chunk, length), lane)
        weight = team_reduce(piece.sum, WARP, add)
        if lane == 0 and call.sequence_scales and call.pieces > 1:
            pointer(call.piece_results, float64)[item], weight = weight, 0.0
        elif lane == 0 and call.sequence_scales:
            weight = close_sequence(call, sequence, weight)
        own = plus(own, Sums(weight if lane == 0 else 0.0, piece.kept, piece.invalid))
        item += cuda.gridDim.x * warps
    block = _block_sums(own)
    if cuda.threadIdx.x == 0:
        partial = partial_at(call, cuda.blockIdx.x)
        partial.sum, partial.count, partial.invalid = block


@inline
def tally(call: Record, formula: Any, storage: Any, gradient: bool) -> None:
    own, block, sequence = Sums(0.0, 0, 0), int64(cuda.threadIdx.x), int64(cuda.threadIdx.x)
    while block < call.partial_count:
        partial = partial_at(call, block)
        own = plus(own, Sums(partial.sum, partial.count, partial.invalid))
        block += cuda.blockDim.x
    while call.piece_results and sequence < quotient(call.positions, call.sequence_length):
        weight = 0.0
        for i in range(call.pieces):
            weight += pointer(call.piece_results, float64)[sequence * call.pieces + i]
        own = plus(own, Sums(close_sequence(call, sequence, weight), 0, 0))
        sequence += cuda.blockDim.x
    whole = _block_sums(own)
    if cuda.threadIdx.x == 0:
        open_summary(call, whole.sum, whole.kept, whole.invalid)
