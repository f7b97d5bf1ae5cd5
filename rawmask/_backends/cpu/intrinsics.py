"""The few machine operations that the CPU loops ask LLVM for by name.

Fast-math is never switched on for a whole function: it would delete the tests for NaN, and
reorder the exact cancellations inside `exp`.
"""

from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import Value
from numba import boolean, float32, int64, uint16, void

from rawmask._backends.jit.intrinsics import I8, I16, I32, I64, Code, emits, if_literal

_BYTES = I8.as_pointer()


@emits(lambda a, b, c: a(a, a, a))
def multiply_add(code: Code, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, fused where the processor can."""
    return code.builder.fadd(code.builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


@emits(lambda total, term: total(total, total))
def add_in_any_order(code: Code, total: Value, term: Value) -> Value:
    """An addition that lets a loop keep one running sum in each vector lane."""
    return code.builder.fadd(total, term, flags=["reassoc", "nsz"])


@emits(lambda a, b: a(a, a))
def larger(code: Code, a: Value, b: Value) -> Value:
    """A maximum that a loop can vectorise. For a NaN it gives either operand."""
    flags = ["nnan", "nsz"]
    return code.builder.select(code.builder.fcmp_ordered(">", a, b, flags=flags), a, b, flags=flags)


@emits(lambda condition, a, b: a(boolean, a, a))
def choose(code: Code, condition: Value, a: Value, b: Value) -> Value:
    """`a if condition else b`, where LLVM would otherwise make slower, masked loads of both."""
    return code.builder.select(condition, a, b)


@emits(lambda _: float32(uint16))
def hardware_float16_value(code: Code, bits: Value) -> Value:
    return code.builder.fpext(code.builder.bitcast(bits, ir.HalfType()), code.result)


@emits(lambda _: uint16(float32))
def hardware_float16_bits(code: Code, value: Value) -> Value:
    return code.builder.bitcast(code.builder.fptrunc(value, ir.HalfType()), I16)


@emits(lambda *_: void(int64, int64, int64))
def copy_bytes(code: Code, destination: Value, source: Value, count: Value) -> None:
    to, start = (code.builder.inttoptr(address, _BYTES) for address in (destination, source))
    memcpy = code.builder.module.declare_intrinsic("llvm.memcpy", [_BYTES, _BYTES, I64])
    code.builder.call(memcpy, [to, start, count, ir.IntType(1)(0)])


@emits(lambda to, source, n: if_literal(n, void(int64, source, n)), prefer_literal=True)
def stream(code: Code, destination: Value, source: Value, count: Value) -> None:
    """Copy a constant number of elements past the caches, to a multiple of 16 bytes.

    Ordinary stores would first read what they overwrite. A `fence` must follow the last.
    """
    builder, dtype = code.builder, code.arguments[1].dtype
    vector = ir.VectorType(code.context.get_value_type(dtype), 128 // dtype.bitwidth)
    to = builder.inttoptr(destination, vector.as_pointer())
    from_ = builder.bitcast(source, vector.as_pointer())
    for i in map(I64, range(code.arguments[2].literal_value // vector.count)):
        store = builder.store(builder.load(builder.gep(from_, [i])), builder.gep(to, [i]), 16)
        store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@emits(lambda: void())
def fence(code: Code) -> None:
    code.builder.fence("seq_cst")


@emits(lambda *arguments: void(*arguments))
def transpose_square(code: Code, destinations: Value, sources: Value, like: Value) -> None:
    """Four vectors of four elements of the type that `like` points to, by their addresses."""
    builder = code.builder
    vector = ir.VectorType(code.context.get_value_type(code.arguments[2].dtype), 4)
    outputs, inputs = (
        [builder.inttoptr(builder.extract_value(four, i), vector.as_pointer()) for i in range(4)]
        for four in (destinations, sources)
    )
    lines = [builder.load(x, align=1, typ=vector) for x in inputs]
    halves = [ir.VectorType(I32, 4)(x) for x in ([0, 4, 1, 5], [2, 6, 3, 7])]
    for _ in range(2):  # two riffle shuffles of the 16 elements
        lines = [builder.shuffle_vector(*lines[k::2], half) for k in (0, 1) for half in halves]
    for line, output in zip(lines, outputs, strict=True):
        builder.store(line, output, align=1)


@emits(lambda _: void(int64))
def prefetch(code: Code, address: Value) -> None:
    """Start fetching a cache line into L2. It never faults."""
    prototype = ir.FunctionType(ir.VoidType(), [_BYTES, I32, I32, I32])
    function = code.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=prototype)
    read, keep_in_l2, data = I32(0), I32(2), I32(1)
    code.builder.call(function, [code.builder.inttoptr(address, _BYTES), read, keep_in_l2, data])


def _for_each(builder: ir.IRBuilder, count: Value, body: Callable[[Value], object]) -> None:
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


@emits(lambda tile, count, value: void(tile, int64, tile.dtype))
def fill(code: Code, tile: Value, count: Value, value: Value) -> None:
    builder = code.builder
    _for_each(builder, count, lambda i: builder.store(value, builder.gep(tile, [i])))


@emits(lambda out, out_step, source, *_: void(out, int64, source, int64, int64))
def convert(
    code: Code, out: Value, out_step: Value, source: Value, step: Value, count: Value
) -> None:
    """Copy elements from one pointer's type to another's. The steps are in bytes."""
    builder, dtypes = code.builder, (code.arguments[2].dtype, code.arguments[0].dtype)

    def element(pointer: Value, step: Value, i: Value) -> Value:
        moved = builder.gep(builder.bitcast(pointer, _BYTES), [builder.mul(i, step)])
        return builder.bitcast(moved, pointer.type)

    def copy(i: Value) -> None:
        value = builder.load(element(source, step, i))
        builder.store(code.context.cast(builder, value, *dtypes), element(out, out_step, i))

    _for_each(builder, count, copy)
