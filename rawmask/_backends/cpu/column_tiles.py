"""A tile of the columns loop: a (classes, positions) block, and some reals for each position."""

from typing import NamedTuple

from numba import float64, int16, uint8

from rawmask._backends.cpu.intrinsics import fill
from rawmask._backends.cpu.scratch import REALS, scratch
from rawmask._backends.cpu.tiles import TILE, as_reals, contiguous_run, to_float64, transfer
from rawmask._backends.cpu.transposition import (
    GROUP,
    GROUP_BYTES,
    PITCH,
    group_of,
    is_packed,
    line_at,
    read_line,
    transpose_group,
)
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import address_of, advanced, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Traits
from rawmask._backends.jit.operands import locate
from rawmask._problem.record import CallRecord, Operand

BLOCK, TURNED = 2**16, 5 * 2**10  # reals
# From a class's line in the block to its transform's derivatives, and to `term * below_max`.
DERIVATIVES, MOMENTS = BLOCK + 48, 2 * (BLOCK + 48)
STRIP = 64  # slots between requests for memory
MAX_CLASSES = BLOCK // STRIP
# Sums are taken in two levels, so that no chain of additions is long enough to drift.
CLASSES_PER_SUM = 64

# The per-slot arrays of a tile lie in one buffer. Knowing how far apart, LLVM needs no run-time
# checks for aliasing between them.
_FIELDS = range(0, 17 * PITCH, PITCH)
MAXIMUM, LABEL_LOGIT, OTHERS, LABEL_WEIGHT, OTHER_WEIGHT, BELOW_MAX_SUM, LOWEST_WEIGHT = _FIELDS[:7]
LOSS, PER_TERM, PER_WEIGHT, AT_LABEL, RESCALE, SUMS, MORE_SUMS, FIRST_MAXIMUM = _FIELDS[7:15]
ALLOWED, STATE_SIZE = _FIELDS[15:]  # how many classes the mask allows, or 0 for bad data
# No loss has two of these coefficients, so they share a field.
PER_MOMENT = OFFSET = PER_WEIGHT


# A tile's `flags` are followed by room for the lines of its input or gradient, its target and its
# class mask, and for a line of reals.
_LINES, _TARGET_LINES, _MASK_LINES, _REALS, _END = range(
    BLOCK, BLOCK + 5 * GROUP_BYTES, GROUP_BYTES
)
FLAGS = 8 * REALS - _END  # in bytes, at the end of the scratch memory

# An image's classes lie a power of two apart, so they push each other out of the cache before their
# tile's turn. Each is asked for again, this many classes before it is needed.
AHEAD = 3


class Tile(NamedTuple):
    start: int  # its first position
    length: int  # its slots: one for each position, or in a compact tile for each kept one
    is_transposed: bool  # its rows are packed, and only then may it be compact
    places: Pointer  # each slot's position, less `start`
    block: Pointer  # classes x call.tile_width reals
    state: Pointer
    labels: Pointer  # negative where masked; for soft targets, the largest logit's class
    flags: Pointer  # as many bytes as the block has reals: 0 where the class mask excludes


