"""The passes over the classes of one long row: its maximum, its statistics, and its gradient."""

from typing import NamedTuple

from numba import float64, int32

from rawmask._backends.cpu.intrinsics import add_in_any_order, larger, multiply_add
from rawmask._backends.cpu.row_tiles import exclude, logits_at, weights_at
from rawmask._backends.cpu.tiles import PART, SPARE, TILE, copy_strided, fetch_ahead
from rawmask._backends.cpu.vector_math import MODERATE, moderate_tanh
from rawmask._backends.jit import inline, interleaved
from rawmask._backends.jit.elementary import INFINITY, ONE, exp_nonpositive
from rawmask._backends.jit.formulas import times
from rawmask._backends.jit.intrinsics import address_of, advanced, is_float32, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Traits
from rawmask._backends.jit.logits import (
    Transform,
    logit_of,
    transform_of,
)
from rawmask._backends.jit.operands import class_weight_of, locate
from rawmask._backends.jit.softmax import RowGradient, Statistics, weighted_below_max
from rawmask._problem.catalogue import CAPPED
from rawmask._problem.record import CallRecord

KEPT_TERMS = 2**16  # exponentials that are kept for the gradient; later ones are computed again
DERIVATIVES = KEPT_TERMS + TILE + 48  # from a term to its logit's derivative, which a transform has
MOMENTS = 2 * DERIVATIVES  # from a term to its product with its below_max, for an entropy


class Visit(NamedTuple):
    row: int
    label: int
    classes: int  # that are allowed
    terms: Pointer  # exp(logit - maximum) for the first KEPT_TERMS classes, then a spare tile
    upcoming: int  # the address of the next row that will be read


@inline
def row_maximum(call: CallRecord, row: int, formula: Traits, storage: Storage) -> Real:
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
def find_class(call: CallRecord, row: int, value: Real, formula: Traits, storage: Storage) -> int:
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
def _derivatives_of(terms: Pointer, spare: Pointer, formula: Traits) -> Pointer:
    """Where a term only ever meets its derivative, their product is kept. That spares the cache."""
    return spare if formula.folds_derivatives else advanced(terms, DERIVATIVES)


@inline
def _fold(terms: Pointer, derivatives: Pointer, count: int) -> None:
    for i in range(count):
        terms[i] *= derivatives[i]


@interleaved
def _terms(
    x: Pointer,
    count: int,
    maximum: Real,
    out: Pointer,
    derivatives: Pointer,
    transform: Transform,
    formula: Traits,
    storage: Storage,
) -> None:
    for i in range(count):
        logit, derivative = logit_of(storage.widen(x[i]), transform, formula)
        out[i] = term = exp_nonpositive(logit - maximum)
        if formula.has_entropy:
            out[MOMENTS + i] = times(term, maximum - logit)
        if formula.transforms:
            derivatives[i] = derivative


@interleaved
def _moderate_terms(
    x: Pointer,
    count: int,
    maximum: Real,
    out: Pointer,
    derivatives: Pointer,
    transform: Transform,
    storage: Storage,
) -> bool:
    """Most logits lie well within their cap, where tanh takes a third of the work. Did these?"""
    (inner, outer), largest = transform, storage.real(0)
    for i in range(count):
        y = inner * storage.widen(x[i])
        tangent, largest = moderate_tanh(y), larger(largest, y * y)
        out[i] = exp_nonpositive(multiply_add(outer, tangent, -maximum))
        derivatives[i] = multiply_add(-tangent, tangent, ONE) * (inner * outer)
    return largest <= MODERATE**2


@inline
def _exponentials(
    x: Pointer,
    count: int,
    maximum: Real,
    out: Pointer,
    derivatives: Pointer,
    ahead: int,
    transform: Transform,
    formula: Traits,
    storage: Storage,
) -> None:
    # The two ways to a tanh may differ in the last bit. A tiny entropy or a high cap would show it.
    is_moderate = formula.transform == CAPPED and is_float32(storage.real)
    is_moderate &= not (formula.has_entropy or formula.has_high_cap)
    for part in range(0, count, PART):
        fetch_ahead(ahead + part * storage.size, PART * storage.size)
        logits, length, terms = advanced(x, part), min(PART, count - part), advanced(out, part)
        if formula.transforms and is_moderate:
            is_moderate = _moderate_terms(
                logits, length, maximum, terms, advanced(derivatives, part), transform, storage
            )
        if not is_moderate:
            _terms(
                logits,
                length,
                maximum,
                terms,
                advanced(derivatives, part),
                transform,
                formula,
                storage,
            )


@inline
def _label_logit(
    call: CallRecord, visit: Visit, formula: Traits, storage: Storage
) -> tuple[Real, Real]:
    address = locate(call.input, visit.row) + visit.label * call.input.step
    stored = storage.widen(pointer(address, storage.element)[0])
    return logit_of(stored, transform_of(call, storage.real), formula)


