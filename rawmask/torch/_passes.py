"""A loss's forward and backward pass on tensors. Eager calls and the operators both end here."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rawmask._arrays.errors import BackendError, DataError, warn
from rawmask._backends import Backend, choose_backend, saved_arrays
from rawmask._losses import tables
from rawmask._losses.backward import with_second_gradient
from rawmask._losses.calls import REFUSALS, named, warn_of_traps
from rawmask._losses.layer import FACTORS
from rawmask._losses.linear_call import LinearCall
from rawmask._problem.call import Call, Described, describe
from rawmask._problem.catalogue import CATALOGUE, PARAMETERS, Formula, Task, task_for
from rawmask._problem.options import VALUE_OPTIONS, Settings, check_options
from rawmask._problem.record import INDEX_FIELDS, MAX_AXES, OVERLAPS, STATS, TOTAL, WORD_OF
from rawmask.torch import _bridge as bridge

Tensors = dict[str, Tensor]  # by their names in the CALL record
Arguments = Mapping[str, Any]  # all that are no tensors

FORMULAS = dict(CATALOGUE)  # and those of users

_OPTIONS = VALUE_OPTIONS | {"by_axis"}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def real_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float32 if _FLOATS - {torch.float64} >= set(dtypes) else torch.float64


def new_like(formula: Formula, input: Tensor, dtype: torch.dtype) -> Tensor:
    """A pointwise loss keeps a channels-last layout, so that it can move whole vectors."""
    layout = _CHANNELS_LAST.get(input.dim()) if formula.kind == "pointwise" else None
    if layout is None or not input.is_contiguous(memory_format=layout):
        layout = torch.contiguous_format
    return torch.empty_like(input, dtype=dtype, memory_format=layout)


def register(formula: Formula) -> str:
    """An operator's arguments are plain values, so a user's formula goes by a name of its own."""
    name = formula.loss
    while name in FORMULAS:
        name += "'"
    FORMULAS[name] = formula
    return name


def outputs_of(
    formula: Formula,
    shape: Sequence[int],
    dtype: torch.dtype,
    is_on_host: bool,
    axis: int | None,
    by_axis: int | None,
    reduction: str,
    for_backward: bool,
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """For such an input: the shape and type of the result, and of what a backward pass needs."""
    positions, real = list(shape), real_dtype(dtype)
    classes = 0 if axis is None or formula.kind == "pointwise" else positions.pop(axis)
    sequences = positions[0] if reduction == "sequence_mean" else None
    outputs: dict[str, Any] = {"value": ((), real)}
    if formula.has_overlaps:
        samples, sequences = 1 if sequences is None else sequences, None
        outputs = {"table": ((samples, OVERLAPS, shape[axis or 0]), torch.float64)}
    elif by_axis is not None:
        outputs = {"table": ((1, INDEX_FIELDS, positions[by_axis]), torch.float64)}
    elif reduction == "none":
        outputs = {"values": ((len(STATS),) * formula.has_entropy + tuple(positions), real)}
    if for_backward:
        size, kind = math.prod(positions), bridge.numpy_dtype(real)
        saved = saved_arrays(size, classes, sequences, kind, is_on_host, formula.saved_fields)
        outputs |= {name: ((n,), bridge.torch_dtype(kind)) for name, (n, kind) in saved.items()}
    return outputs


_cached_outputs = functools.lru_cache(maxsize=512)(outputs_of)  # a symbolic shape has no hash


def in_users_words(error: Exception, arguments: Arguments, name: str | None = None) -> Exception:
    """PyTorch's `weight`, for one, has another name inside."""
    if name and type(error) is not DataError:
        named(name, error)
    if alias := arguments.get("alias"):
        error.args = (re.sub(rf"\b{alias[0]}\b(?!=)", alias[1], str(error)),)
    return error


