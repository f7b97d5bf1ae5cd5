"""One line for each class of a tile, whatever the layout. Short rows turn in squares of four."""

from numba import int32, int64, types, uint8, uint16, uint32, uint64

from rawmask._backends.cpu.compiler import shared
from rawmask._backends.cpu.intrinsics import transpose_square
from rawmask._backends.cpu.tiles import TILE, gather
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import OPERAND, pointer
from rawmask._backends.jit.kinds import Element, Pointer
from rawmask._backends.jit.operands import locate
from rawmask._problem.record import Operand

GROUP = 4
PITCH = TILE + 48  # lines a power of two apart would compete for the same cache sets
GROUP_BYTES = GROUP * PITCH * 8


@inline
def is_packed(operand: Operand, classes: int) -> bool:
    """Are its rows contiguous, and side by side?"""
    size = operand.itemsize
    return operand.axes == 1 and operand.step == size and operand.strides[0] == classes * size


@inline
def line_at(lines: int, j: int, size: int) -> int:
    """Any GROUP classes in a row have a line each."""
    return lines + (j & (GROUP - 1)) * PITCH * size


@inline
def _squares(
    rows: tuple[int, int], places: Pointer, count: int, lines: tuple[int, ...], out: int, x: Element
) -> None:
    (base, stride), (a, b, c, d, size) = rows, lines
    for square in range(0, count, GROUP):
        i = min(square, count - GROUP)  # the last square overlaps the one before it
        there = (
            base + places[i] * stride,
            base + places[i + 1] * stride,
            base + places[i + 2] * stride,
            base + places[i + 3] * stride,
        )
        here = a + i * size, b + i * size, c + i * size, d + i * size
        transpose_square(there if out else here, here if out else there, pointer(0, x))


@shared(types.void(OPERAND, int64, types.CPointer(int32), int64, int64, int64, int64))
def transpose_group(
    operand: Operand, start: int, places: Pointer, count: int, j: int, lines: int, out: int
) -> None:
    """Copy classes `j` to `j + 3` of four or more rows `start + places` into `lines`, or back."""
    size, rows = operand.itemsize, (locate(operand, start) + j * operand.step, operand.strides[0])
    a, b = line_at(lines, j, size), line_at(lines, j + 1, size)
    c, d = line_at(lines, j + 2, size), line_at(lines, j + 3, size)
    if size == 4:
        _squares(rows, places, count, (a, b, c, d, 4), out, uint32)
    elif size == 2:
        _squares(rows, places, count, (a, b, c, d, 2), out, uint16)
    elif size == 1:
        _squares(rows, places, count, (a, b, c, d, 1), out, uint8)
    else:
        _squares(rows, places, count, (a, b, c, d, 8), out, uint64)


@inline
def read_line(
    operand: Operand, j: int, classes: int, rows: tuple[int, int, bool, Pointer], lines: int
) -> int:
    """The address of class j of these rows, side by side. Call it for each class in turn."""
    start, count, is_transposed, places = rows
    if not (is_transposed and operand.strides[0]):
        return gather(operand, j * operand.step, start, count, pointer(lines, uint8))
    if j & (GROUP - 1) == 0:
        transpose_group(operand, start, places, count, min(j, classes - GROUP), lines, False)
    return line_at(lines, j, operand.itemsize)
