"""The passes over the classes of one long row: its maximum, its statistics, and its gradient."""

from typing import Any, NamedTuple

from numba import float64, int32

from rawmask._backends.cpu.intrinsics import add_in_any_order, larger, multiply_add
from rawmask._backends.cpu.row_tiles import exclude, logits_at, weights_at
from rawmask._backends.cpu.tiles import PART, SPARE, TILE, copy_strided, fetch_ahead
from rawmask._backends.cpu.vector_math import MODERATE, moderate_tanh
from rawmask._backends.jit import Pointer, Real, Record, inline, interleaved
from rawmask._backends.jit.elementary import INFINITY, ONE, exp
from rawmask._backends.jit.formulas import times
from rawmask._backends.jit.intrinsics import address_of, advanced, is_float32, local_array, pointer
from rawmask._backends.jit.logits import (
    Transform,
    logit_of,
    transform_of,
)
from rawmask._backends.jit.operands import class_weight_of, locate
from rawmask._backends.jit.softmax import Slope, Statistics, weighted_gap
from rawmask._problem.catalogue import CAPPED

KEPT_TERMS = 2**16  # exponentials that are kept for the gradient; later ones are computed again
SLOPES = KEPT_TERMS + TILE + 48  # from a term to its logit's slope, which a transform has
MOMENTS = 2 * SLOPES  # from a term to its product with its gap, for an entropy


class Visit(NamedTuple):
    row: int
    label: int
    classes: int  # that are allowed
    terms: Pointer  # exp(logit - maximum) for the first KEPT_TERMS classes, then a spare tile
    upcoming: int  # the address of the next row that will be read


@inline
def row_maximum(call: Record, row: int, formula: Any, storage: Any) -> Real:
    """Of the stored numbers, which every transform keeps in order.

    A NaN may go unnoticed here, but not in the sum of the exponentials.
    """
    best, spare = storage.real(-INFINITY), local_array(storage.element, TILE)
    for start in range(0, call.classes, TILE):
        count = min(TILE, call.classes - start)
        x = logits_at(call, row, start, count, spare, formula, storage)
        for i in range(count):
            best = larger(best, storage.widen(x[i]))
    return best


@inline
def find_class(call: Record, row: int, value: Real, formula: Any, storage: Any) -> int:
    """The first class whose logit is `value`; for a NaN, any class."""
    spare = local_array(storage.element, TILE)
    for start in range(0, call.classes, TILE):
        count = min(TILE, call.classes - start)
        x, found = logits_at(call, row, start, count, spare, formula, storage), int32(TILE)
        for i in range(count):
            found = min(found, int32(i if storage.widen(x[i]) == value else TILE))
        if found < TILE:
            return start + found
    return 0


@inline
def _terms_at(terms: Pointer, start: int) -> Pointer:
    return advanced(terms, min(start, KEPT_TERMS))


@inline
def _slopes_of(terms: Pointer, spare: Pointer, formula: Any) -> Pointer:
    """Where a term only ever meets its slope, their product is kept. That spares the cache."""
    return spare if formula.folds_slopes else advanced(terms, SLOPES)


@inline
def _fold(terms: Pointer, slopes: Pointer, count: int) -> None:
    for i in range(count):
        terms[i] *= slopes[i]


@interleaved
def _terms(
    x: Pointer,
    count: int,
    maximum: Real,
    out: Pointer,
    slopes: Pointer,
    transform: Transform,
    formula: Any,
    storage: Any,
) -> None:
    for i in range(count):
        logit, slope = logit_of(storage.widen(x[i]), transform, formula)
        out[i] = term = exp(logit - maximum)
        if formula.has_entropy:
            out[MOMENTS + i] = times(term, maximum - logit)
        if formula.transforms:
            slopes[i] = slope


@interleaved
def _moderate_terms(
    x: Pointer,
    count: int,
    maximum: Real,
    out: Pointer,
    slopes: Pointer,
    transform: Transform,
    storage: Any,
) -> bool:
    """Most logits lie well within their cap, where tanh takes a third of the work. Did these?"""
    (inner, outer), largest = transform, storage.real(0)
    for i in range(count):
        y = inner * storage.widen(x[i])
        tangent, largest = moderate_tanh(y), larger(largest, y * y)
        out[i] = exp(multiply_add(outer, tangent, -maximum))
        slopes[i] = multiply_add(-tangent, tangent, ONE) * (inner * outer)
    return largest <= MODERATE**2


@inline
def _exponentials(
    x: Pointer,
    count: int,
    maximum: Real,
    out: Pointer,
    slopes: Pointer,
    ahead: int,
    transform: Transform,
    formula: Any,
    storage: Any,
) -> None:
    # The two ways to a tanh may differ in the last bit, which a tiny entropy would show.
    is_moderate = (
        formula.transform == CAPPED and is_float32(storage.real) and not formula.has_entropy
    )
    for part in range(0, count, PART):
        fetch_ahead(ahead + part * storage.size, PART * storage.size)
        logits, length, terms = advanced(x, part), min(PART, count - part), advanced(out, part)
        if formula.transforms and is_moderate:
            is_moderate = _moderate_terms(
                logits, length, maximum, terms, advanced(slopes, part), transform, storage
            )
        if not is_moderate:
            _terms(
                logits, length, maximum, terms, advanced(slopes, part), transform, formula, storage
            )


