"""Device memory: host memory, with a shadow record for each byte."""

import ctypes
import functools
import mmap

import numpy as np
from numpy.lib.array_utils import byte_bounds

SHADOW = np.dtype(
    [
        *[(name, "u4") for name in ("writer", "written_at", "reader", "read_at", "reads")],
        ("writes", "u2"),
        ("wide_accesses", "u2"),
    ]
)
ALIGNMENT = 256  # as cudaMalloc's
_MAP_NORESERVE = 0x4000


class Region(ctypes.Structure):
    _fields_ = (
        ("begin", ctypes.c_uint64),
        ("end", ctypes.c_uint64),
        ("shadow", ctypes.c_uint64),
        ("writable", ctypes.c_int),
        ("initialised", ctypes.c_int),
    )


def sparse_zeros(size: int) -> np.ndarray:
    """Aligned bytes that take no memory until they are touched."""
    if size < 2**28:
        padded = np.zeros(size + ALIGNMENT, np.uint8)
        return padded[-padded.ctypes.data % ALIGNMENT :][:size]
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, size, flags), np.uint8)


class Allocation:
    def __init__(self, size: int, initialised: bool) -> None:
        self.bytes = sparse_zeros(size)
        self.address = self.bytes.ctypes.data
        self.initialised = initialised

    @functools.cached_property
    def shadow(self) -> np.ndarray:
        return sparse_zeros(self.bytes.size * SHADOW.itemsize).view(SHADOW)

    def holds(self, view: np.ndarray) -> bool:
        return view.size > 0 and 0 <= view.ctypes.data - self.address < self.bytes.size

    def shadow_of(self, view: np.ndarray) -> np.ndarray:
        """The shadows of a view's bytes: its shape, and one more axis for an element's bytes."""
        if view.size == 0:
            return np.zeros((*view.shape, view.itemsize), SHADOW)
        offset = (view.ctypes.data - self.address) * SHADOW.itemsize
        strides = [stride * SHADOW.itemsize for stride in (*view.strides, 1)]
        return np.ndarray((*view.shape, view.itemsize), SHADOW, self.shadow, offset, strides)

    def region(self, view: np.ndarray, writable: bool) -> Region:
        begin, end = byte_bounds(view) if view.size else (self.address, self.address)
        shadow = self.shadow.ctypes.data + (begin - self.address) * SHADOW.itemsize
        return Region(begin, end, shadow, writable, self.initialised)
