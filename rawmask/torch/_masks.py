"""The helpers that build masks and count them, on tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from rawmask._losses import sequences
from rawmask._losses.docstrings import documented
from rawmask._problem.options import IgnoreIndex, IgnoreValue, present
from rawmask.torch import _operators as operators
from rawmask.torch._dispatch import constant, require_tensors


def _require_integers(name: str, **tensors: Tensor) -> None:
    require_tensors(name, **tensors)
    for key, x in tensors.items():
        if (x.is_floating_point() or x.is_complex()) and key != "attention_mask":
            raise TypeError(f"{name}: {key} has dtype {x.dtype}; expected integers.")


@documented()
def length_mask(lengths: Tensor, size: int) -> Tensor:
    """`rawmask.length_mask` on a tensor."""
    _require_integers("length_mask", lengths=lengths)
    return sequences.length_mask(
        functools.partial(torch.arange, device=lengths.device), lengths, size
    )


@documented()
def eos_mask(tokens: Tensor, eos: int | Sequence[int]) -> Tensor:
    """`rawmask.eos_mask` on a tensor."""
    _require_integers("eos_mask", tokens=tokens)
    return sequences.eos_mask(torch, tokens.long(), eos, torch.iinfo(torch.int64))


@documented()
def next_token_labels(
    tokens: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """`rawmask.next_token_labels` on tensors."""
    _require_integers(
        "next_token_labels",
        tokens=tokens,
        **present(attention_mask=attention_mask, position_ids=position_ids),
    )
    if (
        attention_mask is not None
        and attention_mask.is_cpu
        and operators.runs_at_once(attention_mask)
    ):
        sequences.refuse_additive(attention_mask)
    steps = None if position_ids is None else position_ids.long()
    return sequences.next_token_labels(torch, ignore_index, tokens.long(), attention_mask, steps)


@documented()
def denominator(
    target: Tensor,
    *,
    mask: Tensor | None = None,
    ignore_index: IgnoreIndex = -100,
    ignore_value: IgnoreValue = None,
    sample_weight: Tensor | None = None,
    class_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`rawmask.denominator` on tensors."""
    require_tensors("denominator", target=target)
    given = present(mask=mask, sample_weight=sample_weight, class_weight=class_weight)
    tensors = {key: constant("denominator", key, x, target) for key, x in given.items()}
    settings = {"ignore_index": ignore_index, "ignore_value": ignore_value, "reduction": reduction}
    return operators.count(tensors | {"target": target.detach()}, settings)
