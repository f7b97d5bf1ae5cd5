"""Compiling a Numba CUDA kernel to PTX, which is then launched just as the C++ kernels are.

Numba's own dispatcher is not used: it launches on stream 0, and waits for the arrays it is given.
"""

import contextlib
import gzip
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numba
import numba_cuda

from rawmask._arrays.device import Program
from rawmask._backends.gpu.plan import Kernel, max_threads
from rawmask._backends.jit import source_digest
from rawmask._backends.jit.binding import bind, uncompilable
from rawmask._backends.jit.intrinsics import CALL
from rawmask._backends.jit.kinds import Storage
from rawmask._backends.numba_cuda import (
    by_index,
    confusion,
    count,
    dice,
    pairs,
    pointwise,
    rows,
    split_rows,
)
from rawmask._backends.numba_cuda.internals import CACHE_FOLDER, compile_ptx, pass_by_value
from rawmask._backends.numba_cuda.storage import storage_for
from rawmask._backends.numba_cuda.summary import finish_backward
from rawmask._problem.record import CallRecord

_LOOPS: dict[str, Callable[..., None]] = {
    "count": count.count,
    "pointwise": pointwise.pointwise,
    "by_index": by_index.by_index,
    "confusion": confusion.confusion,
    "dice": dice.dice,
    "sigmoid_dice": by_index.sigmoid_dice,
    "pairs": pairs.pairs,
    "rows": rows.rows,
    "split_rows": split_rows.split_rows,
}


def build(kernel: Kernel, architecture: int) -> Program:
    # Nothing here needs more than sm_80, and PTX assembles for any later architecture.
    architecture = min(architecture, 80)
    formula, dtype = kernel.formula, kernel.dtype
    name = f"rawmask_{kernel.loop}"
    if formula is not None:
        name += f"_{bind(formula).__name__}_{dtype.name}{'_gradient' * kernel.gradient}"
    if formula is not None and formula.function:
        try:
            return Program(name, "ptx", _compile(kernel, architecture, name))
        except Exception as error:  # Numba's errors have no common base
            raise uncompilable(formula.loss, error) from None

    versions = f"{numba.__version__}-{numba_cuda.__version__}"
    folder = Path(numba.config.CACHE_DIR or CACHE_FOLDER, "rawmask")
    path = (
        folder
        / f"{source_digest('cuda')}-{versions}-{_toolkit()}"
        / f"{name}-sm{architecture}.ptx.gz"
    )
    with contextlib.suppress(OSError, EOFError, zlib.error):  # or it is damaged
        if ptx := gzip.decompress(path.read_bytes()).decode():
            return Program(name, "ptx", ptx)
    ptx = _compile(kernel, architecture, name)
    with contextlib.suppress(OSError):  # the cache only saves time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(ptx.encode(), 1))  # for its checksum
    return Program(name, "ptx", ptx)


def _toolkit() -> str:
    """PTX from a newer toolkit would not link with an older one."""
    from cuda.bindings import nvjitlink

    return "cuda{}.{}".format(*nvjitlink.version())


def _compile(kernel: Kernel, architecture: int, name: str) -> str:
    loop = _LOOPS[kernel.loop]
    formula = kernel.formula and bind(kernel.formula)
    gradient = kernel.gradient
    storage = cast(Storage, storage_for(kernel.dtype, architecture))

    def entry(call: CallRecord) -> None:
        pass_by_value(call)
        loop(call, formula, storage, gradient)
        if gradient and call.is_backward:
            finish_backward(call, storage)

    ptx = compile_ptx(entry, (CALL,), architecture, max_threads(kernel))
    mangled = re.findall(r"\.entry (\w+)", ptx)[0]
    return ptx.replace(mangled, name)
