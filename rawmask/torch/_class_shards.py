"""Cross-entropy and `token_stats` where each rank holds some of the classes.

A rank's kernel gives each row's statistics over its own classes, and only those are exchanged. The
softmax over the ranks' log-sum-exps is each rank's share of the row's probability.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd.function import FunctionCtx

from rawmask._problem.catalogue import task_for
from rawmask._problem.options import MEANS
from rawmask._problem.record import CORRECT, INCORRECT
from rawmask.torch import _operators as operators
from rawmask.torch._dispatch import constant
from rawmask.torch._passes import FORMULAS, Arguments

_PASSED_ON = ("linear_weight", "linear_bias", "axis", "logit_scale", "softcap", "backend")


class _AllGather(torch.autograd.Function):
    """If the ranks go on to compute different things, their gradients are added up."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, x: Tensor, group: distributed.ProcessGroup, ranks_differ: bool
    ) -> Tensor:
        ctx.group, ctx.ranks_differ = group, ranks_differ
        gathered = x.new_empty(group.size(), *x.shape)
        distributed.all_gather(list(gathered), x.contiguous(), group)
        return gathered

    @staticmethod
    def backward(ctx: FunctionCtx, upstream: Tensor) -> tuple[Tensor, None, None]:
        if ctx.ranks_differ:
            upstream = upstream.clone(memory_format=torch.contiguous_format)
            distributed.all_reduce(upstream, group=ctx.group)
        return upstream[ctx.group.rank()], None, None


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * factor)
    return x


