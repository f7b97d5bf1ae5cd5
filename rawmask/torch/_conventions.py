"""What the namesakes of `torch.nn.functional` do as it does."""

import math
from typing import Any

import torch
from torch import Tensor

from rawmask._problem.options import documenting

if torch.__version__ < (2, 9):
    raise ImportError(f"rawmask.torch needs PyTorch 2.9 or newer, but this is {torch.__version__}.")

takes_options = documenting("""
    Options of every loss (docs/pytorch.md has the details):
        mask: True keeps a position. What is masked may hold anything.
        sample_weight: a weight for each position; 0 masks it.
        reduction: may also be "sequence_mean".
        by_axis: an axis of the positions, for each index of which there is a mean or a sum.
        denominator, empty: what a mean divides by instead, and its value for a divisor of 0.
        group: a process group, over whose ranks the divisor is added up.
        backend: "cpu", "cupy" or "numba-cuda". By default it follows the tensors.
    """)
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


def in_pytorchs_dtype(value: Tensor, input: Tensor, *others: Any) -> Tensor:
    is_common = value.dtype == input.dtype and len(others) == 0
    if is_common or is_autocast(input) or not input.is_floating_point():
        return value
    dtype = input.dtype
    for other in others:
        if isinstance(other, Tensor):
            dtype = torch.promote_types(dtype, other.dtype)
    return value.to(dtype)
