"""A user's own pointwise loss: from a formula, or from a scalar function with its derivative."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar, Unpack, cast

from rawmask._arrays.device import ArrayLike
from rawmask._arrays.errors import named
from rawmask._fusion.tracing import Source, trace
from rawmask._losses.docstrings import documented
from rawmask._losses.evaluate import run
from rawmask._losses.result import Loss
from rawmask._problem.catalogue import Formula, Parameter
from rawmask._problem.options import ALL_OPTIONS, IgnoreValue, Options, number, unknown_option
from rawmask._problem.record import MAX_PARAMETERS

ScalarLoss = Callable[[float, float], tuple[float, float]]
Function = TypeVar("Function", bound=Callable[..., object])
Result = TypeVar("Result", covariant=True)

_TAKEN = ALL_OPTIONS | {"input", "target", "ignore_value", "group"}
_OWN = "parameter "  # before a user's names, so that none can mean something else inside
_known: dict[str, Formula] = {}


class FusedLoss(Protocol[Result]):
    cuda_source: str

    def __call__(self, input: ArrayLike, target: ArrayLike, **keywords: Any) -> Result: ...


def fused_loss(formula: Callable[..., object]) -> FusedLoss[Loss]:
    """Make a fused masked loss of a formula. rawmask derives its derivative, and compiles both.

    Args:
        formula: Maps `(input, target)` to the loss of one element, with the tape's elementwise
            operations. It is called once, now. Up to six keyword-only arguments are numbers that
            are given at run time.

    Returns:
        A loss with those keywords and the arguments of `mse_loss`, for all three backends. Its
        `cuda_source` is the C++ that goes into the pointwise kernel.

    Example:
        >>> @fused_loss
        ... def powered(input, target, *, p=2):
        ...     return abs(input - target) ** p
        >>> float(powered([2.0, 5.0], [0.0, -1.0], p=3, ignore_value=-1))
        8.0
    """
    entry = traced_formula(formula)

    def loss(
        input: ArrayLike,
        target: ArrayLike,
        *,
        ignore_value: IgnoreValue = None,
        **options: Unpack[Options],
    ) -> Loss:
        own, rest = split_keywords(entry, options)
        given = {"input": input, "target": target, "ignore_value": ignore_value, "options": rest}
        return run(entry, given | own)

    return with_formula(formula, entry, documented(Options, like="mse_loss")(loss))


def traced_formula(formula: Callable[..., object]) -> Formula:
    if not inspect.isfunction(formula):
        raise TypeError(f"fused_loss needs a Python function, not {type(formula).__name__}.")

    def checked(*arrays: object, **numbers: object) -> object:
        if (result := formula(*arrays, **numbers)) is None or isinstance(result, tuple | list):
            raise TypeError(f"it returned {type(result).__name__}; expected the loss alone.")
        return result

    try:
        own = _keywords_of(formula)
        parameters = tuple(
            Parameter(_OWN + name, _default(name, x.default), "", allows_any=True)
            for name, x in own.items()
        )
        source = trace(checked, list(own))
    except (TypeError, ValueError) as error:
        named(f"fused_loss: {formula.__name__}", error)
        raise
    return _fused(formula.__name__, parameters, source)


class _Fused(Formula):
    def __reduce__(self) -> tuple[Any, ...]:
        return _fused, (self.loss, self.parameters, self.source)


def _fused(name: str, parameters: tuple[Parameter, ...], source: Source) -> Formula:
    """Equal formulas are one object, because what is compiled is kept for each object."""
    entry = _Fused(name, "pointwise", "fused", parameters, source=source, second_input="target")
    return _known.setdefault(repr((name, parameters, source.python)), entry)


def _keywords_of(formula: Callable[..., object]) -> dict[str, inspect.Parameter]:
    accepted = inspect.signature(formula).parameters
    own = {name: x for name, x in accepted.items() if x.kind == x.KEYWORD_ONLY}
    if [x.kind <= x.POSITIONAL_OR_KEYWORD for x in accepted.values()] != [1, 1, *[0] * len(own)]:
        raise TypeError("expected (input, target), and after a * the keyword-only parameters.")
    if len(own) > MAX_PARAMETERS:
        raise TypeError(f"it has {len(own)} parameters; expected at most {MAX_PARAMETERS}.")
    for name in sorted(own.keys() & _TAKEN):
        raise TypeError(f"every loss has an argument {name!r}. Give the parameter another name.")
    return own


def _default(name: str, value: object) -> float:
    """NaN stands for none."""
    return number(_OWN + name, float("nan") if value is inspect.Parameter.empty else value)


def split_keywords(
    entry: Formula, keywords: Mapping[str, object]
) -> tuple[dict[str, object], dict[str, object]]:
    """The formula's parameters, and the options."""
    own, options = {}, dict(keywords)
    names = [x.name.removeprefix(_OWN) for x in entry.parameters]
    for name in sorted(keywords.keys() - _TAKEN - {*names}):
        raise named(entry.loss, unknown_option(name, ALL_OPTIONS, names))
    for name, parameter in zip(names, entry.parameters, strict=True):
        if name not in options and parameter.default != parameter.default:
            raise TypeError(f"{entry.loss}: {name} has no default, so it must be given.")
        own[parameter.name] = options.pop(name, parameter.default)
    return own, options


