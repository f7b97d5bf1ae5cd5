"""Reading one element of an operand whose type is known only at run time."""

from numba import float32, float64, int64, uint8, uint16, uint32, uint64

from rawmask._backends.jit import inline
from rawmask._backends.jit.conversions import bfloat16_value
from rawmask._backends.jit.elementary import NAN, float16_value
from rawmask._backends.jit.intrinsics import bit_cast, is_float32, pointer, quotient
from rawmask._backends.jit.kinds import Real, RealType, Traits
from rawmask._problem.record import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    SIGNED,
    UNSIGNED,
    CallRecord,
    Operand,
)


@inline
def locate(operand: Operand, position: int) -> int:
    """The address of `position`. A contiguous operand has one axis, and needs no division."""
    address, axis = operand.address, operand.axes - 1
    while axis > 0:
        outer = quotient(position, operand.sizes[uint64(axis)])
        address += (position - outer * operand.sizes[uint64(axis)]) * operand.strides[uint64(axis)]
        position, axis = outer, axis - 1
    return address + position * operand.strides[0]


@inline
def load_bits(operand: Operand, address: int) -> int:
    if operand.itemsize == 1:
        byte = pointer(address, uint8)[0]
        return uint64(byte != 0) if operand.one else uint64(byte)
    if operand.itemsize == 2:
        return uint64(pointer(address, uint16)[0])
    if operand.itemsize == 4:
        return uint64(pointer(address, uint32)[0])
    return pointer(address, uint64)[0]


@inline
def as_integer(operand: Operand, bits: int) -> int:
    return int64((bits ^ operand.sign) - operand.sign)  # extends the sign


@inline
def as_real(operand: Operand, bits: int, real: RealType) -> Real:
    if operand.kind == FLOAT32:
        return real(bit_cast(uint32(bits), float32))
    if operand.kind == BFLOAT16:
        return real(bfloat16_value(uint16(bits)))
    if operand.kind == FLOAT16:
        return real(float16_value(uint16(bits)))
    if operand.kind == UNSIGNED:
        return real(bits)
    if operand.kind == SIGNED:
        return real(as_integer(operand, bits))
    return real(bit_cast(bits, float64))


@inline
def load_real(operand: Operand, address: int, real: RealType) -> Real:
    return as_real(operand, load_bits(operand, address), real)


@inline
def real_or(operand: Operand, position: int, default: Real) -> Real:
    if operand.address == 0:
        return default
    return load_real(operand, locate(operand, position), type(default))


@inline
def parameters_of(call: CallRecord, real: RealType) -> tuple[Real, ...]:
    if is_float32(real):
        p = call.parameters32
        return real(p[0]), real(p[1]), real(p[2]), real(p[3]), real(p[4]), real(p[5])
    q = call.parameters
    return real(q[0]), real(q[1]), real(q[2]), real(q[3]), real(q[4]), real(q[5])


@inline
def class_weight_of(call: CallRecord, label: int, real: RealType) -> Real:
    weights = call.class_weight
    if weights.address == 0:
        return real(1)
    weight = load_real(weights, weights.address + label * weights.step, real)
    return real(NAN) if weight < real(0) else weight


@inline
def is_zero(operand: Operand, bits: int) -> bool:
    return (bits & ~operand.sign if operand.kind > SIGNED else bits) == uint64(0)


@inline
def allows(mask: Operand, flags: int, j: int) -> bool:
    """`flags` is the address of a row of the class mask."""
    return not is_zero(mask, load_bits(mask, flags + j * mask.step))


@inline
def sequence_scale(call: CallRecord, position: int, real: RealType) -> Real:
    if call.sequence_scales == 0:
        return real(1)
    return real(pointer(call.sequence_scales, float64)[quotient(position, call.sequence_length)])


@inline
def index_of(call: CallRecord, position: int) -> int:
    """Its place in the table."""
    run = quotient(position, call.index_run)
    return run - quotient(run, call.indices) * call.indices


@inline
def row_weight(call: CallRecord, row: int, real: RealType) -> Real:
    """What a row's loss is multiplied by in the total."""
    return real_or(call.sample_weight, row, real(1)) * sequence_scale(call, row, real)


@inline
def is_outside_domain(formula: Traits, x: Real, y: Real, first: Real) -> bool:
    zero, one = type(x)(0), type(x)(1)
    bad_input = formula.unit_input & ((x < zero) | (x > one))
    return (
        bad_input
        | (formula.positive_parameter & (first < zero))
        | (formula.unit_target & ((y < zero) | (y > one)))
    )
