"""Launching the two kernels that move a linear form's kept rows. Both GPU backends use the C++."""

import math

import numpy as np

from rawmask._arrays.device import Array, get_device
from rawmask._arrays.dtypes import FLOAT64
from rawmask._backends import KeptRows
from rawmask._backends.gpu import cpp
from rawmask._backends.gpu.plan import Kernel, max_threads, power_of_two
from rawmask._backends.gpu.tuning import SETTINGS
from rawmask._backends.rounding import divide_up
from rawmask._problem.call import Call
from rawmask._problem.layout import encode, lay_out
from rawmask._problem.record import CALL, WORD_OF, as_argument, words_of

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
    device, record, settings = get_device(), words_of(np.zeros((), CALL)), SETTINGS["take"]
    for name, array in {"input": source, "gradient": out, "upstream": factor}.items():
        if array is not None:
            axis = array.ndim - 1 if array.ndim else None
            operand = encode(
                lay_out(array.shape, array.strides, array.dtype, array.shape[:-1], axis)
            )
            record[WORD_OF[name] : WORD_OF[name] + len(operand)] = operand
            record[WORD_OF[name]] = array.data.ptr
    kernel, properties, threads = (
        Kernel("take", None, out.dtype),
        device.properties(),
        settings["threads"],
    )
    rows, group = math.prod(out.shape[:-1]), min(power_of_two(out.shape[-1] // 4), threads)
    for name, value in {"positions": rows, "classes": out.shape[-1], "group": group}.items():
        record[WORD_OF[name]] = value
    blocks = min(divide_up(rows * group, threads), settings["waves"] * properties.multiprocessors)
    program = cpp.cached_build(kernel, properties.architecture)
    device.launch(program, (blocks or 1, threads, 0), (as_argument(record), index))
