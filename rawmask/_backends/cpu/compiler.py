"""Compiling the CPU loops, once for each formula and storage type, through Numba's disk cache."""

import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types

from rawmask._backends.cpu import vector_math  # noqa: F401 (gives `exp` and `log` their bodies)
from rawmask._backends.jit import Static, source_digest
from rawmask._backends.jit.formulas import Formula
from rawmask._backends.jit.intrinsics import CALL, record_at
from rawmask._backends.jit.user_formulas import uncompilable

# Takes the address of a CALL record, and a range of chunks. It releases the GIL.
Kernel = Callable[[int, int, int], Any]

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_NOTHING = Static("any")
_unlinked: list[Callable[[], None]] = []
_keep_alive: list[Any] = []


def shared(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a helper once, and let the loops call it by symbol.

    Numba would otherwise compile it again into each loop, which takes seconds every time.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        symbol = f"rawmask_{function.__name__}"

        def link() -> None:
            function.__qualname__ = f"{symbol}_{source_digest()}"  # names its cache file
            compiled = _cached_if_possible(
                lambda cache: numba.cfunc(signature, cache=cache, error_model="numpy")(function)
            )
            _keep_alive.append(compiled)
            llvm.add_symbol(symbol, compiled.address)

        _unlinked.append(link)
        return types.ExternalFunction(symbol, signature)

    return decorate


@functools.cache
def kernel(loop: Callable[..., Any], formula: Any = _NOTHING, storage: Any = _NOTHING) -> Kernel:
    """`loop(call, first, last, formula, storage)` as a function that Python can call."""

    def entry(call: int, first: int, last: int) -> Any:
        return loop(record_at(call, CALL), first, last, formula, storage)

    # Numba names cache files and symbols after this, so it must differ between kernels.
    entry.__qualname__ = f"{loop.__name__}_{formula.__name__}_{storage.__name__}"
    is_users = isinstance(formula, Formula) and not formula.is_builtin

    def build(cache: bool) -> Kernel:
        dispatcher = numba.njit(nogil=True, cache=cache and not is_users, **_OPTIONS)(entry)
        _keep_alive.append(dispatcher)
        return dispatcher.compile((types.int64,) * 3)

    with numba.core.compiler_lock.global_compiler_lock:
        while _unlinked:
            _unlinked[0]()
            del _unlinked[0]
        try:
            return _cached_if_possible(build)
        except Exception as error:  # Numba's errors have no common base
            if is_users:
                raise uncompilable(formula, error) from None
            raise


def _cached_if_possible(build: Callable[[bool], Any]) -> Any:
    try:
        return build(True)
    except (RuntimeError, OSError):  # no folder can be written, or the disk is full
        return build(False)