@inline
def scan(
    call: CallRecord, visit: Visit, maximum: Real, formula: Traits, storage: Storage
) -> tuple[Statistics, bool]:
    """The row's statistics, and whether it has a negative soft target. Fills the terms."""
    row, label, classes, terms, upcoming = visit
    real = storage.real
    transform = transform_of(call, real)
    spare, spare_weights = local_array(storage.element, TILE), local_array(float64, SPARE)
    zero, others, other_weight, below_max_sum, is_bad = real(0), 0.0, 0.0, 0.0, False
    label_weight = class_weight_of(call, label, real)
    for start in range(0, call.classes, TILE):
        count, own = min(TILE, call.classes - start), label - start
        x = logits_at(call, row, start, count, spare, formula, storage)
        out = _terms_at(terms, start if call.gradient.address else KEPT_TERMS)
        derivatives = _derivatives_of(out, local_array(real, TILE), formula)
        _exponentials(
            x,
            count,
            maximum,
            out,
            derivatives,
            upcoming + start * storage.size,
            transform,
            formula,
            storage,
        )
        if 0 <= own < count:
            out[own] = zero
        tile_terms, tile_weight, tile_below_max = zero, zero, zero
        for i in range(count):
            tile_terms = add_in_any_order(tile_terms, out[i])
            if formula.has_entropy:
                moment = out[MOMENTS + i]
                moment = zero if int32(i) == int32(own) else moment
                tile_below_max = add_in_any_order(tile_below_max, moment)
        if formula.folds_derivatives and call.gradient.address:
            _fold(out, derivatives, count)
        if formula.weighs_classes:
            weights = weights_at(call, row, start, count, classes, spare_weights, formula, storage)
            for i in range(count):
                weight = weights[i]
                below_max = maximum - logit_of(storage.widen(x[i]), transform, formula)[0]
                tile_below_max = add_in_any_order(
                    tile_below_max, weighted_below_max(weight, below_max, formula)
                )
                tile_weight = add_in_any_order(tile_weight, zero if i == own else weight)
                is_bad |= formula.is_soft & (weight < zero)
            if formula.is_soft and 0 <= own < count:
                label_weight = weights[own]
        others += tile_terms
        other_weight += tile_weight
        below_max_sum += tile_below_max

    label_logit, _ = _label_logit(call, visit, formula, storage)
    found = Statistics(
        maximum, label_logit, real(others), label_weight, real(other_weight), real(below_max_sum)
    )
    return found, is_bad


@inline
def write_gradient(
    call: CallRecord, visit: Visit, grad: RowGradient, formula: Traits, storage: Storage
) -> None:
    row, label, classes, terms, upcoming = visit
    element, size, step = storage.element, storage.size, call.gradient.step
    gradient = locate(call.gradient, row)
    _, label_derivative = _label_logit(call, visit, formula, storage)
    spare, spare_weights = local_array(element, TILE), local_array(float64, SPARE)
    for start in range(0, call.classes, TILE):
        count = min(TILE, call.classes - start)
        is_new = call.is_backward and call.saved_rows  # then the row was not scanned
        softmax = _terms_at(terms, KEPT_TERMS if is_new else start)
        derivatives = _derivatives_of(softmax, local_array(storage.real, TILE), formula)
        if is_new or start >= KEPT_TERMS:
            x = logits_at(call, row, start, count, spare, formula, storage)
            ahead, transform = upcoming + start * size, transform_of(call, storage.real)
            _exponentials(
                x, count, grad.maximum, softmax, derivatives, ahead, transform, formula, storage
            )
            if formula.folds_derivatives:
                _fold(softmax, derivatives, count)
        out = pointer(gradient + start * size, element) if step == size else spare
        weights = softmax
        if formula.weighs_classes:
            weights = weights_at(call, row, start, count, classes, spare_weights, formula, storage)
        for i in range(count):
            value = grad.per_term * softmax[i]
            if formula.weighs_classes:
                value = multiply_add(grad.per_term, softmax[i], grad.per_weight * weights[i])
            if formula.has_entropy:
                value = multiply_add(grad.per_moment, softmax[MOMENTS + i], value)
            if formula.transforms and not formula.folds_derivatives:
                value *= derivatives[i]
            out[i] = storage.narrow(value)
        own = label - start
        if 0 <= own < count:
            value = grad.at_label
            if formula.has_entropy:
                value += grad.per_moment * softmax[MOMENTS + own]
            out[own] = storage.narrow(value * label_derivative)
        if formula.masks_classes:
            exclude(call, row, start, count, out, out, element(0))
        if step != size:
            copy_strided(gradient + start * step, step, address_of(out), size, count, size)
