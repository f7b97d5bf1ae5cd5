"""The passes over one tile of the columns loop: loading it, its statistics, and its gradient."""

from numba import float64, int32

from rawmask._backends.cpu.column_tiles import (
    ALLOWED,
    AT_LABEL,
    BELOW_MAX_SUM,
    CLASSES_PER_SUM,
    DERIVATIVES,
    FIRST_MAXIMUM,
    LABEL_LOGIT,
    LABEL_WEIGHT,
    LOWEST_WEIGHT,
    MAXIMUM,
    MOMENTS,
    MORE_SUMS,
    OFFSET,
    OTHER_WEIGHT,
    OTHERS,
    PER_MOMENT,
    PER_TERM,
    PER_WEIGHT,
    RESCALE,
    STRIP,
    SUMS,
    Tile,
    gradient_line,
    input_line,
    later_class,
    next_share,
    spare_line,
    store_line,
    target_line,
    term_at,
)
from rawmask._backends.cpu.images import scan_directly
from rawmask._backends.cpu.intrinsics import choose, fence, fill, multiply_add, stream
from rawmask._backends.cpu.tiles import (
    PART,
    TILE,
    contiguous_run,
    fetch_ahead,
)
from rawmask._backends.jit import inline, interleaved
from rawmask._backends.jit.elementary import INFINITY, ONE, ZERO, exp_nonpositive
from rawmask._backends.jit.formulas import times
from rawmask._backends.jit.intrinsics import advanced, local_array
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Traits
from rawmask._backends.jit.logits import logit_of, transform_of
from rawmask._backends.jit.operands import class_weight_of
from rawmask._backends.jit.softmax import adjusted_target, target_adjustment, weighted_below_max
from rawmask._problem.record import CallRecord


