"""What a test holds: a way to make and read device arrays, and the counters."""

from types import SimpleNamespace

import numpy as np

from rawmask._arrays.device import Properties
from rawmask._problem.record import CALL, INPUTS, WORD_OF
from tests.emulator import arrays
from tests.emulator.arrays import DeviceArray
from tests.emulator.blas import Product
from tests.emulator.cupy_stand_in import Function, cupy_stand_in
from tests.emulator.driver import Driver
from tests.emulator.executable import Grid
from tests.emulator.memory import Allocation

H100 = Properties(90, 132, shared_per_block=227 * 1024, shared_per_multiprocessor=228 * 1024)
T4 = Properties(75, 40, shared_per_block=64 * 1024, shared_per_multiprocessor=64 * 1024)


class EmulatedGpu:
    def __init__(self, driver: Driver, properties: Properties, seed: int) -> None:
        self.driver, self.properties, self.seed = driver, properties, seed
        self.kernels: list[str] = []  # one entry for each launch, as in `grids` and `traces`
        self.grids: list[Grid] = []
        self.traces: list[np.ndarray] = []
        self.products: list[Product] = []
        # For arrays too large to run whole. What the other blocks would write reads as zeros.
        self.only_last_blocks: int | None = None
        # rawmask's CuPy refuses `asarray` of a host array, which would be a hidden transfer.
        self.xp = cupy_stand_in(self)
        self.cupy = SimpleNamespace(
            **vars(self.xp) | {"asarray": self.array, "asnumpy": DeviceArray.get}
        )

    def array(self, host) -> DeviceArray:
        return arrays.upload(host)

    def sparse_zeros(self, shape, dtype) -> DeviceArray:
        array = DeviceArray(shape, dtype)
        array.allocation.initialised = True
        return array

    def synchronize(self) -> None:
        self.driver.finish()

    def numpy(self, array: DeviceArray) -> np.ndarray:
        self.synchronize()
        arrays.check_written(array.allocation, array.host)
        return array.host.copy()

    @property
    def launches(self) -> int:
        return len(self.grids)

    @property
    def operations(self) -> int:
        """All that was queued: rawmask's kernels and CuPy's own, fills, copies and products."""
        return self.driver.operations

    @property
    def host_reads(self) -> int:
        """How often the host has waited, other than through this object."""
        return self.driver.host_waits

    def bytes_read(self, array: DeviceArray) -> int:
        return self._counted(array, "reads")

    def bytes_written(self, array: DeviceArray) -> int:
        return self._counted(array, "writes")

    def bytes_in_vectors(self, array: DeviceArray) -> int:
        """Bytes that were read or written by 16-byte accesses."""
        return self._counted(array, "wide_accesses")

    def accesses(self, array: DeviceArray) -> np.ndarray:
        """Those of the last launch's first thread that fall in `array`, in their order."""
        self.synchronize()
        trace = self.traces[-1]
        return trace[trace["address"] - array.data.ptr < array.nbytes]

    def _counted(self, array: DeviceArray, counter: str) -> int:
        self.synchronize()
        distinct = array.host[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        return int(array.allocation.shadow_of(distinct)[counter].sum(dtype=np.int64))

    def queue_kernel(self, function: Function, grid: Grid, parameters: np.ndarray) -> None:
        self.kernels.append(function.name)
        self.grids.append(grid)
        seeds, reachable = (self.seed * 1000 + self.launches, self.seed), _reachable(parameters)
        first_block = max(0, grid.blocks - (self.only_last_blocks or grid.blocks))

        def run() -> None:
            for allocation, is_writable in reachable.items():
                allocation.check_usable(function.device)
                allocation.initialised |= is_writable and first_block > 0
            regions = [x.region(is_writable) for x, is_writable in reachable.items()]
            self.traces.append(
                function.executable.run(grid, parameters, regions, first_block, seeds)
            )

        self.driver.queue.submit(run)


def _reachable(parameters: np.ndarray) -> dict[Allocation, bool]:
    """The allocations that the arguments point into, and whether each may be written."""
    words = parameters[: parameters.size // 8 * 8].view(np.uint64)
    inputs = [WORD_OF[name] for name in INPUTS] if parameters.size >= CALL.itemsize else []
    reachable: dict[Allocation, bool] = {}
    for index in np.flatnonzero((words > 2**16) & (words < 2**48)):
        if allocation := Allocation.at(int(words[index])):
            reachable[allocation] = reachable.get(allocation, False) or index not in inputs
    return reachable
