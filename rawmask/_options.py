"""The keyword options that every loss takes, and the checks of those that are not arrays."""

import difflib
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np

from rawmask._dtypes import is_float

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


VALUE_OPTIONS = frozenset(ValueOptions.__annotations__)
# `_upstream` is internal: an array that multiplies the gradient, as on the tape.
ALL_OPTIONS = frozenset(Options.__annotations__) | {"_upstream"}


@dataclass(slots=True)
class Settings:
    """The checked options that are plain Python values."""

    reduction: str
    backend: str | None
    denominator: float | None  # None also when it is an array
    empty: float
    grad: bool
    grad_scale: float


def check_options(options: Mapping[str, Any], known: frozenset[str]) -> Settings:
    if not known.issuperset(options):
        name = min(options.keys() - known)
        known -= {"_upstream"}
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
        advice = f"Did you mean {close[0]}?" if close else f"It takes {', '.join(sorted(known))}."
        raise TypeError(f"unknown option {name!r}. {advice}")

    reduction = _choice("reduction", options.get("reduction", "mean"), REDUCTIONS)
    backend = options.get("backend")
    if backend is not None:
        _choice("backend", backend, BACKENDS)

    denominator = options.get("denominator")
    if denominator is not None:
        if reduction not in MEANS:
            raise ValueError(f"denominator goes with a mean, but reduction is {reduction!r}.")
        is_number = isinstance(denominator, numbers.Number | np.generic)
        denominator = in_range("denominator", denominator) if is_number else None

    grad = options.get("grad", False)
    if type(grad) is not bool and type(grad) is not np.bool_:
        raise TypeError(
            f"grad is {type(grad).__name__}; expected True or False. An array goes in grad_out."
        )
    grad = bool(grad) or options.get("grad_out") is not None
    grad_scale = number("grad_scale", options.get("grad_scale", 1.0))
    if grad_scale != 1.0 and not grad:
        raise ValueError("grad_scale is given but no gradient is asked for. Pass grad=True.")
    empty = number("empty", options.get("empty", 0.0))
    return Settings(reduction, backend, denominator, empty, grad, grad_scale)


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


def integer(name: str, value: Any) -> int:
    if type(value) is not int and not isinstance(value, np.integer):
        raise TypeError(f"{name} is {value!r}; expected an integer.")
    return int(value)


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
            "For more, build a mask, for example with ~np.isin(target, values)."
        )
    return values
