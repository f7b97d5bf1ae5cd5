"""Runs the PTX that the real compilers emit on the CPU, and checks every access that it makes.

    with emulated_gpu() as gpu:
        x, y = gpu.array(logits), gpu.array(labels)
        loss = rm.cross_entropy(x, y, grad=True, backend="numba-cuda")
        gpu.numpy(loss.grad), gpu.bytes_read(x), gpu.launches

It shows that a kernel is right and how many bytes it moves, not that it is fast.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from rawmask._arrays import device as _device
from rawmask._arrays.device import CupyDevice, Properties
from tests.emulator.device import H100, T4, EmulatedGpu
from tests.emulator.driver import Driver, HostAccess
from tests.emulator.executable import KernelFault
from tests.emulator.streams import CupyDriver
from tests.emulator.translate import UnknownPtx

__all__ = ["H100", "T4", "EmulatedGpu", "HostAccess", "KernelFault", "UnknownPtx", "emulated_gpu"]


@contextmanager
def emulated_gpu(
    properties: Properties = H100, seed: int = 0, per_thread_default_stream: bool = False
) -> Iterator[EmulatedGpu]:
    """Put a stand-in for CuPy, with two GPUs, under rawmask's device object.

    `seed` decides the order of blocks and threads, and the errors of approximate instructions.
    """
    driver = CupyDriver(2, per_thread_default_stream)
    gpu = EmulatedGpu(driver, properties, seed)
    with (
        mock.patch.object(Driver, "active", driver, create=True),
        mock.patch.object(_device, "_device", CupyDevice(gpu.xp)),
        mock.patch.object(_device, "link_cubin", lambda ptx, _: ptx.encode()),  # PTX is what runs
    ):
        yield gpu
        gpu.synchronize()
