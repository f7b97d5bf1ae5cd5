"""The device object: all that rawmask asks of a GPU. Only it touches CuPy's driver side."""

from __future__ import annotations

import ctypes
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard, cast

import numpy as np
import numpy.typing as npt

from rawmask._arrays.dtypes import is_float
from rawmask._arrays.errors import BackendError
from rawmask._arrays.linker import link_cubin

if TYPE_CHECKING:
    from cupy import ndarray as DeviceArray
    from cupy.cuda import Device, Event, Function, MemoryPointer, Stream
else:
    DeviceArray = type("ndarray", (), {"__module__": "cupy"})  # CuPy may be missing

Array: TypeAlias = np.ndarray | DeviceArray
ArrayLike: TypeAlias = npt.ArrayLike | DeviceArray  # or a Variable, or any DLPack tensor

INSTALL_ADVICE = (
    "Install rawmask with the extra for your driver: pip install '.[cuda13]' or '.[cuda12]'."
)
# Left to itself, the assembler may fuse a product into a sum in one pass and round it in the next.
# A large logit then differs from its own maximum. So only an explicit `fma` is fused.
NVRTC_OPTIONS = ("--std=c++17", "--generate-line-info", "--fmad=false")
STATIC_SHARED = 1024  # bytes of shared memory that are set aside for the reductions
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # the default streams' handles; 0 may stand for either
_ALREADY_THERE = nullcontext()
_CUDA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType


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


class CupyDevice:
    def __init__(self, cupy: ModuleType | SimpleNamespace) -> None:
        self.xp, self.cuda, self.array_type = cast(ModuleType, cupy), cupy.cuda, cupy.ndarray
        self.current = cupy.cuda.runtime.getDevice
        self._properties: dict[int, Properties] = {}
        self._functions: dict[tuple[int, Program], Function] = {}
        self._held: deque[tuple[Event, DeviceArray]] = deque()  # with the event that frees each
        self._dropped_in_capture: deque[tuple[DeviceArray, list[Stream]]] = deque()

    def device_of(self, array: DeviceArray) -> AbstractContextManager[None] | Device:
        """Make the GPU that holds `array` the current one."""
        index = array.data.device_id
        if (stream := self.cuda.get_current_stream(index)).ptr > LEGACY_STREAM:
            self._check_capture(stream)
        return _ALREADY_THERE if index == self.current() else array.device

    def _check_capture(self, stream: Stream) -> None:
        pool = getattr(self.cuda.get_allocator(), "__self__", None)
        if pool is self.xp.get_default_memory_pool() and stream.is_capturing():
            raise BackendError(
                "a graph is being captured with CuPy's default memory pool, which would hand its "
                "memory to other arrays. Capture within cupy.cuda.using_allocator(pool.malloc), "
                "for a cupy.cuda.MemoryPool() that you keep as long as the graph."
            )

    def properties(self) -> Properties:
        """Of the current GPU."""
        index = self.current()
        if index not in self._properties:
            device = self.cuda.Device(index)
            self._properties[index] = Properties(
                int(device.compute_capability),
                device.attributes["MultiProcessorCount"],
                device.attributes["MaxSharedMemoryPerBlockOptin"],
                device.attributes["MaxSharedMemoryPerMultiprocessor"],
            )
        return self._properties[index]

    # Memory

    def upload(self, array: np.ndarray) -> DeviceArray:
        """A float type that CuPy lacks, such as float8 or long double, arrives as float64."""
        dtype = array.dtype
        if (
            dtype.kind not in "biuc"
            and not is_float(dtype)
            and np.can_cast(dtype, float, "same_kind")
        ):
            array = array.astype(float)
        return self.xp.array(array)

    def read(self, array: DeviceArray) -> np.ndarray:
        """Copy to the host. This is the only call that waits for the GPU.

        It waits for every stream, since an array does not say which one computes it.
        """
        with array.device as device:
            device.synchronize()
            self.release_finished()
            return array.get()

    def pointer(self, address: int, size: int, owner: object, index: int) -> MemoryPointer:
        """To another library's memory, which lives as long as `owner` does."""
        return self.cuda.MemoryPointer(self.cuda.UnownedMemory(address, size, owner, index), 0)

    def hold(self, array: DeviceArray, *streams: Stream) -> None:
        """Keep `array` until what is now queued on `streams` and on the current one has run."""
        with array.device:
            queues = list({x.ptr: x for x in (*streams, self.cuda.get_current_stream())}.values())
            if any(map(self.is_capturing, queues)):  # no event can mark the work before a capture
                self._dropped_in_capture.append((array, queues))
                return
            for queue in queues:
                self._held.append((queue.record(self.cuda.Event(disable_timing=True)), array))

    def release_finished(self) -> None:
        if (self._held or self._dropped_in_capture) and not self.is_capturing():
            with suppress(IndexError):  # another thread got there first
                for _ in range(len(self._dropped_in_capture)):
                    array, queues = self._dropped_in_capture.popleft()
                    self.hold(array, *queues)
                for _ in range(0 if self._dropped_in_capture else len(self._held)):
                    event, array = self._held.popleft()
                    if not event.done:
                        self._held.append((event, array))

    # Streams

    def is_capturing(self, stream: Stream | None = None) -> bool:
        """The legacy stream never is, and asking it during another's capture is an error."""
        stream = stream or self.cuda.get_current_stream()
        return stream.ptr > LEGACY_STREAM and stream.is_capturing()

    def stream(self, handle: int) -> Stream:
        """Another library's stream."""
        protocol = SimpleNamespace(__cuda_stream__=lambda: (0, handle or LEGACY_STREAM))
        return self.cuda.Stream.from_external(protocol)

    @contextmanager
    def using_stream(self, handle: int) -> Iterator[None]:
        previous = self.cuda.get_current_stream()
        self.stream(handle).use()  # `with` would undo a caller's own `use()` when it ends
        try:
            yield
        finally:
            previous.use()

    # Work, which is queued on the current stream

    def launch(
        self, program: Program, grid: tuple[int, int, int], arguments: tuple[object, ...]
    ) -> None:
        """`grid` is the blocks, the threads in each, and its bytes of dynamic shared memory."""
        key = self.current(), program
        function = self._functions.get(key) or self._functions.setdefault(key, self._load(program))
        blocks, threads, shared_bytes = grid
        function((blocks,), (threads,), arguments, shared_mem=shared_bytes)

    def _load(self, program: Program) -> Function:
        properties, driver = self.properties(), self.cuda.driver
        if program.language == "cuda":
            function = self.xp.RawKernel(program.code, program.name, NVRTC_OPTIONS).kernel
        else:
            module = self.cuda.Module()
            module.load(link_cubin(program.code, properties.architecture))
            function = module.get_function(program.name)  # which keeps its module alive
        # Set once, to the most that any launch asks for: threads share the kernel.
        driver.funcSetAttribute(
            function.ptr,
            driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            properties.shared_per_block - STATIC_SHARED,
        )
        return function

    def multiply(
        self, left: DeviceArray, right: DeviceArray, out: DeviceArray, accumulate: bool
    ) -> None:
        """`out = left @ right`, or `+=`. Half-precision factors may have a float32 `out`.

        Each factor has contiguous rows or columns, and `out` has contiguous rows.
        """
        if not out.size:
            return
        cublas, is_double = self.cuda.cublas, out.dtype.itemsize == 8
        real = ctypes.c_double if is_double else ctypes.c_float
        alpha, beta = real(1), real(accumulate)
        # cuBLAS is column-major, so it is asked for out.T = right.T @ left.T.
        (transpose_a, *a), (transpose_b, *b), (_, *c) = map(_for_cublas, (right, left, out))
        cublas.gemmEx(
            self.cuda.get_cublas_handle(),
            *(transpose_a, transpose_b, out.shape[1], out.shape[0], left.shape[1]),
            *(ctypes.addressof(alpha), *a, *b, ctypes.addressof(beta), *c),
            cublas.CUBLAS_COMPUTE_64F if is_double else cublas.CUBLAS_COMPUTE_32F,
            cublas.CUBLAS_GEMM_DEFAULT,
        )


