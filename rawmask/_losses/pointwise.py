"""The public pointwise losses. Each hands its arguments to its entry in the catalogue."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any, Unpack

from rawmask._losses.evaluate import evaluate, takes_options
from rawmask._losses.result import Loss
from rawmask._problem.catalogue import CATALOGUE, Formula, task_for
from rawmask._problem.options import IgnoreValue, Options


@takes_options
def mse_loss(
    input: Any, target: Any, *, ignore_value: IgnoreValue = None, **options: Unpack[Options]
) -> Loss:
    """`(input - target)**2`. Positions whose target equals `ignore_value` are masked.

    >>> nan = float("nan")
    >>> float(mse_loss([1.0, 2.0, 3.0], [0.0, nan, 1.0], ignore_value=nan))
    2.5
    """
    task = task_for(CATALOGUE["mse_loss"], {"ignore_value": ignore_value})
    return evaluate(task, {"input": input, "target": target}, options)


@takes_options
def l1_loss(
    input: Any, target: Any, *, ignore_value: IgnoreValue = None, **options: Unpack[Options]
) -> Loss:
    """`abs(input - target)`.

    >>> float(l1_loss([1.0, 2.0, 3.0], [0.0, 0.0, 1.0], mask=[True, False, True]))
    1.5
    """
    task = task_for(CATALOGUE["l1_loss"], {"ignore_value": ignore_value})
    return evaluate(task, {"input": input, "target": target}, options)


@takes_options
def huber_loss(
    input: Any,
    target: Any,
    *,
    delta: float = 1.0,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """Half the squared error within `delta` of the target, and linear beyond.

    >>> float(huber_loss([0.5, 3.0], [0.0, 0.0], reduction="sum"))
    2.625
    """
    task = task_for(CATALOGUE["huber_loss"], {"ignore_value": ignore_value, "delta": delta})
    return evaluate(task, {"input": input, "target": target}, options)


@takes_options
def smooth_l1_loss(
    input: Any,
    target: Any,
    *,
    beta: float = 1.0,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """`huber_loss` with `delta=beta`, over `beta`. For `beta=0` it is `l1_loss`.

    >>> float(smooth_l1_loss([1.0, 3.0], [0.0, 0.0], beta=2, reduction="sum"))
    2.25
    """
    task = task_for(CATALOGUE["smooth_l1_loss"], {"ignore_value": ignore_value, "beta": beta})
    return evaluate(task, {"input": input, "target": target}, options)


@takes_options
def gaussian_nll_loss(
    input: Any,
    target: Any,
    var: Any,
    *,
    full: bool = False,
    eps: float = 1e-6,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """`(log v + (input - target)**2 / v) / 2`, with `v = max(var, eps)`.

    `full` adds `log(2 pi) / 2`. `var` is a number, or is shaped as a mask is. It may be watched.

    >>> float(gaussian_nll_loss([2.0, 0.0], [0.0, 9.0], [1.0, -1.0], ignore_value=9))
    2.0
    """
    operands, given = {"input": input, "target": target}, {"full": full, "eps": eps}
    (given if isinstance(var, numbers.Number) else operands)["var"] = var
    task = task_for(CATALOGUE["gaussian_nll_loss"], given | {"ignore_value": ignore_value})
    return evaluate(task, operands, options)


@takes_options
def binary_cross_entropy(
    input: Any, target: Any, *, ignore_value: IgnoreValue = None, **options: Unpack[Options]
) -> Loss:
    """`-y log x - (1 - y) log(1 - x)` for probabilities, each logarithm at least -100.

    >>> round(float(binary_cross_entropy([0.25, 0.5], [0, 2], ignore_value=2)), 4)
    0.2877
    """
    task = task_for(CATALOGUE["binary_cross_entropy"], {"ignore_value": ignore_value})
    return evaluate(task, {"input": input, "target": target}, options)


@takes_options
def binary_cross_entropy_with_logits(
    input: Any,
    target: Any,
    *,
    pos_weight: Any = 1.0,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """`-pos_weight * y log sigmoid(x) - (1 - y) log sigmoid(-x)`.

    `pos_weight` is a number, one for each index of the last axis, or shaped as a mask is.

    >>> round(float(binary_cross_entropy_with_logits([0.0, 0.0], [1, 255], ignore_value=255)), 4)
    0.6931
    """
    operands = {"input": input, "target": target}
    if not isinstance(pos_weight, numbers.Number):
        operands["pos_weight"], pos_weight = pos_weight, 1.0
    task = task_for(
        CATALOGUE["binary_cross_entropy_with_logits"],
        {"ignore_value": ignore_value, "pos_weight": pos_weight},
    )
    return evaluate(task, operands, options)


@takes_options
def sigmoid_focal_loss(
    input: Any,
    target: Any,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """Binary cross-entropy with logits, times `(1 - p)**gamma` for the target's probability p.

    Positives are weighted by `alpha` and negatives by `1 - alpha`, unless it is None.

    >>> round(float(sigmoid_focal_loss([0.0], [1.0], alpha=None)), 4)
    0.1733
    """
    task = task_for(
        CATALOGUE["sigmoid_focal_loss"],
        {"ignore_value": ignore_value, "alpha": alpha, "gamma": gamma},
    )
    return evaluate(task, {"input": input, "target": target}, options)


@takes_options
def masked_mean(
    input: Any, *, ignore_value: IgnoreValue = None, **options: Unpack[Options]
) -> Loss:
    """The mean of the kept elements: for losses that you computed yourself.

    >>> float(masked_mean([1.0, 2.0, 9.0], ignore_value=9))
    1.5
    """
    task = task_for(CATALOGUE["masked_mean"], {"ignore_value": ignore_value})
    return evaluate(task, {"input": input}, options)


def pointwise_loss(function: Callable[[float, float], tuple[float, float]]) -> Callable[..., Loss]:
    """Make a fused masked loss of `function(input, target) -> (loss, d loss / d input)`.

    Numba compiles the function, which gets two scalars and may use `math`. The result takes
    `ignore_value` and the options of every loss. On a GPU it runs on `backend="numba-cuda"`.

    >>> @pointwise_loss
    ... def cubic(x, y):
    ...     return (x - y) ** 3, 3 * (x - y) ** 2
    >>> float(cubic([2.0, 5.0], [0.0, -1.0], ignore_value=-1))
    8.0
    """
    formula = users_formula(function)

    def loss(
        input: Any, target: Any, *, ignore_value: IgnoreValue = None, **options: Unpack[Options]
    ) -> Loss:
        task = task_for(formula, {"ignore_value": ignore_value})
        return evaluate(task, {"input": input, "target": target}, options)

    return imitating(function, loss)


def users_formula(function: Any) -> Formula:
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


def imitating(function: Any, loss: Callable[..., Any]) -> Callable[..., Any]:
    """Not functools.wraps, after which help() would show the scalar function's signature."""
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(loss, attribute, getattr(function, attribute))
    return loss
