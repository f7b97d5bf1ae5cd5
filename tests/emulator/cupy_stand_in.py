"""As much of CuPy as rawmask and its docs use. rawmask's own device object runs on top of it."""

import functools
from types import SimpleNamespace

from rawmask._arrays.device import Program
from tests.emulator import arrays, blas, memory, streams
from tests.emulator.driver import CudaError, Driver
from tests.emulator.executable import MAX_DYNAMIC_SHARED, Grid, Kernel, KernelFault

_COMPUTE_32F, _COMPUTE_64F = 68, 70


class Function(Kernel):
    def __init__(self, gpu, program: Program) -> None:
        super().__init__(program, gpu.properties)
        self.gpu, self.device = gpu, Driver.active.device
        self.ptr = self.kernel = self

    def __call__(self, blocks, threads, arguments, shared_mem=0) -> None:
        self.check_launch(grid := Grid(*blocks, *threads, shared_mem))
        if self.device != Driver.active.device:
            raise KernelFault("the kernel was loaded on another device than the current one")
        self.gpu.queue_kernel(self, grid, self.executable.pack(arguments))


def _gemm_ex(gpu, handle, transa, transb, m, n, k, alpha, *rest):
    Driver.active.queue.refuse_capture("a cuBLAS call")
    a, b, (beta, *c), (compute_type, _) = rest[:3], rest[3:6], rest[6:10], rest[10:]
    if (a[1] == blas.FLOAT64) != (compute_type == _COMPUTE_64F):
        raise CudaError("NOT_SUPPORTED", f"type {a[1]} is not computed as {compute_type}")
    matrices = blas.matrix(*a, m, k, transa), blas.matrix(*b, k, n, transb), blas.matrix(*c, m, n)
    product = blas.Product(*matrices, alpha, beta, gpu.properties.architecture)
    *factors, out = (
        SimpleNamespace(host=x, allocation=memory.Allocation.at(x.ctypes.data)) for x in matrices
    )

    def multiply():
        product()
        arrays.mark_written(out.allocation, out.host)

    gpu.products.append(product)
    arrays.submit(multiply, factors * (k > 0) + [out] * product.accumulates, writes=[out])


def cupy_stand_in(gpu) -> SimpleNamespace:
    properties = gpu.properties

    class Device(streams.Device):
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
        Stream=streams.Stream,
        Event=streams.Event,
        get_current_stream=lambda: Driver.active.streams[Driver.active.device],
        get_cublas_handle=lambda: 0,
        **{
            name: getattr(memory, name)
            for name in ("MemoryPointer", "MemoryPool", "alloc", "using_allocator")
        },
        runtime=SimpleNamespace(
            getDevice=lambda: Driver.active.device,
            setDevice=lambda index: setattr(Driver.active, "device", index),
            getDeviceCount=lambda: len(Driver.active.streams),
        ),
        driver=SimpleNamespace(
            funcSetAttribute=Function.set_attribute,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=MAX_DYNAMIC_SHARED,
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
        RawKernel=lambda code, name, options: Function(gpu, Program(name, "cuda", code)),
    )
