"""The passes over one tile of the columns loop: loading it, its statistics, and its gradient."""

from typing import Any, NamedTuple

from numba import float64, int32

from rawmask._backends.cpu.intrinsics import fill, multiply_add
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
from rawmask._backends.cpu.transposition import GROUP, GROUP_ROOM, PITCH, line_of, transpose_group
from rawmask._backends.jit import Pointer, Record, inline, interleaved
from rawmask._backends.jit.elementary import INFINITY, ZERO, exp
from rawmask._backends.jit.formulas import times
from rawmask._backends.jit.intrinsics import address_of, advanced, local_array, pointer
from rawmask._backends.jit.logits import logit_of, transform_of
from rawmask._backends.jit.operands import class_weight_of, locate
from rawmask._backends.jit.softmax import adjusted_target, target_adjustment, weighted_gap

BLOCK = 2**16  # reals
# From a class's line in the block to its transform's slopes, and to its terms times their gaps.
SLOPES, MOMENTS, BLOCK_ROOM = range(BLOCK + 48, 4 * BLOCK, BLOCK + 48)
STRIP = 64  # slots between requests for memory
# An image's classes lie a power of two apart, so they push each other out of the cache before their
# tile's turn. Each is asked for again, this many classes before it is needed.
AHEAD = 3
# Sums are taken in two levels, so that no chain of additions is long enough to drift.
CLASSES_PER_SUM = 64

# The per-slot arrays of a tile lie in one buffer. Knowing how far apart, LLVM needs no run-time
# checks for aliasing between them.
_FIELDS = range(0, 12 * PITCH, PITCH)
MAXIMUM, LABEL_LOGIT, OTHERS, LABEL_WEIGHT, OTHER_WEIGHT, WEIGHTED_GAPS, LOWEST_WEIGHT = _FIELDS[:7]
LOSS, A, B, LABEL_SLOPE, STATE_SIZE = _FIELDS[7:]


class Tile(NamedTuple):
    start: int  # its first position
    length: int  # its slots: one for each position, or in a compact tile for each kept one
    is_compact: bool
    places: Pointer  # in a compact tile, each slot's position, less `start`
    block: Pointer  # classes x call.tile_width reals
    state: Pointer
    labels: Pointer  # negative where masked; for soft targets, the largest logit's class


@inline
def later_class(operand: Record, j: int, start: int, classes: int) -> int:
    """In an image, the address of the run AHEAD classes on. Otherwise 0."""
    if operand.step == operand.itemsize or j + AHEAD >= classes:
        return 0
    return locate(operand, start) + (j + AHEAD) * operand.step


@inline
def load(call: Record, tile: Tile, formula: Any, storage: Any) -> None:
    """Fill the block, and find each slot's maximum."""
    start, count, is_compact, places, block, state, labels = tile
    spare, width = local_array(storage.element, GROUP_ROOM), call.tile_width
    transform = transform_of(call, storage.real)
    fill(advanced(state, MAXIMUM), count, -INFINITY)
    for j in range(call.classes):
        if is_compact:
            if j % GROUP == 0:
                first = min(j, call.classes - GROUP)
                transpose_group(call.input, start, places, count, first, spare, False)
            x = line_of(spare, j)
        else:
            source = gather(call.input, j * call.input.step, start, count, spare)
            x = pointer(source, storage.element)
        ahead = later_class(call.input, j, start, call.classes)
        for part in range(0, count, PART):
            fetch_ahead(ahead + part * storage.size, PART * storage.size if ahead else 0)
            for i in range(part, min(part + PART, count)):
                logit, slope = logit_of(storage.widen(x[i]), transform, formula)
                maximum, label = state[MAXIMUM + i], labels[i]
                if formula.transforms:
                    block[SLOPES + j * width + i] = slope
                block[j * width + i] = logit + ZERO  # or LLVM splits off a slower call to memcpy
                state[MAXIMUM + i] = logit if logit > maximum else maximum
                if formula.is_soft:
                    labels[i] = int32(j) if (logit > maximum) & (label >= 0) else label


