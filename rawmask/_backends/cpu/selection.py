"""Which positions of a tile are kept, and with what weight."""

from numba import float64, int64, types, uint8, uint16, uint32, uint64

from rawmask._backends.cpu.compiler import shared
from rawmask._backends.cpu.intrinsics import convert, fill
from rawmask._backends.cpu.tiles import TILE, gather, read_float64
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import CALL, address_of, local_array, pointer
from rawmask._backends.jit.kinds import Element, Pointer
from rawmask._backends.jit.operands import quotient
from rawmask._problem.record import BAD_DATA, DROPPED, KEPT, SIGNED, CallRecord, Operand


@inline
def _apply_mask(mask: Operand, start: int, count: int, states: Pointer) -> None:
    numbers = local_array(float64, TILE)
    if mask.itemsize == 1:
        flags = pointer(gather(mask, 0, start, count, numbers), uint8)
        for i in range(count):
            states[i] = flags[i] != 0
        return
    read_float64(mask, start, count, numbers)
    is_integer = mask.kind <= SIGNED
    for i in range(count):
        is_valid = is_integer | (numbers[i] == 1)
        states[i] = DROPPED if numbers[i] == 0 else KEPT if is_valid else BAD_DATA


@inline
def _drop_sentinels(
    call: CallRecord, element: type[Element], target: int, count: int, states: Pointer
) -> None:
    """Compares bits, so integers of every size are exact. A bad mask value stays bad."""
    bits = pointer(target, element)
    for index in range(call.sentinel_count):
        sentinel = element(call.sentinels[index])
        for i in range(count):
            states[i] &= ~KEPT if bits[i] == sentinel else -1
    if call.ignores_nan and call.target.kind > SIGNED:
        magnitude, infinity = element(~call.target.sign), element(call.target.infinity)
        for i in range(count):
            states[i] &= ~KEPT if element(bits[i] & magnitude) > infinity else -1


@shared(int64(CALL, int64, int64, types.CPointer(uint8), types.CPointer(float64)))
def select(call: CallRecord, start: int, count: int, states: Pointer, weights: Pointer) -> int:
    """Fill `states`, and `weights` if there is a sample weight. Returns the number not dropped."""
    if call.mask.address:
        _apply_mask(call.mask, start, count, states)
    else:
        fill(states, count, KEPT)

    if call.sentinel_count or call.ignores_nan:
        target = gather(call.target, 0, start, count, local_array(uint64, TILE))
        size, wider = call.target.itemsize, local_array(uint32, TILE)
        if size == 1 and call.target.one:
            for i in range(count):
                wider[i] = pointer(target, uint8)[i] != 0
        elif size == 1:
            convert(wider, 4, pointer(target, uint8), 1, count)
        elif size == 2:
            convert(wider, 4, pointer(target, uint16), 2, count)
        if size == 8:
            _drop_sentinels(call, uint64, target, count, states)
        else:
            _drop_sentinels(call, uint32, target if size == 4 else address_of(wider), count, states)

    if call.sample_weight.address:
        read_float64(call.sample_weight, start, count, weights)
        for i in range(count):
            by_weight = DROPPED if weights[i] == 0 else KEPT if weights[i] > 0 else BAD_DATA
            states[i] = by_weight if states[i] == KEPT else states[i]

    kept = uint16(0)
    for i in range(count):
        kept = uint16(kept + (states[i] != DROPPED))
    return kept


@inline
def is_weighted(call: CallRecord) -> bool:
    """Can the weight or the grad_factor differ between positions?"""
    upstream_varies = (call.upstream.axes > 1) | (call.upstream.strides[0] != 0)
    return upstream_varies | (call.sample_weight.address | call.sequence_scales != 0)


@shared(types.void(CALL, int64, int64, types.CPointer(float64), types.CPointer(float64)))
def weigh(
    call: CallRecord, start: int, count: int, weights: Pointer, grad_factors: Pointer
) -> None:
    """Multiply `weights` by the sequences' scales. `grad_factors` also gets the upstream."""
    if not call.sample_weight.address:
        fill(weights, count, 1.0)
    done = 0
    while call.sequence_scales and done < count:
        sequence = quotient(start + done, call.sequence_length)
        end = min(count, (sequence + 1) * call.sequence_length - start)
        scale = pointer(call.sequence_scales, float64)[sequence]
        for i in range(done, end):
            weights[i] *= scale
        done = end
    if call.upstream.address:
        read_float64(call.upstream, start, count, grad_factors)
    else:
        fill(grad_factors, count, 1.0)
    for i in range(count):
        grad_factors[i] *= weights[i]
