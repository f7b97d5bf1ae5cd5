"""The public pointwise losses. Each hands its arguments to its entry in the catalogue."""

from __future__ import annotations

from typing import Unpack

from rawmask._arrays.device import ArrayLike
from rawmask._losses.docstrings import documented
from rawmask._losses.evaluate import run
from rawmask._losses.result import Loss
from rawmask._problem.options import IgnoreValue, Options


@documented(Options)
def mse_loss(
    input: ArrayLike,
    target: ArrayLike,
    *,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """`(input - target)**2`. Positions whose target equals `ignore_value` are masked.

    >>> nan = float("nan")
    >>> float(mse_loss([1.0, 2.0, 3.0], [0.0, nan, 1.0], ignore_value=nan))
    2.5
    """
    return run("mse_loss", locals())


@documented(Options)
def l1_loss(
    input: ArrayLike,
    target: ArrayLike,
    *,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """`abs(input - target)`.

    >>> float(l1_loss([1.0, 2.0, 3.0], [0.0, 0.0, 1.0], mask=[True, False, True]))
    1.5
    """
    return run("l1_loss", locals())


@documented(Options)
def huber_loss(
    input: ArrayLike,
    target: ArrayLike,
    *,
    delta: float = 1.0,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """Half the squared error within `delta` of the target, and linear beyond.

    >>> float(huber_loss([0.5, 3.0], [0.0, 0.0], reduction="sum"))
    2.625
    """
    return run("huber_loss", locals())


@documented(Options)
def smooth_l1_loss(
    input: ArrayLike,
    target: ArrayLike,
    *,
    beta: float = 1.0,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """`huber_loss` with `delta=beta`, over `beta`. For `beta=0` it is `l1_loss`.

    >>> float(smooth_l1_loss([1.0, 3.0], [0.0, 0.0], beta=2, reduction="sum"))
    2.25
    """
    return run("smooth_l1_loss", locals())


@documented(Options)
def gaussian_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    var: ArrayLike,
    *,
    full: bool = False,
    eps: float = 1e-6,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """`(log v + (input - target)**2 / v) / 2`, with `v = max(var, eps)`.

    The variance may be watched too.

    >>> float(gaussian_nll_loss([2.0, 0.0], [0.0, 9.0], [1.0, -1.0], ignore_value=9))
    2.0
    """
    return run("gaussian_nll_loss", locals())


@documented(Options)
def binary_cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    *,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """`-y log x - (1 - y) log(1 - x)` for probabilities, each logarithm at least -100.

    >>> round(float(binary_cross_entropy([0.25, 0.5], [0, 2], ignore_value=2)), 4)
    0.2877
    """
    return run("binary_cross_entropy", locals())


@documented(Options)
def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    *,
    pos_weight: ArrayLike = 1.0,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Loss:
    """`-pos_weight * y log sigmoid(x) - (1 - y) log sigmoid(-x)`.

    >>> round(float(binary_cross_entropy_with_logits([0.0, 0.0], [1, 255], ignore_value=255)), 4)
    0.6931
    """
    return run("binary_cross_entropy_with_logits", locals())


@documented(Options)
def sigmoid_focal_loss(
    input: ArrayLike,
    target: ArrayLike,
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
    return run("sigmoid_focal_loss", locals())


@documented(Options)
def masked_mean(
    input: ArrayLike, *, ignore_value: IgnoreValue = None, **options: Unpack[Options]
) -> Loss:
    """The mean of the kept elements: for losses that you computed yourself.

    >>> float(masked_mean([1.0, 2.0, 9.0], ignore_value=9))
    1.5
    """
    return run("masked_mean", locals())
