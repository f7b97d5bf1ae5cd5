"""Raw memory and bit casts, which Numba does not offer by itself. These serve both targets."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from llvmlite.ir import Value
from numba import types
from numba.extending import intrinsic

from rawmask._problem import record as _record

CALL, OPERAND, SUMMARY, PARTIAL = map(
    numba.from_dtype, (_record.CALL, _record.OPERAND, _record.SUMMARY, _record.PARTIAL)
)
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
Intrinsic = Callable[..., Any]  # its result's type follows from its arguments'


class Code(NamedTuple):
    """Where an intrinsic writes its LLVM instructions."""

    context: Any
    builder: ir.IRBuilder
    arguments: tuple[types.Type, ...]  # their Numba types
    result: ir.Type


def emits(
    signature_for: Callable[..., object], **options: bool
) -> Callable[[Callable[..., Value | None]], Intrinsic]:
    """Make an intrinsic of a function that writes its instructions.

    `signature_for` maps the arguments' types to a signature, or to None if they do not fit.
    """

    def decorate(emit: Callable[..., Value | None]) -> Intrinsic:
        def generate(context: Any, builder: ir.IRBuilder, found: Any, values: list[Value]) -> Value:
            result = context.get_value_type(found.return_type)
            value = emit(Code(context, builder, found.args, result), *values)
            return context.get_dummy_value() if value is None else value

        def define(typing: object, *arguments: types.Type) -> object:
            signature = signature_for(*arguments)
            return None if signature is None else (signature, generate)

        define.__name__, vars(define)["__signature__"] = emit.__name__, inspect.signature(emit)
        return intrinsic(**options)(define) if options else intrinsic(define)

    return decorate


def if_literal(number: types.Type, signature: object) -> object:
    return signature if isinstance(number, types.IntegerLiteral) else None


@emits(lambda address, element: types.CPointer(element.instance_type)(types.int64, element))
def pointer(code: Code, address: Value, element: Value) -> Value:
    """An integer address as a pointer to numbers of type `element`."""
    return code.builder.inttoptr(address, code.result)


@emits(lambda address, record: record.instance_type(types.int64, record))
def record_at(code: Code, address: Value, record: Value) -> Value:
    return code.builder.inttoptr(address, code.result)


@emits(types.int64)
def address_of(code: Code, pointer: Value) -> Value:
    return code.builder.ptrtoint(pointer, I64)


@emits(lambda pointer, elements: pointer(pointer, types.int64))
def advanced(code: Code, pointer: Value, elements: Value) -> Value:
    return code.builder.gep(pointer, [elements])


@emits(lambda x, n: if_literal(n, types.CPointer(x.instance_type)(x, n)), prefer_literal=True)
def local_array(code: Code, element: Value, length: Value) -> Value:
    """Room for a constant number of elements: on the stack, or in a GPU's registers.

    As in C, it ends with the function that asks for it, which must not return it.
    """
    element_type = code.context.get_value_type(code.arguments[0].instance_type)
    with code.builder.goto_entry_block():
        room = code.builder.alloca(element_type, size=code.arguments[1].literal_value)
    room.align = 64  # a cache line, so that no vector straddles two
    return room


@emits(types.boolean)
def is_float32(code: Code, real: Value) -> Value:
    return code.result(code.arguments[0].instance_type == types.float32)


@emits(lambda value, target: target.instance_type(value, target))
def bit_cast(code: Code, value: Value, target: Value) -> Value:
    return code.builder.bitcast(value, code.result)


@emits(lambda *_: types.int64(types.int64, types.int64))
def quotient(code: Code, a: Value, b: Value) -> Value:
    """`a // b` for non-negative numbers, without Python's corrections for signs."""
    return code.builder.udiv(a, b)


@emits(lambda counter, _: counter.dtype(counter, counter.dtype))
def atomic_add(code: Code, counter: Value, amount: Value) -> Value:
    """Add to an integer that other threads add to as well. Returns its old value."""
    return code.builder.atomic_rmw("add", counter, amount, "monotonic")
