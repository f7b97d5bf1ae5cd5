"""The passes over one tile of the columns loop: loading it, its statistics, and its gradient."""

from numba import float64, int32

from rawmask._backends.cpu.column_tiles import (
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
    term_at,
)
from rawmask._backends.cpu.images import scan_directly
from rawmask._backends.cpu.intrinsics import choose, fence, fill, multiply_add, stream
from rawmask._backends.cpu.tiles import (
    PART,
    SPARE,
    TILE,
    contiguous_run,
    fetch_ahead,
    gather,
    read_reals,
    transfer,
)
from rawmask._backends.cpu.transposition import GROUP, GROUP_ROOM, line_of, transpose_group
from rawmask._backends.jit import inline, interleaved
from rawmask._backends.jit.elementary import INFINITY, ZERO, exp_nonpositive
from rawmask._backends.jit.formulas import times
from rawmask._backends.jit.intrinsics import address_of, advanced, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Traits
from rawmask._backends.jit.logits import logit_of, transform_of
from rawmask._backends.jit.operands import class_weight_of, locate
from rawmask._backends.jit.softmax import adjusted_target, target_adjustment, weighted_below_max
from rawmask._problem.record import CallRecord, Operand

# An image's classes lie a power of two apart, so they push each other out of the cache before their
# tile's turn. Each is asked for again, this many classes before it is needed.
AHEAD = 3


@inline
def _later_class(operand: Operand, j: int, start: int, classes: int) -> int:
    """In an image, the address of the run AHEAD classes on. Otherwise 0."""
    if operand.step == operand.itemsize or j + AHEAD >= classes:
        return 0
    return locate(operand, start) + (j + AHEAD) * operand.step


@inline
def _load(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    """Fill the block, and find each slot's maximum."""
    start, count, is_compact, places, block, state, labels = tile
    spare, width = local_array(storage.element, GROUP_ROOM), call.tile_width
    transform = transform_of(call, storage.real)
    fill(advanced(state, MAXIMUM), count, -INFINITY)
    for j in range(call.classes):
        if formula.compacts and is_compact:
            if j % GROUP == 0:
                first = min(j, call.classes - GROUP)
                transpose_group(call.input, start, places, count, first, spare, False)
            x = line_of(spare, j)
        else:
            source = gather(call.input, j * call.input.step, start, count, spare)
            x = pointer(source, storage.element)
        ahead = _later_class(call.input, j, start, call.classes)
        for part in range(0, count, PART):
            fetch_ahead(ahead + part * storage.size, PART * storage.size if ahead else 0)
            for i in range(part, min(part + PART, count)):
                logit, derivative = logit_of(storage.widen(x[i]), transform, formula)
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
def _weights(
    call: CallRecord, j: int, tile: Tile, spare: Pointer, formula: Traits, storage: Storage
) -> Pointer:
    weights = pointer(address_of(spare), storage.real)
    if formula.is_soft:
        targets = read_reals(
            call.target, j * call.target.step, tile.start, tile.length, spare, storage
        )
        if not formula.adjusts_target:
            return targets
        factor, smoothing = target_adjustment(call, j, call.classes, storage.real)
        for i in range(tile.length):
            weights[i] = adjusted_target(targets[i], factor, smoothing)
        return weights
    fill(weights, tile.length, class_weight_of(call, j, storage.real))
    return weights


@inline
def _weigh_classes(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    """The statistics that need each class's weight, or soft target."""
    _, count, _, _, block, state, labels = tile
    zero, width = storage.real(0), call.tile_width
    spare = local_array(float64, SPARE)
    for i in range(count):
        state[OTHER_WEIGHT + i] = state[BELOW_MAX_SUM + i] = state[LOWEST_WEIGHT + i] = zero
    for first in range(0, call.classes, CLASSES_PER_SUM):
        for i in range(count):
            state[SUMS + i] = state[MORE_SUMS + i] = zero
        for j in range(first, min(first + CLASSES_PER_SUM, call.classes)):
            weights = _weights(call, j, tile, spare, formula, storage)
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


@inline
def _share(operand: Operand, j: int, start: int, count: int) -> int:
    """Class j's share of a tile's memory: its run in an image, or a slice where rows are packed."""
    is_packed = operand.step == operand.itemsize
    return locate(operand, start) + j * (count * operand.itemsize if is_packed else operand.step)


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
    _, count, _, _, block, state, labels = tile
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
    start, count, _, _, block, state, labels = tile
    width, sums = call.tile_width, advanced(state, SUMS)
    for i in range(count):
        own = max(labels[i], 0) * width + i
        state[LABEL_LOGIT + i], state[OTHERS + i], block[own] = block[own], 0, -INFINITY

    writes_rows = call.gradient.address and call.gradient.step == storage.size
    reach = storage.size * min(4, (width + count // 2) // count)  # bytes to fetch for each slot
    for first in range(0, call.classes, CLASSES_PER_SUM):
        fill(sums, count, 0)
        for j in range(first, min(first + CLASSES_PER_SUM, call.classes)):
            upcoming = _share(call.input, j, start + width, width)
            gradient = call.gradient.address + (start * call.classes + j * width) * storage.size
            for i in range(0, count, STRIP):  # what lies past `count` is never used
                fetch_ahead(upcoming + i * reach, STRIP * reach)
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
def _gradient_at(
    tile: Tile, terms: Pointer, weights: Pointer, j: int, i: int, formula: Traits
) -> Real:
    """With `scales_by_class`, `weights` has an entry for each class; otherwise, for each slot."""
    state, label = tile.state, tile.labels[i]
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
        terms = advanced(tile.block, j * call.tile_width)
        for part in range(0, tile.length, STRIP):
            for i in range(STRIP):
                strip[i] = storage.narrow(_gradient_at(tile, terms, weights, j, part + i, formula))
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
    start, count, is_compact, places, block, _, _ = tile
    element, size = storage.element, storage.size
    spare, spare_weights = local_array(element, GROUP_ROOM), local_array(float64, SPARE)
    for j in range(call.classes):
        offset, terms = j * call.gradient.step, advanced(block, j * call.tile_width)
        direct = 0 if is_compact else contiguous_run(call.gradient, offset, start, count)
        out = pointer(direct, element) if direct else line_of(spare, j)
        if formula.weighs_classes:
            weights = _weights(call, j, tile, spare_weights, formula, storage)
        ahead = _later_class(call.gradient, j, start, call.classes)
        for part in range(0, count, PART):
            fetch_ahead(ahead + part * size, PART * size if ahead else 0)
            for i in range(part, min(part + PART, count)):
                out[i] = storage.narrow(_gradient_at(tile, terms, weights, j, i, formula))
        if not (is_compact or direct):
            transfer(call.gradient, offset, start, count, address_of(out), True)
        if formula.compacts and is_compact and (j % GROUP == GROUP - 1 or j == call.classes - 1):
            transpose_group(call.gradient, start, places, count, j - (GROUP - 1), spare, True)
