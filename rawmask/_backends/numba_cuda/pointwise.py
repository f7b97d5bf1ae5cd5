"""The pointwise loop.

Whole 16-byte vectors take the fast path when the layouts allow it; the elements after them, or
else all, take the path that reads any operand.
"""

from typing import Any

from numba import cuda, int32, uint8, uint16, uint32, uint64

from rawmask._backends.numba_cuda.intrinsics import keep_rolled
from rawmask._backends.numba_cuda.reduce import finish, report_bad_position
from rawmask._backends.numba_cuda.selection import sample_weight_of, select
from rawmask._backends.numba_cuda.storage import MAX_WIDTH, load, load_vector, store, store_vector
from rawmask._jit import Pointer, Real, Record, inline
from rawmask._jit.elementary import NAN
from rawmask._jit.intrinsics import bit_cast, local_array, pointer
from rawmask._jit.operands import (
    as_real,
    is_outside_domain,
    locate,
    parameters_of,
    real_or,
    sequence_scale,
)
from rawmask._jit.summary import gradient_scale
from rawmask._record import BAD_DATA, KEPT

# A thread adds this many terms in its own type before it moves their sum to float64.
TERMS_PER_SUM = 8


@inline
def _evaluate(call: Record, x: Real, y: Real, first: Real, formula: Any) -> tuple[Real, Real]:
    real = type(x)
    if is_outside_domain(formula, x, y):
        report_bad_position(call)
        return real(NAN), real(NAN)
    return formula.function(x, y, (first, parameters_of(call, real)[1]))


@inline
def _mask_bytes(mask: Record, position: int, width: int) -> int:
    """A byte for each of `width` positions, which is not 0 where the mask keeps."""
    if not mask.address:
        return ~uint64(0)
    address = locate(mask, position)
    if mask.strides[uint64(mask.axes - 1)] == 0:
        return ~uint64(0) if pointer(address, uint8)[0] else uint64(0)
    if width == 2:
        return uint64(pointer(address, uint16)[0])
    return uint64(pointer(address, uint32)[0]) if width == 4 else pointer(address, uint64)[0]


@inline
def _sentinel_bytes(call: Record, y: Pointer, storage: Any) -> int:
    """A byte of ones for each target that is a sentinel."""
    found = uint64(0)
    for i in range(storage.vector.width):
        found |= uint64(0xFF << 8 * i if call.ignores_nan and y[i] != y[i] else 0)
    for s in range(call.sentinel_count):
        keep_rolled()
        sentinel = storage.widen(bit_cast(storage.bits(call.sentinels[uint64(s)]), storage.element))
        for i in range(storage.vector.width):
            matches = bit_cast(y[i], storage.real_bits) == bit_cast(sentinel, storage.real_bits)
            found |= uint64(0xFF << 8 * i if matches else 0)
    return found


@inline
def _vector(
    call: Record, index: int, gain: Real, formula: Any, storage: Any, gradient: bool
) -> Real:
    """The sum of one vector's losses."""
    real, vector = storage.real, storage.vector
    x, y = local_array(real, MAX_WIDTH), local_array(real, MAX_WIDTH)
    for i in range(vector.width):
        x[i] = y[i] = 0
    position, total = index * vector.width, real(0)
    kept = _mask_bytes(call.mask, position, vector.width)
    if kept and call.target.address:
        load_vector(locate(call.target, position), y, vector)
        if call.sentinel_count or call.ignores_nan:
            kept &= ~_sentinel_bytes(call, y, storage)
    if kept:
        load_vector(locate(call.input, position), x, vector)
    slopes, losses = x, y  # each result takes its argument's register
    for i in range(vector.width):
        loss = slope = real(0)
        if uint8(kept >> uint64(8 * i)):
            loss, slope = _evaluate(call, x[i], y[i], parameters_of(call, real)[0], formula)
            slope *= gain
        total, losses[i], slopes[i] = total + loss, loss, slope
    if gradient:
        store_vector(locate(call.gradient, position), slopes, 0, vector)
    if call.values:
        for i in range(0, vector.width, storage.real_vector.width):
            store_vector(
                call.values + (position + i) * storage.real_size, losses, i, storage.real_vector
            )
    return total


@inline
def _element(
    call: Record, position: int, scale: Real, formula: Any, storage: Any, gradient: bool
) -> Real:
    """One position's weighted loss."""
    real, selection = storage.real, select(call, position, call.target.address != 0)
    loss = slope = real(NAN) if selection.state == BAD_DATA else real(0)
    if selection.state == KEPT:
        x = load(locate(call.input, position), storage)
        y = as_real(call.target, selection.target, real)
        first = real_or(call.pos_weight, position, parameters_of(call, real)[0])
        loss, slope = _evaluate(call, x, y, first, formula)
        weight = sample_weight_of(call, selection, real) * sequence_scale(call, position, real)
        loss *= weight
        if gradient:
            slope *= weight * scale * real_or(call.upstream, position, real(1))
    if gradient:
        store(locate(call.gradient, position), slope, storage)
    if call.values:
        pointer(call.values, real)[position] = loss
    return loss


@inline
def _grid_sum(
    term: Any,
    begin: int,
    end: int,
    call: Record,
    gain: Real,
    formula: Any,
    storage: Any,
    gradient: bool,
) -> float:
    """The sum of `term` over this thread's share of `begin` to `end`."""
    total, i = 0.0, begin + cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    while i < end:
        subtotal, terms = storage.real(0), int32(0)
        while terms < TERMS_PER_SUM and i < end:
            keep_rolled()
            subtotal += term(call, i, gain, formula, storage, gradient)
            terms, i = int32(terms + 1), i + cuda.gridDim.x * cuda.blockDim.x
        total += subtotal
    return total


@inline
def pointwise(call: Record, formula: Any, storage: Any, gradient: bool) -> None:
    real, width = storage.real, storage.vector.width
    vectors = call.positions // width if call.vectorised else 0
    scale = real(gradient_scale(call)) if gradient else real(0)
    gain = scale * real_or(call.upstream, 0, real(1)) if gradient and vectors else real(0)
    in_vectors = _grid_sum(_vector, 0, vectors, call, gain, formula, storage, gradient)
    rest = _grid_sum(
        _element, vectors * width, call.positions, call, scale, formula, storage, gradient
    )
    if not call.replay:
        finish(call, in_vectors + rest)
