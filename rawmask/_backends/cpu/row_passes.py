"""The passes over the classes of one long row: its maximum, its statistics, and its gradient."""

from typing import Any, NamedTuple

from numba import float64, int32

from rawmask._backends.cpu.intrinsics import add_in_any_order, fill, larger, multiply_add
from rawmask._backends.cpu.tiles import PART, SPARE, TILE, as_reals, copy_strided, fetch_ahead
from rawmask._backends.jit import Pointer, Real, Record, inline, interleaved
from rawmask._backends.jit.elementary import INFINITY, exp
from rawmask._backends.jit.intrinsics import address_of, advanced, local_array, pointer
from rawmask._backends.jit.logits import Transform, logit_of, transform_of
from rawmask._backends.jit.operands import class_weight_of, load_real, locate
from rawmask._backends.jit.softmax import Slope, Statistics, weighted_gap

KEPT_TERMS = 2**16  # exponentials that are kept for the gradient; later ones are computed again
SLOPES = KEPT_TERMS + TILE + 48  # from a term to its logit's slope, which a transform has
TERMS_AND_SPARE = 2 * SLOPES


class Visit(NamedTuple):
    row: int
    label: int
    terms: Pointer  # exp(logit - maximum) for the first KEPT_TERMS classes, then a spare tile
    upcoming: int  # the address of the next row that will be read


@inline
def _tile(operand: Record, row: int, start: int, count: int, spare: int) -> int:
    """The address of these classes side by side: where they lie, or else copied to `spare`."""
    source, size = row + start * operand.step, operand.itemsize
    if operand.step == size:
        return source
    copy_strided(spare, size, source, operand.step, count, size)
    return spare


@inline
def _logits(
    call: Record, row: int, start: int, count: int, spare: Pointer, storage: Any
) -> Pointer:
    return pointer(_tile(call.input, row, start, count, address_of(spare)), storage.element)


@inline
def _weights(
    call: Record, row: int, start: int, count: int, spare: Pointer, formula: Any, storage: Any
) -> Pointer:
    """The soft targets or the class weights, as reals."""
    operand = call.target if formula.is_soft else call.class_weight
    reals = pointer(address_of(spare), storage.real)
    if operand.address == 0:
        fill(reals, count, 1)
        return reals
    source = _tile(operand, locate(operand, row), start, count, address_of(spare) + 8 * TILE)
    return as_reals(operand, source, count, reals, storage)


@inline
def row_maximum(call: Record, logits: int, storage: Any) -> Real:
    """Of the stored numbers, which every transform keeps in order.

    A NaN may go unnoticed here, but not in the sum of the exponentials.
    """
    best, spare = storage.real(-INFINITY), local_array(storage.element, TILE)
    for start in range(0, call.classes, TILE):
        count = min(TILE, call.classes - start)
        x = _logits(call, logits, start, count, spare, storage)
        for i in range(count):
            best = larger(best, storage.widen(x[i]))
    return best


@inline
def find_class(call: Record, logits: int, value: Real, storage: Any) -> int:
    """The first class whose logit is `value`; for a NaN, any class."""
    spare = local_array(storage.element, TILE)
    for start in range(0, call.classes, TILE):
        count = min(TILE, call.classes - start)
        x, found = _logits(call, logits, start, count, spare, storage), int32(TILE)
        for i in range(count):
            found = min(found, int32(i if storage.widen(x[i]) == value else TILE))
        if found < TILE:
            return start + found
    return 0


@inline
def _terms_at(terms: Pointer, start: int) -> Pointer:
    return advanced(terms, min(start, KEPT_TERMS))


@interleaved
def _exponentials(
    x: Pointer,
    count: int,
    maximum: Real,
    out: Pointer,
    ahead: int,
    transform: Transform,
    formula: Any,
    storage: Any,
) -> None:
    for part in range(0, count, PART):
        fetch_ahead(ahead + part * storage.size, PART * storage.size)
        for i in range(part, min(part + PART, count)):
            logit, slope = logit_of(storage.widen(x[i]), transform, formula)
            out[i] = exp(logit - maximum)
            if formula.transforms:
                out[SLOPES + i] = slope