def with_formula(
    formula: Callable[..., object], entry: Formula, loss: Callable[..., Result]
) -> FusedLoss[Result]:
    signature = inspect.signature(loss)
    input, target, *options = signature.parameters.values()
    shown = [input, target, *_keywords_of(formula).values(), *options]
    vars(loss)["__signature__"] = signature.replace(parameters=shown)
    vars(loss)["cuda_source"] = entry.source and entry.source.cuda
    return cast(FusedLoss[Result], imitating(formula, loss))


class PointwiseLoss(Protocol):
    def __call__(
        self,
        input: ArrayLike,
        target: ArrayLike,
        *,
        ignore_value: IgnoreValue = None,
        **options: Unpack[Options],
    ) -> Loss: ...


def pointwise_loss(function: ScalarLoss) -> PointwiseLoss:
    """Make a fused masked loss of a scalar function that gives its own derivative.

    Prefer `fused_loss`, unless the function needs loops or more of `math` than the tape has.

    Args:
        function: Maps `(input, target)` to `(loss, d loss / d input)`. Numba compiles it, so it
            gets two scalars and may use `math`.

    Returns:
        A loss with the arguments of `mse_loss`. On a GPU it runs on `backend="numba-cuda"`.

    Example:
        >>> @pointwise_loss
        ... def cubic(x, y):
        ...     return (x - y) ** 3, 3 * (x - y) ** 2
        >>> float(cubic([2.0, 5.0], [0.0, -1.0], ignore_value=-1))
        8.0
    """
    formula = users_formula(function)

    def loss(
        input: ArrayLike,
        target: ArrayLike,
        *,
        ignore_value: IgnoreValue = None,
        **options: Unpack[Options],
    ) -> Loss:
        given = {"input": input, "target": target, "ignore_value": ignore_value}
        return run(formula, given | {"options": options})

    return imitating(function, documented(Options, like="mse_loss")(loss))


def users_formula(function: ScalarLoss) -> Formula:
    function = getattr(function, "py_func", function)  # it may be wrapped by numba.njit
    if not inspect.isfunction(function):
        raise TypeError(f"pointwise_loss needs a Python function, not {type(function).__name__}.")
    try:
        inspect.signature(function).bind(0.0, 0.0)
    except TypeError:
        raise TypeError(
            f"pointwise_loss: {function.__name__} must take two scalars, the input and the target."
        ) from None
    return Formula(function.__name__, "pointwise", "user", function=function)


def imitating(function: object, loss: Function) -> Function:
    """Not functools.wraps, after which help() would show the scalar function's signature."""
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(loss, attribute, getattr(function, attribute))
    return loss
