"""Runs the PTX that the real compilers emit on the CPU, and checks every access that it makes.

    with emulated_gpu() as gpu:
        x, y = gpu.array(logits), gpu.array(labels)
        loss = rm.cross_entropy(x, y, grad=True, backend="numba-cuda")
        gpu.numpy(loss.grad), gpu.bytes_read(x), gpu.launches

It shows that a kernel is right and how many bytes it moves, not that it is fast.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from rawmask._device import Properties, replaced_device
from tests.emulator.arrays import HostAccess
from tests.emulator.device import H100, T4, EmulatedGpu
from tests.emulator.executable import KernelFault
from tests.emulator.translate import UnknownPtx

__all__ = ["H100", "T4", "EmulatedGpu", "HostAccess", "KernelFault", "UnknownPtx", "emulated_gpu"]


@contextmanager
def emulated_gpu(properties: Properties = H100, seed: int = 0) -> Iterator[EmulatedGpu]:
    """Replace rawmask's device object. `seed` decides the order of blocks and threads."""
    gpu = EmulatedGpu(properties, seed)
    with replaced_device(gpu):
        yield gpu
