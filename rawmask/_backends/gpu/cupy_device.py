"""The device object for a real GPU. This is the only module that touches CuPy's driver side."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from rawmask._backends.gpu.cpp import NVRTC_OPTIONS
from rawmask._backends.gpu.linker import link_cubin
from rawmask._backends.gpu.plan import STATIC_SHARED
from rawmask._device import Array, Grid, Program, Properties
from rawmask._errors import BackendError

INSTALL_ADVICE = (
    "Install rawmask with the extra for your driver: pip install '.[cuda13]' or '.[cuda12]'."
)


class CupyDevice:
    def __init__(self) -> None:
        try:
            import cupy
            from cupy import cuda  # which the empty folder of a removed CuPy lacks
        except ImportError as error:
            reason = "is not installed" if error.name == "cupy" else f"cannot be loaded ({error})"
            raise BackendError(
                f"the GPU backends need CuPy, which {reason}. {INSTALL_ADVICE}"
            ) from None
        try:
            cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise BackendError(
                f"CuPy is installed but finds no GPU ({error}). Check the driver with nvidia-smi."
            ) from None
        self.xp = cupy
        self._properties: dict[int, Properties] = {}
        self._functions: dict[tuple[int, Program], Any] = {}

    def owns(self, value: object) -> bool:
        return isinstance(value, self.xp.ndarray)

    def index(self, array: Array) -> int:
        return array.device.id

    def beside(self, array: Array) -> AbstractContextManager[Any]:
        return self.xp.cuda.Device(array.device.id)

    def properties(self) -> Properties:
        index = self.xp.cuda.runtime.getDevice()
        if index not in self._properties:
            device = self.xp.cuda.Device(index)
            self._properties[index] = Properties(
                int(device.compute_capability),
                device.attributes["MultiProcessorCount"],
                device.attributes["MaxSharedMemoryPerBlockOptin"],
                device.attributes["MaxSharedMemoryPerMultiprocessor"],
            )
        return self._properties[index]

    def address(self, array: Array) -> int:
        return array.data.ptr

    def upload(self, array: np.ndarray) -> Array:
        return self.xp.asarray(array)

    def read(self, array: Array) -> np.ndarray:
        return array.get()

    def launch(
        self,
        program: Program,
        grid: Grid,
        arguments: Sequence[Any],
        reads: Sequence[Array],
        writes: Sequence[Array],
    ) -> None:
        key = self.xp.cuda.runtime.getDevice(), program
        if key not in self._functions:
            self._functions[key] = self._load(program)
        self._functions[key](
            (grid.blocks,), (grid.threads,), tuple(arguments), shared_mem=grid.shared_bytes
        )

    def _load(self, program: Program) -> Any:
        properties, cuda = self.properties(), self.xp.cuda
        if program.language == "cuda":
            kernel = self.xp.RawKernel(program.code, program.name, NVRTC_OPTIONS)
            handle = kernel.kernel.ptr
        else:
            module = cuda.Module()
            module.load(link_cubin(program.code, properties.architecture))
            kernel = module.get_function(program.name)  # which keeps its module alive
            handle = kernel.ptr
        # Set once, to the most that any launch asks for: threads share the kernel.
        cuda.driver.funcSetAttribute(
            handle,
            cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            properties.shared_per_block - STATIC_SHARED,
        )
        return kernel
