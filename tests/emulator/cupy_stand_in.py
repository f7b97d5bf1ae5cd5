"""As much of CuPy as rawmask and its docs use. rawmask's own device object runs on top of it."""

import ctypes
import functools
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from rawmask._arrays.device import Program
from tests.emulator import arrays, driver, executable, memory
from tests.emulator.driver import Driver, HostAccess, Stream
from tests.emulator.executable import Grid, KernelFault

_MAX_DYNAMIC_SHARED, _DEFAULT_SHARED = 8, 48 * 1024
_CUDA_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_COMPUTE_32F, _COMPUTE_64F = 68, 70


class Function:
    def __init__(self, gpu, program: Program) -> None:
        self.gpu, self.name, self.device = gpu, program.name, Driver.active.device
        self.executable = executable.load(program, gpu.properties.architecture)
        self.dynamic_shared = _DEFAULT_SHARED - self.executable.translation.static_shared
        self.ptr = self.kernel = self

    def set_attribute(self, attribute: int, value: int) -> None:
        static = self.executable.translation.static_shared
        if (
            attribute != _MAX_DYNAMIC_SHARED
            or static + value > self.gpu.properties.shared_per_block
        ):
            raise KernelFault(f"attribute {attribute} cannot be {value}")
        self.dynamic_shared = value

    def __call__(self, blocks, threads, arguments, shared_mem=0) -> None:
        grid = Grid(*blocks, *threads, shared_mem)
        fits = 1 <= grid.threads <= self.executable.translation.kernel.max_threads
        if grid.blocks < 1 or not fits or shared_mem > self.dynamic_shared:
            raise KernelFault(f"the kernel cannot be launched as {grid}")
        if self.device != Driver.active.device:
            raise KernelFault("the kernel was loaded on another device than the current one")
        self.gpu.queue_kernel(self, grid, self.executable.pack(arguments))


def _from_dlpack(tensor):
    stream = Driver.active.streams[Driver.active.device].ptr or Driver.active.default_handle
    capsule = tensor.__dlpack__(stream=stream, max_version=(1, 0), copy=None)
    host = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    pointer = memory.MemoryPointer(memory.UnownedMemory(host.ctypes.data, 0, host), 0)
    return arrays.DeviceArray(host.shape, host.dtype, pointer, host.strides)


def _gemm_ex(gpu, handle, transa, transb, m, n, k, alpha, *rest):
    """C = alpha op(A) op(B) + beta C, all in column-major order."""
    Driver.active.queue.refuse_capture("a cuBLAS call")
    a, b, (beta, *c), (compute_type, _) = rest[:3], rest[3:6], rest[6:10], rest[10:]

    def matrix(address, type, leading, rows, columns, is_transposed=False):
        if is_transposed:
            return matrix(address, type, leading, columns, rows).T
        if leading < max(1, rows):
            raise HostAccess(f"cuBLAS refuses a leading dimension of {leading} for {rows} rows")
        size = np.dtype(_CUDA_TYPES[type]).itemsize
        pointer = memory.MemoryPointer(memory.UnownedMemory(address, 0, None), 0)
        return arrays.DeviceArray(
            (rows, columns), _CUDA_TYPES[type], pointer, (size, leading * size)
        )

    a, b, c = matrix(*a, m, k, transa), matrix(*b, k, n, transb), matrix(*c, m, n)
    real = {_COMPUTE_32F: ctypes.c_float, _COMPUTE_64F: ctypes.c_double}[compute_type]
    is_supported = a.dtype == b.dtype and c.dtype in (a.dtype, np.dtype(real))
    if not is_supported or (a.itemsize == 8) != (real is ctypes.c_double):
        raise HostAccess(f"cuBLAS has no product of {a.dtype} and {b.dtype} into {c.dtype}")
    if a.dtype == ml_dtypes.bfloat16 and gpu.properties.architecture < 80:
        raise HostAccess("cuBLAS multiplies bfloat16 only from sm_80 on")
    alpha, beta = real.from_address(alpha).value, real.from_address(beta).value
    (left, right, out), allocation = (x.host for x in (a, b, c)), c.allocation

    def multiply():
        product = alpha * (left.astype(real) @ right.astype(real))
        out[...] = product + beta * out.astype(real) if beta else product
        arrays.mark_written(allocation, out)

    gpu.products.append(SimpleNamespace(matrices=(left, right, out), accumulates=bool(beta)))
    arrays.submit(multiply, reads=[a, b, c][: 3 if beta else 2], writes=[c])


def cupy_stand_in(gpu) -> SimpleNamespace:
    properties = gpu.properties

    class Device(driver.Device):
        compute_capability = str(properties.architecture)
        attributes = property(
            lambda _: {
                "MultiProcessorCount": properties.multiprocessors,
                "MaxSharedMemoryPerBlockOptin": properties.shared_per_block,
                "MaxSharedMemoryPerMultiprocessor": properties.shared_per_multiprocessor,
                "L2CacheSize": 1024,
            }
        )

    class Module:
        def load(self, code: bytes) -> None:
            self.ptx = code.decode()

        def get_function(self, name: str) -> Function:
            return Function(gpu, Program(name, "ptx", self.ptx))

    cuda = SimpleNamespace(
        Device=Device,
        Module=Module,
        Stream=Stream,
        Event=driver.Event,
        get_current_stream=lambda: Driver.active.streams[Driver.active.device],
        get_cublas_handle=lambda: 0,
        **{
            name: getattr(memory, name)
            for name in ("MemoryPointer", "MemoryPool", "UnownedMemory", "alloc", "using_allocator")
        },
        runtime=SimpleNamespace(
            getDevice=lambda: Driver.active.device,
            setDevice=lambda index: setattr(Driver.active, "device", index),
            getDeviceCount=lambda: len(Driver.active.streams),
        ),
        driver=SimpleNamespace(
            funcSetAttribute=Function.set_attribute,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=_MAX_DYNAMIC_SHARED,
        ),
        cublas=SimpleNamespace(
            gemmEx=functools.partial(_gemm_ex, gpu),
            CUBLAS_COMPUTE_32F=_COMPUTE_32F,
            CUBLAS_COMPUTE_64F=_COMPUTE_64F,
            CUBLAS_GEMM_DEFAULT=-1,
        ),
    )
    return SimpleNamespace(
        **vars(arrays.xp),
        cuda=cuda,
        from_dlpack=_from_dlpack,
        RawKernel=lambda code, name, options: Function(gpu, Program(name, "cuda", code)),
    )
