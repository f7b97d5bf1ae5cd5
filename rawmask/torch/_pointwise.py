"""The pointwise losses on tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Unpack

from torch import Tensor

from rawmask._losses.custom import (
    FusedLoss,
    ScalarLoss,
    imitating,
    split_keywords,
    traced_formula,
    users_formula,
    with_formula,
)
from rawmask._losses.docstrings import documented
from rawmask._problem.options import IgnoreValue
from rawmask.torch._conventions import (
    NAN_IF_EMPTY,
    Options,
    in_pytorchs_dtype,
    legacy_reduction,
)
from rawmask.torch._dispatch import require_tensors, run
from rawmask.torch._passes import Arguments, Registration


def _pointwise(
    name: str,
    input: Tensor,
    own: Arguments,
    options: Arguments,
    promoting: Tensor | None = None,
) -> Tensor:
    value = run(name, input, own, {**NAN_IF_EMPTY, **options})
    return in_pytorchs_dtype(value, input, own["target"], promoting)


def _expanded(weight: Tensor | None, input: Tensor) -> Tensor | None:
    """PyTorch broadcasts weights from the right. This makes a view, not a copy."""
    if not (isinstance(weight, Tensor) and isinstance(input, Tensor)):
        return weight
    return weight[(None,) * (input.dim() - weight.dim())]


def _weighted_pointwise(
    name: str, input: Tensor, weight: Tensor | None, own: Arguments, options: Arguments
) -> Tensor:
    """For the losses whose mean divides by `weight`, which makes it a sample weight."""
    if weight is not None:
        if options.get("sample_weight") is not None:
            raise ValueError(f"{name}: weight and sample_weight mean the same here. Pass one.")
        own = {**own, "sample_weight": weight, "alias": ("sample_weight", "weight")}
        options = {name: x for name, x in options.items() if name != "sample_weight"}
    return _pointwise(name, input, own, options, weight)


@documented(Options, empty=math.nan)
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    *,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torch.nn.functional.mse_loss`. The mean divides by the kept positions' `weight`."""
    reduction = legacy_reduction(size_average, reduce, reduction)
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    return _weighted_pointwise("mse_loss", input, weight, own, options)


@documented(Options, empty=math.nan)
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    *,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torch.nn.functional.l1_loss`. The mean divides by the kept positions' `weight`."""
    reduction = legacy_reduction(size_average, reduce, reduction)
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    return _weighted_pointwise("l1_loss", input, weight, own, options)


@documented(Options, empty=math.nan)
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
    *,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torch.nn.functional.huber_loss`. The mean divides by the count, whatever `weight` is."""
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction, "delta": delta}
    return _pointwise("huber_loss", input, own | {"weight": weight}, options, weight)


@documented(Options, empty=math.nan)
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy`. The mean divides by the count."""
    reduction = legacy_reduction(size_average, reduce, reduction)
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    own |= {"weight": _expanded(weight, input)}
    return _pointwise("binary_cross_entropy", input, own, options)


@documented(Options, empty=math.nan)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | float | None = None,
    *,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`. The mean divides by the count."""
    reduction = legacy_reduction(size_average, reduce, reduction)
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    own |= {"weight": _expanded(weight, input), "pos_weight": _expanded(pos_weight, input)}
    return _pointwise("binary_cross_entropy_with_logits", input, own, options)


@documented(Options)
def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    ignore_value: IgnoreValue = None,
    reduction: str = "mean",
    **options: Unpack[Options],
) -> Tensor:
    """`rawmask.sigmoid_focal_loss` on tensors."""
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    return run("sigmoid_focal_loss", input, own | {"alpha": alpha, "gamma": gamma}, options)


@documented(Options)
def masked_mean(
    input: Tensor,
    *,
    ignore_value: IgnoreValue = None,
    reduction: str = "mean",
    **options: Unpack[Options],
) -> Tensor:
    """`rawmask.masked_mean` on tensors."""
    own = {"ignore_value": ignore_value, "reduction": reduction}
    return run("masked_mean", input, own, options)


@documented(Options, empty=math.nan)
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
    *,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torch.nn.functional.smooth_l1_loss`."""
    reduction = legacy_reduction(size_average, reduce, reduction)
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction, "beta": beta}
    return _pointwise("smooth_l1_loss", input, own, options)


@documented(Options, empty=math.nan)
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
    *,
    ignore_value: IgnoreValue = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torch.nn.functional.gaussian_nll_loss`. As there, `var` may lack the input's last axis."""
    require_tensors("gaussian_nll_loss", input=input)
    if isinstance(var, Tensor) and var.shape == input.shape[:-1] and var.dim():
        var = var[..., None]
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    own |= {"var": var, "full": bool(full), "eps": eps}
    return _pointwise("gaussian_nll_loss", input, own, options, var)


def fused_loss(formula: Callable[..., object]) -> FusedLoss[Tensor]:
    """`rawmask.fused_loss` for tensors.

    Args:
        formula: Maps `(input, target)` to the loss of one element, with rawmask's operations.

    Returns:
        A loss of two tensors of one shape, which also takes the formula's keywords.
    """
    entry = traced_formula(formula)
    registration = Registration(entry)

    def loss(
        input: Tensor,
        target: Tensor,
        *,
        ignore_value: IgnoreValue = None,
        reduction: str = "mean",
        **options: Unpack[Options],
    ) -> Tensor:
        own, rest = split_keywords(entry, options)
        own |= {"target": target, "ignore_value": ignore_value, "reduction": reduction}
        return run(registration.name, input, own, rest)

    return with_formula(formula, entry, documented(Options, like="mse_loss")(loss))


def pointwise_loss(function: ScalarLoss) -> Callable[..., Tensor]:
    """`rawmask.pointwise_loss` for tensors.

    Args:
        function: Maps two scalars, `(input, target)`, to `(loss, d loss / d input)`.

    Returns:
        A loss of two tensors of one shape. It takes `ignore_value` and every loss's options.
    """
    registration = Registration(users_formula(function))

    def loss(
        input: Tensor,
        target: Tensor,
        *,
        ignore_value: IgnoreValue = None,
        reduction: str = "mean",
        **options: Unpack[Options],
    ) -> Tensor:
        own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
        return run(registration.name, input, own, options)

    return imitating(function, documented(Options, like="mse_loss")(loss))
