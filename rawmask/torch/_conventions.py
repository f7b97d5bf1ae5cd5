"""What the namesakes of `torch.nn.functional` do as it does."""

from __future__ import annotations

import math
from typing import TypeAlias, TypedDict

import torch
from torch import Tensor

if torch.__version__ < (2, 9):
    raise ImportError(f"rawmask.torch needs PyTorch 2.9 or newer, but this is {torch.__version__}.")

ProcessGroup: TypeAlias = "torch.distributed.ProcessGroup"  # which some builds lack


class LinearOptions(TypedDict, total=False):
    mask: Tensor | None
    sample_weight: Tensor | None
    denominator: Tensor | float | None
    empty: float | None
    backend: str | None
    group: ProcessGroup | None


class Options(LinearOptions, total=False):
    by_axis: int | tuple[int, ...] | None


NAN_IF_EMPTY = {"empty": math.nan}


def legacy_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's two deprecated arguments still override `reduction`."""
    if size_average is None and reduce is None:
        return "mean" if reduction == "elementwise_mean" else reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def is_autocast(input: Tensor) -> bool:
    return not input.is_meta and torch.is_autocast_enabled(input.device.type)


def in_pytorchs_dtype(value: Tensor, input: Tensor, *others: object) -> Tensor:
    is_common = value.dtype == input.dtype and len(others) == 0
    if is_common or is_autocast(input) or not input.is_floating_point():
        return value
    dtype = input.dtype
    for other in others:
        if isinstance(other, Tensor):
            dtype = torch.promote_types(dtype, other.dtype)
    return value.to(dtype)
