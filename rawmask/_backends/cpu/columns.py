"""The softmax loop for short rows and for images: vectors run across positions, not classes.

A tile of positions is copied into a (classes, positions) block that stays in the cache, so memory
is read once whatever the layout. Recomputing from that block is cheaper than saving statistics,
so the backward pass is this same loop.
"""

from typing import Any

from numba import float64, int32

from rawmask._backends.cpu.by_index import add_tile, totals_of
from rawmask._backends.cpu.column_passes import find_terms, write_gradient
from rawmask._backends.cpu.column_tiles import (
    FIRST_MAXIMUM,
    LABEL_LOGIT,
    LABEL_SLOPE,
    LABEL_WEIGHT,
    LOSS,
    LOWEST_WEIGHT,
    MAXIMUM,
    OTHER_WEIGHT,
    OTHERS,
    STATE_SIZE,
    WEIGHTED_GAPS,
    A,
    B,
    Tile,
    clear_state,
)
from rawmask._backends.cpu.intrinsics import add_in_any_order, fill
from rawmask._backends.cpu.scratch import scratch
from rawmask._backends.cpu.selection import is_weighted, weigh
from rawmask._backends.cpu.tiles import TILE, read_float64
from rawmask._backends.cpu.transposition import GROUP
from rawmask._backends.jit import Pointer, Record, inline, interleaved
from rawmask._backends.jit.intrinsics import advanced, local_array, pointer
from rawmask._backends.jit.operands import class_weight_of, locate, real_or
from rawmask._backends.jit.softmax import (
    Slope,
    Statistics,
    evaluate_row,
    fill_stats,
    no_slope,
    save_slope,
    with_gain,
    write_stats,
)
from rawmask._backends.jit.summary import gradient_scale, partial_at


@inline
def _is_packed(operand: Record, classes: int) -> bool:
    """Are its rows contiguous, and side by side?"""
    size = operand.itemsize
    return operand.axes == 1 and operand.step == size and operand.strides[0] == classes * size


@inline
def _compact(call: Record, tile: Tile, weights: Pointer, gains: Pointer) -> Tile:
    """Close the gaps that masked rows leave, so that they are neither read nor computed."""
    start, count, _, places, block, state, labels = tile
    kept = 0
    for i in range(count):  # without a branch, which a random mask would mispredict
        label = labels[i]
        places[kept], labels[kept] = i, label
        kept += label >= 0
    if is_weighted(call):
        for i in range(kept):
            weights[i], gains[i] = weights[places[i]], gains[places[i]]
    return Tile(start, kept, True, places, block, state, labels)


@inline
def _statistics(state: Pointer, i: int) -> Statistics:
    return Statistics(
        state[MAXIMUM + i],
        state[LABEL_LOGIT + i],
        state[OTHERS + i],
        state[LABEL_WEIGHT + i],
        state[OTHER_WEIGHT + i],
        state[WEIGHTED_GAPS + i],
    )


@interleaved
def _evaluate(call: Record, count: int, state: Pointer, formula: Any) -> None:
    for i in range(min(count, TILE)):  # which tells LLVM that the fields never overlap
        state[LOSS + i], slope = evaluate_row(call, formula, _statistics(state, i), call.classes)
        state[A + i], state[B + i], state[LABEL_SLOPE + i] = slope.a, slope.b, slope.label


@inline
def _compute(call: Record, tile: Tile, formula: Any, storage: Any) -> None:
    """Each slot's loss and slope, before any weight."""
    if call.class_weight.address:
        for i in range(tile.length):
            label = max(tile.labels[i], 0)
            tile.state[LABEL_WEIGHT + i] = class_weight_of(call, label, storage.real)
    find_terms(call, tile, formula, storage)
    _evaluate(call, tile.length, tile.state, formula)


@inline
def _save_slopes(call: Record, tile: Tile) -> None:
    """This loop does not need them, but a backward pass on another layout would."""
    state = tile.state
    for i in range(tile.length):
        slope = Slope(state[MAXIMUM + i], state[A + i], state[B + i], state[LABEL_SLOPE + i])
        save_slope(call, tile.start + i, slope if tile.labels[i] >= 0 else no_slope(type(slope.a)))


