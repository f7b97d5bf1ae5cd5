"""Dice with a softmax. One pass adds up each class's TP, FP and FN; the next gets their gradients.

A block takes a tile of pixels, and a group of threads takes each pixel's softmax in shared memory.
To add up, the threads change roles: each takes one class, over a slice of the tile's pixels.
"""

from numba import cuda, float64, int32, int64

from rawmask._backends.gpu.table_plan import PIXEL_REALS
from rawmask._backends.jit import inline
from rawmask._backends.jit.dice import softmax_gradient
from rawmask._backends.jit.elementary import INFINITY, NAN, ONE, exp_nonpositive, log1p
from rawmask._backends.jit.intrinsics import advanced, pointer, quotient
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Traits
from rawmask._backends.jit.operands import locate, row_weight
from rawmask._backends.numba_cuda.intrinsics import row_caches
from rawmask._backends.numba_cuda.reduce import add, group_reduce, maximum
from rawmask._backends.numba_cuda.row_passes import lane_of
from rawmask._backends.numba_cuda.selection import label_of
from rawmask._backends.numba_cuda.storage import load, store
from rawmask._backends.numba_cuda.summary import Sums, count_position, finish, plus
from rawmask._problem.record import (
    BAD,
    CROSS_ENTROPY,
    DICE_FIELDS,
    FN,
    FP,
    KEPT_WEIGHT,
    MASKED,
    TP,
    CallRecord,
)

# Shared memory holds PIXEL_REALS for each pixel, then its terms, and then the sums if they fit.
# A pixel adds its FP times `term[j]` to each class, and its other DICE_FIELDS to its label.
LABEL = DICE_FIELDS


@inline
def _pixels(call: CallRecord) -> int:
    return quotient(cuda.blockDim.x, call.group)


@inline
def _own_pixel(call: CallRecord) -> int:
    return quotient(cuda.threadIdx.x, call.group)


@inline
def _terms_at(call: CallRecord, pixel: int, storage: Storage) -> int:
    return (
        row_caches()
        + _pixels(call) * PIXEL_REALS * storage.real_size
        + pixel * call.group_cache_bytes
    )


@inline
def _softmax_at(
    call: CallRecord, row: int, label: int, of_fp: int, storage: Storage
) -> tuple[Real, ...]:
    """1 / sum, the label's p, q and nll, and the others' `p[j] * of_fp[j]`.

    It leaves `exp(x[j] - maximum)` in the pixel's terms, and 0 at the label. The whole warp must
    call it. A pixel that is not kept reads nothing.
    """
    real, lane, group, logits = storage.real, lane_of(call), call.group, locate(call.input, row)
    terms = pointer(_terms_at(call, _own_pixel(call), storage), real)
    classes = call.classes if label >= 0 else 0
    top, label_logit, others, rest = storage.lowest, real(0), real(0), real(0)
    for j in range(lane, classes, group):
        x = load(logits + j * call.input.step, storage)
        top, terms[j] = max(top, x), real(-INFINITY) if j == label else x
        label_logit = x if j == label else label_logit
    top = group_reduce(top, group, maximum)
    for j in range(lane, classes, group):
        terms[j] = term = exp_nonpositive(terms[j] - top)
        others, rest = others + term, rest + (term * pointer(of_fp, real)[j] if of_fp else rest)
    others, rest = group_reduce(others, group, add), group_reduce(rest, group, add)
    below_max = top - group_reduce(label_logit, group, add)
    own = exp_nonpositive(-below_max)
    reciprocal, nll = ONE / (others + own), below_max + log1p(others + (own - ONE))
    return reciprocal, own * reciprocal, others * reciprocal, nll, rest * reciprocal


@inline
def _write_gradient(
    call: CallRecord, row: int, end: int, label: int, table: int, storage: Storage
) -> None:
    real, n, out = storage.real, call.classes, locate(call.gradient, row)
    of, terms = pointer(table, real), pointer(_terms_at(call, _own_pixel(call), storage), real)
    of_fp = table + FP * n * storage.real_size
    reciprocal, p, q, _, rest = _softmax_at(call, row, label, of_fp, storage)
    if label < 0:
        for j in range(lane_of(call), n if row < end else 0, call.group):
            store(out + j * call.gradient.step, real(NAN if label == BAD else 0), storage)
        return
    of_p, weight = of[TP * n + label] - of[FN * n + label], row_weight(call, row, real)
    offset, at_label = softmax_gradient(p, q, rest, of_p, of[CROSS_ENTROPY * n + label])
    for j in range(lane_of(call), n, call.group):
        grad = at_label if j == label else terms[j] * reciprocal * (of[FP * n + j] + offset)
        store(out + j * call.gradient.step, weight * grad, storage)


