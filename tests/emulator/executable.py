"""A kernel that is ready to run: its arguments checked, its faults turned into exceptions."""

import ctypes
import functools
from typing import NamedTuple

import numpy as np

from rawmask._arrays.device import Program, Properties
from tests.emulator import ptx, toolchain
from tests.emulator.arrays import DeviceArray
from tests.emulator.memory import Region
from tests.emulator.translate import translate


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0


class KernelFault(AssertionError):
    """A kernel, or its launch, did what is undefined on a real GPU."""


ACCESS = np.dtype([("address", "u8"), ("size", "u4"), ("is_write", "u2"), ("evict_first", "u2")])
_TRACE_ROOM = 4096
MAX_THREADS, STATIC_SHARED, MAX_DYNAMIC_SHARED = 0, 1, 8  # CUfunction_attribute
DEFAULT_SHARED = 48 * 1024


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("parameters", ctypes.c_void_p),
        ("regions", ctypes.POINTER(Region)),
        ("trace", ctypes.c_void_p),
        *[(name, ctypes.c_int) for name in ("parameter_bytes", "region_count", "shared_bytes")],
        *[(name, ctypes.c_int) for name in ("trace_room", "is_lenient")],
        *[(name, ctypes.c_uint32) for name in ("blocks", "threads", "first_block")],
        *[(name, ctypes.c_uint32) for name in ("seed", "error_seed", "trace_length")],
        ("fault_site", ctypes.c_int),
        ("fault", ctypes.c_char * 256),
    )


class Executable:
    def __init__(self, program: Program, architecture: int) -> None:
        module = ptx.parse(toolchain.ptx_of(program, architecture))
        self.translation = translate(module, program.name)
        self.library = toolchain.load_kernel(self.translation.code)

    def run(
        self,
        grid: Grid,
        parameters,
        regions: list[Region],
        first_block: int,
        seeds: tuple[int, int],
        is_lenient: bool = False,
    ) -> np.ndarray:
        """`seeds` are for the threads' order and the errors. Returns thread 0's global accesses.

        If it `is_lenient`, threads may race, and may return before a barrier.
        """
        trace = np.empty(_TRACE_ROOM, ACCESS)
        launch = _Launch(
            ctypes.addressof(ctypes.c_char.in_dll(self.library, "kernel")),
            parameters.ctypes.data,
            (Region * len(regions))(*regions),
            trace.ctypes.data,
            parameters.size,
            len(regions),
            self.translation.static_shared + grid.shared_bytes,
            len(trace),
            is_lenient,
            grid.blocks,
            grid.threads,
            first_block,
            *seeds,
        )
        if toolchain.runtime().run_launch(ctypes.byref(launch)):
            raise KernelFault(
                f"{launch.fault.decode()}, at {self.translation.sites[launch.fault_site]}"
            )
        return trace[: launch.trace_length].copy()

    def pack(self, arguments) -> np.ndarray:
        """CuPy checks neither the number nor the types of a kernel's arguments, so this does."""
        parameters = self.translation.kernel.parameters
        if len(arguments) != len(parameters):
            raise KernelFault(f"{len(arguments)} arguments for {len(parameters)} parameters")
        packed = b""
        for index, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True)):
            if argument is None or isinstance(argument, DeviceArray):
                argument = np.uint64(0 if argument is None else argument.data.ptr)
            value = np.asarray(argument)  # as in CuPy, an int is int64 and a float is float64
            kinds = (
                "V" if parameter.length else {"f": "f", "b": "fiub"}.get(parameter.type[0], "iub")
            )
            if value.size != 1 or value.itemsize != parameter.size or value.dtype.kind not in kinds:
                raise KernelFault(
                    f"argument {index} is {value.dtype.str}, but its parameter is "
                    f".{parameter.type} of {parameter.size} bytes"
                )
            packed = (
                packed.ljust(self.translation.parameter_offsets[index], b"\0") + value.tobytes()
            )
        return np.frombuffer(packed, np.uint8).copy()


_load = functools.cache(Executable)


class Kernel:
    """A kernel as the driver holds it, with the limits of its launches."""

    def __init__(self, program: Program, gpu: Properties) -> None:
        self.name, self.executable = program.name, _load(program, gpu.architecture)
        translation = self.executable.translation
        self.most_shared = gpu.shared_per_block - translation.static_shared
        self.attributes = {
            MAX_THREADS: translation.kernel.max_threads,
            STATIC_SHARED: translation.static_shared,
            MAX_DYNAMIC_SHARED: DEFAULT_SHARED - translation.static_shared,
        }

    def set_attribute(self, attribute: int, value: int) -> None:
        if attribute == MAX_DYNAMIC_SHARED and value > self.most_shared:
            raise KernelFault(f"no block can have {value} more bytes of shared memory")
        self.attributes[attribute] = value

    def check_launch(self, grid: Grid) -> None:
        fits = grid.shared_bytes <= self.attributes[MAX_DYNAMIC_SHARED]
        if not (fits and grid.blocks >= 1 and 1 <= grid.threads <= self.attributes[MAX_THREADS]):
            raise KernelFault(f"{self.name} cannot be launched as {grid}")
