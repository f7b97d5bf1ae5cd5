"""The tape's operations. Each returns its value, then one pullback for each argument."""

from __future__ import annotations

import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, cast, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rawmask._arrays.device import Array, ArrayLike, on_device
from rawmask._arrays.dtypes import DType, arithmetic_dtype, is_float
from rawmask._arrays.placement import as_arrays, is_scalar, namespace
from rawmask._autodiff.recording import operation, widened
from rawmask._autodiff.variable import Variable, value_of

arithmetic = operation(widen=True)
rearrangement = operation(widen=False)

Pullback = Callable[[Array], Array]
Recorded = tuple[Array, *tuple[Pullback | None, ...]]
Axes = int | tuple[int, ...] | None
Operand: TypeAlias = Variable | Any  # or any array; a result is a Variable if an operand is
Function = TypeVar("Function", bound=Callable[..., object])

_MEANINGS = {
    "x": "A variable or an array of any shape.",
    "x1": "A variable, an array or a number.",
    "x2": "Another, which is broadcast with it.",
    "negative_slope": "The derivative where `x` is not positive.",
    "axis": "The axis to work along.",
    "condition": "Booleans. All three arguments are broadcast together.",
    "a": "The result where the condition holds.",
    "b": "The result elsewhere.",
    "arrays": "Variables or arrays.",
}


def documented(function: Function) -> Function:
    names = inspect.signature(function).parameters
    arguments = "".join(f"    {name}: {_MEANINGS[name]}\n" for name in names)
    shape = ", in the shape of `x`" * ("x" in names)
    result = f"A `Variable` if an argument is one, and otherwise a plain array{shape}."
    function.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n{arguments}\nReturns:\n    {result}"
    return function


class Elementwise(Protocol):
    @overload
    def __call__(self, x: Variable, /) -> Variable: ...
    @overload
    def __call__(self, x: ArrayLike, /) -> Array: ...


def elementwise(function: Callable[[Array], Recorded]) -> Elementwise:
    public = documented(arithmetic(function))
    x = inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY, annotation="Operand")
    vars(public)["__signature__"] = inspect.Signature([x], return_annotation="Operand")
    return public


@arithmetic
def add(a: Array, b: Array) -> Recorded:
    return a + b, lambda grad: grad, lambda grad: grad


@arithmetic
def subtract(a: Array, b: Array) -> Recorded:
    return a - b, lambda grad: grad, lambda grad: -grad


@arithmetic
def negative(x: Array) -> Recorded:
    return -x, lambda grad: -grad


@arithmetic
def multiply(a: Array, b: Array) -> Recorded:
    return a * b, lambda grad: grad * b, lambda grad: grad * a


@arithmetic
def divide(a: Array, b: Array) -> Recorded:
    ratio = a / b
    return ratio, lambda grad: grad / b, lambda grad: -grad * ratio / b


@arithmetic
def power(base: Array, exponent: Array) -> Recorded:
    value = base**exponent
    # NumPy would take the logarithm of a uint8 base in float16.
    base, exponent = (
        x.astype(value.dtype, copy=False) if hasattr(x, "shape") else x for x in (base, exponent)
    )
    # Adding the comparisons keeps 0 * inf out of the derivatives of x**0 and 0**x.
    return (
        value,
        lambda grad: grad * exponent * base ** (exponent - 1 + (exponent == 0)),
        lambda grad: grad * value * _log(base + (base == 0)),
    )


def _log(x: Array) -> Array | float:
    return namespace(x).log(x) if hasattr(x, "shape") else float(np.log(x))


@arithmetic
def matmul(a: Array, b: Array) -> Recorded:
    if not (getattr(a, "ndim", 0) and getattr(b, "ndim", 0)):
        raise ValueError("@ needs operands with at least one axis. Use * for a scalar.")
    # As matrices: a vector is a row on the left, and a column on the right.
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"@: the inner sizes of shapes {a.shape} and {b.shape} differ.")
    if right.ndim == 2:  # one large product, which BLAS prefers to a batch of small ones
        left = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        product = left @ right
        value = product.reshape(a.shape[:-1] + b.shape[1:])
    else:
        product = left @ right
        value = product[..., 0, :] if a.ndim == 1 else product

    def pull_left(grad: Array) -> Array:
        share = grad.reshape(product.shape) @ right.swapaxes(-1, -2)
        return share.reshape(a.shape) if right.ndim == 2 else share

    def pull_right(grad: Array) -> Array:
        share = left.swapaxes(-1, -2) @ grad.reshape(product.shape)
        return share.reshape(b.shape) if b.ndim == 1 else share

    return value, pull_left, pull_right


