"""From a function's arguments to an operator call: checks, divisor and process group."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from rawmask._problem.catalogue import CATALOGUE
from rawmask._problem.options import MEANS
from rawmask._problem.record import PARAMETER_ARRAYS
from rawmask.torch import _operators as operators

_OPTIONS = ("mask", "sample_weight", "denominator", "empty", "backend", "group")
_COUNTING = ("ignore_index", "ignore_value", "reduction")


def require_tensors(name: str, **arguments: Any) -> None:
    for key, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{name}: {key} is {type(value).__name__}; expected a tensor. "
                f"For other arrays, use rawmask.{name}."
            )


def run(name: str, input: Tensor, own: dict[str, Any], options: dict[str, Any]) -> Tensor:
    """`own` holds the loss's own arguments, and `options` the keywords that all losses take."""
    require_tensors(name, input=input, target=own.get("target", input))
    _refuse_forward_mode(name, input, *own.values(), *options.values())
    if "axis" in own:
        input, own = _with_classes_last(input, own)
    constants, settings, factor = _prepare(name, input, own, options)
    value = operators.apply(name, input, constants, settings)
    return value if factor == 1 else value * factor


def run_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, own: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    name = "linear_cross_entropy"
    _refuse_forward_mode(name, input, weight, bias, *own.values(), *options.values())
    max_kept = own.pop("max_kept")  # it may change with every batch, so it is no setting
    constants, settings, factor = _prepare(name, input, own, options)
    # A reduced loss's gradients are computed with it, while each chunk's logits exist.
    eager = torch.is_grad_enabled() and own["reduction"] != "none"
    wanted = [eager and x is not None and x.requires_grad for x in (input, weight, bias)]
    value, *_ = operators.linear_loss(
        input,
        weight,
        bias,
        operators.in_order(constants),
        operators.encode(settings),
        wanted,
        None,
        max_kept,
    )
    return value if factor == 1 else value * factor


def _with_classes_last(input: Tensor, own: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """Undo a `logits.transpose(1, 2)`, so that the gradient gets contiguous rows too."""
    axis, target = own["axis"], own["target"]
    is_valid = axis is not None and -input.dim() <= axis < input.dim()
    if not is_valid or axis % input.dim() == input.dim() - 1 or input.stride(axis) != 1:
        return input, own
    if target.shape == input.shape:
        target = target.movedim(axis, -1)
    return input.movedim(axis, -1), own | {"target": target, "axis": -1}


def _refuse_forward_mode(name: str, *arguments: Any) -> None:
    """PyTorch would give a custom operator's result a tangent of 0, without a word."""
    if torch.compiler.is_compiling() or forward_ad._current_level < 0:
        return
    for argument in arguments:
        if isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None:
            raise NotImplementedError(f"{name} has no forward-mode derivative. Use backward().")


def _prepare(
    name: str, input: Tensor, own: dict[str, Any], options: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any], int]:
    """The operator's tensors and settings, and what to multiply its value by."""
    for option in options:
        if option not in _OPTIONS:
            raise TypeError(f"{name}: unknown option {option!r}. It takes {', '.join(_OPTIONS)}.")
    arguments = own | options
    group, uncounted = arguments.pop("group", None), arguments.pop("uncounted_weight", None)
    tensors = {}
    for key in operators.CONSTANTS:
        if (value := arguments.pop(key, None)) is not None:
            tensors[key] = _constant(name, key, value, input)
    reduction, factor = arguments["reduction"], 1

    if group is not None and (reduction == "none" or "denominator" in tensors):
        raise ValueError(f"{name}: group= goes with neither reduction='none' nor denominator=.")
    if uncounted is not None and reduction == "sequence_mean":
        raise ValueError(
            f"{name}: with reduction='sequence_mean', pass sample_weight=, not weight=."
        )
    needs_own_divisor = group is not None or uncounted is not None
    if needs_own_divisor and reduction in MEANS and "denominator" not in tensors:
        tensors["denominator"] = _count(name, input, tensors, arguments)
    if group is not None:
        # DistributedDataParallel averages the ranks' gradients, which this undoes.
        factor = torch.distributed.get_world_size(group)
        if reduction in MEANS:
            torch.distributed.all_reduce(tensors["denominator"], group=group)
    if uncounted is not None:
        weight, counted = _constant(name, "weight", uncounted, input), tensors.get("sample_weight")
        tensors["sample_weight"] = weight if counted is None else weight * counted
    return tensors, arguments, factor


def _constant(name: str, key: str, value: Any, input: Tensor) -> Any:
    if not isinstance(value, Tensor):
        if isinstance(value, int | float | np.number):  # a fill, so the host need not wait
            if value < 0:
                raise ValueError(f"{name}: {key} is {value}; expected 0 or more.")
            return input.new_full([], value, dtype=torch.float64)
        # Through NumPy, because PyTorch would round a list of floats to float32.
        value = np.array(value) if isinstance(value, list | tuple) else value
        return torch.as_tensor(value, device=input.device)
    if value.requires_grad and torch.is_grad_enabled() and key != "mask":
        raise TypeError(
            f"{name}: {key} requires a gradient, but rawmask has none for it. Pass {key}.detach()."
        )
    if value.dim() == 0 and value.is_cpu and not input.is_cpu:  # as in PyTorch, that is a number
        return input.new_zeros([], dtype=value.dtype) + value.detach()
    return value.detach() if value.requires_grad else value


def _count(name: str, input: Tensor, tensors: dict[str, Any], arguments: dict[str, Any]) -> Tensor:
    target = tensors.get("target", input.detach())
    if CATALOGUE[name].is_soft:  # only the positions' shape matters
        target = target.select(arguments["axis"], 0)
    counted = tensors | {"target": target} | dict.fromkeys(PARAMETER_ARRAYS)
    settings = {"ignore_index": None} | {
        key: arguments[key] for key in _COUNTING if key in arguments
    }
    return operators.denominator(
        operators.in_order(counted), operators.encode(settings), input.detach()
    )
