"""A loss's forward and backward pass on tensors. Eager calls and the operators both end here."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rawmask._arrays.errors import BackendError
from rawmask._backends import Backend, choose_backend, saved_arrays
from rawmask._losses.calls import REFUSALS, named
from rawmask._losses.layer import FACTORS
from rawmask._losses.linear_call import LinearCall
from rawmask._problem.call import Call, Described, describe
from rawmask._problem.catalogue import CATALOGUE, Task, task_for
from rawmask._problem.options import VALUE_OPTIONS, Settings, check_options
from rawmask._problem.record import MAX_AXES, WORD_OF
from rawmask.torch import _bridge as bridge

Tensors = dict[str, Tensor]  # by their names in the CALL record
Arguments = Mapping[str, Any]  # all that are no tensors

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


def real_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float32 if _FLOATS - {torch.float64} >= set(dtypes) else torch.float64


def outputs_of(
    shape: Sequence[int],
    dtype: torch.dtype,
    is_on_host: bool,
    axis: int | None,
    reduction: str,
    for_backward: bool,
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """For such an input: the shape and type of the value, and of what a backward pass needs."""
    positions, real = list(shape), real_dtype(dtype)
    classes = 0 if axis is None else positions.pop(axis)
    outputs: dict[str, Any] = (
        {"values": (tuple(positions), real)} if reduction == "none" else {"value": ((), real)}
    )
    if for_backward:
        sequences = positions[0] if reduction == "sequence_mean" else None
        saved = saved_arrays(
            math.prod(positions), classes, sequences, bridge.numpy_dtype(real), is_on_host, 4
        )
        outputs |= {name: ((n,), bridge.torch_dtype(kind)) for name, (n, kind) in saved.items()}
    return outputs


_cached_outputs = functools.lru_cache(maxsize=512)(outputs_of)  # a symbolic shape has no hash


class LossOnTensors:
    """A loss with its checked arguments. The backends get nothing but the tensors' addresses."""

    def __init__(self, name: str, arguments: Arguments, has_denominator: bool) -> None:
        try:
            self.name, self.task = name, task_for(CATALOGUE[name], arguments)
            self.settings = _settings(arguments, has_denominator)
        except REFUSALS as error:
            raise named(name, error) from None

    def forward(self, tensors: Tensors, for_backward: bool) -> Tensors:
        """The value first, and then what a backward pass needs."""
        input = tensors["input"]
        call, backend = self._call(tensors)
        kind = input.shape, input.dtype, backend.name == "cpu", self.task.axis
        outputs = {}
        for name, (shape, dtype) in _cached_outputs(
            *kind, self.settings.reduction, for_backward
        ).items():
            outputs[name] = input.new_empty(shape, dtype=dtype)
        _attach(call, outputs)
        with bridge.beside(input):
            backend.forward(call, False, for_backward)
        return outputs

    def backward(self, tensors: Tensors, saved: Tensors, upstream: Tensor) -> Tensor:
        """One launch, which counts nothing."""
        input = tensors["input"]
        gradient = torch.empty_like(input, memory_format=torch.contiguous_format)
        call, backend = self._call({**tensors, "upstream": upstream, "gradient": gradient})
        _attach(call, saved)
        with bridge.beside(input):
            backend.backward(call)
        return gradient

    def _call(self, tensors: Tensors) -> tuple[Call, Backend]:
        task, gpu, specs, loadable = self.task, bridge.gpu_of(tensors["input"]), [], {}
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
                if not is_usual or len(strides) > MAX_AXES or tensor.is_neg():
                    tensor = _loadable(name, tensor)
                    dtype, strides = tensor.dtype, tensor.stride()
                loadable[name] = tensor
                specs.append((name, tensor.shape, strides, dtype))
            call = Call(_describe(task, self.settings.reduction, *specs), self.settings, {})
            backend = choose_backend(self.settings.backend, gpu is None, task.formula)
        except REFUSALS as error:
            raise named(self.name, error) from None
        call.has_denominator = "denominator" in tensors
        _attach(call, loadable)
        return call, backend


def _settings(arguments: Arguments, has_denominator: bool) -> Settings:
    return check_options(_options(arguments, () if has_denominator else None), VALUE_OPTIONS, {})


def _options(arguments: Arguments, denominator: Any) -> dict[str, Any]:
    options = {name: arguments[name] for name in VALUE_OPTIONS.intersection(arguments)}
    return options if denominator is None else options | {"denominator": denominator}


def _loadable(name: str, tensor: Tensor) -> Tensor:
    """`tensor`, or a copy of it if the kernels cannot read it as it lies."""
    if tensor.is_complex():
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected real numbers.")
    if tensor.dtype not in _FLOATS and (name == "input" or tensor.is_floating_point()):
        tensor = tensor.double()
    if tensor.dim() > MAX_AXES and 0 not in tensor.stride():
        tensor = tensor.contiguous()
    return tensor.resolve_neg()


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
    tensors: Tensors,
    arguments: Arguments,
    wanted: Sequence[bool],
    upstream: Tensor | None,
    max_kept: int | None,
) -> list[Tensor]:
    """The loss, and the `wanted` factors' gradients in at least float32. The others are empty."""
    input, task = tensors["input"], task_for(CATALOGUE["cross_entropy"], arguments)
    with bridge.beside(input):
        arrays = bridge.arrays_of(tensors)
        options = _options(arguments, arrays.pop("denominator", None))
        call = LinearCall(
            task, arrays, options, max_kept, functools.partial(bridge.multiply, input)
        )
        names = [name for name, is_wanted in zip(FACTORS, wanted, strict=True) if is_wanted]
        loss, gradients = call.run(names, None if upstream is None else bridge.array_of(upstream))
        value = bridge.tensor_of(loss.value, input)
        return [
            value,
            *(
                bridge.tensor_of(gradients[name], input) if name in names else value.new_empty(0)
                for name in FACTORS
            ),
        ]
