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
CUPYS_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")  # which it always appends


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
    return _compiled(program.code, f"compute_{architecture}", "PTX").read_text().rstrip("\0")


def assemble(program: Program, architecture: int) -> Path:
    """The cubin that a GPU would run. CuPy has NVRTC make it; Numba's PTX goes to the linker."""
    if program.language == "cuda":
        return _compiled(program.code, f"sm_{architecture}", "CUBIN")
    from cuda.bindings import nvjitlink

    return cached(
        ".cubin",
        f"{nvjitlink.version()}{architecture}{program.code}",
        lambda path: path.write_bytes(link_cubin(program.code, architecture)),
    )


def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    return nvrtc.nvrtcVersion()[1:]


def _compiled(code: str, target: str, kind: str) -> Path:
    from cuda.bindings import nvrtc

    options = [*NVRTC_OPTIONS, *CUPYS_OPTIONS, f"-arch={target}"]

    def compile_to(path: Path) -> None:
        _, handle = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [x.encode() for x in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(handle)[1]
            nvrtc.nvrtcGetProgramLog(handle, log)
            raise SyntaxError(log.decode())
        result = b" " * getattr(nvrtc, f"nvrtcGet{kind}Size")(handle)[1]
        getattr(nvrtc, f"nvrtcGet{kind}")(handle, result)
        nvrtc.nvrtcDestroyProgram(handle)
        path.write_bytes(result)

    return cached(f".{kind.lower()}", f"{nvrtc_version()}{options}{code}", compile_to)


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
