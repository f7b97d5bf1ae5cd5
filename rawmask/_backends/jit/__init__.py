"""Code that Numba compiles for both of its targets, the CPU and CUDA."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.extending import register_jitable

from rawmask._arrays.errors import BackendError
from rawmask._backends.jit.cpu_internals import HelperCompiler, InterleavingCompiler

# Inside compiled code, these stand for machine values.
Real = Any  # float64 for float64 input, otherwise float32
Pointer = Any
Record = Any  # a reference to a struct, such as a CALL or an OPERAND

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


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function callable from compiled code. Dividing by zero gives inf or NaN there."""
    return register_jitable(**INLINED)(function)


def inline_any(function: Callable[..., Any]) -> Callable[..., Any]:
    """`inline`, for a user's function, which may use all of Numba's language."""
    return register_jitable(forceinline=True, error_model="numpy")(function)


def interleaved(function: Callable[..., Any]) -> Callable[..., Any]:
    """`inline`, for a CPU loop whose body is one long chain: it works on four vectors at once."""
    return register_jitable(**INLINED | {"pipeline_class": InterleavingCompiler})(function)


class Static(ModuleType):
    """What a template parameter is in C++: attributes that are known at compile time.

    Numba treats a module's attributes as constants, so a function that is passed one is compiled
    anew for it, with its functions inlined and its `if`s decided.
    """

    def __init__(self, name: str, **attributes: Any) -> None:
        super().__init__(name)
        vars(self).update(attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        # Numba keys its disk cache on the pickle of what a kernel closes over.
        return str, (f"{self.__name__} {source_digest()}",)


def refuse_switches(backend: str, *names: str) -> None:
    """Those of Numba's that would run the kernels as Python, which cannot reach raw memory."""
    for name in names:
        if getattr(numba.config, name):
            raise BackendError(f"backend={backend!r} cannot run under NUMBA_{name}. Unset it.")


@functools.cache
def source_digest() -> str:
    """Changes with any file of the package, and with the switches that change machine code.

    Numba's cache alone would notice only one file, and no switch.
    """
    digest = hashlib.sha256(repr([getattr(numba.config, x) for x in _SWITCHES]).encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
