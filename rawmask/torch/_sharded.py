"""Losses on DTensors: from their placements to local tensors, and back.

Rows may be sharded over one dimension of the mesh, and classes over another. Classes are never
gathered. Any other sharding is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from rawmask.torch._class_shards import ClassShards, scale_gradient
from rawmask.torch._passes import FORMULAS

Run = Callable[[str, Tensor, dict[str, Any]], Tensor]

_HEAD = ("linear_weight", "linear_bias")
_WHOLE = ("class_weight", "denominator", "teacher_weight", "teacher_bias")


def _sharding(x: Any, axis: int | None, other_than: int | None = None) -> int | None:
    """The dimension of the mesh over which this axis is sharded."""
    if not isinstance(x, DTensor) or axis is None or not -x.dim() <= axis < x.dim():
        return None
    found = [
        i
        for i, placement in enumerate(x.placements)
        if getattr(placement, "dim", None) == axis % x.dim()
        and x.device_mesh.size(i) > 1
        and i != other_than
    ]
    if len(found) > 1 or (found and type(x.placements[found[0]]) is not Shard):
        raise ValueError(
            f"axis {axis} has placements {x.placements}; expected one plain Shard of it."
        )
    return found[0] if found else None


def run_on_dtensors(run: Run, name: str, input: Tensor, arguments: dict[str, Any]) -> Tensor:
    formula, head = FORMULAS[name], arguments.get("linear_weight")
    mesh = (input if isinstance(input, DTensor) else head).device_mesh  # type: ignore[union-attr]
    axis = (
        None
        if formula.kind == "pointwise" and not formula.has_overlaps
        else arguments.get("axis", -1)
    )
    by_class = _sharding(input, axis) if head is None else _sharding(head, 0)
    has_rows = input.dim() > 1 if axis is None else axis % input.dim() > 0
    by_row = (
        _sharding(input, 0, by_class)
        if has_rows and arguments.get("by_axis") not in (0, 1 - input.dim() - (axis is None))
        else None
    )
    is_own_batch = not isinstance(input, DTensor)

    def placements(chosen: dict[int | None, Any], otherwise: Any = None) -> list[Any]:
        return [chosen.get(i, otherwise or Replicate()) for i in range(mesh.ndim)]

    def local(x: Tensor, wanted: dict[int | None, Any], summed: list[int | None]) -> Tensor:
        """A plain tensor is the whole, on every rank. Its gradient is `summed` over these ranks."""
        x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, placements({}))
        gradient = placements(dict.fromkeys(summed, Partial()) | wanted)
        return x.redistribute(mesh, placements(wanted)).to_local(grad_placements=gradient)

    classes = (input.shape[axis] if head is None else len(head)) if by_class is not None else 0
    rows: dict[int | None, Any] = {by_row: Shard(0)}
    for key, x in arguments.items():
        if not isinstance(x, Tensor):
            continue
        if key in _HEAD:
            summed = [*range(mesh.ndim)] if is_own_batch else [by_row]
            x = local(x, {by_class: Shard(0)}, list(summed))
            arguments[key] = scale_gradient(x, 1 / mesh.size()) if is_own_batch else x
        elif key.startswith("teacher") and _sharding(x, 0) is not None and key in _WHOLE:
            raise ValueError(f"{name}: {key} is sharded over the classes, which it cannot take.")
        elif (
            is_own_batch
            or key in _WHOLE
            or (axis is not None and key in ("weight", "class_mask") and x.dim() == 1)
        ):
            arguments[key] = x.full_tensor() if isinstance(x, DTensor) else x
        elif by_class is None or formula.has_labels:  # the others are refused below
            arguments[key] = local(x, rows if x.dim() and len(x) == len(input) else {}, [by_row])
    shape = input.shape
    if not is_own_batch:
        own = {by_class: Shard(axis % input.dim())} if head is None and axis is not None else {}
        input = local(input, rows | own, [by_class])
        if arguments.get("group") is not None:
            raise ValueError(f"{name}: a DTensor's mesh has the ranks already. Leave group out.")

    reduction, has_denominator = arguments["reduction"], arguments.get("denominator") is not None
    shares = by_row is not None and reduction != "none" and not has_denominator
    if shares:
        arguments["group"] = mesh.get_group(by_row)
    if by_class is None:
        value = run(name, input, arguments)
    else:
        value = ClassShards(run, mesh.get_group(by_class), classes, is_own_batch).loss(
            name, input, arguments
        )
    if is_own_batch:
        return value
    if reduction != "none":
        value = value / mesh.size(by_row) if shares else value
        return DTensor.from_local(value, mesh, placements({by_row: Partial()})).redistribute(
            mesh, placements({})
        )
    first = int(formula.has_entropy)
    whole = torch.empty(
        value.shape
        if by_row is None
        else (*value.shape[:first], shape[0], *value.shape[first + 1 :]),
        device="meta",
    )
    return DTensor.from_local(
        value.contiguous(),
        mesh,
        placements({by_row: Shard(first)}),
        shape=whole.shape,
        stride=whole.stride(),
    )
