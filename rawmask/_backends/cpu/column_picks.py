"""The passes over one tile of the columns loop, for a loss that reads only each label's element."""

from numba import int64

from rawmask._backends.cpu.column_tiles import AT_LABEL, LABEL_LOGIT, Tile
from rawmask._backends.cpu.intrinsics import fill, prefetch
from rawmask._backends.cpu.tiles import TILE, run_length, transfer
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import address_of, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Storage
from rawmask._backends.jit.operands import locate
from rawmask._problem.record import CallRecord, Operand

AHEAD = 48  # slots between a request for memory and its use


@inline
def _find_labels(operand: Operand, tile: Tile, addresses: Pointer) -> None:
    """A masked slot gets the address of its first class."""
    stride, done = operand.strides[operand.axes - 1], 0
    while done < tile.length:
        run = run_length(operand, tile.start + done, tile.length - done)
        first = locate(operand, tile.start + done) - done * stride
        for i in range(done, done + run):
            addresses[i] = first + i * stride + max(tile.labels[i], 0) * operand.step
        done += run


@inline
def pick(call: CallRecord, tile: Tile, storage: Storage) -> None:
    addresses = local_array(int64, TILE)
    _find_labels(call.input, tile, addresses)
    for i in range(tile.length):
        prefetch(addresses[min(i + AHEAD, tile.length - 1)])
        tile.state[LABEL_LOGIT + i] = storage.widen(pointer(addresses[i], storage.element)[0])


@inline
def write_gradient(call: CallRecord, tile: Tile, storage: Storage) -> None:
    out, addresses = call.gradient, local_array(int64, TILE)
    if not call.is_cleared and out.step == storage.size:
        for i in range(tile.length):
            fill(pointer(locate(out, tile.start + i), storage.element), call.classes, 0)
    elif not call.is_cleared:
        fill(addresses, tile.length, 0)
        for j in range(call.classes):
            transfer(out, j * out.step, tile.start, tile.length, address_of(addresses), True)
    _find_labels(out, tile, addresses)
    for i in range(tile.length):
        prefetch(addresses[min(i + AHEAD, tile.length - 1)])
        if tile.labels[i] >= 0:
            pointer(addresses[i], storage.element)[0] = storage.narrow(tile.state[AT_LABEL + i])
