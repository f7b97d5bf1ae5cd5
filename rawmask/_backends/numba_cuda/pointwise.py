"""The pointwise loop.

Whole 16-byte vectors take the fast path when the layouts allow it; the elements after them, or
else all, take the path that reads any operand.
"""

from collections.abc import Callable

from numba import cuda, float64, int32, int64, uint8, uint16, uint32, uint64

from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import NAN
from rawmask._backends.jit.intrinsics import bit_cast, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Traits
from rawmask._backends.jit.operands import (
    as_real,
    is_outside_domain,
    locate,
    parameters_of,
    quotient,
    real_or,
    sequence_scale,
)
from rawmask._backends.jit.summary import gradient_scale
from rawmask._backends.numba_cuda.intrinsics import keep_rolled
from rawmask._backends.numba_cuda.selection import sample_weight_of, select
from rawmask._backends.numba_cuda.storage import MAX_WIDTH, load, load_vector, store, store_vector
from rawmask._backends.numba_cuda.summary import Sums, finish
from rawmask._problem.record import BAD_DATA, DROPPED, KEPT, CallRecord, Operand

# A thread adds this many terms in its own type before it moves their sum to float64.
TERMS_PER_SUM = 8

Term = tuple[Real, float, int, int]  # the weighted loss, the weight, and the kept and bad positions


@inline
def _evaluate(
    call: CallRecord, x: Real, y: Real, first: Real, formula: Traits
) -> tuple[Real, Real, bool]:
    """The loss, its grad, and whether the data are bad."""
    real = type(x)
    if is_outside_domain(formula, x, y, first):
        return real(NAN), real(NAN), True
    loss, grad, second_grad = formula.function(x, y, (first, *parameters_of(call, real)[1:]))
    loss = second_grad if formula.second_gradient else loss
    return loss, grad, False


@inline
def _second_output(call: CallRecord, formula: Traits) -> int:
    """No launch needs both, so the two share their registers."""
    return call.second_gradient if formula.second_gradient else call.values


@inline
def _mask_bytes(mask: Operand, position: int, width: int) -> int:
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
def _sentinel_bytes(call: CallRecord, y: Pointer, storage: Storage) -> int:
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
    call: CallRecord,
    index: int,
    grad_factor: Real,
    formula: Traits,
    storage: Storage,
    gradient: bool,
) -> Term:
    real, vector = storage.real, storage.vector
    x, y = local_array(real, MAX_WIDTH), local_array(real, MAX_WIDTH)
    for i in range(vector.width):
        x[i] = y[i] = 0
    position, total = index * vector.width, real(0)
    if gradient and formula.by_index:
        grad_factor = real(call.grad_scale) * real_or(
            call.upstream, position, real(1)
        )  # never in a mean
    kept = _mask_bytes(call.mask, position, vector.width)
    if kept and call.target.address:
        load_vector(locate(call.target, position), y, vector)
        if call.sentinel_count or call.ignores_nan:
            kept &= ~_sentinel_bytes(call, y, storage)
    if kept:
        load_vector(locate(call.input, position), x, vector)
    count = invalid = int32(0)
    grads, losses = x, y  # each result takes its argument's register
    for i in range(vector.width):
        loss = grad = real(0)
        if uint8(kept >> uint64(8 * i)):
            loss, grad, is_bad = _evaluate(call, x[i], y[i], parameters_of(call, real)[0], formula)
            grad, count, invalid = grad * grad_factor, int32(count + 1), int32(invalid + is_bad)
            if formula.second_gradient:
                loss *= grad_factor
        total, losses[i], grads[i] = total + loss, loss, grad
    if gradient:
        store_vector(locate(call.gradient, position), grads, 0, vector)
    if _second_output(call, formula):
        for i in range(0, vector.width, storage.real_vector.width):
            store_vector(
                _second_output(call, formula) + (position + i) * storage.real_size,
                losses,
                i,
                storage.real_vector,
            )
    return total, count, count, invalid


@inline
def _element(
    call: CallRecord, position: int, scale: Real, formula: Traits, storage: Storage, gradient: bool
) -> Term:
    real, selection = storage.real, select(call, position, call.target.address != 0)
    loss = grad = real(NAN) if selection.state == BAD_DATA else real(0)
    counted, is_bad = 0.0, selection.state == BAD_DATA
    if selection.state == KEPT:
        counted = sample_weight_of(call, selection, float64)
        uncounted = real_or(call.weight, position, real(1)) if formula.has_weight else real(1)
        if uncounted > 0:
            x = load(locate(call.input, position), storage)
            y = as_real(call.target, selection.target, real)
            first = real_or(call.parameter, position, parameters_of(call, real)[0])
            loss, grad, is_bad = _evaluate(call, x, y, first, formula)
            weight = sample_weight_of(call, selection, real) * uncounted
            weight *= sequence_scale(call, position, real)
            grad_factor = (
                weight * scale * real_or(call.upstream, position, real(1)) if gradient else weight
            )
            loss = loss * (grad_factor if formula.second_gradient else weight)
            grad = grad * grad_factor
        elif uncounted != 0:
            loss, grad, is_bad = real(NAN), real(NAN), True
    if gradient:
        store(locate(call.gradient, position), grad, storage)
    if _second_output(call, formula):
        pointer(_second_output(call, formula), real)[position] = loss
    return loss, counted, int32(selection.state != DROPPED), int32(is_bad)


@inline
def _grid_sum(
    term: Callable[..., Term],
    is_weighted: bool,
    sums: Sums,
    begin: int,
    end: int,
    call: CallRecord,
    grad_factor: Real,
    formula: Traits,
    storage: Storage,
    gradient: bool,
) -> Sums:
    """`sums`, plus `term` over this thread's share of `begin` to `end`."""
    total, weight, kept, invalid = sums.total, sums.weight, int32(sums.kept), int32(sums.invalid)
    i = begin + uint32(cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x)
    while i < end:
        subtotal, terms = storage.real(0), int32(0)
        while terms < TERMS_PER_SUM and i < end:
            keep_rolled()
            own = term(call, i, grad_factor, formula, storage, gradient)
            subtotal = subtotal + own[0]
            kept = int32(kept + own[2])
            invalid = int32(invalid + own[3])
            if is_weighted:
                weight += own[1]
            terms, i = int32(terms + 1), i + uint32(cuda.gridDim.x * cuda.blockDim.x)
        total += subtotal
    return Sums(total, weight if is_weighted else float64(kept), int64(kept), int64(invalid))


@inline
def pointwise(call: CallRecord, formula: Traits, storage: Storage, gradient: bool) -> None:
    real, width = storage.real, storage.vector.width
    vectors = quotient(call.positions, width) if call.vectorised else 0
    scale = real(gradient_scale(call)) if gradient else real(0)
    grad_factor = scale * real_or(call.upstream, 0, real(1)) if gradient and vectors else real(0)
    sums = Sums(0.0, 0.0, 0, 0)
    sums = _grid_sum(
        _vector, False, sums, 0, vectors, call, grad_factor, formula, storage, gradient
    )
    sums = _grid_sum(
        _element,
        True,
        sums,
        vectors * width,
        call.positions,
        call,
        scale,
        formula,
        storage,
        gradient,
    )
    if not call.is_backward:
        finish(call, sums)
