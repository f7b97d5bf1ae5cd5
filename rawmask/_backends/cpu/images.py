"""A shorter way to the terms of a large image's tile, which overlaps arithmetic with reading.

A softmax subtracts the maximum only to keep `exp` in range, and real logits are nearly always in
range as they are. So each is exponentiated as it arrives, and the tile is checked afterwards.
"""

from numba import int32

from rawmask._backends.cpu.column_tiles import (
    DERIVATIVES,
    LABEL_LOGIT,
    MAXIMUM,
    OTHERS,
    RESCALE,
    STRIP,
    Tile,
)
from rawmask._backends.cpu.intrinsics import choose
from rawmask._backends.cpu.tiles import TILE, contiguous_run, fetch_ahead
from rawmask._backends.cpu.vector_math import RAISED_BY, raised_exp, rough_log
from rawmask._backends.jit import inline, interleaved
from rawmask._backends.jit.elementary import INFINITY, ONE, ZERO, constant
from rawmask._backends.jit.intrinsics import advanced, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Storage, Traits
from rawmask._backends.jit.logits import Transform, logit_of, transform_of
from rawmask._problem.record import CallRecord

# With a position's largest logit between these, no sum overflows, and no term underflows that
# would not with the maximum subtracted.
LOWEST, HIGHEST = constant(-12), constant(60)
AHEAD = 4 * STRIP  # positions between a request for memory and its use
MAX_IMAGE_CLASSES = 256  # a longer chain of additions could drift


@interleaved
def _exponentiate(
    x: Pointer,
    j: int,
    strip: tuple[Pointer, ...],
    transform: Transform,
    formula: Traits,
    storage: Storage,
) -> None:
    terms, labels, label_logits, sums, flags = strip
    for i in range(STRIP):
        logit, derivative = logit_of(storage.widen(x[i]), transform, formula)
        if formula.masks_classes:
            logit = choose(flags[i] != 0, logit, -INFINITY)
        term = raised_exp(HIGHEST + ONE if logit > HIGHEST + ONE else logit)
        is_label = labels[i] == int32(j)
        label_logits[i] = choose(is_label, logit, label_logits[i])
        terms[i] = term = choose(is_label, ZERO, term)
        sums[i] += term
        if formula.transforms:
            terms[DERIVATIVES + i] = derivative


@interleaved
def _rescale(count: int, state: Pointer, labels: Pointer) -> bool:
    """A rough log-sum-exp stands in for the others' maximum. Were all kept slots in range?"""
    strays = int32(0)
    for i in range(min(count, TILE)):
        own, others = state[LABEL_LOGIT + i], rough_log(state[OTHERS + i]) - RAISED_BY
        state[MAXIMUM + i] = maximum = own if own > others else others
        state[RESCALE + i] = factor = ONE / raised_exp(maximum)
        state[OTHERS + i] *= factor
        is_in_range = (maximum >= LOWEST) & (maximum <= HIGHEST)
        strays = int32(strays + ((labels[i] >= 0) & (not is_in_range)))
    return strays == 0


@inline
def scan_directly(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> bool:
    """What `_load` and `_scan` do together. If it returns False, they must."""
    start, count, _, _, block, state, labels, flags = tile
    source, step = contiguous_run(call.input, 0, start, count), call.input.step
    if source == 0 or count % STRIP:
        return False
    transform, size = transform_of(call, storage.real), storage.size
    label_logits, sums = local_array(storage.real, STRIP), local_array(storage.real, STRIP)
    for i in range(0, count, STRIP):
        fetch_ahead(call.labels + 4 * (start + count + i), 4 * STRIP)
        for k in range(STRIP):
            label_logits[k] = sums[k] = 0
        for j in range(call.classes):
            x = source + j * step + i * size
            fetch_ahead(x + AHEAD * size, STRIP * size)
            at = j * call.tile_width + i
            strip = (
                advanced(block, at),
                advanced(labels, i),
                label_logits,
                sums,
                advanced(flags, at),
            )
            _exponentiate(pointer(x, storage.element), j, strip, transform, formula, storage)
        for k in range(STRIP):
            state[LABEL_LOGIT + i + k], state[OTHERS + i + k] = label_logits[k], sums[k]
    return _rescale(count, state, labels)
