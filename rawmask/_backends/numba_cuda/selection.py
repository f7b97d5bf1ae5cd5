"""Deciding from a position's operands whether it is kept.

The tests look at bits, so they are exact for every type and need no float64 arithmetic.
"""

from typing import NamedTuple, cast

from numba import cuda, float64, int32, int64, uint64

from rawmask._backends.jit import Static, inline
from rawmask._backends.jit.kinds import Real, RealType, Traits
from rawmask._backends.jit.operands import allows, as_integer, as_real, is_zero, load_bits, locate
from rawmask._backends.numba_cuda.intrinsics import keep_rolled
from rawmask._backends.numba_cuda.reduce import add, any_in_warp, group_reduce
from rawmask._problem.record import (
    BAD,
    BAD_DATA,
    DROPPED,
    KEPT,
    MASKED,
    SIGNED,
    CallRecord,
    Operand,
)

# For the kernels that serve every formula. The others know more, which saves them registers.
ANY_FORMULA = cast(Traits, Static("any", masks_classes=True, float_labels=True))


class Selection(NamedTuple):
    state: int
    target: int  # as bits
    weight: int


@inline
def _is_nan(operand: Operand, bits: int) -> bool:
    return bits & ~operand.sign > operand.infinity


@inline
def _is_sentinel(call: CallRecord, bits: int) -> bool:
    found = call.ignores_nan != 0 and _is_nan(call.target, bits)
    for i in range(call.sentinel_count):
        keep_rolled()
        found |= bits == call.sentinels[uint64(i)]
    return found


@inline
def select(call: CallRecord, position: int, reads_target: bool) -> Selection:
    """Nothing behind a mask or a zero weight is read."""
    mask, weights, none = call.mask, call.sample_weight, uint64(0)
    target = weight = none
    if mask.address:
        bits = load_bits(mask, locate(mask, position))
        if is_zero(mask, bits):
            return Selection(DROPPED, none, none)
        if mask.kind > SIGNED and bits != mask.one:
            return Selection(BAD_DATA, none, none)
    if weights.address:
        weight = load_bits(weights, locate(weights, position))
        if is_zero(weights, weight):
            return Selection(DROPPED, none, none)
    if reads_target:
        target = load_bits(call.target, locate(call.target, position))
        if _is_sentinel(call, target):
            return Selection(DROPPED, none, none)
    if weight & weights.sign or _is_nan(weights, weight):
        return Selection(BAD_DATA, none, none)
    return Selection(KEPT, target, weight)


@inline
def sample_weight_of(call: CallRecord, selection: Selection, real: RealType) -> Real:
    weights = call.sample_weight
    return as_real(weights, selection.weight, real) if weights.address else real(1)


@inline
def label_of(call: CallRecord, position: int, formula: Traits) -> int:
    """A position's label, or MASKED or BAD. Without labels, a kept position gives 0."""
    reads_target = (call.has_labels | call.sentinel_count | call.ignores_nan) != 0
    selection = select(call, position, reads_target)
    if selection.state != KEPT:
        return int32(MASKED if selection.state == DROPPED else BAD)
    if not call.has_labels:
        return int32(0)
    label = as_integer(call.target, selection.target)
    if formula.float_labels and call.target.kind > SIGNED:
        number = as_real(call.target, selection.target, float64)
        label = int64(number) if number == int64(number) else -1
    if uint64(label) >= uint64(call.classes):
        return int32(BAD)
    mask = call.class_mask
    if formula.masks_classes and mask.address and not allows(mask, locate(mask, position), label):
        return int32(BAD)
    return int32(label)


@inline
def allowed_classes(call: CallRecord, row: int, is_kept: bool, formula: Traits) -> int:
    """How many a kept row's mask allows; 0 for a float mask with other values than 0 and 1.

    The whole warp or block must call this, also the groups whose row is not kept.
    """
    if not formula.masks_classes:
        return int32(call.classes)
    if not any_in_warp(is_kept):
        return int32(call.classes)
    mask, allowed, invalid = call.class_mask, 0, 0
    flags, j = locate(mask, row), int32(cuda.threadIdx.x & (call.group - 1))
    while is_kept and j < call.classes:
        keep_rolled()
        bits = load_bits(mask, flags + j * mask.step)
        if not is_zero(mask, bits):
            allowed, invalid = allowed + 1, invalid + (mask.kind > SIGNED and bits != mask.one)
        j = int32(j + call.group)
    total = group_reduce(allowed, call.group, add)
    return int32(0 if group_reduce(invalid, call.group, add) else total)
