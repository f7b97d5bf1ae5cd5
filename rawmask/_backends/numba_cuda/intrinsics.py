"""All that these kernels need from below Numba's language, in one place."""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from llvmlite.ir import Value
from numba import types
from numba.cuda import libdevice
from numba.extending import overload

from rawmask._backends.jit import elementary
from rawmask._backends.jit.intrinsics import I8, I32, I64, OPERAND, Code, Intrinsic, emits
from rawmask._backends.jit.kinds import Real

_GLOBAL_SPACE, _SHARED_SPACE = 1, 3
_LOG2_E = np.float32(1.4426950408889634)


def _instruction(
    text: str, constraints: str, result: types.Type, *operands: types.Type
) -> Intrinsic:
    """A function that is one line of PTX."""

    def unary(code: Code, a: Value) -> Value:
        return code.builder.asm(
            ir.FunctionType(code.result, [a.type]), text, constraints, [a], False
        )

    def binary(code: Code, a: Value, b: Value) -> Value:
        function = ir.FunctionType(code.result, [a.type, b.type])
        return code.builder.asm(function, text, constraints, [a, b], False)

    return emits(lambda *_: result(*operands))(unary if len(operands) == 1 else binary)


f32, u16, u32 = types.float32, types.uint16, types.uint32
exp2 = _instruction("ex2.approx.ftz.f32 $0, $1;", "=f,f", f32, f32)
float16_value = _instruction("cvt.f32.f16 $0, $1;", "=f,h", f32, u16)
float16_bits = _instruction("cvt.rn.f16.f32 $0, $1;", "=h,f", u16, f32)
bfloat16_pair = _instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", u32, f32, f32)  # sm_80


@emits(lambda: types.void())
def keep_rolled(code: Code) -> None:
    """`#pragma unroll 1` for the loop that this stands in."""
    pragma = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), ".pragma \\22nounroll\\22;", "", True)
    code.builder.call(pragma, [], attrs=["convergent"])


@emits(lambda call, _: OPERAND(call, types.int64))
def operand_at(code: Code, call: Value, index: Value) -> Value:
    """One of those with which the record starts."""
    return code.builder.gep(code.builder.bitcast(call, code.result), [index])


@emits(lambda word, *_: types.uint64(word, types.uint64, types.uint64))
def compare_and_swap(code: Code, word: Value, expected: Value, new: Value) -> Value:
    """Atomically replace a uint64 if it is the `expected` one, and return its old value."""
    in_global_memory = code.builder.addrspacecast(word, I64.as_pointer(_GLOBAL_SPACE))
    outcome = code.builder.cmpxchg(in_global_memory, expected, new, "monotonic", "monotonic")
    return code.builder.extract_value(outcome, 0)


def _shared_memory(name: str, size: int) -> Intrinsic:
    """A function that gives the address of `size` shared bytes; 0 means the launch's dynamic ones.

    `cuda.shared.array` would do, but its names collide between separately compiled helpers.
    """

    @emits(lambda: types.int64())
    def address(code: Code) -> Value:
        builder, bytes_type = code.builder, ir.ArrayType(I8, size)
        memory = builder.module.globals.get(name)
        if memory is None:
            memory = ir.GlobalVariable(builder.module, bytes_type, name, _SHARED_SPACE)
            memory.align, memory.linkage = 16, "linkonce_odr" if size else "external"
        return builder.ptrtoint(builder.addrspacecast(memory, bytes_type.as_pointer()), I64)

    return address


row_caches = _shared_memory("row_caches", 0)
warp_results = _shared_memory("warp_results", 32 * 8)
last_block_flag = _shared_memory("last_block_flag", 1)
_moves_words = emits(
    lambda at, words, i, vector: types.void(types.int64, words, types.int64, vector)
)


def _vector_pointer(code: Code, address: Value) -> tuple[Value, int, int]:
    shape = code.arguments[3].pymod
    vector_type = ir.VectorType(code.context.get_value_type(shape.word), shape.words)
    return code.builder.inttoptr(address, vector_type.as_pointer()), shape.words, shape.bytes


@_moves_words
def load_words(code: Code, address: Value, words: Value, start: Value, vector: Value) -> None:
    """Read `words[start:]` in one access, as wide as `vector` says."""
    builder, (source, count, size) = code.builder, _vector_pointer(code, address)
    loaded, first = builder.load(source, align=size), builder.gep(words, [start])
    for i in map(I32, range(count)):
        builder.store(builder.extract_element(loaded, i), builder.gep(first, [i]))


@_moves_words
def store_words(code: Code, address: Value, words: Value, start: Value, vector: Value) -> None:
    builder, (target, count, size) = code.builder, _vector_pointer(code, address)
    value, first = target.type.pointee(ir.Undefined), builder.gep(words, [start])
    for i in map(I32, range(count)):
        value = builder.insert_element(value, builder.load(builder.gep(first, [i])), i)
    builder.store(value, target, align=size)


_INLINED = {"target": "cuda", "jit_options": {"forceinline": True}, "strict": False}


@overload(elementary.exp, **_INLINED)
def _exp(x: types.Type) -> Callable[..., Real]:
    return (lambda x: libdevice.expf(x)) if x == f32 else (lambda x: libdevice.exp(x))


@overload(elementary.exp_nonpositive, **_INLINED)
def _exp_nonpositive(x: types.Type) -> Callable[..., Real]:
    return (lambda x: exp2(x * _LOG2_E)) if x == f32 else (lambda x: libdevice.exp(x))


@overload(elementary.log, **_INLINED)
def _log(x: types.Type) -> Callable[..., Real]:
    return (lambda x: libdevice.logf(x)) if x == f32 else (lambda x: libdevice.log(x))


@overload(elementary.log1p_of_fraction, **_INLINED)
@overload(elementary.log1p, **_INLINED)
def _log1p(x: types.Type) -> Callable[..., Real]:
    return (lambda x: libdevice.log1pf(x)) if x == f32 else (lambda x: libdevice.log1p(x))


@overload(elementary.tanh, **_INLINED)
def _tanh(x: types.Type) -> Callable[..., Real]:
    return lambda x: math.tanh(x)


@overload(elementary.pow, **_INLINED)
def _pow(x: types.Type, y: types.Type) -> Callable[..., Real]:
    return lambda x, y: math.pow(x, y)


@overload(elementary.float16_value, **_INLINED)
def _float16_value(bits: types.Type) -> Callable[..., Real]:
    return lambda bits: float16_value(bits)
