"""The losses over an axis of classes, on tensors."""

from __future__ import annotations

import math
from typing import Unpack

from torch import Tensor

from rawmask._arrays.errors import ShapeError
from rawmask._losses.classes import TokenStats
from rawmask._losses.docstrings import documented
from rawmask._problem.options import IgnoreIndex, IgnoreValue
from rawmask._problem.shapes import class_axis
from rawmask.torch._conventions import (
    NAN_IF_EMPTY,
    Options,
    in_pytorchs_dtype,
    legacy_reduction,
)
from rawmask.torch._dispatch import as_token_stats, require_tensors, run

_WEIGHT = "class_weight", "weight"  # our name, and the caller's for messages


def _dimension_one(input: Tensor, axis: int | None) -> int:
    return class_axis(tuple(input.shape), min(1, input.dim() - 1) if axis is None else axis)


def _labels(input: Tensor, target: Tensor) -> Tensor:
    """PyTorch lets one row's label have shape (1,)."""
    return target[0] if input.dim() == 1 and target.shape == (1,) else target


def _last_axis(input: Tensor, axis: int | None) -> int:
    if axis is None and isinstance(input, Tensor) and input.dim() >= 4:
        raise ShapeError(
            f"input has {input.dim()} axes, so say which has the classes: axis=1 for images, as "
            "cross_entropy takes them, or axis=-1."
        )
    return -1 if axis is None else axis


