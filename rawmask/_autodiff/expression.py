"""A scalar that records what is done to it. `fused_loss` runs the tape on these, not on arrays."""

from __future__ import annotations

import itertools
import numbers
import operator
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, NoReturn

import numpy as np

# An operation goes by the name of NumPy's function, which computes it for constants.
TESTS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
LOGIC = ("logical_and", "logical_or", "logical_not")
FUNCTIONS = ("absolute", "exp", "log", "log1p", "sqrt", "tanh")
MAX_OPERATIONS = 1000  # the time to compile them grows faster than their number
TOO_LONG = (
    f"it has more than {MAX_OPERATIONS:,} operations, with those of its derivatives. "
    "For a long series, use pointwise_loss, which keeps a loop as a loop."
)
_known: weakref.WeakValueDictionary[object, Expression] = weakref.WeakValueDictionary()
_births = itertools.count()


def _binary(name: str) -> tuple[Callable[..., Any], Callable[..., Expression]]:
    def method(a: object, b: object) -> Expression:
        is_deferred = any(hasattr(x, "value") for x in (a, b))  # to a Variable or a Gradient
        return NotImplemented if is_deferred else apply(name, a, b)

    return method, lambda self, other: method(other, self)


def _refusal(advice: str) -> Callable[..., NoReturn]:
    def method(*_: object, **__: object) -> NoReturn:
        raise TypeError(advice)

    return method


class Expression:
    """Equal expressions are one object, so each is computed once."""

    namespace: ClassVar[SimpleNamespace]
    shape, ndim, size = (), 0, 1
    __array_ufunc__ = None

    def __init__(self, name: str, operands: tuple[Expression, ...], number: float | None) -> None:
        self.name, self.operands, self.number, self.birth = name, operands, number, next(_births)
        self.is_test = name in TESTS + LOGIC or isinstance(number, bool)
        self.dtype = np.dtype(bool if self.is_test else float)
        self.depth: int = 1 + max((x.depth for x in operands), default=-1)
        if self.depth > MAX_OPERATIONS:
            raise ValueError(TOO_LONG)

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __pow__, __rpow__ = _binary("power")
    __and__, __rand__ = _binary("logical_and")
    __or__, __ror__ = _binary("logical_or")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = (_binary(name)[0] for name in TESTS)

    def __neg__(self) -> Expression:
        return apply("negative", self)

    def __abs__(self) -> Expression:
        return apply("absolute", self)

    def __invert__(self) -> Expression:
        return apply("logical_not", self)

    def astype(self, dtype: np.dtype, copy: bool = True) -> Expression:
        wanted = np.dtype(dtype)
        if wanted != self.dtype and not (self.is_test and wanted.kind == "f"):
            raise TypeError(f"a formula computes in its input's type, and has no {wanted}.")
        return self if wanted == self.dtype else _as_real(self)

    __hash__ = _refusal(
        "a formula cannot look a value up in a set or a dict. Compare it with ==, join the "
        "comparisons with |, and choose with rm.where."
    )
    __bool__ = _refusal(
        "a formula cannot branch on a value with if, and, or, min or max. Use "
        "rm.where(condition, a, b), & and |, rm.minimum or rm.maximum."
    )
    __float__ = __array__ = _refusal(
        "a formula's values are no numbers or arrays yet. Use rawmask's functions, such as rm.exp."
    )
    sum = max = reshape = transpose = __getitem__ = __len__ = _refusal(
        "a formula gives the loss of one element, so it can use only elementwise operations."
    )


def _interned(name: str, *operands: Expression, number: float | None = None) -> Expression:
    key = name, repr(number), *(x.birth for x in operands)
    return _known.setdefault(key, Expression(name, operands, number))


def symbol(name: str) -> Expression:
    return _interned(name)


def lifted(x: object) -> Expression:
    if isinstance(x, Expression):
        return x
    x = x[()] if isinstance(x, np.ndarray) else x
    if not isinstance(x, numbers.Real | np.bool_):
        raise TypeError(f"a formula's constants are numbers, but one is a {type(x).__name__}.")
    return _interned("constant", number=bool(x) if isinstance(x, bool | np.bool_) else float(x))


ZERO, ONE, FALSE, TRUE = map(lifted, (0, 1, False, True))


