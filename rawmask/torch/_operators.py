"""How autograd and `torch.compile` see a loss: as a custom operator, or as a lighter `Function`.

An operator's arguments must be tensors or plain values, so the options that are not tensors
travel as `settings`: JSON text, which a compiled graph holds as a constant.
"""

import functools
import json
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

import rawmask as rm
from rawmask._problem.record import PARAMETER_ARRAYS
from rawmask.torch import _bridge as bridge
from rawmask.torch._passes import Arguments, LossOnTensors, Tensors, linear, outputs_of, real_dtype

CONSTANTS = ("target", "mask", "sample_weight", "class_weight", *PARAMETER_ARRAYS, "denominator")
Constants = list[Tensor | None]  # in that order
_PLAIN = {Tensor, torch.nn.Parameter}


def apply(name: str, input: Tensor, constants: Tensors, arguments: Arguments) -> Tensor:
    for_backward = input.requires_grad and torch.is_grad_enabled()
    if not _runs_at_once(input, *constants.values()):
        return loss(name, input, in_order(constants), encode(arguments), for_backward)[0]
    passes = LossOnTensors(name, arguments, "denominator" in constants)
    if for_backward:
        return _EagerLoss.apply(input, (passes, constants, arguments))
    (value,) = passes.forward({"input": input, **constants}, False).values()
    return value