@documented(Options, empty=math.nan)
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
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torch.nn.functional.cross_entropy`: classes on dimension 1, unless `axis` says otherwise."""
    require_tensors("cross_entropy", input=input, target=target)
    own = {
        "axis": _dimension_one(input, axis),
        "reduction": legacy_reduction(size_average, reduce, reduction),
        "label_smoothing": label_smoothing,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "class_mask": class_mask,
    }
    if target.shape != input.shape or (input.shape == (1,) and not target.is_floating_point()):
        own |= {
            "target": _labels(input, target),
            "class_weight": weight,
            "ignore_index": ignore_index,
            "z_loss": z_loss,
            "alias": _WEIGHT,
        }
        value = run("cross_entropy", input, own, {**NAN_IF_EMPTY, **options})
        return in_pytorchs_dtype(value, input)

    ignores = ignore_index is not None and (
        isinstance(ignore_index, (tuple, list)) or ignore_index >= 0
    )
    if z_loss or ignores or not target.is_floating_point():
        raise ValueError(
            "cross_entropy: a target of the input's shape must hold float probabilities, and takes "
            "neither ignore_index nor z_loss. Use mask=."
        )
    own |= {"target": target, "weight": weight, "alias": ("soft_cross_entropy", "cross_entropy")}
    value = run("soft_cross_entropy", input, own, {**NAN_IF_EMPTY, **options})
    return in_pytorchs_dtype(value, input, target, weight)


@documented(Options, empty=math.nan)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: IgnoreIndex = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    axis: int | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`torch.nn.functional.nll_loss`: classes on dimension 1, unless `axis` says otherwise."""
    require_tensors("nll_loss", input=input, target=target)
    own = {
        "target": _labels(input, target),
        "class_weight": weight,
        "ignore_index": ignore_index,
        "alias": _WEIGHT,
        "axis": _dimension_one(input, axis),
        "reduction": legacy_reduction(size_average, reduce, reduction),
    }
    return in_pytorchs_dtype(run("nll_loss", input, own, {**NAN_IF_EMPTY, **options}), input)


@documented(Options)
def focal_loss(
    input: Tensor,
    target: Tensor,
    *,
    axis: int | None = None,
    ignore_index: IgnoreIndex = -100,
    class_weight: Tensor | None = None,
    gamma: float = 2.0,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`rawmask.focal_loss` on tensors. By default the classes are on the last axis."""
    own = {"target": target, "ignore_index": ignore_index, "reduction": reduction}
    own |= {"class_weight": class_weight, "gamma": gamma}
    own |= {"logit_scale": logit_scale, "softcap": softcap, "class_mask": class_mask}
    return run("focal_loss", input, own | {"axis": _last_axis(input, axis)}, options)


@documented(Options)
def soft_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    axis: int | None = None,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`rawmask.soft_cross_entropy` on tensors. By default the classes are on the last axis."""
    own = {"target": target, "axis": _last_axis(input, axis), "reduction": reduction}
    own |= {"logit_scale": logit_scale, "softcap": softcap, "class_mask": class_mask}
    return run("soft_cross_entropy", input, own, options)


@documented(Options)
def kl_divergence(
    input: Tensor,
    target: Tensor,
    *,
    axis: int | None = None,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`rawmask.kl_divergence` on tensors. Unlike `kl_div` it takes logits, on the last axis."""
    own = {"target": target, "axis": _last_axis(input, axis), "reduction": reduction}
    own |= {"logit_scale": logit_scale, "softcap": softcap, "class_mask": class_mask}
    return run("kl_divergence", input, own, options)


@documented(Options)
def distillation_loss(
    input: Tensor,
    teacher: Tensor,
    *,
    temperature: float = 1.0,
    beta: float = 0.0,
    axis: int | None = None,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`rawmask.distillation_loss` on tensors. The teacher is a constant."""
    require_tensors("distillation_loss", input=input, teacher=teacher)
    own = {"target": teacher.detach(), "axis": _last_axis(input, axis), "reduction": reduction}
    own |= {"temperature": temperature, "beta": beta, "alias": ("target", "teacher")}
    own |= {"logit_scale": logit_scale, "softcap": softcap, "class_mask": class_mask}
    own |= {"teacher_logit_scale": teacher_logit_scale, "teacher_softcap": teacher_softcap}
    return run("distillation_loss", input, own, options)


@documented()
def token_stats(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: IgnoreIndex = -100,
    mask: Tensor | None = None,
    axis: int | None = None,
    backend: str | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Tensor | None = None,
) -> TokenStats[Tensor, Tensor]:
    """`rawmask.token_stats` on tensors."""
    own = {"target": target, "ignore_index": ignore_index, "reduction": "none"}
    own |= {"axis": _last_axis(input, axis)}
    own |= {"logit_scale": logit_scale, "softcap": softcap, "class_mask": class_mask}
    return as_token_stats(run("token_stats", input, own, {"mask": mask, "backend": backend}))


@documented(Options)
def cosine_loss(
    input: Tensor,
    target: Tensor,
    *,
    axis: int | None = None,
    eps: float = 1e-8,
    reduction: str = "mean",
    **options: Unpack[Options],
) -> Tensor:
    """1 minus `torch.nn.functional.cosine_similarity`: along dimension 1, or along `axis`."""
    require_tensors("cosine_loss", input=input)
    own = {
        "target": target,
        "axis": _dimension_one(input, axis),
        "eps": eps,
        "reduction": reduction,
    }
    return run("cosine_loss", input, own, options)


@documented(Options)
def dice_loss(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: IgnoreIndex = -100,
    axis: int = 1,
    include_background: bool = True,
    smooth: float = 1e-5,
    alpha: float = 0.5,
    beta: float = 0.5,
    cross_entropy_weight: float = 0.0,
    include_absent: bool = True,
    class_weight: Tensor | None = None,
    reduction: str = "mean",
    **options: Unpack[Options],
) -> Tensor:
    """`rawmask.dice_loss` on tensors, with the classes on dimension 1."""
    own = {"target": target, "ignore_index": ignore_index, "reduction": reduction}
    own |= {"axis": axis, "include_background": include_background, "smooth": smooth}
    own |= {"alpha": alpha, "beta": beta, "cross_entropy_weight": cross_entropy_weight}
    own |= {"include_absent": include_absent, "class_weight": class_weight}
    return run("dice_loss", input, own, options)


@documented(Options)
def sigmoid_dice_loss(
    input: Tensor,
    target: Tensor,
    *,
    ignore_value: IgnoreValue = None,
    axis: int = 1,
    include_background: bool = True,
    smooth: float = 1e-5,
    alpha: float = 0.5,
    beta: float = 0.5,
    cross_entropy_weight: float = 0.0,
    include_absent: bool = True,
    reduction: str = "mean",
    **options: Unpack[Options],
) -> Tensor:
    """`rawmask.sigmoid_dice_loss` on tensors, with the classes on dimension 1."""
    own = {"target": target, "ignore_value": ignore_value, "reduction": reduction}
    own |= {"axis": axis, "include_background": include_background, "smooth": smooth}
    own |= {"alpha": alpha, "beta": beta, "cross_entropy_weight": cross_entropy_weight}
    own |= {"include_absent": include_absent}
    return run("sigmoid_dice_loss", input, own, options)