@inline
def _load(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    """Fill the block, and find each slot's maximum."""
    _, count, _, _, block, state, labels, flags = tile
    width, transform = call.tile_width, transform_of(call, storage.real)
    fill(advanced(state, MAXIMUM), count, -INFINITY)
    for j in range(call.classes):
        x, ahead = input_line(call, j, tile, storage), later_class(call, call.input, j, tile)
        for part in range(0, count, PART):
            fetch_ahead(ahead + part * storage.size, PART * storage.size if ahead else 0)
            for i in range(part, min(part + PART, count)):
                logit, derivative = logit_of(storage.widen(x[i]), transform, formula)
                if formula.masks_classes:
                    logit = choose(flags[j * width + i] != 0, logit, -INFINITY)
                maximum, label = state[MAXIMUM + i], labels[i]
                if formula.transforms:
                    block[DERIVATIVES + j * width + i] = derivative
                block[j * width + i] = logit + ZERO  # or LLVM splits off a slower call to memcpy
                state[MAXIMUM + i] = logit if logit > maximum else maximum
                if formula.has_entropy:
                    state[FIRST_MAXIMUM + i] = (
                        storage.real(j) if logit > maximum else state[FIRST_MAXIMUM + i]
                    )
                if formula.is_soft:
                    labels[i] = int32(j) if (logit > maximum) & (label >= 0) else label


@inline
def _weights(call: CallRecord, j: int, tile: Tile, formula: Traits, storage: Storage) -> Pointer:
    """Class j's soft targets, or its weight for each slot."""
    real, weights = storage.real, spare_line(tile, storage)
    if formula.is_soft:
        weights = target_line(call, j, tile, storage)
    else:
        fill(weights, tile.length, class_weight_of(call, j, real))
    if not formula.masks_classes and not formula.adjusts_target:
        return weights
    out, flags = spare_line(tile, storage), advanced(tile.flags, j * call.tile_width)
    factor, offset = target_adjustment(call, j, 1 if formula.masks_classes else call.classes, real)
    for i in range(tile.length):
        weight = given = weights[i]
        if formula.adjusts_target:
            share = offset / tile.state[ALLOWED + i] if formula.masks_classes else offset
            weight = adjusted_target(given, factor, share)
        if formula.masks_classes:  # a negative soft target is bad data
            weight = choose(flags[i] != 0, weight, -ONE if formula.is_soft & (given > 0) else ZERO)
        out[i] = weight
    return out


@inline
def _weigh_classes(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    """The statistics that need each class's weight, or soft target."""
    _, count, _, _, block, state, labels, _ = tile
    zero, width = storage.real(0), call.tile_width
    for i in range(count):
        state[OTHER_WEIGHT + i] = state[BELOW_MAX_SUM + i] = state[LOWEST_WEIGHT + i] = zero
    for first in range(0, call.classes, CLASSES_PER_SUM):
        for i in range(count):
            state[SUMS + i] = state[MORE_SUMS + i] = zero
        for j in range(first, min(first + CLASSES_PER_SUM, call.classes)):
            weights = _weights(call, j, tile, formula, storage)
            if formula.is_soft:
                ahead = later_class(call, call.target, j, tile)
                fetch_ahead(ahead, count * call.target.itemsize if ahead else 0)
            for i in range(count):
                weight, is_label = weights[i], labels[i] == int32(j)
                below_max = state[MAXIMUM + i] - block[j * width + i]
                state[MORE_SUMS + i] += weighted_below_max(weight, below_max, formula)
                state[SUMS + i] += zero if is_label else weight
                state[LABEL_WEIGHT + i] = weight if is_label else state[LABEL_WEIGHT + i]
                state[LOWEST_WEIGHT + i] = weight if weight < zero else state[LOWEST_WEIGHT + i]
        for i in range(count):
            state[OTHER_WEIGHT + i] += state[SUMS + i]
            state[BELOW_MAX_SUM + i] += state[MORE_SUMS + i]


@interleaved
def _exponentiate(logits: Pointer, maxima: Pointer, sums: Pointer, formula: Traits) -> None:
    for i in range(STRIP):
        exponent = logits[i] - maxima[i]
        logits[i] = term = exp_nonpositive(exponent)
        sums[i] += term
        if formula.has_entropy:
            logits[MOMENTS + i] = times(term, -exponent)


@inline
def _add_moments(call: CallRecord, tile: Tile, storage: Storage) -> None:
    """Without the label's, which only the gradient needs."""
    _, count, _, _, block, state, labels, _ = tile
    width, sums = call.tile_width, local_array(float64, TILE)
    fill(sums, count, 0.0)
    for j in range(call.classes):
        for i in range(count):
            sums[i] += block[MOMENTS + j * width + i]
    for i in range(count):
        state[BELOW_MAX_SUM + i], below_max = sums[i], state[MAXIMUM + i] - state[LABEL_LOGIT + i]
        block[MOMENTS + max(labels[i], 0) * width + i] = times(
            exp_nonpositive(-below_max), below_max
        )


@inline
def _scan(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    """Replace each logit by `exp(logit - maximum)`, and sum those. The label's is set aside."""
    start, count, _, _, block, state, labels, _ = tile
    width, sums = call.tile_width, advanced(state, SUMS)
    for i in range(count):
        own = max(labels[i], 0) * width + i
        state[LABEL_LOGIT + i], state[OTHERS + i], block[own] = block[own], 0, -INFINITY

    writes_rows = call.gradient.address and call.gradient.step == storage.size
    reach = storage.size * min(4, (width + count // 2) // count)  # bytes to fetch for each slot
    for first in range(0, call.classes, CLASSES_PER_SUM):
        fill(sums, count, 0)
        for j in range(first, min(first + CLASSES_PER_SUM, call.classes)):
            upcoming = next_share(call, call.input, j, tile)
            targets = next_share(call, call.target, j, tile) if formula.is_soft else 0
            gradient = call.gradient.address + (start * call.classes + j * width) * storage.size
            for i in range(0, count, STRIP):  # what lies past `count` is never used
                fetch_ahead(upcoming + i * reach, STRIP * reach)
                if formula.is_soft:
                    fetch_ahead(targets + i * reach, STRIP * reach)
                fetch_ahead(gradient + i * reach, STRIP * reach if writes_rows else 0)
                logits, maxima = advanced(block, j * width + i), advanced(state, MAXIMUM + i)
                _exponentiate(logits, maxima, advanced(sums, i), formula)
        for i in range(count):
            state[OTHERS + i] += sums[i]
    if formula.has_entropy:
        _add_moments(call, tile, storage)


@inline
def find_terms(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    """Fill the block with terms, and the state with each slot's statistics."""
    if formula.is_large_image:
        if scan_directly(call, tile, formula, storage):
            return
        fill(advanced(tile.state, RESCALE), tile.length, 1)
    _load(call, tile, formula, storage)
    if formula.weighs_classes:
        _weigh_classes(call, tile, formula, storage)
    _scan(call, tile, formula, storage)


@inline
def _gradient_at(tile: Tile, line: int, weights: Pointer, j: int, i: int, formula: Traits) -> Real:
    """With `scales_by_class`, `weights` has an entry for each class; otherwise, for each slot."""
    state, label, terms = tile.state, tile.labels[i], advanced(tile.block, line)
    grad, at_label = state[PER_TERM + i] * term_at(terms, state, i, formula), state[AT_LABEL + i]
    if formula.scales_by_class:
        grad *= weights[j] + state[OFFSET + i]
    if formula.weighs_classes:
        grad = multiply_add(state[PER_WEIGHT + i], weights[i], grad)
    grad = choose(label == int32(j), at_label, grad)
    if formula.has_entropy:
        grad = multiply_add(state[PER_MOMENT + i], terms[MOMENTS + i], grad)
    if formula.transforms:
        grad *= terms[DERIVATIVES + i]
    if formula.masks_classes:
        grad = choose(tile.flags[line + i] != 0, grad, 0)
    return choose(label >= 0, grad, 0)


@inline
def _stream_gradient(
    call: CallRecord, tile: Tile, weights: Pointer, formula: Traits, storage: Storage
) -> bool:
    """Write past the caches, if the gradient's layout allows it."""
    out, step = contiguous_run(call.gradient, 0, tile.start, tile.length), call.gradient.step
    if out == 0 or (out | step) % 16 or tile.length % STRIP:
        return False
    strip, size = local_array(storage.element, STRIP), storage.size
    for j in range(call.classes):
        line = j * call.tile_width
        for part in range(0, tile.length, STRIP):
            for i in range(STRIP):
                strip[i] = storage.narrow(_gradient_at(tile, line, weights, j, part + i, formula))
            stream(out + j * step + part * size, strip, STRIP)
    fence()
    return True


@inline
def write_gradient(
    call: CallRecord, tile: Tile, weights: Pointer, formula: Traits, storage: Storage
) -> None:
    """`weights` is only read with `scales_by_class`."""
    if formula.is_large_image and _stream_gradient(call, tile, weights, formula, storage):
        return
    count, size = tile.length, storage.size
    for j in range(call.classes):
        out, line = gradient_line(call, j, tile, storage), j * call.tile_width
        if formula.weighs_classes:
            weights = _weights(call, j, tile, formula, storage)
        ahead = later_class(call, call.gradient, j, tile)
        for part in range(0, count, PART):
            fetch_ahead(ahead + part * size, PART * size if ahead else 0)
            for i in range(part, min(part + PART, count)):
                out[i] = storage.narrow(_gradient_at(tile, line, weights, j, i, formula))
        store_line(call, j, tile, out)
