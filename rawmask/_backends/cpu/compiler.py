"""Compiling the CPU loops, once for each formula and storage type, through Numba's disk cache."""

import contextlib
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from numba import types

from rawmask._backends.cpu import vector_math  # noqa: F401 (gives `exp` and `log` their bodies)
from rawmask._backends.jit import Function, Static, cpu_internals, source_digest
from rawmask._backends.jit.binding import bind, uncompilable
from rawmask._backends.jit.intrinsics import CALL, record_at
from rawmask._problem.catalogue import Variant

# Takes the address of a CALL record, and a range of chunks. It releases the GIL.
Compiled = Callable[[int, int, int], int]

_NOTHING = Static("any")
_unlinked: dict[str, tuple[Callable[..., object], object]] = {}


def shared(signature: object) -> Callable[[Function], Function]:
    """Compile a helper once, and let the loops call it by symbol.

    Numba would otherwise compile it again into each loop, which takes seconds every time.
    """

    def decorate(function: Function) -> Function:
        symbol = f"rawmask_{function.__name__}"
        function.__qualname__ = f"{symbol}_{source_digest()}"  # names its cache file
        _unlinked[symbol] = function, signature
        return types.ExternalFunction(symbol, signature)

    return decorate


@functools.cache
def _symbols_reached(function: Any) -> set[str]:
    """The shared helpers that it may call, so that no other is compiled for it."""
    if isinstance(function, types.ExternalFunction):
        helper = _unlinked.get(function.symbol)
        return {function.symbol} | _symbols_reached(helper[0]) if helper else set()
    names, scope = function.__code__.co_names, function.__globals__
    modules = [vars(x) for name in names if inspect.ismodule(x := scope.get(name))]
    used = [found.get(name) for found in (scope, *modules) for name in names]
    ours = [x for x in used if inspect.isfunction(x) and x.__module__.startswith(__package__)]
    shared = [x for x in used if isinstance(x, types.ExternalFunction)]
    return set().union(*(_symbols_reached(x) for x in ours + shared if x is not function))


@functools.cache
def compiled(
    loop: Callable[..., Any],
    formula: Variant | None = None,
    storage: Static = _NOTHING,
    **flags: bool,
) -> Compiled:
    """`loop(call, first, last, formula, storage)` as a function that Python can call.

    The loop finds its `flags` among the formula's traits.
    """
    bound, is_users = bind(formula) if formula else _NOTHING, bool(formula and formula.function)
    if flags:
        name = "_".join([bound.__name__, *(flag for flag, is_set in flags.items() if is_set)])
        bound = Static(name, **vars(bound) | flags | {"__name__": name})

    def entry(call: int, first: int, last: int) -> int:
        return loop(record_at(call, CALL), first, last, bound, storage)

    # Numba names cache files and symbols after this, so it must differ between kernels.
    entry.__qualname__ = f"{loop.__name__}_{bound.__name__}_{storage.__name__}"
    with cpu_internals.compiler_lock, _without_cycle_collector():
        for symbol in [x for x in _unlinked if x in _symbols_reached(loop)]:
            cpu_internals.link(symbol, *_unlinked[symbol], _announce)
            del _unlinked[symbol]
        try:
            return cpu_internals.build(entry, (types.int64,) * 3, not is_users, _announce)
        except Exception as error:  # Numba's errors have no common base
            if formula and is_users:
                raise uncompilable(formula.loss, error) from None
            raise


@functools.cache  # once is enough
def _announce() -> None:
    if sys.stderr and sys.stderr.isatty():
        print("rawmask: compiling for this CPU, which takes a few seconds", file=sys.stderr)


@contextlib.contextmanager
def _without_cycle_collector() -> Iterator[None]:
    """It would scan Numba's many new objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
