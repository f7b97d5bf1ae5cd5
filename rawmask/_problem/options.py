"""The keyword options that every loss takes, and the checks of those that are not arrays."""

import difflib
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar

import numpy as np

from rawmask._arrays.dtypes import is_float
from rawmask._arrays.errors import integer

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
Reduction = Literal["mean", "sum", "none", "sequence_mean"]
IgnoreIndex = int | tuple[int, ...] | None
IgnoreValue = float | tuple[float, ...] | None

REDUCTIONS = ("mean", "sum", "none", "sequence_mean")
MEANS = ("mean", "sequence_mean")
BACKENDS = ("cpu", "cupy", "numba-cuda")
MAX_SENTINELS = 8


class ValueOptions(TypedDict, total=False):
    """What decides a loss's value. docs/losses.md describes each."""

    mask: Any
    sample_weight: Any
    reduction: Reduction
    denominator: Any
    empty: float
    backend: str | None


class Options(ValueOptions, total=False):
    grad: bool
    grad_out: Any
    grad_scale: float
    by_axis: int | None


VALUE_OPTIONS = frozenset(ValueOptions.__annotations__)
ALL_OPTIONS = frozenset(Options.__annotations__)


class Settings(NamedTuple):
    """The checked options that are plain Python values."""

    reduction: str
    backend: str | None
    denominator: float  # negative if there is none, or if it is an array
    empty: float
    grad: bool
    grad_scale: float
    by_axis: int | None = None


def check_options(
    options: Mapping[str, Any], known: frozenset[str], arrays: dict[str, Any], own: Any = None
) -> Settings:
    """The options that are arrays go to `arrays`. `own` is the loss's formula, for advice."""
    reduction, backend, denominator, empty, grad, grad_scale = "mean", None, -1.0, 0.0, False, 1.0
    by_axis = None
    for name, value in options.items():
        if name not in known:
            raise unknown_option(name, known, own)
        if name == "grad":
            grad = value is True or flag(name, value, " An array goes in grad_out.") or grad
        elif name == "reduction":
            reduction = _choice(name, value, REDUCTIONS)
        elif name == "empty":
            empty = number(name, value)
        elif name == "grad_scale":
            grad_scale = number(name, value)
        elif value is None:
            continue
        elif name == "by_axis":
            by_axis = integer(name, value)
        elif name == "backend":
            backend = _choice(name, value, BACKENDS)
        elif name == "denominator" and isinstance(value, numbers.Number | np.generic):
            denominator = in_range(name, value)
        else:
            arrays[name], grad = value, grad or name == "grad_out"

    if reduction not in MEANS and options.get("denominator") is not None:
        raise ValueError(f"denominator goes with a mean, but reduction is {reduction!r}.")
    if by_axis is not None and reduction not in ("mean", "sum"):
        raise ValueError(f"by_axis goes with 'mean' or 'sum', but reduction is {reduction!r}.")
    if grad_scale != 1.0 and not grad:
        raise ValueError("grad_scale is given but no gradient is asked for. Pass grad=True.")
    return Settings(reduction, backend, denominator, empty, grad, grad_scale, by_axis)


def unknown_option(name: str, known: Collection[str], formula: Any = None) -> TypeError:
    own = [x.name for x in formula.parameters] if formula else []
    if formula and formula.has_labels and not formula.has_overlaps:
        own += ["class_weight", "ignore_index"]
    close = difflib.get_close_matches(name, [*known, *own], n=1, cutoff=0.5)
    if name in ALL_OPTIONS or not close:
        return TypeError(f"unknown option {name!r}. It takes {', '.join(sorted(known))}.")
    return TypeError(f"unknown option {name!r}. Did you mean {close[0]}?")


def flag(name: str, value: Any, advice: str = "") -> bool:
    if type(value) is not bool and type(value) is not np.bool_:
        raise TypeError(f"{name} is {type(value).__name__}; expected True or False.{advice}")
    return bool(value)


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")
    return value


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    is_numpy_float = isinstance(value, np.generic) and is_float(value.dtype)  # bfloat16 is no Real
    if not (is_numpy_float or isinstance(value, numbers.Real)):
        raise TypeError(f"{name} is {type(value).__name__}; expected a real number.")
    return float(value)


def in_range(name: str, value: Any, high: float = math.inf) -> float:
    """A finite number from 0 to `high`."""
    value = number(name, value)
    if not (0 <= value <= high and math.isfinite(value)):
        expected = "a finite number, 0 or more" if high == math.inf else f"0 to {high:g}"
        raise ValueError(f"{name} is {value:g}; expected {expected}.")
    return value


def ignored_indices(ignore_index: Any) -> tuple[int, ...]:
    if type(ignore_index) is int:
        return (ignore_index,)
    return tuple(integer("ignore_index", x) for x in _sentinels("ignore_index", ignore_index))


def ignored_values(ignore_value: Any) -> tuple[float, ...]:
    if ignore_value is None:
        return ()
    values = (
        int(x) if isinstance(x, int | np.integer | np.bool_) else number("ignore_value", x)
        for x in _sentinels("ignore_value", ignore_value)
    )
    # Always the same NaN object, so that equal calls find the same cached problem.
    return tuple(x if x == x else math.nan for x in values)


def _sentinels(name: str, value: Any) -> tuple[Any, ...]:
    values = () if value is None else tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) > MAX_SENTINELS:
        raise ValueError(
            f"{name} has {len(values)} values; expected at most {MAX_SENTINELS}. "
            "For more, build a mask, for example with isin."
        )
    return values


def remembered(function: Callable[..., Result]) -> Callable[..., Result]:
    """Checks need not run again for the same arguments. Those may also be lists, or arrays."""

    @functools.lru_cache(maxsize=256, typed=True)
    def cached(*arguments: Any, **keywords: Any) -> Result:
        if any(isinstance(x, tuple) for x in (*arguments, *keywords.values())):
            raise TypeError  # the key would not tell (1,) from (1.0,)
        return function(*arguments, **keywords)

    def call(*arguments: Any, **keywords: Any) -> Result:
        try:
            return cached(*arguments, **keywords)
        except TypeError:
            pass
        return function(*arguments, **keywords)

    return call


def present(**arguments: Any) -> dict[str, Any]:
    """Those that are not None."""
    return {name: x for name, x in arguments.items() if x is not None}


def documenting(options: str) -> Callable[[Function], Function]:
    """A decorator that adds what `**options` stands for to a docstring."""

    def decorate(function: Function) -> Function:
        function.__doc__ = f"{inspect.getdoc(function)}\n\n{inspect.cleandoc(options)}"
        return function

    return decorate
