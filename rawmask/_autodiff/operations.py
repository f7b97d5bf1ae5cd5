"""The tape's operations. Each returns its value, then one pullback for each argument."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import DType, arithmetic_dtype
from rawmask._arrays.placement import as_arrays, is_scalar, namespace
from rawmask._autodiff.recording import operation, widened
from rawmask._autodiff.variable import Variable, value_of

arithmetic = operation(widen=True)
rearrangement = operation(widen=False)


@arithmetic
def add(a: Array, b: Array) -> Any:
    return a + b, lambda grad: grad, lambda grad: grad


@arithmetic
def subtract(a: Array, b: Array) -> Any:
    return a - b, lambda grad: grad, lambda grad: -grad


@arithmetic
def negative(x: Array) -> Any:
    return -x, lambda grad: -grad


@arithmetic
def multiply(a: Array, b: Array) -> Any:
    return a * b, lambda grad: grad * b, lambda grad: grad * a


@arithmetic
def divide(a: Array, b: Array) -> Any:
    ratio = a / b
    return ratio, lambda grad: grad / b, lambda grad: -grad * ratio / b


@arithmetic
def power(base: Array, exponent: Array) -> Any:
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


def _log(x: Any) -> Any:
    return namespace(x).log(x) if hasattr(x, "shape") else float(np.log(x))


@arithmetic
def matmul(a: Array, b: Array) -> Any:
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
def total(x: Array, *, axis: Any, keepdims: bool, average: bool) -> Any:
    xp, shape = namespace(x), x.shape
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    kept = tuple(1 if index in axes else size for index, size in enumerate(shape))
    terms = math.prod(shape[index] for index in axes) if average else 1
    value = x.sum(axis=axes, keepdims=keepdims) / terms
    return value, lambda grad: xp.broadcast_to(grad.reshape(kept) / max(terms, 1), shape)


def _replace(x: Array, bound: Any, beyond: Array) -> Any:
    where = namespace(x).where
    return (
        where(beyond, bound, x),
        lambda grad: where(beyond, 0, grad),
        lambda grad: where(beyond, grad, 0),
    )


@arithmetic
def at_least(x: Array, bound: Any) -> Any:
    return _replace(x, bound, x < bound)


@arithmetic
def at_most(x: Array, bound: Any) -> Any:
    return _replace(x, bound, x > bound)


@arithmetic
def relu(x: Array) -> Any:
    """`max(x, 0)`. The gradient at 0 is 0."""
    xp = namespace(x)
    return xp.maximum(x, 0), lambda grad: xp.where(x > 0, grad, 0)


@arithmetic
def _leaky_relu(x: Array, slope: Any) -> Any:
    where = namespace(x).where
    return (
        where(x > 0, x, slope * x),
        lambda grad: where(x > 0, grad, slope * grad),
        lambda grad: where(x > 0, 0, x * grad),
    )


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    """`x` where it is positive, `negative_slope * x` elsewhere."""
    return _leaky_relu(x, negative_slope)


@arithmetic
def tanh(x: Array) -> Any:
    """The hyperbolic tangent."""
    value = namespace(x).tanh(x)
    return value, lambda grad: grad * (1 - value * value)


@arithmetic
def sigmoid(x: Array) -> Any:
    """`1 / (1 + exp(-x))`, without overflow."""
    xp = namespace(x)
    small = xp.exp(-abs(x * 1.0))
    value = xp.where(x < 0, small, 1) / (1 + small)
    return value, lambda grad: grad * small / (1 + small) ** 2


@arithmetic
def exp(x: Array) -> Any:
    """The exponential."""
    value = namespace(x).exp(x)
    return value, lambda grad: grad * value


@arithmetic
def log(x: Array) -> Any:
    """The natural logarithm."""
    return namespace(x).log(x), lambda grad: grad / x


@arithmetic
def sqrt(x: Array) -> Any:
    """The square root."""
    value = namespace(x).sqrt(x)
    return value, lambda grad: grad / (2 * value)


@arithmetic
def absolute(x: Array) -> Any:
    """The absolute value. The gradient at 0 is 0."""
    where = namespace(x).where
    return abs(x), lambda grad: grad * where(x > 0, 1, where(x < 0, -1, x))


def stop_gradient(x: Any) -> Any:
    """The same value as a constant: a variable off the tape, or for a plain array that array."""
    return Variable(x.value) if isinstance(x, Variable) else x


@arithmetic
def largest(x: Array, *, axis: Any, keepdims: bool) -> Any:
    top = x.max(axis=axis, keepdims=True)

    def pullback(grad: Array) -> Array:
        is_top = (x == top) | (x != x)
        share = grad.reshape(top.shape) / is_top.sum(axis=axis, keepdims=True).astype(grad.dtype)
        return namespace(x).where(is_top, share, 0)

    return top if keepdims else top.squeeze(axis), pullback


@arithmetic
def _softmax(x: Array, *, axis: int, in_logs: bool) -> Any:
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


def softmax(x: Any, axis: int = -1) -> Any:
    """`exp(x)`, over its sum along `axis`."""
    return _softmax(x, axis=axis, in_logs=False)


def log_softmax(x: Any, axis: int = -1) -> Any:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax(x, axis=axis, in_logs=True)


@arithmetic
def _where(condition: Array, a: Any, b: Any) -> Any:
    select = namespace(condition).where
    condition = condition if condition.dtype.kind == "b" else condition != 0
    return (
        select(condition, a, b),
        None,
        lambda grad: select(condition, grad, 0),
        lambda grad: select(condition, 0, grad),
    )


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where `condition` holds, `b` elsewhere. The condition is never differentiated."""
    condition = value_of(condition)
    if is_scalar(condition):
        condition = np.bool_(condition)  # which becomes an array, as CuPy requires
    return _where(condition, a, b)


