"""Code that Numba compiles for both of its targets, the CPU and CUDA."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import numba
from numba.extending import register_jitable

from rawmask._arrays.errors import BackendError, Keyword, Message
from rawmask._backends.jit.cpu_internals import HelperCompiler, InterleavingCompiler

Function = TypeVar("Function", bound=Callable[..., object])
_PACKAGE = Path(__file__).parents[2]
# What a target's machine code is made from, besides its own folder.
_SOURCES = (
    "_backends/jit/*.py",
    "_problem/record.py",
    "_problem/catalogue.py",
    "_problem/layout.py",
)
SOURCES = {
    "cpu": (*_SOURCES, "_backends/cpu/*.py", "_problem/tables.py"),
    "cuda": (*_SOURCES, "_backends/numba_cuda/*.py", "_backends/gpu/*plan.py"),
}
_SWITCHES = (
    "OPT",
    "LOOP_VECTORIZE",
    "SLP_VECTORIZE",
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "DEBUG_JIT",
)

INLINED = {
    "forceinline": True,
    "error_model": "numpy",
    "pipeline_class": HelperCompiler,
    "no_cfunc_wrapper": True,
}


def inline(function: Function) -> Function:
    """Make a function callable from compiled code. Dividing by zero gives inf or NaN there."""
    return register_jitable(**INLINED)(function)


def inline_any(function: Function) -> Function:
    """`inline`, for a user's function, which may use all of Numba's language."""
    return register_jitable(forceinline=True, error_model="numpy")(function)


def interleaved(function: Function) -> Function:
    """`inline`, for a CPU loop whose body is one long chain: it works on four vectors at once."""
    return register_jitable(**INLINED | {"pipeline_class": InterleavingCompiler})(function)


class Static(ModuleType):
    """What a template parameter is in C++: attributes that are known at compile time.

    Numba treats a module's attributes as constants, so a function that is passed one is compiled
    anew for it, with its functions inlined and its `if`s decided.
    """

    def __init__(self, name: str, **attributes: object) -> None:
        super().__init__(name)
        vars(self).update(attributes)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        # Numba keys its disk cache on the pickle of what a kernel closes over.
        return str, (f"{self.__name__} {source_digest()}",)


def refuse_switches(backend: str, *names: str) -> None:
    """Those of Numba's that would run the kernels as Python, which cannot reach raw memory."""
    for name in names:
        if getattr(numba.config, name):
            raise BackendError(
                Message(Keyword("backend", backend), f" cannot run under NUMBA_{name}. Unset it.")
            )


@functools.cache
def source_digest(target: str = "cpu") -> str:
    """Changes with the code that is compiled, and with the switches that change machine code.

    Numba's cache alone would notice only one file, and no switch.
    """
    digest = hashlib.sha256(repr([getattr(numba.config, x) for x in _SWITCHES]).encode())
    for path in sorted(path for pattern in SOURCES[target] for path in _PACKAGE.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