@inline
def _weigh_results(tile: Tile, weights: Pointer, gains: Pointer, scale: float) -> float:
    """Apply the weights to the losses and the slopes. Returns the losses' sum."""
    state, total = tile.state, 0.0
    for i in range(tile.length):
        term, gain = weights[i] * state[LOSS + i], type(state[A])(gains[i] * scale)
        state[LOSS + i] = term = term if tile.labels[i] >= 0 else 0.0
        total = add_in_any_order(total, term)
        state[A + i] *= gain
        state[B + i] *= gain
        state[LABEL_SLOPE + i] *= gain
    return total


@inline
def _finish_stats(call: Record, tile: Tile, gains: Pointer, formula: Any, real: Any) -> None:
    """What `_weigh_results` does for a loss, with the further values and upstreams of STATS."""
    state = tile.state
    for i in range(tile.length):
        row, is_kept = tile.start + i, tile.labels[i] >= 0
        if not is_kept:
            state[LOSS + i] = 0
        if call.values and is_kept:
            write_stats(
                call,
                row,
                _statistics(state, i),
                state[FIRST_MAXIMUM + i] == tile.labels[i],
                formula,
            )
        elif call.values:
            fill_stats(call, row, real(0))
        if call.gradient.address:
            slope = Slope(state[MAXIMUM + i], state[A + i], state[B + i], state[LABEL_SLOPE + i])
            slope = with_gain(call, row, slope, real(gains[i]), formula)
            state[A + i], state[B + i], state[LABEL_SLOPE + i] = slope.a, slope.b, slope.label


@inline
def _write_values(values: Pointer, count: int, tile: Tile) -> None:
    fill(values, count, 0)
    for i in range(tile.length):
        values[tile.places[i] if tile.is_compact else i] = tile.state[LOSS + i]


@inline
def _first_negative_target(tile: Tile) -> int:
    """1 + its position, or 0."""
    for i in range(tile.length):
        if tile.labels[i] >= 0 and tile.state[LOWEST_WEIGHT + i] < 0:
            return 1 + tile.start + i
    return 0


@inline
def columns(call: Record, first: int, last: int, formula: Any, storage: Any) -> None:
    real, classes, scale = storage.real, call.classes, gradient_scale(call)
    block, state = scratch(call, real, STATE_SIZE), scratch(call, real, 0)
    labels, places = local_array(int32, TILE), local_array(int32, TILE)
    weights, gains = local_array(float64, TILE), local_array(float64, TILE)
    # What is the same for all positions is written once.
    clear_state(call, state)
    fill(weights, call.tile_width, 1.0)
    fill(gains, call.tile_width, real_or(call.upstream, 0, 1.0))
    is_packed = _is_packed(call.input, classes) and _is_packed(call.gradient, classes)

    for chunk in range(first, last):
        partial = partial_at(call, chunk)
        partial.total, partial.invalid = 0.0, 0
        end = min((chunk + 1) * call.chunk, call.positions)
        for start in range(chunk * call.chunk, end, call.tile_width):
            count, kept = min(call.tile_width, end - start), int32(0)
            for i in range(count):
                labels[i] = pointer(call.labels, int32)[start + i]
                kept = int32(kept + (labels[i] >= 0))
            if call.sample_weight.address:
                read_float64(call.sample_weight, start, count, weights)
            if is_weighted(call):
                weigh(call, start, count, weights, gains)
            tile = Tile(start, count, False, places, block, state, labels)
            if formula.compacts and is_packed and min(kept, classes) >= GROUP:
                tile = _compact(call, tile, weights, gains)

            if kept:
                _compute(call, tile, formula, storage)
            if call.slopes and not call.is_backward:
                _save_slopes(call, tile)
            total = 0.0
            if formula.has_entropy:
                _finish_stats(call, tile, gains, formula, real)
            else:
                total = _weigh_results(tile, weights, gains, scale)
            partial.total += total
            if formula.by_index:
                add_tile(call, totals_of(call, chunk), start, count, advanced(state, LOSS), total)
            if formula.is_soft and not partial.invalid:
                partial.invalid = _first_negative_target(tile)
            if call.values:
                _write_values(advanced(pointer(call.values, real), start), count, tile)
            if call.gradient.address:
                if tile.length < count and not call.is_cleared:
                    fill(pointer(locate(call.gradient, start), storage.element), count * classes, 0)
                write_gradient(call, tile, block, formula, storage)
