"""The loop for short rows and for images: vectors run across positions, not classes.

A tile of positions is copied into a (classes, positions) block that stays in the cache, so memory
is read once whatever the layout. Recomputing from that block is cheaper than saving statistics,
so the backward pass is this same loop.
"""

from numba import float64, int32

from rawmask._backends.cpu import column_pairs, column_picks
from rawmask._backends.cpu.by_index import add_tile, totals_of
from rawmask._backends.cpu.column_passes import find_terms, write_gradient
from rawmask._backends.cpu.column_tiles import (
    ALLOWED,
    AT_LABEL,
    BELOW_MAX_SUM,
    FIRST_MAXIMUM,
    LABEL_LOGIT,
    LABEL_WEIGHT,
    LOSS,
    LOWEST_WEIGHT,
    MAXIMUM,
    OTHER_WEIGHT,
    OTHERS,
    PER_MOMENT,
    PER_TERM,
    PER_WEIGHT,
    Tile,
    find_flags,
    first_tile,
    tile_at,
)
from rawmask._backends.cpu.count import count_rows
from rawmask._backends.cpu.intrinsics import add_in_any_order, choose, copy_bytes, fill
from rawmask._backends.cpu.selection import is_weighted, weigh
from rawmask._backends.cpu.tiles import TILE, gather, read_float64, to_float64
from rawmask._backends.cpu.transposition import GROUP
from rawmask._backends.jit import inline, interleaved, pairs
from rawmask._backends.jit.intrinsics import address_of, advanced, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Storage, Traits
from rawmask._backends.jit.operands import class_weight_of, locate, real_or
from rawmask._backends.jit.softmax import (
    Saved,
    Statistics,
    evaluate_row,
    nothing_saved,
    save_row,
    stats_gradient,
    stats_of,
)
from rawmask._backends.jit.summary import gradient_scale, partial_at
from rawmask._problem.record import CallRecord

_PLANES_ROOM = 4 * TILE


@inline
def _compact(
    call: CallRecord, tile: Tile, kept: int, weights: Pointer, grad_factors: Pointer
) -> Tile:
    """Move the kept rows together, so that the masked ones are neither read nor computed."""
    start, count, _, places, _, _, labels, _ = tile
    takes_all, kept = kept < GROUP, 0  # too few to transpose
    for i in range(count):  # without a branch, which a random mask would mispredict
        label = labels[i]
        places[kept], labels[kept] = i, label
        kept += (label >= 0) | takes_all
    if is_weighted(call):
        for i in range(kept):
            weights[i], grad_factors[i] = weights[places[i]], grad_factors[places[i]]
    return tile_at(tile, start, kept)


@inline
def _statistics(state: Pointer, i: int) -> Statistics:
    return Statistics(
        state[MAXIMUM + i],
        state[LABEL_LOGIT + i],
        state[OTHERS + i],
        state[LABEL_WEIGHT + i],
        state[OTHER_WEIGHT + i],
        state[BELOW_MAX_SUM + i],
    )


@interleaved
def _evaluate(call: CallRecord, count: int, state: Pointer, formula: Traits) -> None:
    for i in range(min(count, TILE)):  # which tells LLVM that the fields never overlap
        classes = state[ALLOWED + i] if formula.masks_classes else call.classes
        state[LOSS + i], saved = evaluate_row(call, formula, _statistics(state, i), classes)
        _, state[PER_TERM + i], state[PER_WEIGHT + i], state[AT_LABEL + i] = saved


@inline
def _saved(state: Pointer, i: int) -> Saved:
    return state[MAXIMUM + i], state[PER_TERM + i], state[PER_WEIGHT + i], state[AT_LABEL + i]