@inline
def _describe_pixel(call: CallRecord, row: int, label: int, storage: Storage) -> None:
    real, own = storage.real, _own_pixel(call)
    reciprocal, p, q, nll, _ = _softmax_at(call, row, label, 0, storage)
    if label >= 0:
        weight = row_weight(call, row, real)
    else:
        weight, reciprocal, p, q, nll = real(NAN if label == BAD else 0), ONE, ONE, ONE, ONE
        for j in range(lane_of(call), call.classes, call.group):
            pointer(_terms_at(call, own, storage), real)[j] = 0
    if lane_of(call) == 0:
        pixel = advanced(pointer(row_caches(), real), own * PIXEL_REALS)
        pixel[TP], pixel[FP], pixel[FN] = weight * p, weight * reciprocal, weight * q
        pixel[CROSS_ENTROPY], pixel[KEPT_WEIGHT] = weight * nll, weight
        pixel[LABEL] = int32(max(label, 0))


@inline
def _add_tile(call: CallRecord, sums: Pointer, storage: Storage) -> None:
    """`sums` has DICE_FIELDS fields of (slices, classes). Each entry belongs to one thread."""
    real, n, slices = storage.real, call.classes, call.slices
    pixels = pointer(row_caches(), real)
    for entry in range(cuda.threadIdx.x, slices * n, cuda.blockDim.x):
        first, total = quotient(entry, n), real(0)
        for i in range(first, _pixels(call), slices):
            term = pointer(_terms_at(call, i, storage), real)[entry - first * n]
            total += pixels[i * PIXEL_REALS + FP] * term
        sums[FP * slices * n + entry] += total
    # The other fields take one addition for each pixel, so a thread takes all of a slice's classes.
    for own in range(cuda.threadIdx.x, DICE_FIELDS * slices, cuda.blockDim.x):
        first = quotient(own, DICE_FIELDS)
        field = own - first * DICE_FIELDS
        for i in range(first, 0 if field == FP else _pixels(call), slices):
            pixel = advanced(pixels, i * PIXEL_REALS)
            sums[(field * slices + first) * n + int32(pixel[LABEL])] += pixel[field]


@inline
def dice(call: CallRecord, formula: Traits, storage: Storage, gradient: bool) -> None:
    n = call.classes
    length = call.sequence_length
    thread = cuda.threadIdx.x
    threads = cuda.blockDim.x
    size, counted = DICE_FIELDS * n, Sums(0.0, 0.0, 0, 0)
    for part in range(cuda.blockIdx.x, call.samples * call.pieces, cuda.gridDim.x):
        sample = quotient(part, call.pieces)  # of which this part is a piece
        begin = sample * length + (part - sample * call.pieces) * call.chunk
        end = min(begin + call.chunk, (sample + 1) * length)
        table = call.piece_results + 8 * part * size
        on_chip = _terms_at(call, _pixels(call), storage)
        sums = pointer(on_chip if call.sums_on_chip else table, float64)
        for i in range(thread, 0 if gradient else size * call.slices, threads):
            sums[i] = 0

        for start in range(begin, end, _pixels(call)):
            row = start + _own_pixel(call)
            label = int64(label_of(call, row, formula) if row < end else MASKED)
            if gradient:
                of = call.table_gradient + sample * size * storage.real_size
                _write_gradient(call, row, end, label, of, storage)
                continue
            if lane_of(call) == 0:
                counted = plus(counted, count_position(call, row, label))
            _describe_pixel(call, row, label, storage)
            cuda.syncthreads()
            _add_tile(call, sums, storage)
            cuda.syncthreads()
        if gradient or not call.sums_on_chip:
            continue

        for i in range(thread, size, threads):
            field, total = quotient(i, n), 0.0
            for k in range(call.slices):
                total += sums[(field * (call.slices - 1) + k) * n + i]
            pointer(table, float64)[i] = total
        cuda.syncthreads()
    if not gradient:
        finish(call, counted)
