"""Turning short rows into one line for each class, and back, in squares of four by four."""

from rawmask._backends.cpu.intrinsics import transpose_square
from rawmask._backends.cpu.tiles import TILE
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import address_of, advanced
from rawmask._backends.jit.kinds import Pointer
from rawmask._backends.jit.operands import locate
from rawmask._problem.record import Operand

GROUP = 4
PITCH = TILE + 48  # lines a power of two apart would compete for the same cache sets
GROUP_ROOM = GROUP * PITCH


@inline
def line_of(lines: Pointer, j: int) -> Pointer:
    """Any GROUP classes in a row have a line each."""
    return advanced(lines, j % GROUP * PITCH)


@inline
def transpose_group(
    operand: Operand, start: int, places: Pointer, count: int, j: int, lines: Pointer, out: bool
) -> None:
    """Copy classes `j` to `j + 3` of the rows `start + places` into `lines`, or with `out` back.

    It needs four rows or more: the last square overlaps the one before it.
    """
    base, stride = locate(operand, start) + j * operand.step, operand.strides[0]
    for square in range(0, count, GROUP):
        i = min(square, count - GROUP)
        rows = (
            base + places[i] * stride,
            base + places[i + 1] * stride,
            base + places[i + 2] * stride,
            base + places[i + 3] * stride,
        )
        here = advanced(lines, i)
        columns = (
            address_of(line_of(here, j)),
            address_of(line_of(here, j + 1)),
            address_of(line_of(here, j + 2)),
            address_of(line_of(here, j + 3)),
        )
        transpose_square(rows if out else columns, columns if out else rows, lines)