def _runs_at_once(*tensors: Tensor) -> bool:
    """An operator costs more than a small loss, and only tracers and subclasses need one."""
    return not (
        torch.compiler.is_compiling()
        or not _PLAIN.issuperset(map(type, tensors))
        or tensors[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


class _EagerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, rest: tuple[LossOnTensors, Tensors, Arguments]) -> Tensor:
        passes, constants, arguments = rest
        tensors = {"input": input, **constants}
        saved = passes.forward(tensors, True)
        value = saved.pop(next(iter(saved)))
        ctx.save_for_backward(*tensors.values())
        ctx.rest = passes, list(tensors), saved, arguments
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        passes, names, saved, arguments = ctx.rest
        tensors = dict(zip(names, ctx.saved_tensors, strict=True))
        # With create_graph, the operator's result refuses to be differentiated.
        if _runs_at_once(upstream) and not torch.is_grad_enabled():
            return passes.backward(tensors, saved, upstream), None
        constants, settings = in_order(tensors), encode(arguments)
        return loss_backward(
            passes.name, tensors["input"], constants, settings, list(saved.values()), upstream
        ), None


def in_order(tensors: Tensors) -> Constants:
    return [tensors.get(name) for name in CONSTANTS]


def _by_name(constants: Constants, **first: Tensor | None) -> Tensors:
    tensors = first | dict(zip(CONSTANTS, constants, strict=True))
    return {name: x for name, x in tensors.items() if x is not None}


def encode(settings: Arguments) -> str:
    if torch.compiler.is_compiling():  # a number that changed between calls has become a symbol
        settings = {name: _pinned(value) for name, value in settings.items()}
    return _as_text(settings)


def _pinned(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_pinned(x) for x in value]
    return guard_scalar(value) if isinstance(value, int | float) else value


@torch.compiler.assume_constant_result
def _as_text(settings: Arguments) -> str:
    return json.dumps(settings, default=lambda number: number.item())


_decode = functools.lru_cache(maxsize=256)(json.loads)


@torch.library.custom_op("rawmask::loss", mutates_args=())
def loss(
    name: str, input: Tensor, constants: list[Tensor | None], settings: str, for_backward: bool
) -> list[Tensor]:
    tensors = _by_name(constants, input=input)
    passes = LossOnTensors(name, _decode(settings), "denominator" in tensors)
    return list(passes.forward(tensors, for_backward).values())


@loss.register_fake
def _(
    name: str, input: Tensor, constants: Constants, settings: str, for_backward: bool
) -> list[Tensor]:
    outputs = _outputs(input, settings, for_backward).values()
    return [input.new_empty(shape, dtype=dtype) for shape, dtype in outputs]


def _outputs(input: Tensor, settings: str, for_backward: bool) -> dict[str, Any]:
    arguments, is_on_host = _decode(settings), not input.is_meta and bridge.gpu_of(input) is None
    return outputs_of(
        input.shape,
        input.dtype,
        is_on_host,
        arguments.get("axis"),
        arguments["reduction"],
        for_backward,
    )


@torch.library.custom_op("rawmask::loss_backward", mutates_args=())
def loss_backward(
    name: str,
    input: Tensor,
    constants: list[Tensor | None],
    settings: str,
    saved: list[Tensor],
    upstream: Tensor,
) -> Tensor:
    tensors, (_, *names) = _by_name(constants, input=input), _outputs(input, settings, True)
    passes = LossOnTensors(name, _decode(settings), "denominator" in tensors)
    contiguous = {key: x.contiguous() for key, x in zip(names, saved, strict=True)}
    return passes.backward(tensors, contiguous, upstream)


@loss_backward.register_fake
def _(name: str, input: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape)


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.name, input, constants, ctx.settings, _ = inputs
    ctx.save_for_backward(input, *constants, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate_loss(ctx: Any, upstreams: list[Tensor]) -> tuple[Any, ...]:
    input, *rest = ctx.saved_tensors
    constants, saved = rest[: len(CONSTANTS)], rest[len(CONSTANTS) :]
    if not saved:  # a graph that was traced without gradients is now run with them
        saved = loss(ctx.name, input.detach(), constants, ctx.settings, True)[1:]
    gradient = loss_backward(ctx.name, input, constants, ctx.settings, saved, upstreams[0])
    return None, gradient, _no_gradients(ctx, 2), None, None


def _no_gradients(ctx: Any, index: int) -> Any:
    """Autograd wants a list for a list of tensors, but a bare None for one that also holds None."""
    needs = ctx.needs_input_grad[index]
    return [None] * len(needs) if isinstance(needs, list) else None


loss.register_autograd(_differentiate_loss, setup_context=_save_loss)


@torch.library.custom_op("rawmask::denominator", mutates_args=())
def denominator(constants: list[Tensor | None], settings: str, neighbour: Tensor) -> Tensor:
    with bridge.beside(neighbour):
        arrays = bridge.arrays_of(_by_name(constants))
        return bridge.tensor_of(rm.denominator(**arrays, **_decode(settings)), neighbour)


@denominator.register_fake
def _(constants: Constants, settings: str, neighbour: Tensor) -> Tensor:
    return neighbour.new_empty([], dtype=torch.float64)


@torch.library.custom_op("rawmask::linear_loss", mutates_args=())
def linear_loss(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    constants: list[Tensor | None],
    settings: str,
    wanted: list[bool],
    upstream: Tensor | None,
    max_kept: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors = _by_name(constants, input=input, linear_weight=linear_weight, linear_bias=linear_bias)
    return tuple(linear(tensors, _decode(settings), wanted, upstream, max_kept))


@linear_loss.register_fake
def _(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Any,
    constants: Constants,
    settings: str,
    wanted: list[bool],
    upstream: Any,
    max_kept: int | None,
) -> tuple[Tensor, ...]:
    shapes = [input.shape[:-1] if _decode(settings)["reduction"] == "none" else []]
    matrices = input, linear_weight, linear_bias
    shapes += [x.shape if is_wanted else [0] for x, is_wanted in zip(matrices, wanted, strict=True)]
    real = real_dtype(*(x.dtype for x in matrices if x is not None))
    return tuple(input.new_empty(shape, dtype=real) for shape in shapes)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *matrices, constants, ctx.settings, wanted, _, ctx.max_kept = inputs
    ctx.dtypes = [None if x is None else x.dtype for x in matrices]
    ctx.has_gradients = any(wanted)
    ctx.save_for_backward(*(output[1:] if ctx.has_gradients else (*matrices, *constants)))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate_linear(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Any, ...]:
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative: leave create_graph off.")
    if ctx.has_gradients:
        gradients = [x * upstream for x in saved]
    else:
        gradients = linear_loss(
            *saved[:3], list(saved[3:]), ctx.settings, wanted, upstream, ctx.max_kept
        )[1:]
    cast = (
        x.to(dtype) if is_wanted else None
        for x, dtype, is_wanted in zip(gradients, ctx.dtypes, wanted, strict=True)
    )
    return *cast, _no_gradients(ctx, 3), None, None, None, None


linear_loss.register_autograd(_differentiate_linear, setup_context=_save_linear)
