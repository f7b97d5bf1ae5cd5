"""The mask helpers' rules, in operations that `xp` has: NumPy, CuPy or PyTorch."""

from collections.abc import Callable
from typing import Any

from rawmask._arrays.errors import DataError, ShapeError, integer
from rawmask._problem.shapes import check_per_position

NO_LABEL = -(2**63)
ADDITIVE = (
    "expected 1 for a real token and 0 for padding. This looks like an additive mask, in which 0 "
    "keeps: compare it with 0 first."
)


def refuse_additive(attention_mask: Any) -> None:
    """Only for the host, since it reads the mask."""
    if not (attention_mask >= 0).all():
        raise DataError(f"next_token_labels: attention_mask is negative or NaN; {ADDITIVE}")


def length_mask(arange: Callable[[int], Any], lengths: Any, size: int) -> Any:
    if integer("size", size) < 0:
        raise ValueError(f"length_mask: size is {size}; expected 0 or more.")
    return arange(size) < lengths[..., None]


def eos_mask(xp: Any, tokens: Any, eos: Any, limits: Any) -> Any:
    """`limits` are those of the tokens' dtype."""
    values = [integer("eos", x) for x in (eos if isinstance(eos, (tuple, list)) else [eos])]
    _require_steps("eos_mask", tokens)
    is_eos = tokens != tokens
    for value in values:
        if limits.min <= value <= limits.max:
            is_eos = is_eos | (tokens == value)
    return xp.cumsum(is_eos, -1) == is_eos  # no eos so far, other than this one


def next_token_labels(
    xp: Any, ignore_index: int, tokens: Any, attention_mask: Any = None, position_ids: Any = None
) -> Any:
    """`tokens` and `position_ids` are int64."""
    ignore_index = integer("ignore_index", ignore_index)
    _require_steps("next_token_labels", tokens)
    labels = tokens[..., 1:]
    if attention_mask is not None:
        mask = _fitted(xp, "attention_mask", attention_mask, tokens)
        is_real = mask != 0
        labels = xp.where(is_real[..., :-1] & is_real[..., 1:], labels, ignore_index)
        # An additive mask. A GPU cannot raise, so these labels are bad data to any loss.
        labels = xp.where((mask >= 0)[..., :-1] & (mask >= 0)[..., 1:], labels, NO_LABEL)
    if position_ids is not None:
        steps = _fitted(xp, "position_ids", position_ids, tokens)
        labels = xp.where(steps[..., 1:] == steps[..., :-1] + 1, labels, ignore_index)
    return xp.concatenate([labels, xp.zeros_like(tokens[..., :1]) + ignore_index], -1)


def _fitted(xp: Any, name: str, array: Any, tokens: Any) -> Any:
    check_per_position(name, tuple(array.shape), tuple(tokens.shape))
    return xp.broadcast_to(array, tokens.shape)


def _require_steps(function: str, tokens: Any) -> None:
    if tokens.ndim == 0:
        raise ShapeError(f"{function}: tokens has shape (); expected at least one axis.")
