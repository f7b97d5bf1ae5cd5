"""Reductions in a fixed order, so that a call always gives the same bits. No float atomics."""

from typing import Any

from numba import cuda, int32, int64, uint8, uint32, uint64

from rawmask._backends.gpu.plan import WARP
from rawmask._backends.numba_cuda.intrinsics import (
    increment,
    keep_rolled,
    last_block_flag,
    warp_results,
)
from rawmask._jit import Record, inline
from rawmask._jit.intrinsics import pointer
from rawmask._jit.summary import close_summary, partial_at
from rawmask._record import SUMMARY

WHOLE_WARP = 0xFFFFFFFF
_TICKET, _INVALID = SUMMARY.fields["ticket"][1], SUMMARY.fields["invalid"][1]


@inline
def add(a: Any, b: Any) -> Any:
    return a + b


@inline
def maximum(a: Any, b: Any) -> Any:
    return max(a, b)


@inline
def _butterfly(value: Any, lanes: int, combine: Any) -> Any:
    distance = int32(lanes >> 1)
    while distance > 0:
        keep_rolled()
        value = combine(value, cuda.shfl_xor_sync(WHOLE_WARP, value, distance))
        distance = int32(distance >> 1)
    return value


@inline
def team_reduce(value: Any, team: int, combine: Any) -> Any:
    """A team is 1, 2, ... 32 adjacent lanes, or the whole block. All its threads get the result.

    Every thread of the warp must call this, or of the block if that is the team.
    """
    value = _butterfly(value, min(team, WARP), combine)
    if team <= WARP:
        return value
    results, warps, thread = pointer(warp_results(), type(value)), team // WARP, cuda.threadIdx.x
    cuda.syncthreads()  # the previous reduction may still be reading
    if thread % WARP == 0:
        results[thread // WARP] = value
    cuda.syncthreads()
    return _butterfly(results[thread & (warps - 1)], warps, combine)


@inline
def team_barrier(team: int) -> None:
    if team <= WARP:
        cuda.syncwarp(WHOLE_WARP)
    else:
        cuda.syncthreads()


@inline
def block_sum(own: Any) -> Any:
    return team_reduce(own, int64(cuda.blockDim.x), add)


@inline
def is_last_block(call: Record) -> bool:
    """True in the one block that gets here last. That block sees all that the others wrote."""
    is_last = pointer(last_block_flag(), uint8)
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        cuda.threadfence()
        is_last[0] = increment(pointer(call.summary + _TICKET, uint32)) == cuda.gridDim.x - 1
        cuda.threadfence()
    cuda.syncthreads()
    return is_last[0] != 0


@inline
def report_bad_position(call: Record) -> None:
    """Bad data that only a loop can see. It is rare, and integers add up the same in any order."""
    if not call.replay:
        increment(pointer(call.summary + _INVALID, uint64))


@inline
def publish(call: Record, share: float) -> None:
    """Add up one block's shares of the total, and write the loss's value."""
    total = block_sum(share)
    if cuda.threadIdx.x == 0:
        close_summary(call, total)


@inline
def finish(call: Record, own: float) -> None:
    """End a forward pass without another launch: the last block adds up the others' sums."""
    block = block_sum(own)
    if cuda.threadIdx.x == 0:
        partial_at(call, cuda.blockIdx.x).sum = block
    if is_last_block(call):
        share, i = 0.0, int64(cuda.threadIdx.x)
        while i < cuda.gridDim.x:
            share, i = share + partial_at(call, i).sum, i + cuda.blockDim.x
        publish(call, share)
