"""Raw memory and bit casts, which Numba does not offer by itself. These serve both targets."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rawmask._problem import record as _record

CALL, OPERAND, SUMMARY, PARTIAL = map(
    numba.from_dtype, (_record.CALL, _record.OPERAND, _record.SUMMARY, _record.PARTIAL)
)


def _from_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    """An integer address as a pointer to numbers of type `element`."""
    return types.CPointer(element.instance_type)(types.int64, element), _from_address


@intrinsic
def record_at(typing: Any, address: Any, record: Any) -> Any:
    return record.instance_type(types.int64, record), _from_address


@intrinsic
def address_of(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], ir.IntType(64))

    return types.int64(pointer), generate


@intrinsic
def advanced(typing: Any, pointer: Any, elements: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), generate


@intrinsic(prefer_literal=True)
def local_array(typing: Any, element: Any, length: Any) -> Any:
    """Room for a constant number of elements: on the stack, or in a GPU's registers.

    As in C, it ends with the function that asks for it, which must not return it.
    """
    if not isinstance(length, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element_type = context.get_value_type(element.instance_type)
        with builder.goto_entry_block():
            room = builder.alloca(element_type, size=length.literal_value)
        room.align = 64  # a cache line, so that no vector straddles two
        return room

    return types.CPointer(element.instance_type)(element, length), generate


@intrinsic
def is_float32(typing: Any, real: Any) -> Any:
    answer = real.instance_type == types.float32
    return types.boolean(real), lambda context, *_: context.get_constant(types.boolean, answer)


@intrinsic
def bit_cast(typing: Any, value: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return target.instance_type(value, target), generate


@intrinsic
def quotient(typing: Any, a: Any, b: Any) -> Any:
    """`a // b` for non-negative numbers, without Python's corrections for signs."""
    signature = types.int64(types.int64, types.int64)
    return signature, lambda context, builder, signature, arguments: builder.udiv(*arguments)
