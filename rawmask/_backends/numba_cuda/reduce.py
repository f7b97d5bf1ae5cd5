"""Reductions over threads, in a fixed order, so that a call always gives the same bits."""

from collections.abc import Callable
from typing import TypeVar

from numba import cuda, int32

from rawmask._backends.gpu.plan import WARP
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import pointer
from rawmask._backends.numba_cuda.intrinsics import keep_rolled, warp_results

Number = TypeVar("Number", int, float)
WHOLE_WARP = 0xFFFFFFFF


@inline
def add(a: Number, b: Number) -> Number:
    return a + b


@inline
def maximum(a: Number, b: Number) -> Number:
    return max(a, b)


@inline
def _butterfly(value: Number, lanes: int, combine: Callable[[Number, Number], Number]) -> Number:
    distance = int32(lanes >> 1)
    while distance > 0:
        keep_rolled()
        value = combine(value, cuda.shfl_xor_sync(WHOLE_WARP, value, distance))
        distance = int32(distance >> 1)
    return value


@inline
def _exchange_between_warps(value: Number, warps: int) -> Number:
    """Each thread gets one of the warps' values, so that `warps` adjacent lanes have them all."""
    results, thread = pointer(warp_results(), type(value)), cuda.threadIdx.x
    cuda.syncthreads()  # the previous reduction may still be reading
    if thread % WARP == 0:
        results[thread // WARP] = value
    cuda.syncthreads()
    return results[thread & (warps - 1)]


@inline
def group_reduce(value: Number, group: int, combine: Callable[[Number, Number], Number]) -> Number:
    """A group is 1, 2, ... 32 adjacent lanes, or the whole block. All its threads get the result.

    Every thread of the warp must call this, or of the block if that is the group.
    """
    value = _butterfly(value, min(group, WARP), combine)
    if group <= WARP:
        return value
    return _butterfly(_exchange_between_warps(value, group // WARP), group // WARP, combine)


@inline
def any_in_warp(condition: bool) -> bool:
    return cuda.any_sync(WHOLE_WARP, condition)


@inline
def block_sum(value: Number) -> Number:
    """The block's sum, for its first warp alone. Most warps often have nothing to add."""
    warps = cuda.blockDim.x // WARP
    if any_in_warp(value != 0):
        value = _butterfly(value, WARP, add)
    value = _exchange_between_warps(value, warps)
    return _butterfly(value, warps, add) if cuda.threadIdx.x < WARP else type(value)(0)


@inline
def group_barrier(group: int) -> None:
    if group <= WARP:
        cuda.syncwarp(WHOLE_WARP)
    else:
        cuda.syncthreads()
