"""GPU arrays of other libraries, each of which computes and frees on a stream of its own."""

import sys
from types import SimpleNamespace

import numpy as np

from tests.emulator.driver import Stream


class _Exported(np.ndarray):
    owner: object


class Tensor:
    """As PyTorch's: it has DLPack, and its library's `from_dlpack` orders the streams."""

    __module__ = "emulated_tensors"
    stream: Stream  # the library's current one

    def __init__(self, gpu, host) -> None:
        with self.stream:
            self.array = gpu.array(host)

    def __dlpack_device__(self):
        return 2, self.array.device.id

    def __dlpack__(self, *, stream, max_version=None, copy=None):
        Stream.from_handle(stream).wait_event(self.stream.record())
        exported = self.array.host.view(_Exported)
        exported.owner = self.array
        return exported.__dlpack__(max_version=max_version)


sys.modules[Tensor.__module__] = SimpleNamespace(
    from_dlpack=lambda array: array.__dlpack__(stream=Tensor.stream.ptr)
)


class ImmutableArray:
    """As JAX's: its capsules have no version, and nothing can make its stream wait."""

    def __init__(self, gpu, host) -> None:
        self.tensor = Tensor(gpu, host)
        self.array, self.__dlpack_device__ = self.tensor.array, self.tensor.__dlpack_device__

    def __dlpack__(self, *, stream, max_version=None, copy=None):
        return self.tensor.__dlpack__(stream=stream)


class NumbaArray:
    """As Numba's: it has the CUDA array interface, and converts itself to NumPy unasked."""

    def __init__(self, gpu, host, stream: Stream) -> None:
        with stream:
            self.array = gpu.array(host)
        self.__cuda_array_interface__ = {
            "shape": host.shape,
            "strides": None,
            "typestr": host.dtype.str,
            "data": (self.array.data.ptr, False),
            "stream": stream.ptr,
            "version": 3,
        }

    def __array__(self, dtype=None, copy=None):
        return self.array.get()
