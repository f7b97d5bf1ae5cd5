"""The custom operators. Autograd and `torch.compile` see these; users call the functions.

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
from rawmask.torch._bridge import arrays_of, beside, tensor_of

CONSTANTS = ("target", "mask", "sample_weight", "class_weight", "pos_weight", "denominator")
Constants = list[Tensor | None]  # in that order


def encode(settings: dict[str, Any]) -> str:
    if torch.compiler.is_compiling():  # a number that changed between calls has become a symbol
        settings = {name: _pinned(value) for name, value in settings.items()}
    return _as_text(settings)


def _pinned(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_pinned(x) for x in value]
    return guard_scalar(value) if isinstance(value, int | float) else value


@torch.compiler.assume_constant_result
def _as_text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, default=lambda number: number.item())


_decode = functools.lru_cache(maxsize=256)(json.loads)


def _options(constants: Constants, settings: str) -> dict[str, Any]:
    return _decode(settings) | arrays_of(**dict(zip(CONSTANTS, constants, strict=True)))


def _real(*tensors: Tensor | None) -> torch.dtype:
    narrow = (torch.float16, torch.bfloat16, torch.float32)
    return torch.float32 if all(x is None or x.dtype in narrow for x in tensors) else torch.float64


@torch.library.custom_op("rawmask::loss", mutates_args=())
def loss(name: str, input: Tensor, constants: list[Tensor | None], settings: str) -> Tensor:
    with beside(input):
        result = getattr(rm, name)(**arrays_of(input=input), **_options(constants, settings))
        return tensor_of(result.value)


@loss.register_fake
def _(name: str, input: Tensor, constants: Constants, settings: str) -> Tensor:
    shape, options = list(input.shape), _decode(settings)
    if "axis" in options:
        del shape[options["axis"]]
    return input.new_empty(shape if options["reduction"] == "none" else [], dtype=_real(input))


@torch.library.custom_op("rawmask::loss_backward", mutates_args=())
def loss_backward(
    name: str, input: Tensor, constants: list[Tensor | None], settings: str, upstream: Tensor
) -> Tensor:
    """The fused pass. It moves no more of the input than a pass from saved statistics would."""
    gradient = input.new_empty(input.shape)
    with beside(input):
        getattr(rm, name)(
            **arrays_of(input=input, grad_out=gradient, _upstream=upstream),
            **_options(constants, settings),
        )
    return gradient


@loss_backward.register_fake
def _(name: str, input: Tensor, constants: Constants, settings: str, upstream: Tensor) -> Tensor:
    return input.new_empty(input.shape)


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.name, input, constants, ctx.settings = inputs
    ctx.save_for_backward(input, *constants)


def _differentiate_loss(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    input, *constants = ctx.saved_tensors
    gradient = loss_backward(ctx.name, input, constants, ctx.settings, upstream)
    return None, gradient, _no_gradients(ctx, 2), None


def _no_gradients(ctx: Any, index: int) -> Any:
    """Autograd wants a list for a list of tensors, but a bare None for one that also holds None."""
    needs = ctx.needs_input_grad[index]
    return [None] * len(needs) if isinstance(needs, list) else None


loss.register_autograd(_differentiate_loss, setup_context=_save_loss)


@torch.library.custom_op("rawmask::denominator", mutates_args=())
def denominator(constants: list[Tensor | None], settings: str, neighbour: Tensor) -> Tensor:
    with beside(neighbour):
        return tensor_of(rm.denominator(**_options(constants, settings)))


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
    """The loss, and the `wanted` gradients in at least float32. The others are empty."""
    tape, real = rm.Tape(), _real(input, linear_weight, linear_bias)
    with beside(input):
        matrices = arrays_of(input=input, linear_weight=linear_weight, linear_bias=linear_bias)
        matrices = {
            name: tape.watch(x) if is_wanted else x
            for (name, x), is_wanted in zip(matrices.items(), wanted, strict=False)
        }
        result = rm.linear_cross_entropy(
            **matrices, max_kept=max_kept, **_options(constants, settings)
        )
        gradients: list[Any] = []
        if result._node and result._node.backward:  # the tape would round them to half precision
            seed = input.new_ones([], dtype=real) if upstream is None else upstream
            gradients = list(result._node.backward(arrays_of(upstream=seed)["upstream"]))
        d_input, d_weight, d_bias = (
            input.new_empty(0, dtype=real) if x is None else tensor_of(x)
            for x in [*gradients, None, None, None][:3]
        )
        return tensor_of(result.value), d_input, d_weight, d_bias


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
    return tuple(input.new_empty(shape, dtype=_real(*matrices)) for shape in shapes)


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