class LossOnTensors:
    """A loss with its checked arguments. The backends get nothing but the tensors' addresses."""

    def __init__(self, name: str, arguments: Arguments, has_denominator: bool) -> None:
        self.name, self.arguments, formula = name, arguments, FORMULAS[name]
        try:
            task, self.settings = (
                task_for(formula, arguments),
                _settings(arguments, has_denominator),
            )
            if formula.is_soft and arguments.get("label_smoothing"):
                smoothing = PARAMETERS["label_smoothing"].checked(arguments["label_smoothing"])
                task = task._replace(parameters=(smoothing,))
            if self.settings.by_axis is not None or formula.has_overlaps:
                task = tables.checked(task, self.settings, has_denominator)
        except REFUSALS as error:
            raise in_users_words(error, arguments, name) from None
        self.task = task

    def forward(self, tensors: Tensors, for_backward: bool) -> Tensors:
        """The result first, and then what a backward pass needs."""
        input, task, settings = tensors["input"], self.task, self.settings
        given = {}
        if settings.reduction == "none" and task.axis is None:
            given["values"] = new_like(task.formula, input, real_dtype(input.dtype))
        call, backend = self._call(task, tensors, **given)
        if call.problem.warning or settings.reduction == "sequence_mean":
            weights = (
                call.arrays.get("sample_weight") if settings.reduction == "sequence_mean" else None
            )
            is_readable = weights is not None and backend.name == "cpu"
            warn_of_traps(self.name, call, bridge.array_of(weights) if is_readable else None)
        if warning := self.arguments.get("warning"):
            warn(f"{self.name}: {warning}")
        kind = task.formula, input.shape, input.dtype, backend.name == "cpu"
        axes = task.by_axis if task.axis is None else task.axis, settings.by_axis
        outputs = {}
        for name, (shape, dtype) in _cached_outputs(
            *kind, *axes, settings.reduction, for_backward
        ).items():
            outputs[name] = given[name] if name in given else input.new_empty(shape, dtype=dtype)
        _attach(call, outputs)
        try:
            with bridge.beside(input):
                if "table" in outputs:
                    call.attach("table", bridge.array_of(outputs["table"].zero_()))
                backend.forward(call, False, for_backward)
        except DataError as error:
            raise in_users_words(error, self.arguments) from None
        return outputs

    def backward(
        self, tensors: Tensors, saved: Tensors, upstream: Tensor, wants_second: bool
    ) -> list[Tensor]:
        """The input's gradient, and perhaps the `second_input`'s. It counts nothing."""
        task, formula, input = self.task, self.task.formula, tensors["input"]
        if formula.has_overlaps:
            upstream = _loadable("upstream", upstream)
            saved = saved | {"table": upstream.to(real_dtype(input.dtype)).contiguous()}
        elif task.by_axis is not None:
            positions = input.dim() - (task.axis is not None)
            shape = [
                upstream.shape[2] if i == task.by_axis % positions else 1 for i in range(positions)
            ]
            tensors = tensors | {"upstream": upstream[0, TOTAL].reshape(shape)}
        else:
            tensors = tensors | {"upstream": upstream}
        if not wants_second:
            return [self._gradient(task, tensors, saved)]
        if formula.kind == "pairs":  # which is symmetric
            swapped = tensors | {"input": tensors["target"], "target": input}
            return [self._gradient(task, x, saved) for x in (tensors, swapped)]
        second, values = (
            tensors[formula.second_input or ""],
            new_like(formula, input, real_dtype(input.dtype)),
        )
        gradient = self._gradient(with_second_gradient(task), tensors, saved | {"values": values})
        if second.shape != input.shape:
            values = values.sum_to_size(second.shape).contiguous()
        return [gradient, values.to(second.dtype)]

    def _gradient(self, task: Task, tensors: Tensors, saved: Tensors) -> Tensor:
        input = tensors["input"]
        dtype = input.dtype if input.dtype in _FLOATS else torch.float64
        gradient = new_like(task.formula, input, dtype)
        call, backend = self._call(task, tensors, gradient=gradient)
        _attach(call, saved)
        with bridge.beside(input):
            backend.backward(call)
        return gradient

    def _call(self, task: Task, tensors: Tensors, **outputs: Tensor) -> tuple[Call, Backend]:
        gpu, specs, loadable = bridge.gpu_of(tensors["input"]), [], {}
        if task.sentinels and "target" not in tensors:  # without a target, the input holds them
            tensors = {**tensors, "target": tensors["input"]}
        try:
            for name, tensor in tensors.items():
                if bridge.gpu_of(tensor) != gpu:
                    raise BackendError(
                        f"input is on {tensors['input'].device} but {name} is on {tensor.device}."
                    )
                dtype, strides = tensor.dtype, tensor.stride()
                is_usual = dtype in _FLOATS or (dtype is torch.int64 and name != "input")
                if not is_usual or len(strides) > MAX_AXES or bridge.is_lazy(tensor):
                    tensor = _loadable(name, tensor)
                    dtype, strides = tensor.dtype, tensor.stride()
                loadable[name] = tensor
                specs.append((name, tensor.shape, strides, dtype))
            for name, output in outputs.items():
                loadable[name] = output
                specs.append((name, output.shape, output.stride(), output.dtype))
            call = Call(_describe(task, self.settings.reduction, *specs), self.settings, {})
            backend = choose_backend(self.settings.backend, gpu is None, task.formula)
        except REFUSALS as error:
            raise in_users_words(error, self.arguments, self.name) from None
        call.has_denominator = "denominator" in tensors
        _attach(call, loadable)
        return call, backend