def _for_cublas(matrix: DeviceArray) -> tuple[int, int, int, int]:
    """Whether its columns are the contiguous ones; its address, type and leading dimension."""
    (rows, columns), (down, across) = matrix.shape, (x // matrix.itemsize for x in matrix.strides)
    is_transposed = across != 1 and columns > 1
    leading = max(across, rows, 1) if is_transposed else max(down, columns, 1)
    return int(is_transposed), matrix.data.ptr, _CUDA_TYPES[matrix.dtype.name], leading


_device: CupyDevice | None = None


def get_device() -> CupyDevice:
    """The device object, or a BackendError that says why there is none."""
    global _device
    if _device is None:
        _device = CupyDevice(_import_cupy())
    return _device


def working_device() -> CupyDevice:
    """Like `get_device`, but it also tries the compiler, and so sets up the current GPU."""
    device = get_device()
    try:
        device._load(Program("probe", "cuda", 'extern "C" __global__ void probe() {}'))
    except (RuntimeError, ImportError) as error:  # it lacks NVRTC, or CUDA's headers
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise BackendError(
            f"CuPy is installed but cannot compile ({reason}). {INSTALL_ADVICE}"
        ) from None
    return device


def _import_cupy() -> ModuleType:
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
    return cupy


def on_device(value: object) -> TypeGuard[DeviceArray]:
    if _device is not None:
        return isinstance(value, _device.array_type)
    # Nobody can hold a CuPy array without having imported CuPy.
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))
