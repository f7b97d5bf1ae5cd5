"""How long a GPU call keeps the host in rawmask's own Python, with a CuPy that does nothing."""

import itertools
import math
import timeit
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import rawmask as rm
from bench.report import markdown
from rawmask._arrays import device as _device

CLASSES = 50_257


class IdleArray:
    data = SimpleNamespace(ptr=2**20, device_id=0)

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype, self.ndim = shape, np.dtype(dtype), len(shape)
        self.strides = tuple(
            self.dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(self.ndim)
        )


def idle_cupy() -> SimpleNamespace:
    """An H100, on which allocating and launching take no time."""
    attributes = {
        "MultiProcessorCount": 132,
        "MaxSharedMemoryPerBlockOptin": 227 * 1024,
        "MaxSharedMemoryPerMultiprocessor": 228 * 1024,
    }
    any_array, kernel = IdleArray((1,), float), lambda *_, shared_mem: None
    vars(kernel)["ptr"] = 0
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=int),
        get_current_stream={0: SimpleNamespace(ptr=0)}.get,
        driver=mock.Mock(),
        Device=lambda _: SimpleNamespace(compute_capability="90", attributes=attributes),
    )
    return SimpleNamespace(
        cuda=cuda,
        ndarray=IdleArray,
        empty=lambda shape, dtype: any_array,
        RawKernel=lambda *_: SimpleNamespace(kernel=kernel),
    )


def microseconds(batches: list[tuple[IdleArray, IdleArray]], repeats: int) -> float:
    each = itertools.cycle(batches)
    seconds = timeit.repeat(
        lambda: rm.cross_entropy(*next(each), grad=True), number=1000, repeat=repeats
    )
    return 1e6 * min(seconds) / 1000


def main(repeats: int = 50) -> None:
    batches = [
        (IdleArray((rows, CLASSES), np.float32), IdleArray((rows,), np.int64))
        for rows in range(1000, 3000)  # more sizes than are cached
    ]
    cases = {"The same shapes again": batches[:1], "A batch size not seen lately": batches}
    lines = [["Cross-entropy with its gradient", "Python"]]
    with mock.patch.object(_device, "_device", _device.CupyDevice(idle_cupy())):
        for name, arguments in cases.items():
            lines.append([name, f"{microseconds(arguments, repeats):.1f} µs"])
    print(markdown(lines))


if __name__ == "__main__":
    main()
