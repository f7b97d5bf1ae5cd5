"""From the threads' sums to a call's summary, with no further launch and no float atomics.

Each block leaves a PARTIAL, and the block that finishes last adds them up.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda, float64, int64, uint8, uint16, uint64

from rawmask._backends.gpu.plan import WARP
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import SUMMARY, atomic_add, pointer, record_at
from rawmask._backends.jit.kinds import Storage, Traits
from rawmask._backends.jit.operands import class_weight_of, load_real, real_or
from rawmask._backends.jit.summary import denominator_of, has_denominator, partial_at, write_summary
from rawmask._backends.numba_cuda.fingerprint import compare_fingerprint, fingerprint_word
from rawmask._backends.numba_cuda.intrinsics import (
    compare_and_swap,
    keep_rolled,
    last_block_flag,
)
from rawmask._backends.numba_cuda.reduce import block_sum
from rawmask._backends.numba_cuda.selection import label_of
from rawmask._problem.record import BAD, FLOAT64, LARGEST_WEIGHT, LEAST_WEIGHT, MASKED, CallRecord

# The ticket counts the blocks that have finished, in its lower 16 bits. Clearing it beforehand
# would take a launch, so the first block to find it without this mark claims it.
TICKET_MARK, _COUNT_BITS = np.uint64(0xFFF59E3779B90000), np.uint64(16)


class Sums(NamedTuple):
    """A PARTIAL record, in registers."""

    total: float
    weight: float
    kept: int
    invalid: int


@inline
def plus(a: Sums, b: Sums) -> Sums:
    return Sums(a.total + b.total, a.weight + b.weight, a.kept + b.kept, a.invalid + b.invalid)


@inline
def count_position(call: CallRecord, position: int, label: int) -> Sums:
    """`label` may be MASKED or BAD."""
    weight = 0.0
    if label >= 0:
        weight = real_or(call.sample_weight, position, 1.0) * class_weight_of(call, label, float64)
    return Sums(0.0, weight, int64(label != MASKED), int64(label == BAD))


@inline
def block_sums(own: Sums) -> Sums:
    total, weight, kept, invalid = own
    return Sums(block_sum(total), block_sum(weight), block_sum(kept), block_sum(invalid))


@inline
def _takes_last_ticket(call: CallRecord) -> bool:
    ticket = pointer(call.ticket, uint64)
    found = compare_and_swap(ticket, uint64(0), TICKET_MARK)
    if found and found >> _COUNT_BITS != TICKET_MARK >> _COUNT_BITS:
        compare_and_swap(ticket, found, TICKET_MARK)
    taken = atomic_add(ticket, 1)
    if uint16(taken) != cuda.gridDim.x - 1:
        return False
    # Whoever gets this memory next must not find the mark.
    compare_and_swap(ticket, taken + uint64(1), uint64(0))
    return True


@inline
def is_last_block(call: CallRecord) -> bool:
    """True in the one block that gets here last. That block sees all that the others wrote."""
    is_last = pointer(last_block_flag(), uint8)
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        cuda.threadfence()
        is_last[0] = cuda.gridDim.x == 1 or _takes_last_ticket(call)
        cuda.threadfence()
    cuda.syncthreads()
    return is_last[0] != 0


@inline
def gather_in_last_block(call: CallRecord, own: Sums) -> tuple[bool, Sums]:
    """Is this the last block? Then also this thread's share of all blocks' sums."""
    block = block_sums(own)
    if cuda.threadIdx.x == 0:
        partial = partial_at(call, cuda.blockIdx.x)
        partial.total, partial.weight, partial.count, partial.invalid = block
    is_last, share, i = is_last_block(call), Sums(0.0, 0.0, 0, 0), int64(cuda.threadIdx.x)
    while is_last and i < cuda.gridDim.x:
        keep_rolled()
        partial = partial_at(call, i)
        share = plus(share, Sums(partial.total, partial.weight, partial.count, partial.invalid))
        i += cuda.blockDim.x
    return is_last, share


@inline
def is_out_of_range(call: CallRecord, weight: float, count: int) -> bool:
    """The losses are multiplied by weights in the type of the arithmetic.

    Those of `count` positions add up to `weight`. One among them that rounds to 0 does no harm.
    """
    fits = count * LEAST_WEIGHT <= weight <= count * LARGEST_WEIGHT
    return call.input.kind != FLOAT64 and weight != 0 and not fits


@inline
def _bad_class_weights(call: CallRecord) -> int:
    """A thread's share. An infinite one may go unused."""
    weights, bad, j = call.class_weight, 0, int64(cuda.threadIdx.x)
    while weights.address and j < call.classes:
        keep_rolled()
        weight = load_real(weights, weights.address + j * weights.step, float64)
        bad += weight < 0 or (weight < math.inf and is_out_of_range(call, weight, 1))
        j += cuda.blockDim.x
    return bad


@inline
def publish(call: CallRecord, share: Sums) -> None:
    """Add up one block's shares, and write the summary."""
    share = plus(share, Sums(0.0, 0.0, 0, _bad_class_weights(call)))
    total, weight, kept, invalid = block_sums(share)
    if call.fingerprint and cuda.threadIdx.x < WARP:
        pointer(call.fingerprint, uint64)[cuda.threadIdx.x] = fingerprint_word(call)
    if cuda.threadIdx.x == 0:
        is_bad = has_denominator(call) and math.isnan(denominator_of(call))
        is_bad |= kept != 0 and is_out_of_range(call, weight, kept)
        write_summary(call, total, weight, kept, invalid if invalid else int64(is_bad))
        if is_bad:
            record_at(call.summary, SUMMARY).scale = math.nan


@inline
def finish(call: CallRecord, own: Sums) -> None:
    """Every thread of the grid ends a forward pass with this."""
    is_last, (total, weight, kept, invalid) = gather_in_last_block(call, own)
    if is_last:
        if call.sequence_scales:  # the weight is that of the sequences, as counted first
            weight = record_at(call.summary, SUMMARY).weight if cuda.threadIdx.x == 0 else 0.0
        publish(call, Sums(total, weight, kept, invalid))


@inline
def finish_backward(call: CallRecord, storage: Storage) -> None:
    """And a backward pass with this."""
    if call.fingerprint and is_last_block(call) and cuda.threadIdx.x < WARP:
        compare_fingerprint(call, storage)


@inline
def count_rows(call: CallRecord, row: int, stride: int, formula: Traits) -> Sums:
    """Every `stride`-th row, from `row` on."""
    sums = Sums(0.0, 0.0, 0, 0)
    while row < call.positions:
        keep_rolled()
        sums = plus(sums, count_position(call, row, label_of(call, row, formula)))
        row += stride
    return sums
