"""The losses whose kernels give a table of sums: Dice, and any loss with `by_axis`."""

from typing import Any

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import FLOAT64
from rawmask._arrays.placement import namespace
from rawmask._autodiff.tape import new_node
from rawmask._autodiff.variable import Variable, is_watched
from rawmask._backends import SAVED, Backend
from rawmask._losses.backward import Backward
from rawmask._losses.calls import make_call
from rawmask._losses.overlaps import Dice
from rawmask._losses.result import Loss
from rawmask._problem.call import Call
from rawmask._problem.catalogue import Task
from rawmask._problem.layout import Shape
from rawmask._problem.options import MEANS, Settings
from rawmask._problem.record import INPUTS, SUMMARY

_RESULTS = SUMMARY.names[:-1]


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
    xp, is_dice = namespace(call.arrays["input"]), task.formula.has_overlaps
    length = 1 if is_dice else call.problem.table[1]
    call.attach("results", xp.empty((len(_RESULTS), length), FLOAT64))
    return (_dice if is_dice else _by_axis)(task, settings, backend, call, watched)


def _fields(call: Call) -> dict[str, Array]:
    """Views of the table's `results`."""
    results, dtypes = call.arrays["results"], {"value": call.problem.real, "count": np.int64}
    return {
        name: results[i].view(dtypes.get(name, FLOAT64))[: results.shape[1]]
        for i, name in enumerate(_RESULTS)
    }


def _by_axis(task: Task, settings: Settings, backend: Backend, call: Call, watched: Any) -> Loss:
    arrays, shape, fields = call.arrays, along_axis(call), _fields(call)
    scale, is_mean = fields.pop("scale").reshape(shape), settings.reduction == "mean"
    if settings.grad and is_mean:  # which needs each index's divisor first
        backend.count(call, task.formula.loss)
        operands = {name: x for name, x in arrays.items() if name in (*INPUTS, "gradient")}
        call = make_call(task, operands | {"upstream": scale}, settings)
        call.is_counted = True
        for name in arrays.keys() & {*SAVED, "table", "results"}:
            call.attach(name, arrays[name])
    backend.forward(call, settings.grad, bool(watched))
    arrays.update(call.arrays)

    del fields["divisor"]
    fields["_by_axis"] = call.problem.by_axis, (call.problem.by_axis or 0) - len(shape)
    loss = Loss(**fields, _summary=arrays["summary"], _reduction=settings.reduction)
    if watched:
        backward = Backward(task, settings, backend, call, is_watched(watched[1]))
        spread = np.errstate(all="ignore")(lambda upstream: upstream.reshape(shape) * scale)
        loss._node = new_node(watched, call.problem.real, lambda x: backward(spread(x)))
        loss._total_node = new_node(watched, FLOAT64, lambda x: backward(x.reshape(shape)))
    return loss


def _dice(task: Task, settings: Settings, backend: Backend, call: Call, watched: Any) -> Loss:
    arrays, real, xp = call.arrays, call.problem.real, namespace(call.arrays["input"])
    given = {"gradient": arrays.pop("gradient")} if "gradient" in arrays else {}
    if settings.grad or watched:
        call.attach("slopes", xp.empty((call.samples, *call.problem.table), real))
    backend.forward(call, False, True)
    slopes, backward = arrays.pop("slopes", None), Backward(task, settings, backend, call, False)

    def pull_back(of_table: Array) -> list[Array]:
        of_table = xp.ascontiguousarray(of_table)
        return [backward.run(task, backward.operands | given, table=of_table)["gradient"]]

    if settings.grad:
        (arrays["gradient"],) = pull_back(slopes)
    overlaps = Variable(arrays["table"], new_node(watched[:1], real, pull_back))
    fields = {name: x[0, ...] for name, x in _fields(call).items()}
    return Loss(
        **{name: fields[name] for name in ("value", "total", "weight")},
        _node=new_node([overlaps], real, np.errstate(all="ignore")(lambda x: [x * slopes])),
        _total_node=new_node([overlaps], FLOAT64, lambda x: [x * fields["divisor"] * slopes]),
        _summary=arrays["summary"],
        _reduction=settings.reduction,
        _dice=Dice.of_task(task, call.problem.table[1]) if settings.reduction == "mean" else None,
        _overlaps=overlaps,
    )
