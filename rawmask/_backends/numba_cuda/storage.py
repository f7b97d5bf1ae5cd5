"""The four storage types, and vectors of them that move in one access."""

import functools
from typing import Any

import numpy as np
from numba import float32, float64, uint16, uint32, uint64

from rawmask._arrays.dtypes import FLOAT32, FLOAT64, DType
from rawmask._backends.jit import Static, inline
from rawmask._backends.jit.conversions import bfloat16_bits, bfloat16_value, unchanged
from rawmask._backends.jit.elementary import ZERO
from rawmask._backends.jit.intrinsics import bit_cast, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Vector
from rawmask._backends.numba_cuda.intrinsics import (
    bfloat16_pair,
    float16_bits,
    float16_value,
    load_words,
    store_words,
)
from rawmask._problem.layout import FLOAT_KINDS

MAX_WIDTH = 8  # elements in a vector
MAX_WORDS = 4


@inline
def _unpack_plain(word: Real, out: Pointer, at: int) -> None:
    out[at] = word


@inline
def _pack_plain(x: Pointer, at: int) -> Real:
    return x[at]


@inline
def _unpack_float16(word: int, out: Pointer, at: int) -> None:
    out[at], out[at + 1] = float16_value(uint16(word)), float16_value(uint16(word >> 16))


@inline
def _pack_float16(x: Pointer, at: int) -> int:
    return uint32(float16_bits(x[at]) | float16_bits(x[at + 1]) << 16)


@inline
def _unpack_bfloat16(word: int, out: Pointer, at: int) -> None:
    out[at] = bit_cast(uint32(word << 16), float32)
    out[at + 1] = bit_cast(uint32(word & 0xFFFF0000), float32)


@inline
def _pack_bfloat16(x: Pointer, at: int) -> int:
    return bfloat16_pair(x[at], x[at + 1])


@inline
def _narrow_bfloat16(x: Real) -> int:
    return uint16(bfloat16_pair(x, ZERO))


@inline
def _pack_by_rounding(x: Pointer, at: int) -> int:
    return uint32(bfloat16_bits(x[at]) | bfloat16_bits(x[at + 1]) << 16)


# An element to a real, and back; a word to reals, and back.
_PLAIN: tuple[Any, ...] = unchanged, unchanged, _unpack_plain, _pack_plain
_CONVERSIONS = {
    "float16": (float16_value, float16_bits, _unpack_float16, _pack_float16),
    "bfloat16": (bfloat16_value, _narrow_bfloat16, _unpack_bfloat16, _pack_bfloat16),
}
_BFLOAT16_BEFORE_SM80 = bfloat16_value, bfloat16_bits, _unpack_bfloat16, _pack_by_rounding


@functools.cache
def storage_for(dtype: DType, architecture: int) -> Static:
    conversions = _CONVERSIONS.get(dtype.name, _PLAIN)
    if dtype.name == "bfloat16" and architecture < 80:
        conversions = _BFLOAT16_BEFORE_SM80
    widen, narrow, unpack, pack = conversions
    name, size = f"{dtype.name}_sm{architecture}", dtype.itemsize
    real, packed = float64 if dtype == FLOAT64 else float32, 2 if size == 2 else 1

    widest = Static(
        f"{name}_vector",
        width=16 // size,
        bytes=16,
        word=uint32 if size == 2 else real,
        words=16 // size // packed,
        packed=packed,
        unpack=unpack,
        pack=pack,
    )
    return Static(
        name,
        kind=FLOAT_KINDS[dtype.name],
        size=size,
        element=uint16 if size == 2 else real,
        real=real,
        real_size=real.bitwidth // 8,
        real_bits=uint64 if dtype == FLOAT64 else uint32,
        bits={2: uint16, 4: uint32, 8: uint64}[size],
        lowest=np.finfo(real.name).min,
        widen=widen,
        narrow=narrow,
        vector=widest,
        real_vector=storage_for(FLOAT32, architecture).vector if size == 2 else widest,
    )


@inline
def load(address: int, storage: Storage) -> Real:
    return storage.widen(pointer(address, storage.element)[0])


@inline
def store(address: int, x: Real, storage: Storage) -> None:
    pointer(address, storage.element)[0] = storage.narrow(x)


@inline
def unpack(words: Pointer, out: Pointer, vector: Vector) -> None:
    for i in range(vector.words):
        vector.unpack(words[i], out, i * vector.packed)


@inline
def load_vector(address: int, out: Pointer, vector: Vector) -> None:
    words = local_array(vector.word, MAX_WORDS)
    load_words(address, words, 0, vector)
    unpack(words, out, vector)


@inline
def store_vector(address: int, x: Pointer, start: int, vector: Vector) -> None:
    words = local_array(vector.word, MAX_WORDS)
    for i in range(vector.words):
        words[i] = vector.pack(x, start + i * vector.packed)
    store_words(address, words, 0, vector)