@inline
def _compute(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    """Each slot's loss and what is saved of it, before any weight."""
    if formula.masks_classes:
        find_flags(call, tile, formula)
    if formula.is_pair:
        column_pairs.compute(call, tile, formula, storage)
        return
    if call.class_weight.address:
        for i in range(tile.length):
            label = max(tile.labels[i], 0)
            tile.state[LABEL_WEIGHT + i] = class_weight_of(call, label, storage.real)
    if formula.picks_label:
        column_picks.pick(call, tile, storage)
    else:
        find_terms(call, tile, formula, storage)
    _evaluate(call, tile.length, tile.state, formula)


@inline
def _save_rows(call: CallRecord, tile: Tile, formula: Traits) -> None:
    """This loop does not need them, but a backward pass on another layout would."""
    for i in range(tile.length):
        row, is_kept, real = tile.start + i, tile.labels[i] >= 0, type(tile.state[0])
        if formula.is_pair:
            pair = column_pairs.pair_at(tile.state, i) if is_kept else pairs.nothing_saved(real)
            pairs.save_row(call, row, pair)
        else:
            save_row(call, row, _saved(tile.state, i) if is_kept else nothing_saved(real))


@inline
def _weigh_results(tile: Tile, weights: Pointer, grad_factors: Pointer, scale: float) -> float:
    """Apply the weights to the losses and their gradients. Returns the losses' sum."""
    state, total = tile.state, 0.0
    for i in range(tile.length):
        term = weights[i] * state[LOSS + i]
        grad_factor = type(state[PER_TERM])(grad_factors[i] * scale)
        state[LOSS + i] = term = term if tile.labels[i] >= 0 else 0.0
        total = add_in_any_order(total, term)
        state[PER_TERM + i] *= grad_factor
        state[PER_WEIGHT + i] *= grad_factor
        state[AT_LABEL + i] *= grad_factor
    return total


@interleaved
def _write_stats(call: CallRecord, tile: Tile, formula: Traits) -> None:
    """The further planes of STATS."""
    state, labels, count = tile.state, tile.labels, min(tile.length, TILE)
    real = type(state[0])
    planes = local_array(real, _PLANES_ROOM)
    for i in range(count):
        found = stats_of(_statistics(state, i), state[FIRST_MAXIMUM + i] == labels[i], formula)
        for plane in range(4):
            planes[plane * TILE + i] = choose(labels[i] >= 0, found[plane], 0)
    for plane in range(4):
        out = advanced(pointer(call.values, real), (1 + plane) * call.positions + tile.start)
        for i in range(count):
            out[i] = planes[plane * TILE + i]


@inline
def _finish_stats(call: CallRecord, tile: Tile, grad_factors: Pointer, formula: Traits) -> None:
    """What `_weigh_results` does for a loss, with the further values and upstreams of STATS."""
    state, count, upstream = tile.state, min(tile.length, TILE), call.upstream
    for i in range(count):
        state[LOSS + i] = choose(tile.labels[i] >= 0, state[LOSS + i], 0)
    if call.values:
        _write_stats(call, tile, formula)
    if not call.gradient.address:
        return
    real, spare = type(state[0]), local_array(float64, TILE)
    of_entropy, of_sum = local_array(float64, TILE), local_array(float64, TILE)
    for plane, out in ((1, of_entropy), (2, of_sum)):
        to_float64(
            upstream, gather(upstream, plane * upstream.step, tile.start, count, spare), count, out
        )
    for i in range(count):
        upstreams = real(grad_factors[i]), real(of_entropy[i]), real(of_sum[i])
        grad = stats_gradient(_saved(state, i), upstreams)
        _, state[PER_TERM + i], _, state[AT_LABEL + i], state[PER_MOMENT + i] = grad


@inline
def _write_values(values: Pointer, count: int, tile: Tile) -> None:
    if tile.length == count:
        for i in range(count):
            values[i] = tile.state[LOSS + i]
        return
    fill(values, count, 0)
    for i in range(tile.length):
        values[tile.places[i]] = tile.state[LOSS + i]


@inline
def _first_bad(tile: Tile, formula: Traits) -> int:
    """1 + the position of a negative soft target or a bad class mask, or 0."""
    state, first = tile.state, int32(TILE)
    for i in range(tile.length):
        is_bad = formula.is_soft & (state[LOWEST_WEIGHT + i] < 0)
        is_bad |= formula.masks_classes & (state[ALLOWED + i] == 0)
        first = min(first, int32(i if is_bad & (tile.labels[i] >= 0) else TILE))
    return (
        1 + tile.start + (tile.places[first] if tile.is_transposed else first)
        if first < TILE
        else 0
    )


@inline
def _write_gradient(
    call: CallRecord, tile: Tile, count: int, formula: Traits, storage: Storage
) -> None:
    if tile.length < count and not call.is_cleared:
        fill(pointer(locate(call.gradient, tile.start), storage.element), count * call.classes, 0)
    if formula.is_pair:
        column_pairs.write_gradient(call, tile, formula, storage)
    elif formula.picks_label:
        column_picks.write_gradient(call, tile, storage)
    else:
        write_gradient(call, tile, tile.block, formula, storage)


@inline
def columns(call: CallRecord, first: int, last: int, formula: Traits, storage: Storage) -> None:
    real, scale, labels = storage.real, gradient_scale(call), local_array(int32, TILE)
    weights, grad_factors = local_array(float64, TILE), local_array(float64, TILE)
    # What is the same for all positions is written once.
    empty = first_tile(call, local_array(int32, TILE), labels, formula, storage)
    fill(weights, call.tile_width, 1.0)
    fill(grad_factors, call.tile_width, real_or(call.upstream, 0, 1.0))

    for chunk in range(first, last):
        partial = partial_at(call, chunk)
        partial.total, partial.weight, partial.count, partial.invalid = 0.0, 0.0, 0, 0
        end = min((chunk + 1) * call.chunk, call.positions)
        for start in range(chunk * call.chunk, end, call.tile_width):
            count, kept = min(call.tile_width, end - start), int32(0)
            if formula.picks_label and call.counts_in_loop:
                count_rows(call, chunk, start, count, labels, formula)
            else:
                copy_bytes(address_of(labels), call.labels + 4 * start, 4 * count)
            for i in range(count):
                kept = int32(kept + (labels[i] >= 0))
            if call.sample_weight.address:
                read_float64(call.sample_weight, start, count, weights)
            if is_weighted(call):
                weigh(call, start, count, weights, grad_factors)
            tile = tile_at(empty, start, count)
            if formula.compacts and tile.is_transposed:
                tile = _compact(call, tile, kept, weights, grad_factors)

            if kept:
                _compute(call, tile, formula, storage)
            if call.saved_rows and not call.is_backward:
                _save_rows(call, tile, formula)
            total = 0.0
            if formula.has_entropy:
                _finish_stats(call, tile, grad_factors, formula)
            else:
                total = _weigh_results(tile, weights, grad_factors, scale)
            partial.total += total
            if formula.by_index:
                terms = advanced(tile.state, LOSS)
                add_tile(call, totals_of(call, chunk), start, count, terms, total)
            if (formula.is_soft or formula.masks_classes) and not partial.invalid:
                partial.invalid = _first_bad(tile, formula)
            if call.values:
                _write_values(advanced(pointer(call.values, real), start), count, tile)
            if call.gradient.address:
                _write_gradient(call, tile, count, formula, storage)
