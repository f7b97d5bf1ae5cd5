"""rawmask's losses on tensors, with PyTorch's autograd.

Those that `torch.nn.functional` has too take its arguments and conventions.
"""

import math
from typing import Any

import torch
from torch import Tensor

from rawmask._problem.options import IgnoreIndex, IgnoreValue, documenting
from rawmask._problem.shapes import class_axis
from rawmask.torch._dispatch import require_tensors, run, run_linear

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "focal_loss",
    "huber_loss",
    "kl_divergence",
    "l1_loss",
    "linear_cross_entropy",
    "masked_mean",
    "mse_loss",
    "sigmoid_focal_loss",
    "soft_cross_entropy",
]

_takes_options = documenting("""
    Options of every loss (docs/pytorch.md has the details):
        mask: True keeps a position. What is masked may hold anything.
        sample_weight: a weight for each position; 0 masks it.
        reduction: may also be "sequence_mean".
        denominator, empty: what a mean divides by instead, and its value for a divisor of 0.
        group: a process group, over whose ranks the divisor is added up.
        backend: "cpu", "cupy" or "numba-cuda". By default it follows the tensors.
    """)
_NAN_IF_EMPTY = {"empty": math.nan}


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's two deprecated arguments still override `reduction`."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def _is_autocast(input: Tensor) -> bool:
    return not input.is_meta and torch.is_autocast_enabled(input.device.type)


def _in_pytorchs_dtype(value: Tensor, input: Tensor, *others: Any) -> Tensor:
    is_common = value.dtype == input.dtype and len(others) == 0
    if is_common or _is_autocast(input) or not input.is_floating_point():
        return value
    dtype = input.dtype
    for other in others:
        if isinstance(other, Tensor):
            dtype = torch.promote_types(dtype, other.dtype)
    return value.to(dtype)


def _pointwise(
    name: str,
    input: Tensor,
    own: dict[str, Any],
    options: dict[str, Any],
    promoting_weight: Tensor | None = None,
) -> Tensor:
    value = run(name, input, own, _NAN_IF_EMPTY | options)
    return _in_pytorchs_dtype(value, input, own["target"], promoting_weight)


def _expanded(weight: Any, input: Tensor) -> Any:
    """PyTorch broadcasts weights from the right. This makes a view, not a copy."""
    return weight.expand(input.shape) if isinstance(weight, Tensor) else weight