@dataclass
class ClassShards:
    LOSSES = ("cross_entropy", "token_stats")

    run: Callable[[str, Tensor, dict[str, Any]], Tensor]
    group: distributed.ProcessGroup
    classes: int  # of all ranks
    is_own_batch: bool  # each rank brings other rows, so that all must be gathered

    def loss(self, name: str, input: Tensor, arguments: dict[str, Any]) -> Tensor:
        formula = FORMULAS[name]
        task = task_for(formula, arguments)
        given = {
            key: constant(name, key, x, input)
            for key in ("target", "mask", "sample_weight", "class_weight", "class_mask")
            if (x := arguments.get(key)) is not None
        }
        ones = input.new_ones(self.classes, dtype=torch.float64)
        allowed, weights = given.pop("class_mask", ones), given.get("class_weight", ones)
        reduction = arguments["reduction"]
        if (
            allowed.shape != ones.shape
            or arguments.get("by_axis") is not None
            or (reduction == "sequence_mean" and weights is not ones)
        ):
            raise ValueError(
                f"{name}: with sharded classes, class_mask must have shape ({self.classes},), and "
                "there is no by_axis, nor a class weight in a 'sequence_mean'."
            )
        # This also finds a label that is out of range, on every rank alike.
        counting = {"ignore_index": arguments["ignore_index"], "alias": arguments.get("alias")}
        divisor = operators.count(given | {"class_weight": weights}, counting)
        target = given["target"]
        labels = target.long()
        kept = ~torch.isin(labels, labels.new_tensor([x for x in task.sentinels if x == x]))
        kept = kept & (target == target)
        for key in given.keys() & {"mask", "sample_weight"}:
            kept = kept & (given[key] != 0)
        labels = labels.where(kept, -1)

        smoothing, z_loss = task.parameters or (0, 0)
        stats = self._combined(
            input, labels, allowed != 0, weights if smoothing else None, arguments
        )
        if formula.planes:
            return stats.where(kept, 0)
        log_prob, _, log_sum_exp, uniform, _ = stats
        losses = (1 - smoothing) * -log_prob + (z_loss * log_sum_exp**2 if z_loss else 0)
        losses = losses * weights.to(losses.dtype)[labels.clamp(0, self.classes - 1)]
        losses = losses + smoothing * uniform if smoothing else losses

        options = {
            key: arguments.get(key) for key in ("sample_weight", "denominator", "group", "backend")
        }
        options |= {"mask": kept, "reduction": reduction, "empty": arguments["empty"]}
        if reduction in MEANS and weights is not ones and options["denominator"] is None:
            if (group := options.pop("group")) is not None:
                distributed.all_reduce(divisor, group=group)
            options["denominator"] = divisor if group is None else divisor / group.size()
        return self.run("masked_mean", losses + 0 * divisor.to(losses.dtype), options)

    def _combined(
        self,
        input: Tensor,
        labels: Tensor,
        allowed: Tensor,
        weights: Tensor | None,
        arguments: Arguments,
    ) -> Tensor:
        """The rows' STATS over all classes. With `weights`, the fourth is the smoothing's loss."""
        size, ranks = -(-self.classes // self.group.size()), self.group.size()
        if size * (ranks - 1) >= self.classes:
            raise ValueError(f"{self.classes} classes leave one of the {ranks} ranks without any.")
        gathered = self._of_every_rank(input, labels, size, allowed, weights, arguments)
        log_prob, entropy, log_sum_exp, maximum, outcome, *smoothed = gathered.unbind(1)

        def by_rank(x: Tensor) -> Tensor:
            sums = torch.stack([part.sum() for part in x.split(size)])
            return sums.view(-1, *[1] * labels.dim()).to(gathered.dtype)

        counts, lowest = by_rank(allowed), torch.finfo(gathered.dtype).min / 2
        log_sum_exp, maximum = (x.where(counts > 0, lowest) for x in (log_sum_exp, maximum))
        log_share, owner = log_sum_exp.log_softmax(0), (labels // size).clamp(0, ranks - 1)[None]
        is_correct = (outcome == CORRECT) & (owner == maximum.argmax(0))  # the first maximum wins
        fourth = maximum.amax(0)
        if weights is not None:
            shares = counts * smoothed[0] - by_rank(weights.where(allowed, 0)) * log_share
            fourth = shares.sum(0) / counts.sum()
        return torch.stack([
            (log_prob + log_share).gather(0, owner)[0],
            (log_share.exp() * (entropy - log_share)).sum(0),
            log_sum_exp.logsumexp(0),
            fourth,
            torch.where(is_correct.gather(0, owner)[0], CORRECT, INCORRECT).to(gathered.dtype),
        ])  # fmt: skip

    def _of_every_rank(
        self,
        input: Tensor,
        labels: Tensor,
        size: int,
        allowed: Tensor,
        weights: Tensor | None,
        arguments: Arguments,
    ) -> Tensor:
        """(ranks, planes, *positions) for this rank's rows."""
        group, positions, max_kept = self.group, labels.shape, arguments.get("max_kept")
        if self.is_own_batch:  # whose sizes may differ
            most = torch.tensor(labels.numel(), device=labels.device)
            distributed.all_reduce(most, distributed.ReduceOp.MAX, group)
            padding, max_kept = int(most) - labels.numel(), max_kept and max_kept * group.size()
            input = torch.nn.functional.pad(input.reshape(-1, input.shape[-1]), (0, 0, 0, padding))
            labels = torch.nn.functional.pad(labels.reshape(-1), (0, padding), value=-1)
            input, labels = (_AllGather.apply(x, group, True) for x in (input, labels))

        own = slice(group.rank() * size, (group.rank() + 1) * size)
        is_owned = (labels >= own.start) & (labels < own.stop)
        any_allowed = allowed[own].byte().argmax()  # stands in for another rank's label
        local = {key: arguments[key] for key in _PASSED_ON if key in arguments} | {
            "target": (labels - own.start).where(is_owned, any_allowed),
            "mask": (labels >= 0) & (allowed[own].any() | is_owned),
            "class_mask": None if arguments.get("class_mask") is None else allowed[own],
            "max_kept": max_kept,
            "reduction": "none",
            "is_shard": True,
        }
        prefix = "linear_" * ("linear_weight" in local)
        planes = self.run(f"{prefix}token_stats", input, dict(local))
        if weights is not None:
            local |= {"label_smoothing": 1.0, "class_weight": weights[own]}
            planes = torch.cat([planes, self.run(f"{prefix}cross_entropy", input, local)[None]])
        gathered = _AllGather.apply(planes, group, self.is_own_batch)
        if self.is_own_batch:
            return gathered[:, :, group.rank(), : positions.numel()].reshape(
                *gathered.shape[:2], *positions
            )
        return gathered
