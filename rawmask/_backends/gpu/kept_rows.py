"""Launching the two kernels that move a linear form's kept rows. Both GPU backends use the C++."""

import math

import numpy as np

from rawmask._arrays.device import Array, get_device
from rawmask._arrays.dtypes import FLOAT64
from rawmask._arrays.placement import address_of
from rawmask._backends import KeptRows
from rawmask._backends.gpu import cpp
from rawmask._backends.gpu.plan import Kernel, max_threads, power_of_two
from rawmask._backends.gpu.tuning import SETTINGS
from rawmask._backends.rounding import divide_up
from rawmask._problem.call import Call
from rawmask._problem.layout import encode, lay_out
from rawmask._problem.record import OPERAND, as_argument

COMPACT = Kernel("compact")


def compact(call: Call, max_kept: int | None) -> KeptRows:
    """The host must know the number of slots, so without `max_kept` there is one for each row."""
    device, slots = get_device(), call.size if max_kept is None else min(max_kept, call.size)
    lengths, dtypes = (call.size, slots, slots, slots, 4), ("i8", "i8", "i4", FLOAT64, FLOAT64)
    *arrays, numbers = outputs = list(map(device.xp.empty, lengths, dtypes))
    program = cpp.cached_build(COMPACT, device.properties().architecture)
    arguments = as_argument(call.record), np.int64(slots), *outputs
    device.launch(program, (1, max_threads(COMPACT), 0), arguments)
    return KeptRows(*[*arrays, numbers.view("i8")[0], numbers[1], numbers[2], numbers[3]])


def take(source: Array, index: Array | None, out: Array, factor: Array | None) -> None:
    device, settings = get_device(), SETTINGS["take"]
    properties, threads, columns = device.properties(), settings["threads"], out.shape[-1]
    rows, group = math.prod(out.shape[:-1]), min(power_of_two(columns // 4), threads)
    blocks = min(divide_up(rows * group, threads), settings["waves"] * properties.multiprocessors)
    program = cpp.cached_build(Kernel("take", None, out.dtype), properties.architecture)
    sizes = np.int64(rows), np.int64(columns), np.int32(group)
    operands = map(_by_rows, (source, out, factor))
    device.launch(program, (blocks or 1, threads, 0), (*operands, index, *sizes))


def _by_rows(array: Array | None) -> np.ndarray:
    """Its OPERAND record, as a kernel's argument."""
    if array is None:
        return np.zeros(1, f"V{OPERAND.itemsize}")
    axis = array.ndim - 1 if array.ndim else None
    record = encode(lay_out(array.shape, array.strides, array.dtype, array.shape[:-1], axis))[:]
    record[0] = address_of(array)
    return np.frombuffer(record, f"V{OPERAND.itemsize}")