@rearrangement
def astype(x: Array, *, dtype: DType) -> Any:
    return x.astype(dtype), lambda grad: grad


@rearrangement
def reshape(x: Array, *, shape: Any) -> Any:
    original = x.shape
    return x.reshape(shape), lambda grad: grad.reshape(original)


@rearrangement
def transpose(x: Array, *, axes: Any) -> Any:
    order = normalize_axis_tuple(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    inverse = tuple(order.index(axis) for axis in range(len(order)))
    return x.transpose(order), lambda grad: grad.transpose(inverse)


@rearrangement
def take(x: Array, *, index: Any) -> Any:
    xp, shape, dtype = namespace(x), x.shape, arithmetic_dtype(x.dtype)
    index = tuple(_index_part(x, part) for part in (index if type(index) is tuple else (index,)))

    def pullback(grad: Array) -> Array:
        scattered = xp.zeros(shape, dtype)
        if any(hasattr(part, "shape") for part in index):
            xp.add.at(scattered, index, widened(grad))  # an index may repeat
        else:
            scattered[index] = grad
        return scattered

    return x[index], pullback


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


def _cut(axis: int, part: int | slice) -> Any:
    return lambda grad: grad[(*[slice(None)] * axis, part)]


@rearrangement
def _stack(*arrays: Array, axis: int) -> Any:
    axis = normalize_axis_index(axis, arrays[0].ndim + 1)
    if len({x.shape for x in arrays}) > 1:
        raise ValueError("stack: all input arrays must have the same shape.")
    value = _joined([x[(*[slice(None)] * axis, None)] for x in arrays], axis)
    return value, *(_cut(axis, index) for index in range(len(arrays)))


@rearrangement
def _concatenate(*arrays: Array, axis: int) -> Any:
    value = _joined(arrays, axis)
    axis = normalize_axis_index(axis, value.ndim)
    edges = itertools.accumulate((x.shape[axis] for x in arrays), initial=0)
    return value, *(_cut(axis, slice(*pair)) for pair in itertools.pairwise(edges))


def _at_least_one(arrays: Iterable[Any], name: str) -> list[Any]:
    if not (arrays := list(arrays)):
        raise ValueError(f"{name} needs at least one array.")
    return arrays


def stack(arrays: Iterable[Any], axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis."""
    return _stack(*_at_least_one(arrays, "stack"), axis=axis)


def concatenate(arrays: Iterable[Any], axis: int = 0) -> Any:
    """Join arrays along an axis that they have."""
    return _concatenate(*_at_least_one(arrays, "concatenate"), axis=axis)
