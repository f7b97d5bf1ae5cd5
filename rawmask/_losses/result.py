"""`Loss`, the result of every loss, and `merge`, which combines several."""

from __future__ import annotations

import functools
import itertools
import math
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
from rawmask._autodiff.variable import Variable, is_watched, value_of
from rawmask._losses.confusion import Confusion, add_up
from rawmask._problem.catalogue import Task
from rawmask._problem.layout import Shape
from rawmask._problem.options import EMPTY, Settings, number
from rawmask._problem.record import summary_field
from rawmask._problem.tables import Dice, Table, mean_value

_FIELDS = ("value", "weight", "count", "invalid", "grad")
_LATER = ("by_axis", "empty", "identity")  # which earlier formats lack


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
        total: the sum of the weighted losses, in float64. It is watched if the loss is.
        weight: the sum of the kept positions' weights, in float64: a mean's divisor.
        count: the number of kept positions.
        invalid: the number of positions with bad data; on the CPU they raise instead.
        grad: d value / d input, or None unless `grad=True`.

    With `by_axis`, the first four have an entry for each index of those axes. Off the tape, a
    `Loss` acts as its value: it compares, rounds and formats as a number does.
    """

    __module__ = "rawmask"

    value: Array = _FromSummary()
    weight: Array = _FromSummary()
    count: Array = _FromSummary()
    invalid: Array = _FromSummary()
    grad: Array = cast(Array, None)
    _node: Node | None = None
    _total: Array = _FromSummary()
    _total_node: Node | None = None
    _divisor: Array = _FromSummary()  # of a mean
    _by_axis: tuple[Shape, Shape] | None = None  # counted from the first axis, and from the last
    _sums: Variable  # of its table, if it has one
    _dice: Table | None = None  # that table, if it is no sum over the positions
    _task: Task
    _settings: Settings
    _summary: Array
    _real: DType

    def __init__(self, **fields: object) -> None:
        self.__dict__ = fields

    @property
    def total(self) -> Any:
        return Variable(self._total, self._total_node) if self._total_node else self._total

    # What `merge` compares. Each is None in a pickle that is too old to have it.

    @functools.cached_property
    def _identity(self) -> tuple[object, ...] | None:
        return self._task.identity

    @functools.cached_property
    def _empty(self) -> float | None:
        return self._settings.empty

    @functools.cached_property
    def _reduction(self) -> str:
        return self._settings.reduction

    @property
    def _is_pooled(self) -> bool:
        """Then `merge` must add up the table's sums, not the totals."""
        return self._dice is not None and self._reduction == "mean"

    def _number(self) -> float:
        if invalid := int(to_host(self.invalid)):
            raise DataError(
                f"{invalid} position(s) hold bad data: a label out of range, a probability or "
                "target outside [0, 1], a negative or NaN weight or denominator, a float mask that "
                "is not 0 or 1, or more kept rows than max_kept. The same call on host arrays "
                "names the first. In float32, weights must average 1e-30 to 1e30: rescale them."
            )
        return super()._number()

    def __repr__(self) -> str:
        count = f", count={self.count}" if isinstance(self.count, np.ndarray) else ""
        return f"Loss({self._describe_value()}{count}, reduction={self._reduction!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Format 2 added Dice, 3 `by_axis` and more of Dice, and 4 `empty` and the identity."""
        state = {name: getattr(self, name) for name in _FIELDS}
        state |= {name: getattr(self, f"_{name}") for name in ("total", "reduction", *_LATER)}
        if self._dice:
            state["dice"] = astuple(self._dice)
        if self._is_pooled:
            state["overlaps"] = self._sums.value
        return {"format": 4, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] not in (1, 2, 3, 4):
            raise ValueError(f"This Loss has format {state['format']}: upgrade rawmask to open it.")
        vars(self).update({name: state[name] for name in _FIELDS})
        vars(self).update({f"_{name}": state.get(name) for name in ("total", "reduction", *_LATER)})
        if "dice" in state:
            self._dice = Dice(*state["dice"])
        if "overlaps" in state:
            self._sums = Variable(state["overlaps"])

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
    table: Table, sums: Variable, settings: Settings, dtype: DType, **fields: object
) -> Loss:
    """Of sums that were added up over several calls."""
    xp, is_pooled = namespace(sums.value), settings.reduction == "mean" and not table.is_additive
    total, divisor, weight = table.totals(sums, xp.arange(sums.shape[-1]), where)
    divisor = xp.asarray(value_of(divisor)).astype(FLOAT64)
    weight = value_of(weight) if is_pooled else divisor
    divisor = divisor if settings.denominator < 0 else 0 * divisor + settings.denominator
    value = (
        total if settings.reduction == "sum" else mean_value(total, divisor, settings.empty, where)
    )
    if is_pooled:  # the total is the value times the kept weight, so that their ratio is the value
        total = total * weight
    fields |= {"_total": total.value, "_total_node": total._node, "weight": weight, "_sums": sums}
    dice = None if table.is_additive else table
    return _result(value, dtype, _settings=settings, _dice=dice, **fields)


