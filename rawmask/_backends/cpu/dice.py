"""Dice with a softmax, on the tiles of the columns loop.

The forward pass adds up each class's TP, FP and FN. The backward pass gets the gradients of
those sums, and computes the probabilities again.
"""

from numba import float64, int32

from rawmask._backends.cpu.by_index import field_of
from rawmask._backends.cpu.column_passes import find_terms, write_gradient
from rawmask._backends.cpu.column_tiles import (
    AT_LABEL,
    BELOW_MAX_SUM,
    FLAGS,
    LABEL_LOGIT,
    LABEL_WEIGHT,
    LOSS,
    MAXIMUM,
    OFFSET,
    OTHER_WEIGHT,
    OTHERS,
    PER_TERM,
    STATE_SIZE,
    STRIP,
    Tile,
    first_tile,
    term_at,
    tile_at,
)
from rawmask._backends.cpu.intrinsics import (
    add_in_any_order,
    choose,
    copy_bytes,
    fill,
    multiply_add,
)
from rawmask._backends.cpu.tiles import TILE, read_float64
from rawmask._backends.jit import inline, interleaved
from rawmask._backends.jit.dice import softmax_gradient
from rawmask._backends.jit.elementary import ONE, exp_nonpositive, log1p
from rawmask._backends.jit.intrinsics import address_of, advanced, local_array, pointer, quotient
from rawmask._backends.jit.kinds import Pointer, Storage, Traits
from rawmask._backends.jit.summary import partial_at
from rawmask._problem.record import CROSS_ENTROPY, DICE_FIELDS, FN, FP, KEPT_WEIGHT, TP, CallRecord
from rawmask._problem.tables import MAX_DICE_CLASSES

assert 8 * (STATE_SIZE + STRIP * MAX_DICE_CLASSES) <= FLAGS  # the largest block of any loop
# In fields that Dice has no other use for: the label's probability, the others', the sum of all
# terms less 1, and -log p.
P, Q, EXCESS, NLL = LABEL_WEIGHT, OTHER_WEIGHT, BELOW_MAX_SUM, LOSS


@inline
def chunk_range(call: CallRecord, chunk: int) -> tuple[int, int, int]:
    """Its sample, and its positions, which are all of that sample."""
    sample, length = quotient(chunk, call.pieces), call.sequence_length
    begin = sample * length + (chunk - sample * call.pieces) * call.chunk
    return sample, begin, min(begin + call.chunk, (sample + 1) * length)


@interleaved
def _normalise(count: int, state: Pointer) -> None:
    for i in range(min(count, TILE)):
        own = exp_nonpositive(state[LABEL_LOGIT + i] - state[MAXIMUM + i])
        others = state[OTHERS + i]
        state[PER_TERM + i] = reciprocal = ONE / (others + own)
        state[P + i], state[Q + i] = own * reciprocal, others * reciprocal
        state[EXCESS + i] = others + (own - ONE)


@interleaved
def _find_nlls(count: int, state: Pointer) -> None:
    for i in range(min(count, TILE)):
        below_max = state[MAXIMUM + i] - state[LABEL_LOGIT + i]
        state[NLL + i] = below_max + log1p(state[EXCESS + i])


@inline
def _weigh(count: int, state: Pointer, labels: Pointer, weights: Pointer) -> tuple[float, float]:
    """Apply the weights. Returns the sums of the cross-entropy and of the kept weights."""
    cost = kept = 0.0
    for i in range(min(count, TILE)):
        weight, is_kept = weights[i], labels[i] >= 0
        cost = add_in_any_order(cost, choose(is_kept, weight * state[NLL + i], 0))
        kept = add_in_any_order(kept, choose(is_kept, weight, 0))
        narrow = type(state[PER_TERM])(weight)
        state[PER_TERM + i] *= narrow
        state[P + i] *= narrow
        state[Q + i] *= narrow
    return cost, kept


