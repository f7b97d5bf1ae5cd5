"""Dice with a softmax, on the tiles of the columns loop.

The forward pass adds up each class's overlaps. The backward pass gets the gradients of those sums
in the table, and computes the probabilities again.
"""

from typing import Any

from numba import float64, int32

from rawmask._backends.cpu.by_index import field_of
from rawmask._backends.cpu.column_passes import find_terms, write_gradient
from rawmask._backends.cpu.column_tiles import (
    LABEL_LOGIT,
    LABEL_SLOPE,
    LABEL_WEIGHT,
    LOSS,
    MAXIMUM,
    OTHER_WEIGHT,
    OTHERS,
    STATE_SIZE,
    STRIP,
    SUMS,
    WIDE_TILE,
    A,
    B,
    Tile,
    clear_state,
    term_at,
)
from rawmask._backends.cpu.intrinsics import add_in_any_order, fill
from rawmask._backends.cpu.tiles import read_float64
from rawmask._backends.jit import Pointer, Record, inline, interleaved
from rawmask._backends.jit.elementary import ONE, exp, log1p
from rawmask._backends.jit.intrinsics import advanced, local_array, pointer, quotient
from rawmask._backends.jit.overlaps import softmax_gradient
from rawmask._backends.jit.summary import partial_at
from rawmask._problem.record import CROSS_ENTROPY, FN, FP, KEPT_WEIGHT, OVERLAPS, TP
from rawmask._problem.shapes import MAX_DICE_CLASSES

BLOCK = STRIP * MAX_DICE_CLASSES
# In fields that Dice has no other use for: the label's probability, the others', and -log p.
P, Q, SURPRISE = LABEL_WEIGHT, OTHER_WEIGHT, LOSS


@inline
def chunk_range(call: Record, chunk: int) -> tuple[int, int, int]:
    """Its sample, and its positions, which are all of that sample."""
    sample, length = quotient(chunk, call.pieces), call.sequence_length
    begin = sample * length + (chunk - sample * call.pieces) * call.chunk
    return sample, begin, min(begin + call.chunk, (sample + 1) * length)


@interleaved
def _normalise(count: int, state: Pointer) -> None:
    for i in range(min(count, WIDE_TILE)):
        gap, others = state[MAXIMUM + i] - state[LABEL_LOGIT + i], state[OTHERS + i]
        own = exp(-gap)
        state[A + i] = reciprocal = ONE / (others + own)
        state[P + i], state[Q + i] = own * reciprocal, others * reciprocal
        state[SURPRISE + i] = gap + log1p(others + (own - ONE))


@inline
def _add_overlaps(
    call: Record, chunk: int, tile: Tile, weights: Pointer, formula: Any, storage: Any
) -> None:
    _, count, _, _, block, state, labels = tile
    table, n, zero = field_of(call, chunk, OVERLAPS, 0), call.classes, storage.real(0)
    for i in range(count):
        state[A + i] *= storage.real(weights[i])
    for i in range(count):
        label, weight = labels[i], weights[i]
        if label >= 0:
            table[TP * n + label] += weight * state[P + i]
            table[FN * n + label] += weight * state[Q + i]
            table[CROSS_ENTROPY * n + label] += weight * state[SURPRISE + i]
            table[KEPT_WEIGHT * n + label] += weight
    for j in range(n):  # in the block, a label's own term is 0
        total, terms = zero, advanced(block, j * call.tile_width)
        for i in range(count):
            share = state[A + i] * term_at(terms, state, i, formula)
            total = add_in_any_order(total, share if labels[i] >= 0 else zero)
        table[FP * n + j] += total


@inline
def _write_gradient(
    call: Record, of: Pointer, tile: Tile, weights: Pointer, formula: Any, storage: Any
) -> None:
    _, count, _, _, block, state, labels = tile
    n = call.classes
    fill(advanced(state, SUMS), count, 0)
    for j in range(n):
        of_fp, terms = of[FP * n + j], advanced(block, j * call.tile_width)
        for i in range(count):
            state[SUMS + i] += of_fp * term_at(terms, state, i, formula)
    for i in range(count):
        label, weight = max(labels[i], 0), storage.real(weights[i])
        of_p, of_cost = of[TP * n + label] - of[FN * n + label], of[CROSS_ENTROPY * n + label]
        rest = state[SUMS + i] * state[A + i]
        state[B + i], at_label = softmax_gradient(state[P + i], state[Q + i], rest, of_p, of_cost)
        state[A + i], state[LABEL_SLOPE + i] = state[A + i] * weight, at_label * weight
    write_gradient(call, tile, advanced(of, FP * n), formula, storage)


@inline
def dice(call: Record, first: int, last: int, formula: Any, storage: Any) -> None:
    block, state = local_array(storage.real, BLOCK), local_array(storage.real, STATE_SIZE)
    weights = local_array(float64, WIDE_TILE)
    clear_state(call, state)
    fill(weights, call.tile_width, 1.0)
    for chunk in range(first, last):
        partial, (sample, begin, end) = partial_at(call, chunk), chunk_range(call, chunk)
        partial.total, partial.invalid = 0.0, 0
        for start in range(begin, end, call.tile_width):
            count, labels = (
                min(call.tile_width, end - start),
                pointer(call.labels + 4 * start, int32),
            )
            if call.sample_weight.address:
                read_float64(call.sample_weight, start, count, weights)
            tile = Tile(start, count, False, labels, block, state, labels)
            find_terms(call, tile, formula, storage)
            _normalise(count, state)
            if call.is_backward:
                of = advanced(pointer(call.table, storage.real), sample * OVERLAPS * call.classes)
                _write_gradient(call, of, tile, weights, formula, storage)
            else:
                _add_overlaps(call, chunk, tile, weights, formula, storage)
