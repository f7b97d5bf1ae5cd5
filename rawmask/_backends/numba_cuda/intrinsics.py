"""All that these kernels need from below Numba's language, in one place."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cuda import libdevice
from numba.extending import intrinsic, overload

from rawmask._backends.jit import elementary

_GLOBAL_SPACE, _SHARED_SPACE = 1, 3
_LOG2_E = np.float32(1.4426950408889634)


def _instruction(text: str, constraints: str, signature: Any) -> Any:
    """A function that is one line of PTX."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = context.get_value_type(signature.return_type)
        function = ir.FunctionType(result, [argument.type for argument in arguments])
        return builder.asm(function, text, constraints, arguments, side_effect=False)

    if len(signature.args) == 1:
        return intrinsic(lambda typing, a: (signature, generate))
    return intrinsic(lambda typing, a, b: (signature, generate))


f32, u16, u32 = types.float32, types.uint16, types.uint32
exp2 = _instruction("ex2.approx.ftz.f32 $0, $1;", "=f,f", f32(f32))
float16_value = _instruction("cvt.f32.f16 $0, $1;", "=f,h", f32(u16))
float16_bits = _instruction("cvt.rn.f16.f32 $0, $1;", "=h,f", u16(f32))
bfloat16_pair = _instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", u32(f32, f32))  # sm_80


@intrinsic
def keep_rolled(typing: Any) -> Any:
    """`#pragma unroll 1` for the loop that this stands in."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pragma = ir.InlineAsm(
            ir.FunctionType(ir.VoidType(), []), ".pragma \\22nounroll\\22;", "", True
        )
        builder.call(pragma, [], attrs=["convergent"])
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def increment(typing: Any, counter: Any) -> Any:
    """Atomically add 1 to an integer, and return its old value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        one = context.get_constant(counter.dtype, 1)
        in_global_memory = builder.addrspacecast(arguments[0], one.type.as_pointer(_GLOBAL_SPACE))
        return builder.atomic_rmw("add", in_global_memory, one, "monotonic")

    return counter.dtype(counter), generate


@intrinsic
def compare_and_swap(typing: Any, word: Any, expected: Any, new: Any) -> Any:
    """Atomically replace a uint64 if it is the `expected` one, and return its old value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, expected, new = arguments
        in_global_memory = builder.addrspacecast(word, new.type.as_pointer(_GLOBAL_SPACE))
        outcome = builder.cmpxchg(in_global_memory, expected, new, "monotonic", "monotonic")
        return builder.extract_value(outcome, 0)

    return types.uint64(word, types.uint64, types.uint64), generate


def _shared_memory(name: str, size: int) -> Any:
    """A function that gives the address of `size` shared bytes; 0 means the launch's dynamic ones.

    `cuda.shared.array` would do, but its names collide between separately compiled helpers.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bytes_type = ir.ArrayType(ir.IntType(8), size)
        memory = builder.module.globals.get(name)
        if memory is None:
            memory = ir.GlobalVariable(builder.module, bytes_type, name, _SHARED_SPACE)
            memory.align, memory.linkage = 16, "linkonce_odr" if size else "external"
        generic = builder.addrspacecast(memory, bytes_type.as_pointer())
        return builder.ptrtoint(generic, ir.IntType(64))

    return intrinsic(lambda typing: (types.int64(), generate))


row_caches = _shared_memory("row_caches", 0)
warp_results = _shared_memory("warp_results", 32 * 8)
last_block_flag = _shared_memory("last_block_flag", 1)


def _vector_pointer(context: Any, builder: Any, address: Any, vector: Any) -> tuple[Any, int, int]:
    shape = vector.pymod
    vector_type = ir.VectorType(context.get_value_type(shape.word), shape.words)
    return builder.inttoptr(address, vector_type.as_pointer()), shape.words, shape.bytes


@intrinsic
def load_words(typing: Any, address: Any, words: Any, start: Any, vector: Any) -> Any:
    """Read `words[start:]` in one access, as wide as `vector` says."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, count, size = _vector_pointer(context, builder, arguments[0], vector)
        loaded, first = builder.load(source, align=size), builder.gep(arguments[1], [arguments[2]])
        for i in map(ir.IntType(32), range(count)):
            builder.store(builder.extract_element(loaded, i), builder.gep(first, [i]))
        return context.get_dummy_value()

    return types.void(types.int64, words, types.int64, vector), generate


@intrinsic
def store_words(typing: Any, address: Any, words: Any, start: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, count, size = _vector_pointer(context, builder, arguments[0], vector)
        value, first = target.type.pointee(ir.Undefined), builder.gep(arguments[1], [arguments[2]])
        for i in map(ir.IntType(32), range(count)):
            value = builder.insert_element(value, builder.load(builder.gep(first, [i])), i)
        builder.store(value, target, align=size)
        return context.get_dummy_value()

    return types.void(types.int64, words, types.int64, vector), generate


_INLINED = {"target": "cuda", "jit_options": {"forceinline": True}, "strict": False}


@overload(elementary.exp, **_INLINED)
def _exp(x: Any) -> Any:
    return (lambda x: exp2(x * _LOG2_E)) if x == f32 else (lambda x: libdevice.exp(x))


@overload(elementary.log, **_INLINED)
def _log(x: Any) -> Any:
    return (lambda x: libdevice.logf(x)) if x == f32 else (lambda x: libdevice.log(x))


@overload(elementary.log1p_of_fraction, **_INLINED)
@overload(elementary.log1p, **_INLINED)
def _log1p(x: Any) -> Any:
    return (lambda x: libdevice.log1pf(x)) if x == f32 else (lambda x: libdevice.log1p(x))


@overload(elementary.float16_value, **_INLINED)
def _float16_value(bits: Any) -> Any:
    return lambda bits: float16_value(bits)
