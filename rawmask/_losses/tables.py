"""The losses whose kernels give a table of sums: Dice, and any loss with `by_axis`."""

from typing import Any

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import FLOAT64
from rawmask._arrays.placement import namespace
from rawmask._autodiff.tape import Tape, new_node
from rawmask._autodiff.variable import Variable, is_watched
from rawmask._backends import SAVED, Backend, table_of
from rawmask._losses.backward import Backward
from rawmask._losses.calls import make_call
from rawmask._losses.overlaps import Dice
from rawmask._losses.result import Loss, dice_result, mean_value
from rawmask._problem.call import Call
from rawmask._problem.catalogue import Task
from rawmask._problem.layout import Shape
from rawmask._problem.options import MEANS, Settings
from rawmask._problem.record import COUNT, INPUTS, TOTAL, WEIGHT, summary_field


def checked(task: Task, settings: Settings, has_denominator: bool) -> Task:
    """The task with its `by_axis`."""
    if not task.formula.has_overlaps:
        return task._replace(by_axis=settings.by_axis)
    if settings.reduction not in MEANS:
        raise ValueError(
            f"reduction is {settings.reduction!r}, but Dice is no sum over positions; "
            "expected 'mean' or 'sequence_mean'."
        )
    if has_denominator or settings.denominator >= 0 or settings.by_axis is not None:
        raise ValueError("Dice takes neither denominator nor by_axis. To pool batches, use merge.")
    return task


def along_axis(call: Call) -> Shape:
    """The shape in which a value for each index broadcasts over the positions."""
    return tuple(n if axis == call.problem.by_axis else 1 for axis, n in enumerate(call.positions))


def compute(task: Task, settings: Settings, backend: Backend, call: Call, watched: Any) -> Loss:
    with np.errstate(all="ignore"):
        return (_dice if task.formula.has_overlaps else _by_axis)(
            task, settings, backend, call, watched
        )


def _by_axis(task: Task, settings: Settings, backend: Backend, call: Call, watched: Any) -> Loss:
    arrays, shape, xp = call.arrays, along_axis(call), namespace(call.arrays["input"])
    table = table_of(call, xp.zeros)[0]
    divisor = table[WEIGHT] if settings.reduction == "mean" else xp.ones(table.shape[1])
    if call.has_denominator:
        given = arrays.get("denominator")
        divisor = xp.zeros(table.shape[1]) + (
            settings.denominator if given is None else given.reshape(())
        )

    def spread(upstream: Any) -> Array:
        return xp.where(divisor == 0, 0, upstream / divisor).reshape(shape)

    if settings.grad:  # which needs each index's divisor first
        is_counted = settings.reduction == "mean" and not call.has_denominator
        if is_counted:
            backend.count(call, task.formula.loss)
        operands = {name: x for name, x in arrays.items() if name in (*INPUTS, "gradient")}
        call = make_call(task, operands | {"upstream": spread(1)}, settings)
        call.is_counted = is_counted
        for name in arrays.keys() & {*SAVED, "table"}:
            call.attach(name, arrays[name])
    backend.forward(call, settings.grad, bool(watched))
    arrays.update(call.arrays)

    total, real = table[TOTAL], call.problem.real
    loss = Loss(
        value=mean_value(total, divisor, settings.empty).astype(real),
        total=total,
        weight=table[WEIGHT],
        count=table[COUNT].astype(np.int64),
        invalid=summary_field(arrays["summary"], "invalid"),
        _reduction=settings.reduction,
        _divisor=divisor,
    )
    if watched:
        backward = Backward(task, settings, backend, call, is_watched(watched[1]))
        loss._node = new_node(
            watched, real, np.errstate(all="ignore")(lambda x: backward(spread(x)))
        )
    return loss


def _dice(task: Task, settings: Settings, backend: Backend, call: Call, watched: Any) -> Loss:
    arrays, real = call.arrays, call.problem.real
    table = table_of(call, namespace(arrays["input"]).zeros)
    given = {"gradient": arrays.pop("gradient")} if "gradient" in arrays else {}
    backend.forward(call, False, True)
    backward = Backward(task, settings, backend, call, False)

    def pull_back(upstream: Array) -> list[Array]:
        of_table = namespace(upstream).ascontiguousarray(upstream.astype(real))
        return [backward.run(task, backward.operands | given, table=of_table)["gradient"]]

    tape = Tape()
    overlaps = (
        tape.watch(table)
        if settings.grad
        else Variable(table, new_node(watched[:1], FLOAT64, pull_back))
    )
    counts = {name: summary_field(arrays["summary"], name) for name in ("count", "invalid")}
    loss = dice_result(Dice.of(task), overlaps, settings.reduction, settings.empty, real, **counts)
    if settings.grad:
        (arrays["gradient"],) = pull_back(tape.gradient(loss, overlaps, settings.grad_scale))
        return loss.__copy__()
    return loss