@arithmetic
def total(x: Array, *, axis: Axes, keepdims: bool, average: bool) -> Recorded:
    xp, shape = namespace(x), x.shape
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    kept = tuple(1 if index in axes else size for index, size in enumerate(shape))
    terms = math.prod(shape[index] for index in axes) if average else 1
    value = x.sum(axis=axes, keepdims=keepdims) / terms
    return value, lambda grad: xp.broadcast_to(grad.reshape(kept) / max(terms, 1), shape)


def _replace(x: Array, bound: Array, beyond: Array) -> Recorded:
    where = namespace(x).where
    return (
        where(beyond, bound, x),
        lambda grad: where(beyond, 0, grad),
        lambda grad: where(beyond, grad, 0),
    )


@arithmetic
def at_least(x: Array, bound: Array) -> Recorded:
    return _replace(x, bound, x < bound)


@arithmetic
def at_most(x: Array, bound: Array) -> Recorded:
    return _replace(x, bound, x > bound)


@elementwise
def relu(x: Array) -> Recorded:
    """`max(x, 0)`. The gradient at 0 is 0."""
    xp = namespace(x)
    return xp.maximum(x, 0), lambda grad: xp.where(x > 0, grad, 0)


@arithmetic
def _leaky_relu(x: Array, slope: Array) -> Recorded:
    where = namespace(x).where
    return (
        where(x > 0, x, slope * x),
        lambda grad: where(x > 0, grad, slope * grad),
        lambda grad: where(x > 0, 0, x * grad),
    )


@documented
def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Operand:
    """`x` where it is positive, `negative_slope * x` elsewhere."""
    return _leaky_relu(x, negative_slope)


@elementwise
def tanh(x: Array) -> Recorded:
    """The hyperbolic tangent."""
    value = namespace(x).tanh(x)
    return value, lambda grad: grad * (1 - value * value)


@elementwise
def sigmoid(x: Array) -> Recorded:
    """`1 / (1 + exp(-x))`, without overflow."""
    xp = namespace(x)
    small = xp.exp(-abs(x * 1.0))
    value = xp.where(x < 0, small, 1) / (1 + small)
    return value, lambda grad: grad * small / (1 + small) ** 2


@elementwise
def exp(x: Array) -> Recorded:
    """The exponential."""
    value = namespace(x).exp(x)
    return value, lambda grad: grad * value


@elementwise
def log(x: Array) -> Recorded:
    """The natural logarithm."""
    return namespace(x).log(x), lambda grad: grad / x


@elementwise
def log1p(x: Array) -> Recorded:
    """`log(1 + x)`, which stays accurate for a small `x`."""
    return namespace(x).log1p(x), lambda grad: grad / (1.0 + x)


@elementwise
def softplus(x: Array) -> Recorded:
    """`log(1 + exp(x))`, without overflow."""
    xp = namespace(x)
    small = xp.exp(-abs(x * 1.0))
    value = xp.maximum(x, 0) + xp.log1p(small)
    return value, lambda grad: grad * xp.where(x < 0, small, 1) / (1 + small)


@arithmetic
def _extreme(a: Array, b: Array, *, name: str) -> Recorded:
    xp = namespace(a if hasattr(a, "shape") else b)
    a_loses, b_loses = (a < b, b < a) if name == "maximum" else (a > b, b > a)
    return (
        getattr(xp, name)(a, b),
        lambda grad: xp.where(a_loses, 0, xp.where(a == b, grad / 2, grad)),
        lambda grad: xp.where(b_loses, 0, xp.where(a == b, grad / 2, grad)),
    )


@documented
def maximum(x1: ArrayLike, x2: ArrayLike) -> Operand:
    """The larger of the two, or NaN if either is NaN. Equal values share the gradient evenly."""
    return _extreme(x1, x2, name="maximum")


