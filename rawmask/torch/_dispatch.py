"""From a function's arguments to an operator call: checks, divisor and process group."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from rawmask._arrays.foreign import is_foreign
from rawmask._arrays.placement import as_array
from rawmask._losses.classes import TokenStats
from rawmask._losses.layer import FACTORS, TEACHERS
from rawmask._problem.catalogue import Formula
from rawmask._problem.options import EMPTY, MEANS, axes_of, ignored_indices, unknown_option
from rawmask._problem.record import CORRECT
from rawmask._problem.tables import Table, mean_value
from rawmask.torch import _operators as operators
from rawmask.torch._bridge import real_dtype
from rawmask.torch._conventions import Options, ProcessGroup, is_autocast
from rawmask.torch._passes import FORMULAS, Arguments, Tensors, shown

OPTIONS = tuple(Options.__annotations__)
_TENSORS, _PLAIN = frozenset(operators.CONSTANTS), {int, float, str, tuple, type(None)}
_COUNTED = ("target", "mask", "sample_weight", "class_weight")
_COUNTING = ("ignore_index", "ignore_value", "reduction", "alias")


def require_tensors(name: str, **arguments: object) -> None:
    for key, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{name}: {key} is {type(value).__name__}; expected a tensor. "
                f"For other arrays, use rawmask.{name}."
            )


def run(name: str, input: Tensor, own: Arguments, options: Arguments) -> Tensor:
    """`own` holds the loss's own arguments, and `options` the keywords that all losses take."""
    require_tensors(shown(name), input=input, target=own.get("target", input))
    for option in options:
        if option not in OPTIONS or (option == "by_axis" and "linear_weight" in own):
            raise TypeError(f"{shown(name)}: {unknown_option(option, set(OPTIONS) - {option})}")
    arguments = {**own, **options}
    if forward_ad._current_level >= 0:
        _refuse_forward_mode(shown(name), input, *arguments.values())
    is_plain = type(input) is Tensor and "linear_weight" not in own
    if not is_plain and any(hasattr(x, "device_mesh") for x in (input, own.get("linear_weight"))):
        from rawmask.torch._sharded import run_on_dtensors  # which loads torch.distributed

        return run_on_dtensors(run_locally, name, input, arguments)
    return run_locally(name, input, arguments)


def run_locally(name: str, input: Tensor, arguments: dict[str, Any]) -> Tensor:
    """This takes `arguments` apart."""
    formula, group = FORMULAS[name], arguments.pop("group", None)
    if "axis" in arguments and formula.kind != "pointwise":
        input = _with_classes_last(input, arguments)
    factors = _factors(input, arguments) if "linear_weight" in arguments else None
    max_kept = arguments.pop("max_kept", None)  # it may change with every batch, so is no setting
    tensors, settings = {}, {}
    for key, value in arguments.items():
        if key not in _TENSORS:
            settings[key] = value if type(value) in _PLAIN else _plain(shown(name), key, value)
        elif type(value) is Tensor and not value.requires_grad and value.dim():
            tensors[key] = value
        elif value is not None:
            ours, theirs = arguments.get("alias") or (key, key)
            called = theirs if key == ours else key
            tensors[key] = constant(shown(name), called, value, input, key == formula.second_input)
    reduction = settings["reduction"]
    if settings.get("empty") is None:
        given = (*(factors or [input]), tensors.get(formula.second_input or ""))
        is_recorded = any(x is not None and x.requires_grad for x in given)
        settings["empty"] = EMPTY[is_recorded and torch.is_grad_enabled()]
    has_table = formula.table is not None or axes_of(settings.get("by_axis")) is not None

    if group is not None and (reduction == "none" or "denominator" in tensors):
        raise ValueError(
            f"{shown(name)}: group= goes with neither reduction='none' nor denominator=."
        )
    if group is not None and reduction in MEANS and not has_table:
        tensors["denominator"] = _count(formula, input, tensors, settings)
        torch.distributed.all_reduce(tensors["denominator"], group=group)
    if factors:
        value = operators.apply_linear(name, factors, tensors, settings, max_kept)
    else:
        value = operators.apply(name, input, tensors, settings)
    if has_table:
        return _finish(formula, value, tensors, settings, group).to(real_dtype(input.dtype))
    # DistributedDataParallel averages the ranks' gradients, which this undoes.
    return value if group is None else value * torch.distributed.get_world_size(group)


def _plain(name: str, key: str, value: object) -> object:
    """As in PyTorch, a tensor may stand for a number."""
    return _detached(name, key, value).item() if isinstance(value, Tensor) else value


def _detached(name: str, key: str, value: Tensor) -> Tensor:
    if value.requires_grad and torch.is_grad_enabled() and key not in ("mask", "class_mask"):
        is_factor = "scale" in key or key == "temperature"
        advice = " To learn it, apply it to the input yourself." if is_factor else ""
        raise TypeError(
            f"{name}: {key} requires a gradient, but rawmask has none for it. "
            f"Pass {key}.detach().{advice}"
        )
    return value.detach()


