"""The softmax loop for short rows and for images: vectors run across positions, not classes.

A tile of positions is copied into a (classes, positions) block that stays in the cache, so memory
is read once whatever the layout. Recomputing from that block is cheaper than saving statistics,
so the backward pass is this same loop.
"""

from numba import float64, int32

from rawmask._backends.cpu.by_index import add_tile, totals_of
from rawmask._backends.cpu.column_passes import find_terms, write_gradient
from rawmask._backends.cpu.column_tiles import (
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
    STATE_SIZE,
    Tile,
    clear_state,
)
from rawmask._backends.cpu.intrinsics import add_in_any_order, fill
from rawmask._backends.cpu.scratch import scratch
from rawmask._backends.cpu.selection import is_weighted, weigh
from rawmask._backends.cpu.tiles import TILE, read_float64
from rawmask._backends.cpu.transposition import GROUP
from rawmask._backends.jit import inline, interleaved
from rawmask._backends.jit.intrinsics import advanced, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, RealType, Storage, Traits
from rawmask._backends.jit.operands import class_weight_of, locate, real_or
from rawmask._backends.jit.softmax import (
    Saved,
    Statistics,
    evaluate_row,
    fill_stats,
    nothing_saved,
    row_gradient,
    save_row,
    write_stats,
)
from rawmask._backends.jit.summary import gradient_scale, partial_at
from rawmask._problem.record import CallRecord, Operand


@inline
def _is_packed(operand: Operand, classes: int) -> bool:
    """Are its rows contiguous, and side by side?"""
    size = operand.itemsize
    return operand.axes == 1 and operand.step == size and operand.strides[0] == classes * size


@inline
def _compact(call: CallRecord, tile: Tile, weights: Pointer, grad_factors: Pointer) -> Tile:
    """Move the kept rows together, so that the masked ones are neither read nor computed."""
    start, count, _, places, block, state, labels = tile
    kept = 0
    for i in range(count):  # without a branch, which a random mask would mispredict
        label = labels[i]
        places[kept], labels[kept] = i, label
        kept += label >= 0
    if is_weighted(call):
        for i in range(kept):
            weights[i], grad_factors[i] = weights[places[i]], grad_factors[places[i]]
    return Tile(start, kept, True, places, block, state, labels)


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
        state[LOSS + i], saved = evaluate_row(call, formula, _statistics(state, i), call.classes)
        _, state[PER_TERM + i], state[PER_WEIGHT + i], state[AT_LABEL + i] = saved


@inline
def _saved(state: Pointer, i: int) -> Saved:
    return state[MAXIMUM + i], state[PER_TERM + i], state[PER_WEIGHT + i], state[AT_LABEL + i]


@inline
def _compute(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    """Each slot's loss and what is saved of it, before any weight."""
    if call.class_weight.address:
        for i in range(tile.length):
            label = max(tile.labels[i], 0)
            tile.state[LABEL_WEIGHT + i] = class_weight_of(call, label, storage.real)
    find_terms(call, tile, formula, storage)
    _evaluate(call, tile.length, tile.state, formula)


@inline
def _save_rows(call: CallRecord, tile: Tile) -> None:
    """This loop does not need them, but a backward pass on another layout would."""
    for i in range(tile.length):
        saved = _saved(tile.state, i)
        save_row(
            call, tile.start + i, saved if tile.labels[i] >= 0 else nothing_saved(type(saved[0]))
        )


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


@inline
def _finish_stats(
    call: CallRecord, tile: Tile, grad_factors: Pointer, formula: Traits, real: RealType
) -> None:
    """What `_weigh_results` does for a loss, with the further values and upstreams of STATS."""
    state = tile.state
    for i in range(tile.length):
        row, is_kept = tile.start + i, tile.labels[i] >= 0
        if not is_kept:
            state[LOSS + i] = 0
        if call.values and is_kept:
            is_first = state[FIRST_MAXIMUM + i] == tile.labels[i]
            write_stats(call, row, _statistics(state, i), is_first, formula)
        elif call.values:
            fill_stats(call, row, real(0))
        if call.gradient.address:
            grad = row_gradient(call, row, _saved(state, i), real(grad_factors[i]), formula)
            _, state[PER_TERM + i], _, state[AT_LABEL + i], state[PER_MOMENT + i] = grad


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
def columns(call: CallRecord, first: int, last: int, formula: Traits, storage: Storage) -> None:
    real, classes, scale = storage.real, call.classes, gradient_scale(call)
    block, state = scratch(call, real, STATE_SIZE), scratch(call, real, 0)
    labels, places = local_array(int32, TILE), local_array(int32, TILE)
    weights, grad_factors = local_array(float64, TILE), local_array(float64, TILE)
    # What is the same for all positions is written once.
    clear_state(call, state)
    fill(weights, call.tile_width, 1.0)
    fill(grad_factors, call.tile_width, real_or(call.upstream, 0, 1.0))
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
                weigh(call, start, count, weights, grad_factors)
            tile = Tile(start, count, False, places, block, state, labels)
            if formula.compacts and is_packed and min(kept, classes) >= GROUP:
                tile = _compact(call, tile, weights, grad_factors)

            if kept:
                _compute(call, tile, formula, storage)
            if call.saved_rows and not call.is_backward:
                _save_rows(call, tile)
            total = 0.0
            if formula.has_entropy:
                _finish_stats(call, tile, grad_factors, formula, real)
            else:
                total = _weigh_results(tile, weights, grad_factors, scale)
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