@documented
def minimum(x1: ArrayLike, x2: ArrayLike) -> Operand:
    """The smaller of the two, or NaN if either is NaN. Equal values share the gradient evenly."""
    return _extreme(x1, x2, name="minimum")


@elementwise
def sqrt(x: Array) -> Recorded:
    """The square root."""
    value = namespace(x).sqrt(x)
    return value, lambda grad: grad / (2 * value)


@elementwise
def absolute(x: Array) -> Recorded:
    """The absolute value. The gradient at 0 is 0."""
    where = namespace(x).where
    return abs(x), lambda grad: grad * where(x > 0, 1, where(x < 0, -1, x))


@documented
def stop_gradient(x: Operand) -> Operand:
    """The same value as a constant: a variable off the tape, or for a plain array that array."""
    return Variable(x.value) if isinstance(x, Variable) else x


@arithmetic
def largest(x: Array, *, axis: Axes, keepdims: bool) -> Recorded:
    top = x.max(axis=axis, keepdims=True)

    def pullback(grad: Array) -> Array:
        is_top = (x == top) | (x != x)
        share = grad.reshape(top.shape) / is_top.sum(axis=axis, keepdims=True).astype(grad.dtype)
        return namespace(x).where(is_top, share, 0)

    return top if keepdims else top.squeeze(axis), pullback


@arithmetic
def _softmax(x: Array, *, axis: int, in_logs: bool) -> Recorded:
    xp, x = namespace(x), x * 1.0
    shifted = x - x.max(axis=axis, keepdims=True)
    terms = xp.exp(shifted)
    total = terms.sum(axis=axis, keepdims=True)
    p = terms / total

    def pullback(grad: Array) -> Array:
        share = grad if in_logs else grad * p
        is_reached = (grad != 0).any(axis=axis, keepdims=True)  # a masked row may hold NaN
        return xp.where(is_reached, share - p * share.sum(axis=axis, keepdims=True), 0)

    return shifted - xp.log(total) if in_logs else p, pullback


@documented
def softmax(x: Operand, axis: int = -1) -> Operand:
    """`exp(x)`, over its sum along `axis`."""
    return _softmax(x, axis=axis, in_logs=False)


@documented
def log_softmax(x: Operand, axis: int = -1) -> Operand:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax(x, axis=axis, in_logs=True)


@arithmetic
def _where(condition: Array, a: Array, b: Array) -> Recorded:
    select = namespace(condition).where
    condition = condition if condition.dtype.kind == "b" else condition != 0
    return (
        select(condition, a, b),
        None,
        lambda grad: select(condition, grad, 0),
        lambda grad: select(condition, 0, grad),
    )


@documented
def where(condition: ArrayLike, a: ArrayLike, b: ArrayLike) -> Operand:
    """`a` where `condition` holds, `b` elsewhere. The condition is never differentiated."""
    condition = value_of(condition)
    if is_scalar(condition):
        condition = np.bool_(condition)  # which becomes an array, as CuPy requires
    return _where(condition, a, b)


@rearrangement
def astype(x: Array, *, dtype: DType) -> Recorded:
    return x.astype(dtype), lambda grad: grad


@rearrangement
def reshape(x: Array, *, shape: Sequence[int]) -> Recorded:
    original = x.shape
    return x.reshape(shape), lambda grad: grad.reshape(original)