def _settings(arguments: Arguments, has_denominator: bool) -> Settings:
    return check_options(_options(arguments, () if has_denominator else None), _OPTIONS, {})


def _options(arguments: Arguments, denominator: Any) -> dict[str, Any]:
    options = {name: arguments[name] for name in _OPTIONS.intersection(arguments)}
    return options if denominator is None else options | {"denominator": denominator}


def _loadable(name: str, tensor: Tensor) -> Tensor:
    """`tensor`, or a copy of it if the kernels cannot read it as it lies."""
    if tensor.is_complex():
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected real numbers.")
    if tensor.dtype not in _FLOATS and (name == "input" or tensor.is_floating_point()):
        tensor = tensor.double()
    if tensor.dim() > MAX_AXES and 0 not in tensor.stride():
        tensor = tensor.contiguous()
    return tensor.clone() if bridge.is_lazy(tensor) else tensor


@functools.lru_cache(maxsize=512)
def _describe(task: Task, reduction: str, *tensors: Any) -> Described:
    specs = []
    for name, shape, strides, torch_dtype in tensors:
        dtype = bridge.numpy_dtype(torch_dtype)
        specs.append((name, tuple(shape), tuple(x * dtype.itemsize for x in strides), dtype))
    return describe(task, reduction, *specs)


def _attach(call: Call, tensors: Tensors) -> None:
    call.arrays.update(tensors)
    for name, tensor in tensors.items():
        call.record[WORD_OF[name]] = tensor.data_ptr() or bridge.no_address(tensor)


def linear(
    name: str,
    tensors: Tensors,
    arguments: Arguments,
    wanted: Sequence[bool],
    upstream: Tensor | None,
    max_kept: int | None,
) -> list[Tensor]:
    """The loss; the `wanted` factors' gradients, or empty tensors; and what those reach."""
    input = tensors["input"]
    names = [key for key, is_wanted in zip(FACTORS, wanted, strict=True) if is_wanted]
    with bridge.beside(input):
        arrays = bridge.arrays_of(tensors)
        options = _options(arguments, arrays.pop("denominator", None))
        try:
            task, multiply = (
                task_for(CATALOGUE[name], arguments),
                functools.partial(bridge.multiply, input),
            )
            call = LinearCall(task, arrays, options, max_kept, multiply)
            loss, gradients = call.run(
                names, None if upstream is None else bridge.array_of(upstream)
            )
        except REFUSALS as error:
            raise in_users_words(error, arguments) from None
        value = bridge.tensor_of(loss.value, input)
        finished = call.projection.finish(gradients, dict.fromkeys(names, call.projection.real))
        found = {key: bridge.tensor_of(x, input) for key, x in finished.items()}
        reached = [bridge.tensor_of(x, input) for x in call.projection.reached()]
        return [value, *(found.get(key, value.new_empty(0)) for key in FACTORS), *reached]