@overload
def merge(losses: Iterable[Loss], *, empty: float | None = None) -> Loss: ...
@overload
def merge(losses: Iterable[Confusion]) -> Confusion: ...
def merge(losses: Iterable[Any], *, empty: float | None = None) -> Loss | Confusion:
    """Combine the results of several batches into that of one call on all of them.

    The value is `sum(total) / sum(weight)`, or `sum(total)` for `reduction="sum"`; Dice pools its
    classes' sums. A `denominator` that the batches were given plays no part. If they are watched,
    so is the result. Confusion matrices are added up.

    Args:
        losses: Results of one loss with the same options, and a reduction other than "none".
        empty: The mean's value if no batch has kept anything. By default it is the batches' own.

    Returns:
        A `Loss` without `grad`, or a `Confusion`.
    """
    if isinstance(losses, Loss | Confusion):
        name = type(losses).__name__
        raise TypeError(
            f"merge: got one {name}; expected an iterable of them. Pass [{name.lower()}]."
        )
    sums: dict[str, Any] = {}
    first, dtype, empties = None, FLOAT32, set()
    for loss in (losses := iter(losses)):
        if first is None and isinstance(loss, Confusion):
            return add_up(itertools.chain([loss], losses))
        _check_mergeable(loss, first)
        first = loss if first is None or first._identity is None else first
        dtype = FLOAT64 if loss.dtype == FLOAT64 else dtype
        empties.add(loss._empty if loss._empty == loss._empty else math.nan)
        with device_of(loss._total), np.errstate(invalid="ignore"):
            for name in ("weight", "count", "invalid"):
                sums[name] = namespace(loss._total).asarray(sums.get(name, 0) + getattr(loss, name))
            part = loss._sums if loss._is_pooled else Variable(loss._total, loss._total_node)
            sums["total"] = sums.get("total", 0) + _unless_mixed(part, first, loss)
    if first is None:
        raise ValueError("merge: there are no losses to merge.")
    total, weight, reduction = sums.pop("total"), sums.pop("weight"), first._reduction
    empty = empties.pop() if empty is None and len(empties) == 1 else empty
    empty = EMPTY[is_watched(total)] if empty is None else number("empty", empty)
    settings, sums["_identity"] = Settings(reduction, empty=empty), first._identity
    with device_of(weight), np.errstate(all="ignore"):
        if first._dice and first._is_pooled:
            return table_result(first._dice, total, settings, dtype, **sums)
        value = total if reduction == "sum" else mean_value(total, weight, empty, where)
        sums |= {"_total": total.value, "weight": weight, "_total_node": total._node}
        sums |= {"_by_axis": first._by_axis, "_dice": first._dice}
        return _result(value, dtype, _settings=settings, **sums)


def _check_mergeable(loss: object, first: Loss | None) -> None:
    if not isinstance(loss, Loss):
        raise TypeError(
            f"merge: got a {type(loss).__name__}; expected Loss results, which carry their weights."
        )
    if loss._reduction == "none":
        raise ValueError("merge: reduction='none' cannot be merged. Concatenate the values.")
    if first is None:
        return
    as_arrays({"the first loss": first._total, "a later loss": loss._total})
    if first._reduction != loss._reduction:
        raise ValueError(
            f"merge: the losses mix reductions {first._reduction!r} and {loss._reduction!r}."
        )
    if first.shape != loss.shape:
        raise ShapeError(f"merge: the losses have shapes {first.shape} and {loss.shape}.")
    if first._by_axis and loss._by_axis and set(first._by_axis).isdisjoint(loss._by_axis):
        ours, theirs = (x if len(x) > 1 else x[0] for x in (first._by_axis[0], loss._by_axis[0]))
        raise ValueError(f"merge: the losses mix by_axis={ours} and by_axis={theirs}.")
    if (first._identity and loss._identity) or first._is_pooled or loss._is_pooled:
        kinds = [
            (x._dice, x._is_pooled and x._sums.shape, getattr(_weights(x), "shape", None))
            for x in (first, loss)
        ]
        if kinds[0] != kinds[1]:
            raise ValueError("merge: Dice merges only with Dice of the same options and classes.")
    if first._identity and loss._identity and first._identity != loss._identity:
        names = " and ".join(dict.fromkeys(map(str, (first._identity[0], loss._identity[0]))))
        raise ValueError(
            f"merge: the results of {names} differ in their formula or its options, so no one call "
            "would give them. To combine different losses, add them."
        )


def _weights(loss: Loss) -> Array | None:
    return getattr(loss._dice, "class_weight", None)


def _unless_mixed(part: Variable, first: Loss, loss: Loss) -> Variable:
    """A GPU cannot raise for class weights that differ, so there they give NaN."""
    if (ours := _weights(first)) is None or (theirs := _weights(loss)) is None:
        return part
    differ = ours != theirs if first._is_pooled else (ours != theirs).any()
    if isinstance(ours, np.ndarray) and differ.any():
        raise ValueError("merge: Dice merges only with Dice of the same class_weight.")
    return where(differ, np.nan, part)
