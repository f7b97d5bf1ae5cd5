"""bfloat16 is the upper half of a float32, so converting needs no special instruction."""

from numba import float32, uint16, uint32

from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import bit_cast
from rawmask._backends.jit.kinds import Real


@inline
def unchanged(x: Real) -> Real:
    return x


@inline
def bfloat16_value(bits: int) -> Real:
    return bit_cast(uint32(uint32(bits) << uint32(16)), float32)


@inline
def bfloat16_bits(x: Real) -> int:
    bits = bit_cast(x, uint32)
    to_nearest_even = uint32(bits + 0x7FFF + ((bits >> 16) & 1))
    return uint16((to_nearest_even if x == x else uint32(0x7FC00000)) >> 16)
