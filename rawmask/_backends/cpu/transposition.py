"""One line for each class of a tile, whatever the layout. Short rows turn in squares of four."""

from numba import int32, int64, types, uint8, uint16, uint32, uint64

from rawmask._backends.cpu.compiler import shared
from rawmask._backends.cpu.intrinsics import prefetch, transpose_square
from rawmask._backends.cpu.tiles import TILE, gather
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import OPERAND, pointer
from rawmask._backends.jit.kinds import Element, Pointer
from rawmask._backends.jit.operands import locate
from rawmask._problem.record import Operand

GROUP, LONG_ROW = 4, 128
PITCH = TILE + 48  # lines a power of two apart would compete for the same cache sets
GROUP_BYTES = GROUP * PITCH * 8


@inline
def is_packed(operand: Operand, classes: int) -> bool:
    """Are its rows contiguous, and side by side?"""
    size = operand.itemsize
    return operand.axes == 1 and operand.step == size and operand.strides[0] == classes * size


@inline
def group_of(classes: int) -> int:
    """The classes that turn together. In long rows that is a cache line, which would not stay."""
    return GROUP if classes < LONG_ROW else 4 * GROUP


@inline
def line_at(lines: int, j: int, classes: int, size: int) -> int:
    """Any group of classes in a row have a line each. A tile of long rows is narrow."""
    pitch = PITCH if classes < LONG_ROW else PITCH // 4
    return lines + (j & (group_of(classes) - 1)) * pitch * size


@inline
def _squares(
    rows: tuple[int, ...],
    places: Pointer,
    classes: int,
    lines: int,
    out: int,
    size: int,
    x: Element,
) -> None:
    (base, stride, count, first, ahead), like = rows, pointer(0, x)
    for part in range(0, count, count if classes < LONG_ROW else GROUP):
        for j in range(first, first + group_of(classes), GROUP):
            a, b = line_at(lines, j, classes, size), line_at(lines, j + 1, classes, size)
            c, d = line_at(lines, j + 2, classes, size), line_at(lines, j + 3, classes, size)
            start = base + j * size
            for square in range(part, count if classes < LONG_ROW else part + 1, GROUP):
                i = min(square, count - GROUP)  # the last square overlaps the one before it
                there = (
                    start + places[i] * stride,
                    start + places[i + 1] * stride,
                    start + places[i + 2] * stride,
                    start + places[i + 3] * stride,
                )
                here = a + i * size, b + i * size, c + i * size, d + i * size
                transpose_square(there if out else here, here if out else there, like)
                prefetch(ahead)
                ahead += GROUP * GROUP * size


@shared(types.void(OPERAND, int64, types.CPointer(int32), int64, int64, int64, int64, int64))
def transpose_group(
    operand: Operand,
    start: int,
    places: Pointer,
    count: int,
    j: int,
    classes: int,
    lines: int,
    out: int,
) -> None:
    """Copy a group of classes, from `j` on, of four or more rows into `lines`, or back.

    Meanwhile it asks for as many bytes of the next tile.
    """
    size, base, stride = operand.itemsize, locate(operand, start), operand.strides[0]
    length = places[count - 1] + 1
    rows = base, stride, count, j, base + length * (stride + j * size)
    if size == 4:
        _squares(rows, places, classes, lines, out, 4, uint32)
    elif size == 2:
        _squares(rows, places, classes, lines, out, 2, uint16)
    elif size == 1:
        _squares(rows, places, classes, lines, out, 1, uint8)
    else:
        _squares(rows, places, classes, lines, out, 8, uint64)


@inline
def read_line(
    operand: Operand, j: int, classes: int, rows: tuple[int, int, bool, Pointer], lines: int
) -> int:
    """The address of class j of these rows, side by side. Call it for each class in turn."""
    start, count, is_transposed, places = rows
    if not (is_transposed and operand.strides[0]):
        return gather(operand, j * operand.step, start, count, pointer(lines, uint8))
    if j & (group_of(classes) - 1) == 0:
        first = min(j, classes - group_of(classes))
        transpose_group(operand, start, places, count, first, classes, lines, False)
    return line_at(lines, j, classes, operand.itemsize)
