"""The linear forms on tensors."""

from __future__ import annotations

import math
from typing import Any, Unpack

from torch import Tensor

from rawmask._losses.classes import TokenStats
from rawmask._losses.docstrings import documented
from rawmask._problem.options import IgnoreIndex
from rawmask.torch._conventions import (
    NAN_IF_EMPTY,
    LinearOptions,
    in_pytorchs_dtype,
    legacy_reduction,
)
from rawmask.torch._dispatch import as_token_stats, require_tensors, run


@documented(LinearOptions, empty=math.nan)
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
    options: None = None,
    z_loss: float = 0.0,
    max_kept: int | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Tensor | None = None,
    **keywords: Unpack[LinearOptions],
) -> Tensor:
    """`torch.nn.functional.linear_cross_entropy` for integer labels. Masked rows cost nothing."""
    require_tensors("linear_cross_entropy", input=input, linear_weight=linear_weight, target=target)
    if options is not None:
        raise ValueError("linear_cross_entropy: rawmask chooses its own chunks. Leave options out.")
    own = {
        "linear_weight": linear_weight,
        "linear_bias": linear_bias,
        "target": target,
        "class_weight": weight,
        "reduction": legacy_reduction(None, None, reduction),
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "max_kept": max_kept,
        "alias": ("class_weight", "weight"),
        "logit_scale": logit_scale,
        "softcap": softcap,
        "class_mask": class_mask,
    }
    value = run("linear_cross_entropy", input, own, {**NAN_IF_EMPTY, **keywords})
    return in_pytorchs_dtype(value, input, linear_weight)


@documented()
def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    max_kept: int | None = None,
    ignore_index: IgnoreIndex = -100,
    mask: Tensor | None = None,
    backend: str | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Tensor | None = None,
) -> TokenStats[Tensor, Tensor]:
    """`rawmask.linear_token_stats` on tensors."""
    require_tensors("linear_token_stats", input=input, linear_weight=linear_weight, target=target)
    own = {"linear_weight": linear_weight, "linear_bias": linear_bias, "max_kept": max_kept}
    own |= {"target": target, "ignore_index": ignore_index, "reduction": "none"}
    own |= {"logit_scale": logit_scale, "softcap": softcap, "class_mask": class_mask}
    return as_token_stats(run("linear_token_stats", input, own, {"mask": mask, "backend": backend}))


@documented(LinearOptions)
def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    max_kept: int | None = None,
    temperature: float = 1.0,
    beta: float = 0.0,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    **options: Unpack[LinearOptions],
) -> Tensor:
    """`rawmask.linear_distillation_loss` on tensors. The teacher is a constant."""
    teacher = {"teacher_input": teacher_input, "teacher_weight": teacher_weight}
    teacher |= {} if teacher_bias is None else {"teacher_bias": teacher_bias}
    require_tensors("linear_distillation_loss", input=input, linear_weight=linear_weight, **teacher)
    own: dict[str, Any] = {name: x.detach() for name, x in teacher.items()}
    own |= {"linear_weight": linear_weight, "linear_bias": linear_bias, "max_kept": max_kept}
    own |= {"temperature": temperature, "beta": beta, "reduction": reduction}
    own |= {"logit_scale": logit_scale, "softcap": softcap, "class_mask": class_mask}
    own |= {"teacher_logit_scale": teacher_logit_scale, "teacher_softcap": teacher_softcap}
    return run("linear_distillation_loss", input, own, options)
