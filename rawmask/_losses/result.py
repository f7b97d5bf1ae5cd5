"""`Loss`, the result of every loss, and `merge`, which combines several."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from typing import Any, Self, cast, overload

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import FLOAT32, FLOAT64, DType
from rawmask._arrays.errors import DataError, ShapeError
from rawmask._arrays.placement import as_arrays, device_of, namespace, to_host
from rawmask._autodiff.operations import stop_gradient, where
from rawmask._autodiff.recording import sum_to_shape
from rawmask._autodiff.tape import Backward, Node, new_node
from rawmask._autodiff.variable import Variable, value_of
from rawmask._losses.confusion import Confusion, add_up
from rawmask._problem.layout import Shape
from rawmask._problem.options import Settings, number
from rawmask._problem.record import summary_field
from rawmask._problem.tables import Dice, Table, mean_value

_FIELDS = ("value", "total", "weight", "count", "invalid", "grad")


class _FromSummary:
    """A field that is a view of the kernels' summary, made when it is first asked for."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, loss: Loss | None, owner: type) -> Any:
        if loss is None:
            return self
        dtype = loss._real if self.name == "value" else None
        view = vars(loss)[self.name] = summary_field(loss._summary, self.name.lstrip("_"), dtype)
        return view


class Loss(Variable):
    """A loss and its bookkeeping. Every field is an array that lives where the input does.

    Attributes:
        value: the reduced loss, or one for each position with `reduction="none"`.
        total: the sum of the weighted losses, in float64.
        weight: the sum of the kept positions' weights, in float64: a mean's divisor.
        count: the number of kept positions.
        invalid: the number of positions with bad data; on the CPU they raise instead.
        grad: d value / d input, or None unless `grad=True`.

    With `by_axis`, the first four have an entry for each index of those axes. Off the tape, a
    `Loss` acts as its value: it compares, rounds and formats as a number does.
    """

    __module__ = "rawmask"

    value: Array = _FromSummary()
    total: Array = _FromSummary()
    weight: Array = _FromSummary()
    count: Array = _FromSummary()
    invalid: Array = _FromSummary()
    grad: Array = cast(Array, None)
    _node: Node | None = None
    _total_node: Node | None = None  # `merge` differentiates the total, not the value
    _divisor: Array = _FromSummary()  # of a mean
    _by_axis: tuple[Shape, Shape] | None = None  # counted from the first axis, and from the last
    _sums: Variable  # of its table, if it has one
    _pooled: Table | None = None  # that table, if `merge` must add up the sums, not the totals
    _reduction: str
    _summary: Array
    _real: DType

    def __init__(self, **fields: object) -> None:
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
        """Format 2 adds Dice's sums, and format 3 `by_axis` and Dice's further options."""
        fields = {name: getattr(self, name) for name in _FIELDS}
        if self._pooled:
            dice = astuple(self._pooled)
            is_plain = dice[6:8] == ((), 1) and dice[8] is None
            fields |= {"format": 2, "dice": dice[:6]} if is_plain else {"format": 3, "dice": dice}
            fields["overlaps"] = self._sums.value
        if self._by_axis:
            fields |= {"format": 3, "by_axis": self._by_axis}
        return {"format": 1, "reduction": self._reduction, **fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] not in (1, 2, 3):
            raise ValueError(f"This Loss has format {state['format']}: upgrade rawmask to open it.")
        vars(self).update({name: state[name] for name in _FIELDS}, _reduction=state["reduction"])
        self._by_axis = state.get("by_axis")
        if "dice" in state:
            self._pooled, self._sums = Dice(*state["dice"]), Variable(state["overlaps"])

    def __copy__(self) -> Self:
        sums = stop_gradient(vars(self).get("_sums"))
        return type(self)(**vars(self) | {"_node": None, "_total_node": None, "_sums": sums})


def node_for(inputs: Sequence[Variable], dtype: DType, backward: Backward) -> Node | None:
    """A kernel gives the second input a gradient at each position, even where it is broadcast."""

    def summed(upstream: Array) -> list[Array | None]:
        first, second = backward(upstream)
        return [first, None if second is None else sum_to_shape(second, shape)]

    shape = getattr(inputs[1], "shape", ()) if inputs else ()
    return new_node(inputs, dtype, summed)


def _result(value: Variable, dtype: DType, **fields: object) -> Loss:
    value = value.astype(dtype)
    return Loss(value=value.value, _node=value._node, **fields)


