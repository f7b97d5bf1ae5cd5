"""The built-in pointwise losses that are written once, as a user's `fused_loss` is.

One that returns a tuple gives its own derivatives, where the tape's would be slower or other than
PyTorch's: by the input, and then by the `second_input` unless that is minus the first.
"""

import math

from rawmask._autodiff.operations import Operand, log, log1p, where

Differentiated = tuple[Operand, ...]


def identity(x: Operand, y: Operand) -> Operand:
    return x


def squared_error(x: Operand, y: Operand) -> Operand:
    return (x - y) ** 2


def absolute_error(x: Operand, y: Operand) -> Operand:
    return abs(x - y)


def huber(x: Operand, y: Operand, *, delta: Operand) -> Differentiated:
    """Quadratic within `delta` of the target, linear beyond."""
    grad = (x - y).clip(-delta, delta)
    return grad * (x - y - 0.5 * grad), grad


def smooth_l1(x: Operand, y: Operand, *, beta: Operand) -> Differentiated:
    """Huber's loss over `beta`. For a `beta` of 0 it is the absolute error."""
    error = x - y
    sign = where(error > 0, 1, where(error < 0, -1, error))
    grad = where(abs(error) < beta, error / beta, sign)
    return grad * (error - 0.5 * beta * grad), grad


def gaussian(
    x: Operand, y: Operand, *, var: Operand, full: Operand, eps: Operand
) -> Differentiated:
    """As in PyTorch, the gradient of `var` passes through its lower bound."""
    var = where(var < eps, eps, var)
    grad = (x - y) * (1 / var)
    loss = 0.5 * (log(var) + (x - y) * grad + full * math.log(2 * math.pi))
    return loss, grad, 0.5 * (1 / var - grad * grad)


def binary_cross_entropy(x: Operand, y: Operand) -> Differentiated:
    """PyTorch's clamps keep probabilities of exactly 0 and 1 finite."""
    loss = 0 - y * log(x).clip(-100) - (1 - y) * log1p(-x).clip(-100)
    return loss, (x - y) / (x * (1 - x)).clip(1e-12)