@inline
def _label_logit(call: Record, visit: Visit, formula: Any, storage: Any) -> tuple[Real, Real]:
    address = locate(call.input, visit.row) + visit.label * call.input.step
    stored = storage.widen(pointer(address, storage.element)[0])
    return logit_of(stored, transform_of(call, storage.real), formula)


@inline
def scan(
    call: Record, visit: Visit, maximum: Real, formula: Any, storage: Any
) -> tuple[Statistics, bool]:
    """The row's statistics, and whether it has a negative soft target. Fills the terms."""
    row, label, classes, terms, upcoming = visit
    real = storage.real
    transform = transform_of(call, real)
    spare, spare_weights = local_array(storage.element, TILE), local_array(float64, SPARE)
    zero, others, other_weight, weighted_gaps, is_bad = real(0), 0.0, 0.0, 0.0, False
    label_weight = class_weight_of(call, label, real)
    for start in range(0, 0 if formula.picks_label else call.classes, TILE):
        count, own = min(TILE, call.classes - start), label - start
        x = logits_at(call, row, start, count, spare, formula, storage)
        out = _terms_at(terms, start if call.gradient.address else KEPT_TERMS)
        slopes = _slopes_of(out, local_array(real, TILE), formula)
        _exponentials(
            x,
            count,
            maximum,
            out,
            slopes,
            upcoming + start * storage.size,
            transform,
            formula,
            storage,
        )
        if 0 <= own < count:
            out[own] = zero
        tile_terms, tile_weight, tile_weighted_gaps = zero, zero, zero
        for i in range(count):
            tile_terms = add_in_any_order(tile_terms, out[i])
            if formula.has_entropy:
                moment = out[MOMENTS + i]
                moment = zero if int32(i) == int32(own) else moment
                tile_weighted_gaps = add_in_any_order(tile_weighted_gaps, moment)
        if formula.folds_slopes and call.gradient.address:
            _fold(out, slopes, count)
        if formula.weighs_classes:
            weights = weights_at(call, row, start, count, classes, spare_weights, formula, storage)
            for i in range(count):
                weight = weights[i]
                gap = maximum - logit_of(storage.widen(x[i]), transform, formula)[0]
                tile_weighted_gaps = add_in_any_order(
                    tile_weighted_gaps, weighted_gap(weight, gap, formula)
                )
                tile_weight = add_in_any_order(tile_weight, zero if i == own else weight)
                is_bad |= formula.is_soft & (weight < zero)
            if formula.is_soft and 0 <= own < count:
                label_weight = weights[own]
        others += tile_terms
        other_weight += tile_weight
        weighted_gaps += tile_weighted_gaps

    label_logit, _ = _label_logit(call, visit, formula, storage)
    found = Statistics(
        maximum, label_logit, real(others), label_weight, real(other_weight), real(weighted_gaps)
    )
    return found, is_bad


@inline
def write_gradient(call: Record, visit: Visit, slope: Slope, formula: Any, storage: Any) -> None:
    row, label, classes, terms, upcoming = visit
    element, size, step = storage.element, storage.size, call.gradient.step
    gradient = locate(call.gradient, row)
    _, label_slope = _label_logit(call, visit, formula, storage)
    spare, spare_weights = local_array(element, TILE), local_array(float64, SPARE)
    for start in range(0, call.classes, TILE):
        count = min(TILE, call.classes - start)
        is_new = call.is_backward and call.slopes  # then the row was not scanned
        softmax = _terms_at(terms, KEPT_TERMS if is_new else start)
        slopes = _slopes_of(softmax, local_array(storage.real, TILE), formula)
        if is_new or start >= KEPT_TERMS:
            x = logits_at(call, row, start, count, spare, formula, storage)
            ahead, transform = upcoming + start * size, transform_of(call, storage.real)
            _exponentials(
                x, count, slope.maximum, softmax, slopes, ahead, transform, formula, storage
            )
            if formula.folds_slopes:
                _fold(softmax, slopes, count)
        out = pointer(gradient + start * size, element) if step == size else spare
        weights = softmax
        if formula.weighs_classes:
            weights = weights_at(call, row, start, count, classes, spare_weights, formula, storage)
        for i in range(count):
            value = slope.a * softmax[i]
            if formula.weighs_classes:
                value = multiply_add(slope.a, softmax[i], slope.b * weights[i])
            if formula.has_entropy:
                value = multiply_add(slope.b, softmax[MOMENTS + i], value)
            if formula.transforms and not formula.folds_slopes:
                value *= slopes[i]
            out[i] = storage.narrow(value)
        own = label - start
        if 0 <= own < count:
            value = slope.label
            if formula.has_entropy:
                value += slope.b * softmax[MOMENTS + own]
            out[own] = storage.narrow(value * label_slope)
        if formula.masks_classes:
            exclude(call, row, start, count, out, out, element(0))
        if step != size:
            copy_strided(gradient + start * step, step, address_of(out), size, count, size)
