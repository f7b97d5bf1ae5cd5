"""Dice with a softmax. One pass adds up each class's overlaps; the next gets their gradients.

A block takes a tile of pixels, one for each thread, and keeps their logits in shared memory if they
fit. To add up, the threads change roles: a warp takes one class, over all the tile's pixels.
"""

from typing import Any

from numba import cuda, float64, int32, int64

from rawmask._backends.gpu.plan import WARP
from rawmask._backends.gpu.table_plan import DICE_THREADS as THREADS
from rawmask._backends.jit import Pointer, Real, Record, inline
from rawmask._backends.jit.elementary import NAN, ONE, exp, log1p
from rawmask._backends.jit.intrinsics import advanced, local_array, pointer, quotient
from rawmask._backends.jit.operands import locate, row_weight
from rawmask._backends.jit.overlaps import softmax_gradient
from rawmask._backends.numba_cuda.intrinsics import row_caches
from rawmask._backends.numba_cuda.reduce import add, group_reduce
from rawmask._backends.numba_cuda.selection import label_of
from rawmask._backends.numba_cuda.storage import load, store
from rawmask._backends.numba_cuda.summary import Sums, count_position, finish, plus
from rawmask._problem.record import BAD, CROSS_ENTROPY, FN, FP, KEPT_WEIGHT, MASKED, OVERLAPS, TP

# What the warps need of each pixel, as reals in shared memory. The labels and the logits follow.
MAXIMUM, RECIPROCAL, WEIGHT, Q, SURPRISE, REALS = range(0, 6 * THREADS, THREADS)


@inline
def _labels(storage: Any) -> int:
    return row_caches() + REALS * storage.real_size


@inline
def _address(call: Record, start: int, pixel: int, j: int, storage: Any) -> int:
    if call.cache_bytes:
        return _labels(storage) + 4 * THREADS + (j * THREADS + pixel) * storage.size
    return locate(call.input, start + pixel) + j * call.input.step


@inline
def _softmax_at(call: Record, start: int, label: int, of_fp: int, storage: Any) -> tuple[Real, ...]:
    """The maximum, 1 / sum, the label's p, q and surprise, and the others' `p[j] * of_fp[j]`."""
    pixel, real, element = int64(cuda.threadIdx.x), storage.real, storage.element
    maximum, others, rest, logits = (
        storage.lowest,
        real(0),
        real(0),
        locate(call.input, start + pixel),
    )
    for j in range(call.classes):
        stored = pointer(logits + j * call.input.step, element)[0]
        if call.cache_bytes:
            pointer(_address(call, start, pixel, j, storage), element)[0] = stored
        maximum = max(maximum, storage.widen(stored))
    for j in range(call.classes):
        if j != label:
            term = exp(load(_address(call, start, pixel, j, storage), storage) - maximum)
            others, rest = others + term, rest + (term * pointer(of_fp, real)[j] if of_fp else rest)
    gap = maximum - load(_address(call, start, pixel, label, storage), storage)
    own = exp(-gap)
    reciprocal, surprise = ONE / (others + own), gap + log1p(others + (own - ONE))
    return maximum, reciprocal, own * reciprocal, others * reciprocal, surprise, rest * reciprocal


@inline
def _write_gradient(call: Record, start: int, label: int, table: int, storage: Any) -> None:
    pixel, real, n = int64(cuda.threadIdx.x), storage.real, call.classes
    out, of = locate(call.gradient, start + pixel), pointer(table, real)
    if label < 0:
        for j in range(n):
            store(out + j * call.gradient.step, real(NAN if label == BAD else 0), storage)
        return
    maximum, reciprocal, p, q, _, rest = _softmax_at(
        call, start, label, table + FP * n * storage.real_size, storage
    )
    of_p, weight = of[TP * n + label] - of[FN * n + label], row_weight(call, start + pixel, real)
    offset, at_label = softmax_gradient(p, q, rest, of_p, of[CROSS_ENTROPY * n + label])
    for j in range(n):
        p = exp(load(_address(call, start, pixel, j, storage), storage) - maximum) * reciprocal
        slope = at_label if j == label else p * (of[FP * n + j] + offset)
        store(out + j * call.gradient.step, weight * slope, storage)


@inline
def _add_overlaps(
    call: Record, start: int, label: int, is_first: bool, table: Pointer, storage: Any
) -> None:
    """Only a warp's first lane touches its classes' entries of `table`."""
    own, real = int64(cuda.threadIdx.x), storage.real
    tile, labels = pointer(row_caches(), real), pointer(_labels(storage), int32)
    labels[own], sums = label, local_array(real, OVERLAPS)
    if label >= 0:
        maximum, reciprocal, _, q, surprise, _ = _softmax_at(call, start, label, 0, storage)
        tile[MAXIMUM + own], tile[RECIPROCAL + own], tile[Q + own] = maximum, reciprocal, q
        tile[SURPRISE + own], tile[WEIGHT + own] = surprise, row_weight(call, start + own, real)
    cuda.syncthreads()
    for j in range(own // WARP, call.classes, THREADS // WARP):
        for field in range(OVERLAPS):
            sums[field] = 0
        for pixel in range(own % WARP, THREADS, WARP):
            if labels[pixel] == BAD:
                sums[FP] = sums[KEPT_WEIGHT] = NAN
            if labels[pixel] < 0:
                continue
            x, weight = (
                load(_address(call, start, pixel, j, storage), storage),
                tile[WEIGHT + pixel],
            )
            share = weight * exp(x - tile[MAXIMUM + pixel]) * tile[RECIPROCAL + pixel]
            if labels[pixel] != j:
                sums[FP] += share
                continue
            sums[TP] += share
            sums[FN] += weight * tile[Q + pixel]
            sums[CROSS_ENTROPY] += weight * tile[SURPRISE + pixel]
            sums[KEPT_WEIGHT] += weight
        for field in range(OVERLAPS):
            total, at = group_reduce(sums[field], WARP, add), field * call.classes + j
            if own % WARP == 0:
                table[at] = total if is_first else table[at] + total
    cuda.syncthreads()


@inline
def dice(call: Record, formula: Any, storage: Any, gradient: bool) -> None:
    length, size, counted = call.sequence_length, OVERLAPS * call.classes, Sums(0.0, 0.0, 0, 0)
    part = int64(cuda.blockIdx.x)  # a piece of a sample
    while part < quotient(call.positions, length) * call.pieces:
        sample = quotient(part, call.pieces)
        begin = sample * length + (part - sample * call.pieces) * call.chunk
        end = min(begin + call.chunk, (sample + 1) * length)
        for start in range(begin, end, THREADS):
            position = start + cuda.threadIdx.x
            label = int64(label_of(call, position) if position < end else MASKED)
            if not gradient:
                counted = plus(counted, count_position(call, position, label))
                table = advanced(pointer(call.piece_results, float64), part * size)
                _add_overlaps(call, start, label, start == begin, table, storage)
            elif position < end:
                _write_gradient(
                    call, start, label, call.table + sample * size * storage.real_size, storage
                )
        part += cuda.gridDim.x
    if not gradient:
        finish(call, counted)