@inline
def _weights(
    call: Record, j: int, tile: Tile, spare: Pointer, formula: Any, storage: Any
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
def weigh_classes(call: Record, tile: Tile, formula: Any, storage: Any) -> None:
    """The statistics that need each class's weight, or soft target."""
    _, count, _, _, block, state, labels = tile
    zero, width = storage.real(0), call.tile_width
    sums, spare = local_array(storage.real, STATE_SIZE), local_array(float64, SPARE)
    for i in range(count):
        state[OTHER_WEIGHT + i] = state[WEIGHTED_GAPS + i] = state[LOWEST_WEIGHT + i] = zero
    for first in range(0, call.classes, CLASSES_PER_SUM):
        for i in range(count):
            sums[OTHER_WEIGHT + i] = sums[WEIGHTED_GAPS + i] = zero
        for j in range(first, min(first + CLASSES_PER_SUM, call.classes)):
            weights = _weights(call, j, tile, spare, formula, storage)
            for i in range(count):
                weight, is_label = weights[i], labels[i] == int32(j)
                gap = state[MAXIMUM + i] - block[j * width + i]
                sums[WEIGHTED_GAPS + i] += weighted_gap(weight, gap, formula)
                sums[OTHER_WEIGHT + i] += zero if is_label else weight
                state[LABEL_WEIGHT + i] = weight if is_label else state[LABEL_WEIGHT + i]
                state[LOWEST_WEIGHT + i] = weight if weight < zero else state[LOWEST_WEIGHT + i]
        for i in range(count):
            state[OTHER_WEIGHT + i] += sums[OTHER_WEIGHT + i]
            state[WEIGHTED_GAPS + i] += sums[WEIGHTED_GAPS + i]


@inline
def _share(operand: Record, j: int, start: int, count: int) -> int:
    """Class j's share of a tile's memory: its run in an image, or a slice where rows are packed."""
    is_packed = operand.step == operand.itemsize
    return locate(operand, start) + j * (count * operand.itemsize if is_packed else operand.step)


@interleaved
def _exponentiate(logits: Pointer, maxima: Pointer, sums: Pointer, formula: Any) -> None:
    for i in range(STRIP):
        exponent = logits[i] - maxima[i]
        logits[i] = term = exp(exponent)
        sums[i] += term
        if formula.has_entropy:
            logits[MOMENTS + i] = times(term, -exponent)


@inline
def _add_moments(call: Record, tile: Tile, storage: Any) -> None:
    """Without the label's, which only the gradient needs."""
    _, count, _, _, block, state, labels = tile
    width, sums = call.tile_width, local_array(float64, TILE)
    fill(sums, count, 0.0)
    for j in range(call.classes):
        for i in range(count):
            sums[i] += block[MOMENTS + j * width + i]
    for i in range(count):
        state[WEIGHTED_GAPS + i], gap = sums[i], state[MAXIMUM + i] - state[LABEL_LOGIT + i]
        block[MOMENTS + max(labels[i], 0) * width + i] = times(exp(-gap), gap)


@inline
def scan(call: Record, tile: Tile, formula: Any, storage: Any) -> None:
    """Replace each logit by `exp(logit - maximum)`, and sum those. The label's is set aside."""
    start, count, _, _, block, state, labels = tile
    width, sums = call.tile_width, local_array(storage.real, TILE)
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
def write_gradient(call: Record, tile: Tile, formula: Any, storage: Any) -> None:
    start, count, is_compact, places, block, state, labels = tile
    element, width = storage.element, call.tile_width
    spare, spare_weights = local_array(element, GROUP_ROOM), local_array(float64, SPARE)
    for j in range(call.classes):
        offset = j * call.gradient.step
        direct = 0 if is_compact else contiguous_run(call.gradient, offset, start, count)
        out = pointer(direct, element) if direct else line_of(spare, j)
        weights = block
        if formula.weighs_classes:
            weights = _weights(call, j, tile, spare_weights, formula, storage)
        ahead = later_class(call.gradient, j, start, call.classes)
        for part in range(0, count, PART):
            fetch_ahead(ahead + part * storage.size, PART * storage.size if ahead else 0)
            for i in range(part, min(part + PART, count)):
                slope, label_slope = state[A + i] * block[j * width + i], state[LABEL_SLOPE + i]
                if formula.weighs_classes:
                    slope = multiply_add(state[B + i], weights[i], slope)
                slope = label_slope if labels[i] == int32(j) else slope
                if formula.has_entropy:
                    slope = multiply_add(state[B + i], block[MOMENTS + j * width + i], slope)
                if formula.transforms:
                    slope *= block[SLOPES + j * width + i]
                out[i] = storage.narrow(slope if labels[i] >= 0 else storage.real(0))
        if not (is_compact or direct):
            transfer(call.gradient, offset, start, count, address_of(out), True)
        elif is_compact and (j % GROUP == GROUP - 1 or j == call.classes - 1):
            transpose_group(call.gradient, start, places, count, j - (GROUP - 1), spare, True)
