"""NVIDIA's compilers, none of which needs a driver, and the system's C compiler. All cached."""

import ctypes
import functools
import hashlib
import importlib.metadata
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from rawmask._arrays.device import NVRTC_OPTIONS, Program
from rawmask._arrays.linker import link_cubin

HERE = Path(__file__).parent
CACHE = HERE / "__pycache__" / "kernels"


def cached(suffix: str, key: str, make: Callable[[Path], object]) -> Path:
    """A file that `make` writes once for each key, safely beside other processes."""
    path = CACHE / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder, path.name))
            Path(folder, path.name).replace(path)
    return path


def ptx_of(program: Program, architecture: int) -> str:
    if program.language == "ptx":
        return program.code
    from cuda.bindings import nvrtc

    # CuPy always appends -ftz=true.
    options = [*NVRTC_OPTIONS, "-ftz=true", f"-arch=compute_{architecture}"]

    def compile_to(path: Path) -> None:
        _, handle = nvrtc.nvrtcCreateProgram(program.code.encode(), b"kernel.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [x.encode() for x in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(handle)[1]
            nvrtc.nvrtcGetProgramLog(handle, log)
            raise SyntaxError(log.decode())
        ptx = b" " * nvrtc.nvrtcGetPTXSize(handle)[1]
        nvrtc.nvrtcGetPTX(handle, ptx)
        nvrtc.nvrtcDestroyProgram(handle)
        path.write_bytes(ptx.rstrip(b"\0"))

    return cached(".ptx", f"{nvrtc.nvrtcVersion()}{options}{program.code}", compile_to).read_text()


def assemble(program: Program, architecture: int) -> Path:
    """The cubin that a GPU of this architecture would run."""
    ptx = ptx_of(program, architecture)
    return cached(
        ".cubin",
        f"{architecture}{ptx}",
        lambda path: path.write_bytes(link_cubin(ptx, architecture)),
    )


def run_tool(name: str, *arguments: object) -> str:
    """Run `nvdisasm` or `cuobjdump` from its wheel."""
    files = importlib.metadata.files(f"nvidia-cuda-{name}")
    tool = next(file.locate() for file in files if file.name == name)
    return subprocess.run(
        [tool, *map(str, arguments)], check=True, capture_output=True, text=True
    ).stdout


def _compile_c(output: Path, *arguments: object, code: str | None = None) -> None:
    flags = ["-shared", "-fPIC", "-w", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"]
    command = [os.environ.get("CC", "cc"), *flags, f"-I{HERE}", *arguments, "-o", output, "-lm"]
    subprocess.run(command, input=code, text=True, check=True)


@functools.cache
def runtime() -> ctypes.CDLL:
    sources = [HERE / "runtime.c", HERE / "numbers.c"]
    key = "".join(path.read_text() for path in (*sources, HERE / "runtime.h"))
    library = cached(".so", key, lambda path: _compile_c(path, "-O2", *sources))
    # PyDLL keeps the GIL, and so two Python threads never enter the runtime's globals at once.
    return ctypes.PyDLL(str(library), mode=ctypes.RTLD_GLOBAL)


def load_kernel(code: str) -> ctypes.CDLL:
    runtime()
    key = code + (HERE / "runtime.h").read_text()
    # Checking memory takes most of a run, so optimising the kernel would only cost time.
    return ctypes.CDLL(
        str(cached(".so", key, lambda path: _compile_c(path, "-O0", "-xc", "-", code=code)))
    )