@inline
def scan(
    call: Record, visit: Visit, maximum: Real, formula: Any, storage: Any
) -> tuple[Statistics, bool]:
    """The row's statistics, and whether it has a negative soft target. Fills the terms."""
    row, label, terms, upcoming = visit
    real, logits = storage.real, locate(call.input, row)
    transform = transform_of(call, real)
    spare, spare_weights = local_array(storage.element, TILE), local_array(float64, SPARE)
    zero, others, other_weight, weighted_gaps, is_bad = real(0), 0.0, 0.0, 0.0, False
    for start in range(0, call.classes, TILE):
        count, own = min(TILE, call.classes - start), label - start
        x = _logits(call, logits, start, count, spare, storage)
        out = _terms_at(terms, start if call.gradient.address else KEPT_TERMS)
        _exponentials(
            x, count, maximum, out, upcoming + start * storage.size, transform, formula, storage
        )
        if 0 <= own < count:
            out[own] = zero
        tile_terms, tile_weight, tile_weighted_gaps = zero, zero, zero
        for i in range(count):
            tile_terms = add_in_any_order(tile_terms, out[i])
        if formula.weighs_classes:
            weights = _weights(call, row, start, count, spare_weights, formula, storage)
            for i in range(count):
                weight = weights[i]
                gap = maximum - logit_of(storage.widen(x[i]), transform, formula)[0]
                tile_weighted_gaps = add_in_any_order(
                    tile_weighted_gaps, weighted_gap(weight, gap, formula)
                )
                tile_weight = add_in_any_order(tile_weight, zero if i == own else weight)
                is_bad |= formula.is_soft & (weight < zero)
        others += tile_terms
        other_weight += tile_weight
        weighted_gaps += tile_weighted_gaps

    stored = pointer(logits + label * call.input.step, storage.element)[0]
    label_logit, _ = logit_of(storage.widen(stored), transform, formula)
    if formula.is_soft:
        weight = load_real(call.target, locate(call.target, row) + label * call.target.step, real)
    else:
        weight = class_weight_of(call, label, real)
    found = Statistics(
        maximum, label_logit, real(others), weight, real(other_weight), real(weighted_gaps)
    )
    return found, is_bad


@inline
def write_gradient(call: Record, visit: Visit, slope: Slope, formula: Any, storage: Any) -> None:
    row, label, terms, upcoming = visit
    element, size, step = storage.element, storage.size, call.gradient.step
    logits, gradient = locate(call.input, row), locate(call.gradient, row)
    spare, spare_weights = local_array(element, TILE), local_array(float64, SPARE)
    for start in range(0, call.classes, TILE):
        count = min(TILE, call.classes - start)
        is_new = call.is_backward and call.slopes  # then the row was not scanned
        softmax = _terms_at(terms, KEPT_TERMS if is_new else start)
        if is_new or start >= KEPT_TERMS:
            x = _logits(call, logits, start, count, spare, storage)
            ahead, transform = upcoming + start * size, transform_of(call, storage.real)
            _exponentials(x, count, slope.maximum, softmax, ahead, transform, formula, storage)
        out = pointer(gradient + start * size, element) if step == size else spare
        weights = softmax
        if formula.weighs_classes:
            weights = _weights(call, row, start, count, spare_weights, formula, storage)
        for i in range(count):
            value = slope.a * softmax[i]
            if formula.weighs_classes:
                value = multiply_add(slope.a, softmax[i], slope.b * weights[i])
            out[i] = storage.narrow(value * softmax[SLOPES + i] if formula.transforms else value)
        own = label - start
        if 0 <= own < count:
            value = slope.label * softmax[SLOPES + own] if formula.transforms else slope.label
            out[own] = storage.narrow(value)
        if step != size:
            copy_strided(gradient + start * step, step, address_of(out), size, count, size)