def table_result(
    table: Table, sums: Variable, settings: Settings, dtype: DType, **counts: Array
) -> Loss:
    """Of sums that were added up over several calls."""
    xp, is_pooled = namespace(sums.value), settings.reduction == "mean" and not table.is_additive
    total, divisor, weight = table.totals(sums, xp.arange(sums.shape[-1]), where)
    divisor = xp.asarray(value_of(divisor)).astype(FLOAT64)
    weight = value_of(weight) if is_pooled else divisor
    divisor = divisor if settings.denominator < 0 else 0 * divisor + settings.denominator
    return _result(
        total if settings.reduction == "sum" else mean_value(total, divisor, settings.empty, where),
        dtype,
        # Pooled, the total is the value times the kept weight, so that their ratio is the value.
        total=xp.asarray(total.value * weight) if is_pooled else total.value,
        weight=weight,
        _reduction=settings.reduction,
        _total_node=total._node,
        _pooled=table if is_pooled else None,
        _sums=sums,
        **counts,
    )


@overload
def merge(losses: Iterable[Loss], *, empty: float = 0.0) -> Loss: ...
@overload
def merge(losses: Iterable[Confusion]) -> Confusion: ...
def merge(losses: Iterable[Any], *, empty: float = 0.0) -> Loss | Confusion:
    """Combine the results of several batches into that of one call on all of them.

    The value is `sum(total) / sum(weight)`, or `sum(total)` for `reduction="sum"`; Dice pools its
    classes' sums. A `denominator` that the batches were given plays no part. If they are watched,
    so is the result. Confusion matrices are added up.

    Args:
        losses: The results, which have one shape and one reduction, other than "none".
        empty: The mean's value if no batch has kept anything.

    Returns:
        A `Loss` without `grad`, or a `Confusion`.
    """
    if isinstance(losses, Loss | Confusion):
        name = type(losses).__name__
        raise TypeError(
            f"merge: got one {name}; expected an iterable of them. Pass [{name.lower()}]."
        )
    empty = number("empty", empty)
    sums: dict[str, Any] = {}
    first, dtype = None, FLOAT32
    for loss in (losses := iter(losses)):
        if first is None and isinstance(loss, Confusion):
            return add_up(itertools.chain([loss], losses))
        _check_mergeable(loss, first)
        first, dtype = loss if first is None else first, FLOAT64 if loss.dtype == FLOAT64 else dtype
        with device_of(loss.total), np.errstate(invalid="ignore"):
            for name in ("weight", "count", "invalid"):
                sums[name] = namespace(loss.total).asarray(sums.get(name, 0) + getattr(loss, name))
            part = loss._sums if loss._pooled else Variable(loss.total, loss._total_node)
            sums["total"] = sums.get("total", 0) + _unless_mixed(part, first, loss)
    if first is None:
        raise ValueError("merge: there are no losses to merge.")
    total, weight, reduction = sums.pop("total"), sums.pop("weight"), first._reduction
    with device_of(weight), np.errstate(all="ignore"):
        if first._pooled:
            return table_result(first._pooled, total, Settings(empty=empty), dtype, **sums)
        value = total if reduction == "sum" else mean_value(total, weight, empty, where)
        sums |= {"total": total.value, "weight": weight, "_total_node": total._node}
        sums["_by_axis"] = first._by_axis
        return _result(value, dtype, _reduction=reduction, **sums)


def _check_mergeable(loss: object, first: Loss | None) -> None:
    if not isinstance(loss, Loss):
        raise TypeError(
            f"merge: got a {type(loss).__name__}; expected Loss results, which carry their weights."
        )
    if loss._reduction == "none":
        raise ValueError("merge: reduction='none' cannot be merged. Concatenate the values.")
    if first is None:
        return
    as_arrays({"the first loss": first.total, "a later loss": loss.total})
    if first._reduction != loss._reduction:
        raise ValueError(
            f"merge: the losses mix reductions {first._reduction!r} and {loss._reduction!r}."
        )
    if first.shape != loss.shape:
        raise ShapeError(f"merge: the losses have shapes {first.shape} and {loss.shape}.")
    if first._by_axis and loss._by_axis and set(first._by_axis).isdisjoint(loss._by_axis):
        ours, theirs = (x if len(x) > 1 else x[0] for x in (first._by_axis[0], loss._by_axis[0]))
        raise ValueError(f"merge: the losses mix by_axis={ours} and by_axis={theirs}.")
    kinds = [x._pooled and (x._pooled, x._sums.shape, _weights(x) is None) for x in (first, loss)]
    if kinds[0] != kinds[1]:
        raise ValueError("merge: Dice merges only with Dice of the same options and classes.")


def _weights(loss: Loss) -> Array | None:
    return getattr(loss._pooled, "class_weight", None)


def _unless_mixed(part: Variable, first: Loss, loss: Loss) -> Variable:
    """A GPU cannot raise for class weights that differ, so there they give NaN."""
    if (ours := _weights(first)) is None:
        return part
    differ = ours != _weights(loss)
    if isinstance(differ, np.ndarray) and differ.any():
        raise ValueError("merge: Dice merges only with Dice of the same class_weight.")
    return where(differ, np.nan, part)