def apply(name: str, *given: object) -> Expression:
    operands = [lifted(x) for x in given]
    are_tests = all(x.is_test for x in operands)
    if name in LOGIC and not are_tests:
        raise TypeError("&, | and ~ take comparisons, not numbers. Write x != 0.")
    if name in ("add", "subtract") and are_tests:
        raise TypeError(
            "on arrays, a sum of two comparisons is no count. Join them with |, or convert one "
            "with .astype(float)."
        )
    name = "logical_and" if name == "multiply" and are_tests else name
    tests = len(operands) if name in LOGIC else int(name == "where")
    operands = [_as_test(x) if i < tests else x for i, x in enumerate(operands)]
    if name == "where" and all(x.is_test for x in operands):
        condition, a, b = operands
        return a if a is b else (condition & a) | (~condition & b)
    operands[tests:] = map(_as_real, operands[tests:])
    if all(x.number is not None for x in operands):
        with np.errstate(all="ignore"):
            return lifted(getattr(np, name)(*(x.number for x in operands)))
    simpler = _simplified(name, *operands)
    return _interned(name, *operands) if simpler is None else simpler


def _as_test(x: Expression) -> Expression:
    return x if x.is_test else apply("not_equal", x, 0)


def _as_real(x: Expression) -> Expression:
    return apply("where", x, 1, 0) if x.is_test else x


def _simplified(
    name: str, a: Expression, b: Expression = ZERO, c: Expression = ZERO
) -> Expression | None:
    """Only by rules that also hold for NaN and infinity."""
    match name, a.number, b.number:
        case ("add" | "subtract", _, 0) | ("multiply" | "divide" | "power", _, 1):
            return a
        case ("add", 0, _) | ("multiply", 1, _):
            return b
        case "multiply", -1, _:
            return -b
        case "add", _, _ if b.name == "negative":
            return a - b.operands[0]
        case "negative" | "logical_not", _, _ if a.name == name:
            return a.operands[0]
        case "power", _, 0 | 2 | 3 | 4:
            return ONE if b.number == 0 else a ** (b - 1) * a
        case "power", _, -1:
            return 1 / a
        case "where", _, _ if a.number is not None or b is c:
            return b if a.number else c
        case "logical_and" | "logical_or", _, _:
            decisive = lifted(name == "logical_or")
            if decisive is a or decisive is b or a is ~b:
                return decisive
            return a if a is b or b.number is not None else None if a.number is None else b
    return None


class Gradient:
    """`value` where it is `reached`, and elsewhere exactly 0, whatever it is multiplied by.

    So a NaN in the branch of `where` that is not taken goes nowhere.
    """

    namespace: ClassVar[SimpleNamespace]
    shape, dtype = (), np.dtype(float)

    def __init__(self, value: Expression, reached: Expression = TRUE) -> None:
        self.value, self.reached = value, reached

    def expression(self) -> Expression:
        return apply("where", self.reached, self.value, 0)

    def __mul__(self, factor: object) -> Gradient:
        return Gradient(self.value * factor, self.reached)

    def __truediv__(self, divisor: object) -> Gradient:
        return Gradient(self.value / divisor, self.reached)

    def __neg__(self) -> Gradient:
        return Gradient(-self.value, self.reached)

    def __add__(self, other: Gradient) -> Gradient:
        if self.reached is other.reached:
            return Gradient(self.value + other.value, self.reached)
        if self.reached is ~other.reached:
            return Gradient(apply("where", other.reached, other.value, self.value))
        return Gradient(self.expression() + other.expression(), self.reached | other.reached)

    def astype(self, *_: object, **__: object) -> Gradient:
        return self

    __rmul__ = __mul__


def _where(condition: Expression, a: object, b: object) -> Expression | Gradient:
    """In a pullback, a branch that is no Gradient is 0."""
    if isinstance(a, Gradient) and isinstance(b, Gradient):
        parts = zip((a.value, a.reached), (b.value, b.reached), strict=True)
        return Gradient(*(apply("where", condition, *both) for both in parts))
    if isinstance(a, Gradient):
        return Gradient(a.value, a.reached & condition)
    if isinstance(b, Gradient):
        return Gradient(b.value, b.reached & ~condition)
    return apply("where", condition, a, b)


def _extreme(loses: Callable[..., Expression]) -> Callable[..., Expression]:
    return lambda a, b: apply("where", loses(lifted(a), b) | (lifted(b) != b), b, a)


# What NumPy is for arrays.
Expression.namespace = Gradient.namespace = SimpleNamespace(
    asarray=lambda x: x,
    where=_where,
    maximum=_extreme(operator.lt),
    minimum=_extreme(operator.gt),
    **{name: lambda x, name=name: apply(name, x) for name in FUNCTIONS},
)