def as_token_stats(planes: Tensor) -> TokenStats[Tensor, Tensor]:
    outcome = planes[-1].detach()
    return TokenStats(planes[0], planes[1], outcome == CORRECT, outcome != 0)


def _with_classes_last(input: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Undo a `logits.transpose(1, 2)`, so that the gradient gets contiguous rows too."""
    axis = arguments["axis"]
    is_valid = isinstance(axis, int) and -input.dim() <= axis < input.dim()
    if not is_valid or axis % input.dim() == input.dim() - 1 or input.stride(axis) != 1:
        return input
    if arguments["target"].shape != input.shape and arguments["target"].dim() == input.dim():
        return input  # an error, whose message should show the caller's shapes
    for key in ("target", "class_mask"):
        if (x := arguments.get(key)) is not None:
            x = x if isinstance(x, Tensor) else constant("", key, x, input)
            arguments[key] = x.to(input.device).movedim(axis, -1) if x.dim() == input.dim() else x
    arguments["axis"] = -1
    return input.movedim(axis, -1)


def _factors(input: Tensor, arguments: dict[str, Any]) -> list[Tensor | None]:
    """A linear form's differentiable tensors. Under autocast, all its layers are cast."""
    arguments["input"] = input
    for key in FACTORS + TEACHERS if is_autocast(input) else ():
        if (x := arguments.get(key)) is not None and x.dtype != torch.float64:
            arguments[key] = x.to(torch.get_autocast_dtype(input.device.type))
    return [arguments.pop(key) for key in FACTORS]


def _refuse_forward_mode(name: str, *arguments: object) -> None:
    """PyTorch would give a custom operator's result a tangent of 0, without a word.

    The compiler does not always see a tangent, so there any forward-mode context counts.
    """
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if torch.compiler.is_compiling() or any(
        forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError(f"{name} has no forward-mode derivative. Use backward().")


def constant(
    name: str, key: str, value: Any, input: Tensor, is_differentiable: bool = False
) -> Tensor:
    """An argument as a tensor beside the input."""
    if not isinstance(value, Tensor):
        if isinstance(value, (int, float, np.number)):  # a fill, so the host need not wait
            if not (0 <= value < float("inf")):
                raise ValueError(f"{name}: {key} is {value}; expected a finite number, 0 or more.")
            return input.new_zeros([], dtype=torch.float64) + value  # which compiles for any value
        # Through NumPy, because PyTorch would round a list of floats to float32.
        value = np.array(value) if isinstance(value, (list, tuple)) else value
        if type(value) is not np.ndarray and not is_foreign(value):
            value = as_array(value, key)  # PyTorch would drop the marks of missing values
        # A copy, because autograd would not notice if the caller reused the array.
        return torch.as_tensor(value, device=input.device).clone()
    if value.requires_grad and not is_differentiable:
        value = _detached(name, key, value)
    if value.dim() == 0 and value.is_cpu and not input.is_cpu:  # as in PyTorch, that is a number
        return input.new_zeros([], dtype=value.dtype) + value
    return value


def _count(formula: Formula, input: Tensor, tensors: Tensors, settings: Arguments) -> Tensor:
    target = tensors.get("target", input).detach()
    if formula.kind in ("soft targets", "pairs"):  # only the positions' shape matters
        target = target.select(settings.get("axis", -1), 0)
    counted = {key: x for key, x in tensors.items() if key in _COUNTED} | {"target": target}
    counting = {key: x for key, x in settings.items() if key in _COUNTING}
    return operators.count(counted, {"ignore_index": None} | counting)


def _over_ranks(x: Tensor, group: ProcessGroup | None) -> Tensor:
    if group is not None:
        torch.distributed.all_reduce(x := x.detach().clone(), group=group)
    return x.detach()


def _finish(
    formula: Formula,
    sums: Tensor,
    tensors: Tensors,
    settings: Arguments,
    group: ProcessGroup | None,
) -> Tensor:
    """The loss of a table, times the number of ranks."""
    parameters = [settings.get(x.name, x.default) for x in formula.parameters]
    ignored, size = ignored_indices(settings.get("ignore_index")), sums.shape[-1]
    table = (formula.table or Table).of(formula.has_labels, parameters, ignored, size)
    if "class_weight" in tensors:
        table = table.weighted(tensors["class_weight"].double())
    ranks = 1 if group is None else torch.distributed.get_world_size(group)
    if group is not None and settings["reduction"] == "mean" and not table.is_additive:
        # Each rank has all of the value, but its own gradient.
        sums = _over_ranks(sums, group) + ranks * (sums - sums.detach()).nan_to_num(0.0)
        group, ranks = None, 1
    total, divisor, _ = table.totals(sums, torch.arange(size, device=sums.device), torch.where)
    if settings["reduction"] != "sum":
        given = tensors.get("denominator")
        divisor = _over_ranks(divisor, group) if given is None else given.reshape(())
        total = mean_value(total, divisor, settings["empty"], torch.where)
    return total if group is None else total * ranks
