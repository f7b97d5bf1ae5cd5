"""Losses on DTensors: from their placements to local tensors, and back.

Rows may be sharded over one dimension of the mesh, and classes over another. Classes are never
gathered. Any other sharding is.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from rawmask._problem.options import axes_of
from rawmask.torch._class_shards import ClassShards, scale_gradient
from rawmask.torch._passes import FORMULAS

Run = Callable[[str, Tensor, dict[str, Any]], Tensor]
Placements = dict[int | None, Placement]  # by dimension of the mesh; the others replicate

_HEAD = ("linear_weight", "linear_bias")
_WHOLE = ("class_weight", "denominator", "teacher_weight", "teacher_bias")


def _dimension(x: object, axis: int | None, other_than: int | None = None) -> int | None:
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


@dataclass
class _Sharding:
    mesh: DeviceMesh
    of_rows: int | None  # a dimension of the mesh
    of_classes: int | None

    def placements(self, chosen: Placements) -> list[Placement]:
        return [chosen.get(i, Replicate()) for i in range(self.mesh.ndim)]

    def local(self, x: Tensor, wanted: Placements, summed: Iterable[int | None]) -> Tensor:
        """This rank's part. A plain tensor is the whole. Its gradient is `summed` over these."""
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, self.placements({}))
        gradient = self.placements(dict.fromkeys(summed, Partial()) | wanted)
        return x.redistribute(self.mesh, self.placements(wanted)).to_local(grad_placements=gradient)

    def total(self, share: Tensor) -> Tensor:
        parts = DTensor.from_local(share, self.mesh, self.placements({self.of_rows: Partial()}))
        return parts.redistribute(self.mesh, self.placements({}))

    def joined(self, values: Tensor, axis: int, rows: int) -> Tensor:
        shape = list(values.shape)
        if self.of_rows is not None:
            shape[axis] = rows
        whole = torch.empty(shape, device="meta")
        placements = self.placements({self.of_rows: Shard(axis)})
        return DTensor.from_local(
            values.contiguous(), self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )


def run_on_dtensors(run: Run, name: str, input: Tensor, arguments: dict[str, Any]) -> Tensor:
    formula, head = FORMULAS[name], arguments.get("linear_weight")
    is_elementwise = formula.kind == "pointwise" and not formula.table
    axis = None if is_elementwise else arguments.get("axis", -1)
    # What has the classes, and on which axis.
    holder: DTensor
    holder, its_axis = (input, axis) if head is None else (head, 0)
    of_classes = _dimension(holder, its_axis)
    teachers = (
        (arguments.get("target"), axis) if head is None else (arguments.get("teacher_weight"), 0)
    )
    is_sharded = of_classes is not None or (
        not formula.has_labels and _dimension(*teachers) is not None
    )
    if is_sharded and formula.loss not in ClassShards.LOSSES:
        raise ValueError(
            f"{name}: the classes are sharded, which only cross_entropy with labels, token_stats "
            "and their linear forms can take. To gather them, pass full_tensor()."
        )
    position_axes = input.dim() - (axis is not None)
    has_rows = (
        position_axes
        and axis not in (0, -input.dim())
        and {0, -position_axes}.isdisjoint(axes_of(arguments.get("by_axis")) or ())
    )
    mesh = (input if isinstance(input, DTensor) else holder).device_mesh
    sharding = _Sharding(mesh, _dimension(input, 0, of_classes) if has_rows else None, of_classes)

    is_own_batch, rows = not isinstance(input, DTensor), len(input) if input.dim() else 0
    if of_classes is not None:
        run = ClassShards(
            run, mesh.get_group(of_classes), holder.shape[its_axis], is_own_batch
        ).loss
    for key, x in arguments.items():
        if isinstance(x, Tensor):
            is_by_class = axis is not None and key in ("weight", "class_mask") and x.dim() == 1
            arguments[key] = _local_argument(
                sharding, key, x, is_by_class, None if is_own_batch else rows
            )
    if is_own_batch:
        return run(name, input, arguments)

    if arguments.get("group") is not None:
        raise ValueError(f"{name}: a DTensor's mesh has the ranks already. Leave group out.")
    classes: Placements = (
        {of_classes: Shard(axis % input.dim())} if axis is not None and head is None else {}
    )
    input = sharding.local(input, {sharding.of_rows: Shard(0)} | classes, [of_classes])
    if arguments["reduction"] == "none":
        return sharding.joined(run(name, input, arguments), len(formula.plane_shape), rows)
    if sharding.of_rows is None or arguments.get("denominator") is not None:
        return sharding.total(run(name, input, arguments))
    group = mesh.get_group(sharding.of_rows)
    return sharding.total(run(name, input, arguments | {"group": group}) / group.size())


def _local_argument(
    sharding: _Sharding, key: str, x: Tensor, is_by_class: bool, rows: int | None
) -> Tensor:
    """`rows` is None if each rank has a batch of its own."""
    mesh, of_rows = sharding.mesh, sharding.of_rows
    if key in _HEAD and rows is None:  # as in data-parallel training, its gradient is the average
        part = sharding.local(x, {sharding.of_classes: Shard(0)}, range(mesh.ndim))
        return scale_gradient(part, 1 / mesh.size())
    if key in _HEAD:
        return sharding.local(x, {sharding.of_classes: Shard(0)}, [of_rows])
    if rows is None or is_by_class or key in _WHOLE:
        return x.full_tensor() if isinstance(x, DTensor) else x
    return sharding.local(x, {of_rows: Shard(0)} if x.shape[:1] == (rows,) else {}, [of_rows])