def _weighted_pointwise(
    name: str, input: Tensor, weight: Tensor | None, own: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """For the losses whose mean divides by `weight`, which makes it a sample weight."""
    if weight is not None:
        if options.get("sample_weight") is not None:
            raise ValueError(f"{name}: weight and sample_weight mean the same here. Pass one.")
        options = options | {"sample_weight": weight}
    return _pointwise(name, input, own, options, weight)


@_takes_options
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: IgnoreIndex = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    z_loss: float = 0.0,
    axis: int | None = None,
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`: classes on dimension 1, unless `axis` says otherwise."""
    require_tensors("cross_entropy", input=input, target=target)
    axis = class_axis(tuple(input.shape), min(1, input.dim() - 1) if axis is None else axis)
    own = {"target": target, "axis": axis, "reduction": _reduction(size_average, reduce, reduction)}
    if target.shape != input.shape:
        own |= {
            "class_weight": weight,
            "ignore_index": ignore_index,
            "label_smoothing": label_smoothing,
            "z_loss": z_loss,
        }
        value = run("cross_entropy", input, own, _NAN_IF_EMPTY | options)
        return _in_pytorchs_dtype(value, input)

    if z_loss or ignore_index not in (-100, None) or not target.is_floating_point():
        raise ValueError(
            "cross_entropy: a target of the input's shape must hold float probabilities, and takes "
            "neither ignore_index nor z_loss. Use mask=."
        )
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; expected 0 to 1.")
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[axis]
    if weight is not None:
        later_axes = input.dim() - 1 - axis
        target = target * weight.view(input.shape[axis], *[1] * later_axes)
    return _pointwise("soft_cross_entropy", input, own | {"target": target}, options)


@_takes_options
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: IgnoreIndex = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    z_loss: float = 0.0,
    max_kept: int | None = None,
    **keywords: Any,
) -> Tensor:
    """`torch.nn.functional.linear_cross_entropy` for integer labels. Masked rows cost nothing."""
    require_tensors("linear_cross_entropy", input=input, linear_weight=linear_weight, target=target)
    if options is not None:
        raise ValueError("linear_cross_entropy: rawmask chooses its own chunks. Leave options out.")
    own = {
        "target": target,
        "class_weight": weight,
        "reduction": reduction,
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "max_kept": max_kept,
    }
    if _is_autocast(input) and input.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(input.device.type)
        input, linear_weight = input.to(dtype), linear_weight.to(dtype)
        linear_bias = None if linear_bias is None else linear_bias.to(dtype)
    value = run_linear(input, linear_weight, linear_bias, own, _NAN_IF_EMPTY | keywords)
    return _in_pytorchs_dtype(value, input, linear_weight)


@_takes_options
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    *,
    ignore_value: IgnoreValue = None,
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.mse_loss`. The mean divides by the kept positions' `weight`."""
    reduction = _reduction(size_average, reduce, reduction)
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    return _weighted_pointwise("mse_loss", input, weight, own, options)


@_takes_options
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    *,
    ignore_value: IgnoreValue = None,
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.l1_loss`. The mean divides by the kept positions' `weight`."""
    reduction = _reduction(size_average, reduce, reduction)
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    return _weighted_pointwise("l1_loss", input, weight, own, options)


@_takes_options
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
    *,
    ignore_value: IgnoreValue = None,
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.huber_loss`. The mean divides by the count, whatever `weight` is."""
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction, "delta": delta}
    return _pointwise("huber_loss", input, own | {"uncounted_weight": weight}, options, weight)


@_takes_options
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    ignore_value: IgnoreValue = None,
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy`. The mean divides by the count."""
    reduction = _reduction(size_average, reduce, reduction)
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    own |= {"uncounted_weight": _expanded(weight, input)}
    return _pointwise("binary_cross_entropy", input, own, options)


@_takes_options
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
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`. The mean divides by the count."""
    reduction = _reduction(size_average, reduce, reduction)
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    own |= {
        "uncounted_weight": _expanded(weight, input),
        "pos_weight": _expanded(pos_weight, input),
    }
    return _pointwise("binary_cross_entropy_with_logits", input, own, options)


@_takes_options
def focal_loss(
    input: Tensor,
    target: Tensor,
    *,
    axis: int = -1,
    ignore_index: IgnoreIndex = -100,
    class_weight: Tensor | None = None,
    gamma: float = 2.0,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """`rawmask.focal_loss` on tensors."""
    own = {"target": target, "axis": axis, "ignore_index": ignore_index, "reduction": reduction}
    return run("focal_loss", input, own | {"class_weight": class_weight, "gamma": gamma}, options)


@_takes_options
def soft_cross_entropy(
    input: Tensor, target: Tensor, *, axis: int = -1, reduction: str = "mean", **options: Any
) -> Tensor:
    """`rawmask.soft_cross_entropy` on tensors."""
    own = {"target": target, "axis": axis, "reduction": reduction}
    return run("soft_cross_entropy", input, own, options)


@_takes_options
def kl_divergence(
    input: Tensor, target: Tensor, *, axis: int = -1, reduction: str = "mean", **options: Any
) -> Tensor:
    """`rawmask.kl_divergence` on tensors. Unlike PyTorch's `kl_div`, it takes logits."""
    own = {"target": target, "axis": axis, "reduction": reduction}
    return run("kl_divergence", input, own, options)


@_takes_options
def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    ignore_value: IgnoreValue = None,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """`rawmask.sigmoid_focal_loss` on tensors."""
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    return run("sigmoid_focal_loss", input, own | {"alpha": alpha, "gamma": gamma}, options)


@_takes_options
def masked_mean(
    input: Tensor, *, ignore_value: IgnoreValue = None, reduction: str = "mean", **options: Any
) -> Tensor:
    """`rawmask.masked_mean` on tensors."""
    own = {"ignore_value": ignore_value, "reduction": reduction}
    return run("masked_mean", input, own, options)
