"""Deciding from a position's operands whether it is kept.

The tests look at bits, so they are exact for every type and need no float64 arithmetic.
"""

from typing import Any, NamedTuple

from numba import int32, uint64

from rawmask._backends.jit import Real, Record, inline
from rawmask._backends.jit.operands import as_integer, as_real, load_bits, locate
from rawmask._backends.numba_cuda.intrinsics import keep_rolled
from rawmask._problem.record import BAD, BAD_DATA, DROPPED, KEPT, MASKED, SIGNED


class Selection(NamedTuple):
    state: int
    target: int  # as bits
    weight: int


@inline
def _is_zero(operand: Record, bits: int) -> bool:
    return (bits & ~operand.sign if operand.kind > SIGNED else bits) == uint64(0)


@inline
def _is_nan(operand: Record, bits: int) -> bool:
    return bits & ~operand.sign > operand.infinity


@inline
def _is_sentinel(call: Record, bits: int) -> bool:
    found = call.ignores_nan != 0 and _is_nan(call.target, bits)
    for i in range(call.sentinel_count):
        keep_rolled()
        found |= bits == call.sentinels[uint64(i)]
    return found


@inline
def select(call: Record, position: int, reads_target: bool) -> Selection:
    """Nothing behind a mask or a zero weight is read."""
    mask, weights, none = call.mask, call.sample_weight, uint64(0)
    target = weight = none
    if mask.address:
        bits = load_bits(mask, locate(mask, position))
        if _is_zero(mask, bits):
            return Selection(DROPPED, none, none)
        if mask.kind > SIGNED and bits != mask.one:
            return Selection(BAD_DATA, none, none)
    if weights.address:
        weight = load_bits(weights, locate(weights, position))
        if _is_zero(weights, weight):
            return Selection(DROPPED, none, none)
    if reads_target:
        target = load_bits(call.target, locate(call.target, position))
        if _is_sentinel(call, target):
            return Selection(DROPPED, none, none)
    if weight & weights.sign or _is_nan(weights, weight):
        return Selection(BAD_DATA, none, none)
    return Selection(KEPT, target, weight)


@inline
def sample_weight_of(call: Record, selection: Selection, real: Any) -> Real:
    weights = call.sample_weight
    return as_real(weights, selection.weight, real) if weights.address else real(1)


@inline
def label_of(call: Record, position: int) -> int:
    """A position's label, or MASKED or BAD. Without labels, a kept position gives 0."""
    reads_target = (call.has_labels | call.sentinel_count | call.ignores_nan) != 0
    selection = select(call, position, reads_target)
    if selection.state != KEPT:
        return int32(MASKED if selection.state == DROPPED else BAD)
    if not call.has_labels:
        return int32(0)
    label = as_integer(call.target, selection.target)
    return int32(label if uint64(label) < uint64(call.classes) else BAD)