@inline
def _add_sums(
    call: CallRecord,
    table: Pointer,
    tile: Tile,
    weights: Pointer,
    formula: Traits,
    storage: Storage,
) -> None:
    """Comparing every label with every class vectorises, where indexing by the label would not."""
    _, count, _, _, block, state, labels, _ = tile
    _find_nlls(count, state)
    n, (cost, kept) = call.classes, _weigh(count, state, labels, weights)
    if not call.class_weight.address:  # then only their sums over the classes matter
        table[CROSS_ENTROPY * n] += cost
        table[KEPT_WEIGHT * n] += kept
    for i in range(count if call.class_weight.address else 0):
        if labels[i] >= 0:
            table[CROSS_ENTROPY * n + labels[i]] += weights[i] * state[NLL + i]
            table[KEPT_WEIGHT * n + labels[i]] += weights[i]
    for j in range(n):  # in the block, a label's own term is 0
        tp = fp = fn = storage.real(0)
        terms = advanced(block, j * call.tile_width)
        for i in range(count):
            share = state[PER_TERM + i] * term_at(terms, state, i, formula)
            tp = add_in_any_order(tp, choose(labels[i] == int32(j), state[P + i], 0))
            fp = add_in_any_order(fp, choose(labels[i] >= 0, share, 0))
            fn = add_in_any_order(fn, choose(labels[i] == int32(j), state[Q + i], 0))
        table[TP * n + j] += tp
        table[FP * n + j] += fp
        table[FN * n + j] += fn


@inline
def _write_gradient(
    call: CallRecord, of: Pointer, tile: Tile, weights: Pointer, formula: Traits, storage: Storage
) -> None:
    _, count, _, _, block, state, labels, _ = tile
    n, of_costs = call.classes, local_array(storage.real, STRIP)
    fill(of_costs, STRIP, of[CROSS_ENTROPY * n])
    rests, of_ps = local_array(storage.real, STRIP), local_array(storage.real, STRIP)
    for part in range(0, count, STRIP):  # what lies past `count` is never used
        here = advanced(state, part)
        for i in range(STRIP):
            rests[i] = of_ps[i] = 0
        for j in range(n):
            of_fp, of_p = of[FP * n + j], of[TP * n + j] - of[FN * n + j]
            terms = advanced(block, j * call.tile_width + part)
            for i in range(STRIP):
                rests[i] = multiply_add(of_fp, term_at(terms, here, i, formula), rests[i])
                of_ps[i] = choose(labels[part + i] == int32(j), of_p, of_ps[i])
        for i in range(min(STRIP, count - part) if call.class_weight.address else 0):
            of_costs[i] = of[CROSS_ENTROPY * n + max(labels[part + i], 0)]
        for i in range(STRIP):
            rest, weight = rests[i] * here[PER_TERM + i], storage.real(weights[part + i])
            here[OFFSET + i], at_label = softmax_gradient(
                here[P + i], here[Q + i], rest, of_ps[i], of_costs[i]
            )
            here[PER_TERM + i], here[AT_LABEL + i] = here[PER_TERM + i] * weight, at_label * weight
    write_gradient(call, tile, advanced(of, FP * n), formula, storage)


@inline
def dice(call: CallRecord, first: int, last: int, formula: Traits, storage: Storage) -> None:
    labels, weights = local_array(int32, TILE), local_array(float64, TILE)
    empty = first_tile(call, local_array(int32, TILE), labels, formula, storage)
    fill(weights, call.tile_width, 1.0)
    for chunk in range(first, last):
        partial, (sample, begin, end) = partial_at(call, chunk), chunk_range(call, chunk)
        partial.total, partial.invalid = 0.0, 0
        for start in range(begin, end, call.tile_width):
            count = min(call.tile_width, end - start)
            copy_bytes(address_of(labels), call.labels + 4 * start, 4 * count)
            if call.sample_weight.address:
                read_float64(call.sample_weight, start, count, weights)
            tile = tile_at(empty, start, count)
            find_terms(call, tile, formula, storage)
            _normalise(count, tile.state)
            if call.is_backward:
                of = advanced(
                    pointer(call.table_gradient, storage.real), sample * DICE_FIELDS * call.classes
                )
                _write_gradient(call, of, tile, weights, formula, storage)
            else:
                _add_sums(
                    call, field_of(call, chunk, DICE_FIELDS, 0), tile, weights, formula, storage
                )