@rearrangement
def transpose(x: Array, *, axes: Sequence[int] | None) -> Recorded:
    order = normalize_axis_tuple(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    inverse = tuple(order.index(axis) for axis in range(len(order)))
    return x.transpose(order), lambda grad: grad.transpose(inverse)


@rearrangement
def take(x: Array, *, index: object) -> Recorded:
    xp, shape, dtype = namespace(x), x.shape, arithmetic_dtype(x.dtype)
    index = tuple(_index_part(x, part) for part in (index if type(index) is tuple else (index,)))
    is_valid = None
    if on_device(x) and is_float(x.dtype) and any(map(on_device, index)):
        index, is_valid = _within_bounds(shape, index)

    def pullback(grad: Array) -> Array:
        scattered = xp.zeros(shape, dtype)
        if is_valid is not None:
            grad = xp.where(is_valid | (widened(grad) == 0), widened(grad), math.nan)
        if any(hasattr(part, "shape") for part in index):
            xp.add.at(scattered, index, widened(grad))  # an index may repeat
        else:
            scattered[index] = grad
        return scattered

    if is_valid is None:
        return x[index], pullback
    return xp.where(is_valid, widened(x[index]), math.nan).astype(x.dtype, copy=False), pullback


def _within_bounds(shape: tuple[int, ...], index: tuple[Any, ...]) -> tuple[tuple[Any, ...], Array]:
    """A GPU cannot raise, and would wrap around. Gives a safe index, and where it is valid."""
    takes_axis = [part is not None and part is not Ellipsis for part in index]
    safe, probe, is_valid = list(index), list(index), cast(Array, True)
    for i, part in enumerate(index):
        is_late = any(x is Ellipsis for x in index[:i])
        axis = -sum(takes_axis[i:]) if is_late else sum(takes_axis[:i])
        if on_device(part) and -len(shape) <= axis < len(shape):
            part = part.astype(np.int64, copy=False)
            fits = (part >= -shape[axis]) & (part < shape[axis])
            safe[i], probe[i], is_valid = part * fits, [0, 0], fits & is_valid
        elif takes_axis[i]:
            probe[i] = slice(None) if isinstance(part, slice) else 0
    # NumPy knows where the arrays' axes go in the result.
    layout = np.empty((1,) * len(shape))[tuple(probe)].shape
    return tuple(safe), is_valid.reshape(is_valid.shape + layout[layout.index(2) + 1 :])


def _index_part(x: Array, part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return operator.index(part)
    part = as_arrays({"the variable": x, "the index": value_of(part)})["the index"]
    if part.dtype.kind == "b":
        raise TypeError(
            "Indexing a Variable with a boolean mask gives a shape that only the device knows. "
            "Pass mask= to the loss, or use rm.where(mask, variable, 0)."
        )
    return part if part.size else part.astype(np.int64)


def _joined(arrays: Sequence[Array], axis: int) -> Array:
    xp = namespace(arrays[0])
    if len({x.dtype for x in arrays}) > 1:
        arrays = [widened(x) for x in arrays]
    # For more than 8 arrays CuPy uploads a table of them, which a graph cannot capture.
    while xp is not np and len(arrays) > 8:
        arrays = [xp.concatenate(arrays[i : i + 8], axis) for i in range(0, len(arrays), 8)]
    return xp.concatenate(arrays, axis)


def _cut(axis: int, part: int | slice) -> Pullback:
    return lambda grad: grad[(*[slice(None)] * axis, part)]


@rearrangement
def _stack(*arrays: Array, axis: int) -> Recorded:
    axis = normalize_axis_index(axis, arrays[0].ndim + 1)
    if len({x.shape for x in arrays}) > 1:
        raise ValueError("stack: all input arrays must have the same shape.")
    value = _joined([x[(*[slice(None)] * axis, None)] for x in arrays], axis)
    return value, *(_cut(axis, index) for index in range(len(arrays)))


@rearrangement
def _concatenate(*arrays: Array, axis: int) -> Recorded:
    value = _joined(arrays, axis)
    axis = normalize_axis_index(axis, value.ndim)
    edges = itertools.accumulate((x.shape[axis] for x in arrays), initial=0)
    return value, *(_cut(axis, slice(*pair)) for pair in itertools.pairwise(edges))


def _at_least_one(arrays: Iterable[ArrayLike], name: str) -> list[ArrayLike]:
    if not (arrays := list(arrays)):
        raise ValueError(f"{name} needs at least one array.")
    return arrays


@documented
def stack(arrays: Iterable[ArrayLike], axis: int = 0) -> Operand:
    """Join arrays of one shape along a new axis."""
    return _stack(*_at_least_one(arrays, "stack"), axis=axis)


@documented
def concatenate(arrays: Iterable[ArrayLike], axis: int = 0) -> Operand:
    """Join arrays along an axis that they have."""
    return _concatenate(*_at_least_one(arrays, "concatenate"), axis=axis)
