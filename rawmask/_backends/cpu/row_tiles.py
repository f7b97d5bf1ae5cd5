"""One tile of a row's classes, whatever the layout: its logits, class mask and weights."""

from numba import float64, uint8

from rawmask._backends.cpu.intrinsics import fill
from rawmask._backends.cpu.tiles import TILE, as_reals, copy_strided, to_float64
from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import INFINITY
from rawmask._backends.jit.intrinsics import address_of, local_array, pointer
from rawmask._backends.jit.kinds import Element, Pointer, Storage, Traits
from rawmask._backends.jit.operands import locate
from rawmask._backends.jit.softmax import adjusted_target, target_adjustment
from rawmask._problem.record import SIGNED, CallRecord, Operand


@inline
def _tile(operand: Operand, row: int, start: int, count: int, spare: int) -> int:
    """The address of these classes side by side: where they lie, or else copied to `spare`."""
    source, size = locate(operand, row) + start * operand.step, operand.itemsize
    if operand.step == size:
        return source
    copy_strided(spare, size, source, operand.step, count, size)
    return spare


@inline
def flags_at(call: CallRecord, row: int, start: int, count: int, spare: Pointer) -> Pointer:
    """A byte for each class: 0 if it is excluded, and 2 for a float other than 0 and 1."""
    mask = call.class_mask
    source = _tile(mask, row, start, count, address_of(spare))
    if mask.itemsize == 1:
        return pointer(source, uint8)
    numbers, flags = local_array(float64, TILE), pointer(address_of(spare), uint8)
    to_float64(mask, source, count, numbers)
    for i in range(count):
        flags[i] = 0 if numbers[i] == 0 else 1 if numbers[i] == 1 else 2
    return flags


@inline
def allowed_classes(call: CallRecord, row: int, formula: Traits) -> int:
    """How many the row's class mask allows; 0 for a float mask with other values than 0 and 1."""
    if not formula.masks_classes:
        return call.classes
    allowed, largest, spare = 0, uint8(0), local_array(float64, TILE)
    for start in range(0, call.classes, TILE):
        count = min(TILE, call.classes - start)
        flags = flags_at(call, row, start, count, spare)
        for i in range(count):
            allowed, largest = allowed + (flags[i] != 0), max(largest, flags[i])
    return 0 if largest > 1 and call.class_mask.kind > SIGNED else allowed


@inline
def exclude(
    call: CallRecord, row: int, start: int, count: int, x: Pointer, out: Pointer, value: Element
) -> None:
    """Copy `x` to `out`, with `value` for each excluded class."""
    flags = flags_at(call, row, start, count, local_array(float64, TILE))
    for i in range(count):
        own = x[i]
        out[i] = own if flags[i] else value


@inline
def logits_at(
    call: CallRecord,
    row: int,
    start: int,
    count: int,
    spare: Pointer,
    formula: Traits,
    storage: Storage,
) -> Pointer:
    """As they are stored. An excluded class has -inf."""
    x = pointer(_tile(call.input, row, start, count, address_of(spare)), storage.element)
    if not formula.masks_classes:
        return x
    exclude(call, row, start, count, x, spare, storage.narrow(storage.real(-INFINITY)))
    return spare


@inline
def reals_at(
    operand: Operand, row: int, start: int, count: int, spare: Pointer, storage: Storage
) -> Pointer:
    """`spare` has room for SPARE float64s."""
    source = _tile(operand, row, start, count, address_of(spare) + 8 * TILE)
    return as_reals(operand, source, count, pointer(address_of(spare), storage.real), storage)


@inline
def weights_at(
    call: CallRecord,
    row: int,
    start: int,
    count: int,
    classes: int,
    spare: Pointer,
    formula: Traits,
    storage: Storage,
) -> Pointer:
    """The soft targets or the class weights, as reals. `classes` is the number that are allowed."""
    operand, real = call.target if formula.is_soft else call.class_weight, storage.real
    weights = out = pointer(address_of(spare), real)
    if operand.address:
        weights = reals_at(operand, row, start, count, spare, storage)
    else:
        fill(out, count, 1)
    if not formula.masks_classes and not formula.adjusts_target:
        return weights
    flags = local_array(uint8, TILE)
    if formula.masks_classes:
        flags = flags_at(call, row, start, count, local_array(float64, TILE))
    for i in range(count):
        weight = weights[i]
        if formula.masks_classes and not flags[i]:  # a negative soft target is bad data
            weight = real(-1 if formula.is_soft and weight > 0 else 0)
        elif formula.adjusts_target:
            factor, offset = target_adjustment(call, start + i, classes, real)
            weight = adjusted_target(weight, factor, offset)
        out[i] = weight
    return out
