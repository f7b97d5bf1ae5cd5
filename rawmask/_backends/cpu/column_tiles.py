"""A tile of the columns loop: a (classes, positions) block, and some reals for each position."""

from typing import NamedTuple

from rawmask._backends.cpu.intrinsics import fill
from rawmask._backends.cpu.tiles import TILE
from rawmask._backends.cpu.transposition import PITCH
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import advanced
from rawmask._backends.jit.kinds import Pointer, Real, Traits
from rawmask._problem.record import CallRecord

BLOCK = 2**16  # reals
# From a class's line in the block to its transform's derivatives, and to `term * below_max`.
DERIVATIVES, MOMENTS = BLOCK + 48, 2 * (BLOCK + 48)
STRIP = 64  # slots between requests for memory
MAX_CLASSES = BLOCK // STRIP
# Sums are taken in two levels, so that no chain of additions is long enough to drift.
CLASSES_PER_SUM = 64

# The per-slot arrays of a tile lie in one buffer. Knowing how far apart, LLVM needs no run-time
# checks for aliasing between them.
_FIELDS = range(0, 16 * PITCH, PITCH)
MAXIMUM, LABEL_LOGIT, OTHERS, LABEL_WEIGHT, OTHER_WEIGHT, BELOW_MAX_SUM, LOWEST_WEIGHT = _FIELDS[:7]
LOSS, PER_TERM, PER_WEIGHT, AT_LABEL, RESCALE, SUMS, MORE_SUMS, FIRST_MAXIMUM, STATE_SIZE = _FIELDS[
    7:
]
# No loss has two of these coefficients, so they share a field.
PER_MOMENT = OFFSET = PER_WEIGHT


class Tile(NamedTuple):
    start: int  # its first position
    length: int  # its slots: one for each position, or in a compact tile for each kept one
    is_compact: bool
    places: Pointer  # in a compact tile, each slot's position, less `start`
    block: Pointer  # classes x call.tile_width reals
    state: Pointer
    labels: Pointer  # negative where masked; for soft targets, the largest logit's class


def tile_width(classes: int) -> int:
    """An odd number of strips: lines a power of two apart would compete for the same cache sets."""
    strips = min(TILE, BLOCK // 2 // classes) // STRIP
    return STRIP * max(strips - 1 | 1, 1)


@inline
def clear_state(call: CallRecord, state: Pointer) -> None:
    length = min(call.tile_width, call.positions + STRIP)
    for field in range(0, STATE_SIZE, PITCH):
        fill(advanced(state, field), length, field == LABEL_WEIGHT)


@inline
def term_at(terms: Pointer, state: Pointer, i: int, formula: Traits) -> Real:
    """`exp(logit - maximum)`, from a class's line."""
    return terms[i] * state[RESCALE + i] if formula.is_large_image else terms[i]
