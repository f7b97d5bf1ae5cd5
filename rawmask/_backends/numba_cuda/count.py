"""The counting pass, which reads masks, labels and weights but no input.

It runs first when a mean's gradient needs the divisor, or `sequence_mean` each sequence's weight.
"""

import math

from numba import cuda, float64, int32, int64, uint32

from rawmask._backends.gpu.plan import WARP
from rawmask._backends.jit import Static, inline
from rawmask._backends.jit.intrinsics import local_array, pointer
from rawmask._backends.jit.kinds import Storage, Traits
from rawmask._backends.jit.operands import locate, quotient
from rawmask._backends.jit.summary import close_sequence
from rawmask._backends.numba_cuda.intrinsics import keep_rolled, load_words
from rawmask._backends.numba_cuda.reduce import add, group_reduce
from rawmask._backends.numba_cuda.selection import ANY_FORMULA, label_of
from rawmask._backends.numba_cuda.summary import (
    Sums,
    count_position,
    gather_in_last_block,
    is_out_of_range,
    plus,
    publish,
)
from rawmask._problem.record import CallRecord

_SIXTEEN_BYTES = Static("bytes", word=uint32, words=4, bytes=16)


@inline
def _nonzero_bytes(word: int) -> int:
    return int64(cuda.popc(uint32((((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) & 0x80808080)))


@inline
def _count_range(call: CallRecord, begin: int, end: int, lane: int, own: Sums) -> Sums:
    """`own` with one lane's share of positions `begin` to `end`, whose weight replaces its own."""
    kept = 0
    if call.counts_in_vectors and not call.mask.address:  # nothing can drop a position
        kept, begin = end - begin if lane == 0 else 0, end
    elif call.counts_in_vectors:  # only a byte mask can
        flags, position = local_array(uint32, 4), begin + 16 * lane
        while position + 16 <= end:
            keep_rolled()
            load_words(locate(call.mask, position), flags, 0, _SIXTEEN_BYTES)
            for i in range(4):
                kept += _nonzero_bytes(flags[i])
            position += 16 * WARP
        begin = end - (end - begin) % 16
    own, position = Sums(0.0, float64(kept), own.kept + kept, own.invalid), begin + lane
    while position < end:
        keep_rolled()
        label = label_of(call, position, ANY_FORMULA)
        if call.labels:
            pointer(call.labels, int32)[position] = label
        own = plus(own, count_position(call, position, label))
        position += WARP
    return own


@inline
def _close_sequence(call: CallRecord, sequence: int, weight: float) -> float:
    share = close_sequence(call, sequence, weight)
    return math.nan if is_out_of_range(call, weight, 1) else share


@inline
def count(call: CallRecord, formula: Traits, storage: Storage, gradient: bool) -> None:
    """A warp takes one piece of one sequence at a time. Without sequence_mean, all is one."""
    lane = cuda.laneid
    length, pieces, piece_length = call.sequence_length, call.counting_pieces, call.counting_chunk
    sequences = quotient(call.positions, length)
    splits_sequences = call.sequence_scales != 0 and pieces > 1
    piece_weights = pointer(call.piece_results, float64)

    own, item = Sums(0.0, 0.0, 0, 0), int64(uint32(cuda.grid(1)) >> 5)
    while item < sequences * pieces:
        sequence = quotient(item, pieces)
        start, offset = sequence * length, min((item - sequence * pieces) * piece_length, length)
        end = start + min(offset + piece_length, length)
        piece = _count_range(call, start + offset, end, lane, own)
        weight = group_reduce(piece.weight, WARP, add)
        if lane == 0 and splits_sequences:
            piece_weights[item], weight = weight, 0.0
        elif lane == 0 and call.sequence_scales:
            weight = _close_sequence(call, sequence, weight)
        own = Sums(0.0, own.weight + (weight if lane == 0 else 0.0), piece.kept, piece.invalid)
        item += uint32(cuda.gridsize(1)) >> 5
    is_last, own = gather_in_last_block(call, own)
    if not is_last:
        return

    sequence = int64(cuda.threadIdx.x)
    while splits_sequences and sequence < sequences:
        weight = 0.0
        for i in range(pieces):
            keep_rolled()
            weight += piece_weights[sequence * pieces + i]
        own = plus(own, Sums(0.0, _close_sequence(call, sequence, weight), 0, 0))
        sequence += cuda.blockDim.x
    publish(call, own)
