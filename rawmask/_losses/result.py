"""`Loss`, the result of every loss, and `merge`, which combines several."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import FLOAT32, FLOAT64, DType
from rawmask._arrays.errors import DataError
from rawmask._arrays.placement import as_arrays, beside, namespace, to_host
from rawmask._autodiff.tape import Node
from rawmask._autodiff.variable import Variable
from rawmask._problem.options import number
from rawmask._problem.record import summary_field

_PICKLE_FORMAT = 1
_FIELDS = ("value", "total", "weight", "count", "invalid", "grad")


class _FromSummary:
    """A field that is a view of the kernels' summary, made when it is first asked for."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, loss: Loss | None, owner: type) -> Any:
        if loss is None:
            return self
        dtype = loss._real if self.name == "value" else None
        view = vars(loss)[self.name] = summary_field(loss._summary, self.name, dtype)
        return view


class Loss(Variable):
    """A loss and its bookkeeping. Every field is an array that lives where the input does.

    value: the reduced loss, or one for each position with `reduction="none"`.
    total: the sum of the weighted losses, in float64.
    weight: the sum of the kept positions' weights, in float64: a mean's divisor.
    count: the number of kept positions.
    invalid: the number of positions with bad data; on the CPU they raise instead.
    grad: d value / d input, or None unless `grad=True`.
    """

    __module__ = "rawmask"

    value: Array = _FromSummary()
    total: Array = _FromSummary()
    weight: Array = _FromSummary()
    count: Array = _FromSummary()
    invalid: Array = _FromSummary()
    grad: Array = None
    _node: Node | None = None
    _reduction: str
    _summary: Array
    _real: DType

    def __init__(self, **fields: Any) -> None:
        self.__dict__ = fields

    def __float__(self) -> float:
        if invalid := int(to_host(self.invalid)):
            raise DataError(
                f"{invalid} position(s) hold bad data: a label out of range, a probability or "
                "target outside [0, 1], a negative or NaN weight, a float mask that is not 0 or "
                "1, or more kept rows than max_kept. The same call on host arrays names the first."
            )
        return super().__float__()

    def __repr__(self) -> str:
        count = f", count={self.count}" if isinstance(self.count, np.ndarray) else ""
        return f"Loss({self._describe_value()}{count}, reduction={self._reduction!r})"

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _FIELDS}
        return {"format": _PICKLE_FORMAT, "reduction": self._reduction, **fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _PICKLE_FORMAT:
            raise ValueError(f"This Loss has format {state['format']}: upgrade rawmask to open it.")
        vars(self).update({name: state[name] for name in _FIELDS}, _reduction=state["reduction"])

    def __copy__(self) -> Self:
        return type(self)(**{**vars(self), "_node": None})


def mean_value(total: Array, divisor: Array, empty: float) -> Array:
    """`total / divisor`; for a divisor of 0, `empty`, unless that would hide a NaN or inf."""
    xp = namespace(total)
    is_empty = divisor == 0
    return xp.where(is_empty & xp.isfinite(total), empty, total / xp.where(is_empty, 1, divisor))


def merge(losses: Iterable[Loss], *, empty: float = 0.0) -> Loss:
    """Combine the results of several batches into that of one call on all of them.

    The value is `sum(total) / sum(weight)`, or `sum(total)` for `reduction="sum"`. A
    `denominator` that the batches were given plays no part, and the result has no gradient.
    """
    if isinstance(losses, Loss):
        raise TypeError("merge: got one Loss; expected an iterable of them. Pass [loss].")
    empty = number("empty", empty)
    sums: dict[str, Array] = {}
    reduction, dtype = None, FLOAT32
    for loss in losses:
        _check_mergeable(loss, reduction)
        if sums:
            as_arrays({"the first loss": sums["total"], "a later loss": loss.total})
        reduction = loss._reduction
        dtype = FLOAT64 if loss.dtype == FLOAT64 else dtype
        with beside(loss.total), np.errstate(invalid="ignore"):
            for name in ("total", "weight", "count", "invalid"):
                sums[name] = namespace(loss.total).asarray(sums.get(name, 0) + getattr(loss, name))
    if not sums:
        raise ValueError("merge: there are no losses to merge.")
    total = sums["total"]
    with beside(total), np.errstate(over="ignore"):
        value = total if reduction == "sum" else mean_value(total, sums["weight"], empty)
        return Loss(value=value.astype(dtype), _reduction=reduction, **sums)


def _check_mergeable(loss: object, reduction: str | None) -> None:
    if not isinstance(loss, Loss):
        raise TypeError(
            f"merge: got a {type(loss).__name__}; expected Loss results, which carry their weights."
        )
    if loss._reduction == "none":
        raise ValueError("merge: reduction='none' cannot be merged. Concatenate the values.")
    if reduction not in (None, loss._reduction):
        raise ValueError(f"merge: the losses mix reductions {reduction!r} and {loss._reduction!r}.")