def tile_width(classes: int, along_classes: bool) -> int:
    """An odd number of strips: lines a power of two apart would compete for the same cache sets.

    An image wants long runs of each class. Rows are turned in the nearest cache.
    """
    strips = min(TILE, (TURNED if along_classes else BLOCK // 2) // classes) // STRIP
    return STRIP * max(strips - 1 | 1, 1)


@inline
def first_tile(
    call: CallRecord, places: Pointer, labels: Pointer, formula: Traits, storage: Storage
) -> Tile:
    """With what is the same for all of a call's tiles, and without any slot."""
    block, state = scratch(call, storage.real, STATE_SIZE), scratch(call, storage.real, 0)
    length, classes, mask = (
        min(call.tile_width, call.positions + STRIP),
        call.classes,
        call.class_mask,
    )
    for field in range(0, STATE_SIZE, PITCH):
        fill(advanced(state, field), length, field == LABEL_WEIGHT)
    for i in range(length):
        places[i] = i
    transposes = is_packed(call.input, classes) and is_packed(call.gradient, classes)
    transposes &= classes >= GROUP and (formula.has_labels or is_packed(call.target, classes))
    transposes &= (
        not mask.address or is_packed(mask, classes) or (mask.axes == 1 and not mask.strides[0])
    )
    return Tile(0, 0, transposes, places, block, state, labels, scratch(call, uint8, FLAGS))


@inline
def tile_at(first: Tile, start: int, length: int) -> Tile:
    _, _, transposes, places, block, state, labels, flags = first
    return Tile(start, length, transposes and length >= GROUP, places, block, state, labels, flags)


@inline
def _line(call: CallRecord, operand: Operand, j: int, tile: Tile, lines: int) -> int:
    rows = tile.start, tile.length, tile.is_transposed, tile.places
    return read_line(operand, j, call.classes, rows, address_of(tile.flags) + lines)


@inline
def input_line(call: CallRecord, j: int, tile: Tile, storage: Storage) -> Pointer:
    """Class j of each slot. This and the other lines must be taken in the classes' order."""
    return pointer(_line(call, call.input, j, tile, _LINES), storage.element)


@inline
def spare_line(tile: Tile, storage: Storage) -> Pointer:
    return pointer(address_of(tile.flags) + _REALS, storage.real)


@inline
def target_line(call: CallRecord, j: int, tile: Tile, storage: Storage) -> Pointer:
    source = _line(call, call.target, j, tile, _TARGET_LINES)
    return as_reals(call.target, source, tile.length, spare_line(tile, storage), storage)


@inline
def gradient_line(call: CallRecord, j: int, tile: Tile, storage: Storage) -> Pointer:
    """Where to write class j of each slot. `store_line` must follow."""
    direct = contiguous_run(call.gradient, j * call.gradient.step, tile.start, tile.length)
    spare = line_at(address_of(tile.flags) + _LINES, j, call.classes, storage.size)
    return pointer(direct if direct else spare, storage.element)


@inline
def store_line(call: CallRecord, j: int, tile: Tile, line: Pointer) -> None:
    out, lines = call.gradient, address_of(tile.flags) + _LINES
    if tile.is_transposed:
        last = group_of(call.classes) - 1
        if j & last == last or j == call.classes - 1:
            transpose_group(
                out, tile.start, tile.places, tile.length, j - last, call.classes, lines, True
            )
    elif address_of(line) == line_at(lines, j, call.classes, out.itemsize):
        transfer(out, j * out.step, tile.start, tile.length, address_of(line), True)


@inline
def later_class(call: CallRecord, operand: Operand, j: int, tile: Tile) -> int:
    """In an image, the address of the run AHEAD classes on. Otherwise 0."""
    if operand.step == operand.itemsize or j + AHEAD >= call.classes:
        return 0
    return locate(operand, tile.start) + (j + AHEAD) * operand.step


@inline
def next_share(call: CallRecord, operand: Operand, j: int, tile: Tile) -> int:
    """Class j's share of the next tile: its run in an image, or a slice where rows are packed."""
    step = call.tile_width * operand.itemsize if operand.step == operand.itemsize else operand.step
    return locate(operand, tile.start + call.tile_width) + j * step


@inline
def find_flags(call: CallRecord, tile: Tile, formula: Traits) -> None:
    """Fill the tile's flags, and count each slot's classes."""
    count, width, mask, flags = tile.length, call.tile_width, call.class_mask, tile.flags
    allowed, numbers = local_array(int16, TILE), local_array(float64, TILE)
    fill(allowed, count, 0)
    for j in range(call.classes):
        source, own = _line(call, mask, j, tile, _MASK_LINES), advanced(flags, j * width)
        if mask.itemsize == 1:
            for i in range(count):
                own[i] = flag = pointer(source, uint8)[i] != 0
                allowed[i] += flag
            continue
        to_float64(mask, source, count, numbers)
        for i in range(count):
            own[i] = flag = numbers[i] != 0
            is_bad = flag & (mask.one != 0) & (numbers[i] != 1)
            allowed[i] = -2 * MAX_CLASSES if is_bad else allowed[i] + flag
    for i in range(count):
        has_label = not formula.has_labels or flags[max(tile.labels[i], 0) * width + i] != 0
        tile.state[ALLOWED + i] = max(allowed[i], 0) * has_label


@inline
def term_at(terms: Pointer, state: Pointer, i: int, formula: Traits) -> Real:
    """`exp(logit - maximum)`, from a class's line."""
    return terms[i] * state[RESCALE + i] if formula.is_large_image else terms[i]
