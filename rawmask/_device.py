"""The device object: all that rawmask asks of a GPU.

CuPy implements it (`_backends/gpu/cupy_device.py`), and so does the tests' emulator.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

Array = Any  # a NumPy array or a device array


class Properties(NamedTuple):
    architecture: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_per_block: int  # bytes, with the opt-in
    shared_per_multiprocessor: int


class Program(NamedTuple):
    """One kernel, as its backend hands it over."""

    name: str
    language: str  # "cuda" or "ptx"
    code: str


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0


class Device(Protocol):
    xp: Any  # the array namespace

    def owns(self, value: object) -> bool: ...

    def index(self, array: Array) -> int:
        """Which GPU holds `array`."""

    def beside(self, array: Array) -> AbstractContextManager[Any]:
        """Make the GPU that holds `array` the current one."""

    def properties(self) -> Properties: ...

    def address(self, array: Array) -> int: ...

    def upload(self, array: np.ndarray) -> Array: ...

    def read(self, array: Array) -> np.ndarray:
        """Copy to the host. This is the only call that waits for the GPU."""

    def launch(
        self,
        program: Program,
        grid: Grid,
        arguments: Sequence[Any],
        reads: Sequence[Array],
        writes: Sequence[Array],
    ) -> None:
        """Queue a kernel on the current stream. It touches only `reads` and `writes`."""


_device: Device | None = None


def get_device() -> Device:
    """The device object, or a BackendError that says why there is none."""
    global _device
    if _device is None:
        from rawmask._backends.gpu.cupy_device import CupyDevice

        _device = CupyDevice()
    return _device


def on_device(value: object) -> bool:
    if _device is not None:
        return _device.owns(value)
    # Nobody can hold a CuPy array without having imported CuPy.
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


@contextmanager
def replaced_device(device: Device) -> Iterator[None]:
    global _device
    previous, _device = _device, device
    try:
        yield
    finally:
        _device = previous
