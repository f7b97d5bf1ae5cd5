"""The few machine operations that the CPU loops ask LLVM for by name.

Fast-math is never switched on for a whole function: it would delete the tests for NaN, and
reorder the exact cancellations inside `exp`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_BYTES = ir.IntType(8).as_pointer()


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where the processor can."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(arguments[0], arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return a(a, a, a), generate


@intrinsic
def add_in_any_order(typing: Any, total: Any, term: Any) -> Any:
    """An addition that lets a loop keep one running sum in each vector lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=["reassoc", "nsz"])

    return total(total, total), generate


@intrinsic
def larger(typing: Any, a: Any, b: Any) -> Any:
    """A maximum that a loop can vectorise. For a NaN it gives either operand."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flags = ["nnan", "nsz"]
        return builder.select(
            builder.fcmp_ordered(">", *arguments, flags=flags), *arguments, flags=flags
        )

    return a(a, a), generate


@intrinsic
def choose(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, where LLVM would otherwise make slower, masked loads of both."""
    return a(types.boolean, a, a), lambda context, builder, _, arguments: builder.select(*arguments)


@intrinsic
def hardware_float16_value(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), generate


@intrinsic
def hardware_float16_bits(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), generate


@intrinsic
def copy_bytes(typing: Any, destination: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, start = (builder.inttoptr(address, _BYTES) for address in arguments[:2])
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_BYTES, _BYTES, ir.IntType(64)])
        builder.call(memcpy, [to, start, arguments[2], ir.IntType(1)(0)])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def stream(typing: Any, destination: Any, source: Any, count: Any) -> Any:
    """Copy a constant number of elements past the caches, to a multiple of 16 bytes.

    Ordinary stores would first read what they overwrite. A `fence` must follow the last.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = context.get_value_type(source.dtype)
        vector = ir.VectorType(element, 128 // source.dtype.bitwidth)
        to = builder.inttoptr(arguments[0], vector.as_pointer())
        from_ = builder.bitcast(arguments[1], vector.as_pointer())
        for i in map(ir.IntType(64), range(count.literal_value // vector.count)):
            store = builder.store(builder.load(builder.gep(from_, [i])), builder.gep(to, [i]), 16)
            store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(types.int64, source, count), generate


@intrinsic
def fence(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def transpose_square(typing: Any, destinations: Any, sources: Any, like: Any) -> Any:
    """Four vectors of four elements of the type that `like` points to, by their addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(context.get_value_type(like.dtype), 4)
        outputs, inputs = (
            [
                builder.inttoptr(builder.extract_value(four, i), vector.as_pointer())
                for i in range(4)
            ]
            for four in arguments[:2]
        )
        lines = [builder.load(x, align=1, typ=vector) for x in inputs]
        halves = [ir.VectorType(ir.IntType(32), 4)(x) for x in ([0, 4, 1, 5], [2, 6, 3, 7])]
        for _ in range(2):  # two riffle shuffles of the 16 elements
            lines = [builder.shuffle_vector(*lines[k::2], half) for k in (0, 1) for half in halves]
        for line, output in zip(lines, outputs, strict=True):
            builder.store(line, output, align=1)
        return context.get_dummy_value()

    return types.void(destinations, sources, like), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start fetching a cache line into L2. It never faults."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [_BYTES, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=prototype)
        read, keep_in_l2, data = word(0), word(2), word(1)
        builder.call(function, [builder.inttoptr(arguments[0], _BYTES), read, keep_in_l2, data])
        return context.get_dummy_value()

    return types.void(types.int64), generate


def _for_each(builder: Any, count: Any, body: Callable[[Any], Any]) -> None:
    before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed(">", count, count.type(0)), loop, after)
    builder.position_at_end(loop)
    index = builder.phi(count.type)
    index.add_incoming(count.type(0), before)
    body(index)
    following = builder.add(index, count.type(1), flags=["nsw"])
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), loop, after)
    builder.position_at_end(after)


# These two loops are needed for many types. In Python, compiling each would take Numba 20 to 60 ms.


@intrinsic
def fill(typing: Any, tile: Any, count: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, count, value = arguments
        _for_each(builder, count, lambda i: builder.store(value, builder.gep(to, [i])))
        return context.get_dummy_value()

    return types.void(tile, types.int64, tile.dtype), generate


@intrinsic
def convert(typing: Any, out: Any, out_step: Any, source: Any, step: Any, count: Any) -> Any:
    """Copy elements from one pointer's type to another's. The steps are in bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, to_step, from_, step, count = arguments

        def element(pointer: Any, step: Any, i: Any) -> Any:
            moved = builder.gep(builder.bitcast(pointer, _BYTES), [builder.mul(i, step)])
            return builder.bitcast(moved, pointer.type)

        def copy(i: Any) -> None:
            value = builder.load(element(from_, step, i))
            builder.store(
                context.cast(builder, value, source.dtype, out.dtype), element(to, to_step, i)
            )

        _for_each(builder, count, copy)
        return context.get_dummy_value()

    return types.void(out, types.int64, source, types.int64, types.int64), generate
