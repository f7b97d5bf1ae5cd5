"""Compiling a Numba CUDA kernel to PTX, which is then launched just as the C++ kernels are.

Numba's own dispatcher is not used: it launches on stream 0, and waits for the arrays it is given.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numba
import numba_cuda
from numba import cuda
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda import dispatcher
from numba.misc.appdirs import user_cache_dir

from rawmask._arrays.device import Program
from rawmask._backends.gpu.plan import Kernel, max_threads
from rawmask._backends.jit import Record, source_digest
from rawmask._backends.jit.intrinsics import CALL
from rawmask._backends.jit.user_formulas import uncompilable
from rawmask._backends.numba_cuda import count, pointwise, rows, split_rows
from rawmask._backends.numba_cuda.intrinsics import pass_by_value
from rawmask._backends.numba_cuda.storage import storage_for

_LOOPS = {
    "count": count.count,
    "pointwise": pointwise.pointwise,
    "rows": rows.rows,
    "split_rows": split_rows.split_rows,
}


def build(kernel: Kernel, architecture: int) -> Program:
    # Nothing here needs more than sm_80, and PTX assembles for any later architecture.
    architecture = min(architecture, 80)
    formula, dtype = kernel.formula, kernel.dtype
    name = f"rawmask_{kernel.loop}"
    if formula is not None:
        name += f"_{formula.__name__}_{dtype.name}{'_gradient' * kernel.gradient}"
    if formula is not None and not formula.is_builtin:
        try:
            return Program(name, "ptx", _compile(kernel, architecture, name))
        except Exception as error:  # Numba's errors have no common base
            raise uncompilable(formula, error) from None

    versions = f"{numba.__version__}-{numba_cuda.__version__}"
    folder = Path(numba.config.CACHE_DIR or user_cache_dir("numba"), "rawmask")
    path = folder / f"{source_digest()}-{versions}-{_toolkit()}" / f"{name}-sm{architecture}.ptx"
    with contextlib.suppress(OSError):
        return Program(name, "ptx", path.read_text("utf-8"))
    ptx = _compile(kernel, architecture, name)
    with contextlib.suppress(OSError):  # the cache only saves time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", dir=path.parent, delete=False
        ) as file:
            file.write(ptx)
        os.replace(file.name, path)
    return Program(name, "ptx", ptx)


def _toolkit() -> str:
    """PTX from a newer toolkit would not link with an older one."""
    from cuda.bindings import nvjitlink

    return "cuda{}.{}".format(*nvjitlink.version())


def _compile(kernel: Kernel, architecture: int, name: str) -> str:
    loop, formula, gradient = _LOOPS[kernel.loop], kernel.formula, kernel.gradient
    storage = storage_for(kernel.dtype, architecture)

    def entry(call: Record) -> None:
        pass_by_value(call)
        loop(call, formula, storage, gradient)

    capability = divmod(architecture, 10)
    with global_compiler_lock, _compiling_for(capability):
        ptx, _ = cuda.compile_ptx(
            entry, (CALL,), cc=capability, lineinfo=True, launch_bounds=max_threads(kernel.dtype)
        )
    mangled = re.findall(r"\.entry (\w+)", ptx)[0]
    return ptx.replace(mangled, name)


@contextlib.contextmanager
def _compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """Numba asks the driver which GPU to compile helpers for, although it was just told."""
    original = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = original
