"""The emulator as rawmask's device object, and the counters that tests read from it."""

import functools
from contextlib import nullcontext

import numpy as np

from rawmask._device import Grid, Program, Properties
from tests.emulator import arrays, executable
from tests.emulator.arrays import DeviceArray
from tests.emulator.executable import KernelFault

H100 = Properties(90, 132, shared_per_block=227 * 1024, shared_per_multiprocessor=228 * 1024)
T4 = Properties(75, 40, shared_per_block=64 * 1024, shared_per_multiprocessor=64 * 1024)


class EmulatedGpu:
    xp = arrays.xp

    def __init__(self, properties: Properties, seed: int) -> None:
        self._properties, self._seed = properties, seed
        self.grids: list[Grid] = []
        self.host_reads = 0
        self.captured: list | None = None  # launches wait here while a graph is captured
        # For arrays too large to run whole. What the other blocks would write reads as zeros.
        self.only_last_blocks: int | None = None

    # For tests

    def array(self, host) -> DeviceArray:
        return arrays.upload(host)

    def sparse_zeros(self, shape, dtype) -> DeviceArray:
        return arrays.empty(shape, dtype, initialised=True)

    def numpy(self, array: DeviceArray) -> np.ndarray:
        array.check_written()
        return array.host.copy()

    @property
    def launches(self) -> int:
        return len(self.grids)

    def bytes_read(self, array: DeviceArray) -> int:
        return self._counted(array, "reads")

    def bytes_written(self, array: DeviceArray) -> int:
        return self._counted(array, "writes")

    def bytes_in_vectors(self, array: DeviceArray) -> int:
        """Bytes that were read or written by 16-byte accesses."""
        return self._counted(array, "wide_accesses")

    def _counted(self, array: DeviceArray, counter: str) -> int:
        distinct = array.host[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        return int(array.allocation.shadow_of(distinct)[counter].sum(dtype=np.int64))

    # For rawmask

    def owns(self, value) -> bool:
        return isinstance(value, DeviceArray)

    def index(self, array: DeviceArray) -> int:
        return 0

    def beside(self, array: DeviceArray):
        return nullcontext()

    def properties(self) -> Properties:
        return self._properties

    def address(self, array: DeviceArray) -> int:
        return array.host.ctypes.data if array.size else 0  # as in CuPy

    upload = array

    def read(self, array: DeviceArray) -> np.ndarray:
        if self.captured is not None:
            raise arrays.HostAccess("a read on the host cannot be captured")
        self.host_reads += 1
        return self.numpy(array)

    def launch(self, program: Program, grid: Grid, arguments, reads, writes) -> None:
        kernel = executable.load(program, self._properties.architecture)
        if kernel.translation.static_shared + grid.shared_bytes > self._properties.shared_per_block:
            raise KernelFault(f"{grid} needs more shared memory than the device has")
        first_block = 0
        if self.only_last_blocks:
            first_block = max(0, grid.blocks - self.only_last_blocks)
            for array in writes:
                array.allocation.initialised = True
        regions = [x.allocation.region(x.host, writable=True) for x in writes]
        regions += [x.allocation.region(x.host, writable=False) for x in reads]
        self.grids.append(grid)
        seed = self._seed * 1000 + self.launches
        run = functools.partial(kernel.run, grid, arguments, regions, first_block, seed)
        if self.captured is None:
            run()
        else:
            self.captured.append((run, [*reads, *writes]))  # which keeps their memory alive
