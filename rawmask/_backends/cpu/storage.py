"""The four storage types: how an element becomes a real, and back."""

import platform
from collections.abc import Callable

import numpy as np
from numba import float32, float64, types, uint16, uint32
from numba.extending import overload

from rawmask._backends.cpu.intrinsics import hardware_float16_bits, hardware_float16_value
from rawmask._backends.jit import INLINED, Static, elementary, inline
from rawmask._backends.jit.conversions import bfloat16_bits, bfloat16_value, unchanged
from rawmask._backends.jit.cpu_internals import processor_features
from rawmask._backends.jit.intrinsics import bit_cast
from rawmask._backends.jit.kinds import Real
from rawmask._problem.layout import FLOAT_KINDS

_REBIAS = np.float32(2.0**112)  # between the exponents of float16 and float32
_SMALLEST_NORMAL, _OVERFLOW = np.float32(2.0**-14), np.float32(65520)


@inline
def portable_float16_value(bits: int) -> Real:
    magnitude = uint32((bits & 0x7FFF) << 13)
    finite = bit_cast(bit_cast(magnitude, float32) * _REBIAS, uint32)
    wide = uint32(magnitude | 0x7F800000) if magnitude >= 0x7C00 << 13 else finite
    return bit_cast(uint32(wide | (bits & 0x8000) << 16), float32)


@inline
def portable_float16_bits(x: Real) -> int:
    size, bits = abs(x), bit_cast(abs(x), uint32)
    if size < _SMALLEST_NORMAL:  # adding 0.5 rounds to the subnormals' spacing
        narrow = uint16(bit_cast(size + elementary.HALF, uint32))
    elif size < _OVERFLOW:
        narrow = uint16((bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13)
    else:
        narrow = uint16(0x7C00 if x == x else 0x7E00)
    return uint16(narrow | (bit_cast(x, uint32) >> 16) & 0x8000)


def _converts_float16() -> bool:
    """Without the instructions, LLVM would call a library function that Numba does not link."""
    return "+f16c" in processor_features() or platform.machine().lower() in ("arm64", "aarch64")


_float16_value, _float16_bits = (
    (hardware_float16_value, hardware_float16_bits)
    if _converts_float16()
    else (portable_float16_value, portable_float16_bits)
)


@overload(elementary.float16_value, target="cpu", jit_options=INLINED, strict=False)
def _float16_value_on_cpu(bits: types.Type) -> Callable[..., Real]:
    return lambda bits: _float16_value(bits)


def _storage(
    name: str, element: types.Number, real: types.Float, widen: object, narrow: object
) -> Static:
    return Static(
        name,
        kind=FLOAT_KINDS[name],
        size=element.bitwidth // 8,
        element=element,
        real=real,
        real_size=real.bitwidth // 8,
        is_real=element == real,
        widen=widen,
        narrow=narrow,
    )


STORAGES = {
    "float16": _storage("float16", uint16, float32, _float16_value, _float16_bits),
    "bfloat16": _storage("bfloat16", uint16, float32, bfloat16_value, bfloat16_bits),
    "float32": _storage("float32", float32, float32, unchanged, unchanged),
    "float64": _storage("float64", float64, float64, unchanged, unchanged),
}
