"""The `Loss` of a call whose kernels give a table of sums."""

import inspect

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import FLOAT64
from rawmask._arrays.placement import namespace
from rawmask._autodiff.tape import new_node
from rawmask._autodiff.variable import Variable
from rawmask._backends import Backend
from rawmask._losses.backward import Backward, along
from rawmask._losses.result import Loss, node_for
from rawmask._problem.call import Call
from rawmask._problem.record import INPUTS, SAVED, Summary

_RESULTS = tuple(inspect.get_annotations(Summary))[:-1]
_quietly = np.errstate(all="ignore")


def compute(call: Call, backend: Backend, watched: tuple[Variable, ...], second: bool) -> Loss:
    problem, is_additive = call.problem, call.problem.table and call.problem.table.is_additive
    length = problem.table_shape[1] if is_additive else 1
    call.allocate("results", (len(_RESULTS), length), FLOAT64)
    dtypes = {"value": problem.real, "count": np.dtype(np.int64)}
    fields = {
        name: call.arrays["results"][i].view(dtypes.get(name, FLOAT64))[:length]
        for i, name in enumerate(_RESULTS)
    }
    if is_additive:
        fields = {name: x.reshape(call.index_shape) for name, x in fields.items()}
        return _one_for_each_index(call, backend, fields, watched, second)
    return _one_for_all(call, backend, {name: x[0, ...] for name, x in fields.items()}, watched)


def _sums(call: Call, watched: tuple[Variable, ...], backward: Backward) -> Variable:
    dense = namespace(call.arrays["table"]).ascontiguousarray
    node = node_for(watched, call.problem.real, lambda x: backward.of_table(dense(x)))
    return Variable(call.arrays["table"], node)


def _one_for_each_index(
    call: Call,
    backend: Backend,
    fields: dict[str, Array],
    watched: tuple[Variable, ...],
    second: bool,
) -> Loss:
    arrays, settings, axes = call.arrays, call.settings, len(call.positions)
    by_axis, scale = call.problem.by_axis or (), fields["scale"]
    if settings.grad and settings.reduction == "mean":  # which needs each index's divisor first
        backend.count(call, call.task.formula.loss)
        operands = {name: x for name, x in arrays.items() if name in (*INPUTS, "gradient")}
        operands["upstream"] = along(scale, by_axis, axes, call.library)
        call = Call(call.task, operands, settings, call.library)
        call.is_counted = True
        for name in arrays.keys() & {*SAVED, "table", "results"}:
            call.attach(name, arrays[name])
    backend.forward(call, settings.grad, bool(watched))
    arrays.update(call.arrays)

    backward = Backward.after(call, second, bool(watched))
    of_value = _quietly(lambda upstream: backward.of_index(upstream * scale))
    return Loss(
        **{name: fields[name] for name in ("value", "weight", "count")},
        _total=fields["total"],
        _node=node_for(watched, call.problem.real, of_value),
        _total_node=node_for(watched, FLOAT64, backward.of_index),
        _sums=_sums(call, watched, backward),
        _summary=arrays["summary"],
        _task=call.task,
        _settings=settings,
        _by_axis=(by_axis, tuple(axis - axes for axis in by_axis)),
    )


def _one_for_all(
    call: Call, backend: Backend, fields: dict[str, Array], watched: tuple[Variable, ...]
) -> Loss:
    """The kernel that takes the step from the sums to the value also gives the sums' gradient."""
    arrays, settings, problem = call.arrays, call.settings, call.problem
    given = {"gradient": arrays.pop("gradient")} if "gradient" in arrays else {}
    if settings.grad or watched:
        call.allocate("table_gradient", (call.samples, *problem.table_shape), problem.real)
    backend.forward(call, False, True)
    of_sums, backward = arrays.get("table_gradient", 0), Backward.after(call, False, bool(watched))
    if settings.grad:
        backward.operands |= given
        arrays["gradient"] = backward.of_table(of_sums)[0]
    sums, table = _sums(call, watched, backward), problem.table
    if table and "class_weight" in arrays:  # a copy, because the caller may change them
        table = table.weighted(arrays["class_weight"].astype(FLOAT64))
    return Loss(
        **{name: fields[name] for name in ("value", "weight")},
        _total=fields["total"],
        _node=new_node([sums], problem.real, _quietly(lambda x: [x * of_sums])),
        _total_node=new_node([sums], FLOAT64, _quietly(lambda x: [x * fields["weight"] * of_sums])),
        _sums=sums,
        _dice=table,
        _summary=arrays["summary"],
        _task=call.task,
        _settings=settings,
    )
