"""Adding up the blocks' results, so that they give that of one call on the whole."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

import rawmask as rm
from rawmask._arrays.dtypes import FLOAT64
from rawmask._arrays.placement import to_host
from rawmask._cli.job import Job, Part, on_backend
from rawmask._cli.stored import Block
from rawmask._losses.overlaps import Dice
from rawmask._losses.result import dice_result, mean_value
from rawmask._problem import shapes
from rawmask._problem.catalogue import task_for
from rawmask._problem.options import MEANS
from rawmask._problem.record import OVERLAPS

Score = dict[str, Any]  # value, total, weight, count, and perhaps `correct` and means of its own


@dataclass
class Scorer:
    job: Job
    reduction: str = "mean"
    denominator: float | None = None
    empty: float = 0.0
    grad_scale: float = 1.0
    by_axis: int | None = None

    def run(self) -> Score:
        self.sums: dict[str, Any] = defaultdict(int)
        self.wants_gradient = "grad" in self.job.outputs
        if self.job.formula.has_entropy:
            return self._token_stats()
        if self.job.formula.has_overlaps:
            return self._dice()
        return self._plain() if self.by_axis is None else self._by_axis()

    def _divisor(self, weight: Any) -> Any:
        return weight if self.denominator is None else self.denominator + 0 * weight

    def _finish(self, part: Part, loss: rm.Loss) -> None:
        self.job.inspect(part, bool(np.isfinite(to_host(loss.total)).all()))
        self.sums["count"] += int(to_host(loss.count))
        if (correct := self.job.correct(part)) is not None:
            self.sums["correct"] += int(correct.sum())

    def _plain(self) -> Score:
        job, averages = self.job, self.reduction in MEANS
        # A sequence that spans blocks needs its own weight before any of them can be scored.
        splits = self.reduction == "sequence_mean" and job.shards.splits_sequences
        # The options that make a block's value its `total`.
        options: dict[str, Any] = {"reduction": "sum"}
        if self.reduction == "sequence_mean" and not splits:
            options = {"reduction": "sequence_mean", "denominator": 1.0}

        weights: dict[int, float] = defaultdict(float)  # by the start on the first axis
        if splits or (self.wants_gradient and averages and self.denominator is None):
            for part in job.parts(only=self._counted()):
                start = part.place[0].start if part.block else 0
                weights[start] += self._weight(part, options["reduction"])
        planned = sum(x != 0 for x in weights.values()) if splits else math.fsum(weights.values())
        scale = self.grad_scale * (_reciprocal(self._divisor(planned)) if averages else 1)

        total = weight = 0.0
        for part in job.parts():
            share = _reciprocal(weights[part.place[0].start]) if splits else 1.0
            if not self.wants_gradient:
                loss = job.call(part, **options)
            elif job.is_linear:
                loss = self._through_tape(part, lambda x: x, np.array(scale * share), **options)
            else:
                loss = job.call(part, grad=True, grad_scale=scale * share, **options)
                job.write_gradient(part, loss.grad)
            total += share * float(to_host(loss.total))
            weight += float(to_host(loss.weight))
            self._finish(part, loss)

        weight = float(planned if splits else weight)
        value = None if self.reduction == "none" else total
        if averages:
            value = float(mean_value(np.array(total), np.array(self._divisor(weight)), self.empty))
        return {"value": value, "total": total, "weight": weight, **self.sums}

    def _counted(self) -> list[str]:
        """What the counting pass must read."""
        formula, names = self.job.formula, ["mask", "sample_weight"]
        if formula.has_labels or self.job.parameters.get("ignore_value") is not None:
            names.append("target" if formula.has_target else "input")
        return names

    def _weight(self, part: Part, reduction: Any) -> float:
        arrays, counting = dict(part.arrays), ("ignore_index", "ignore_value", "class_weight")
        unread = np.broadcast_to(0.0, [x.stop - x.start for x in part.block])
        target = arrays.pop("target", arrays.pop("input", unread))
        options = {name: x for name, x in self.job.parameters.items() if name in counting}
        try:
            return float(rm.denominator(target, reduction=reduction, **arrays, **options))
        except rm.DataError:  # scoring will name the first, which may lie in an earlier block
            return math.nan

    def _through_tape(
        self, part: Part, output_of: Any, upstream: np.ndarray, **options: Any
    ) -> Any:
        tape, job = rm.Tape(), self.job
        input = tape.watch(part.placed["input"])
        loss = job.call(part, input=input, **options)
        placed = on_backend({"upstream": upstream}, job.backend)
        job.write_gradient(part, tape.gradient(output_of(loss), input, **placed))
        return loss

    def _indices(self, name: str, axis: int) -> tuple[int, int]:
        """The axis, counted from the first, and its size over all shards."""
        positions = self.job.shards.positions
        axis = shapes.position_axis(name, axis, positions[0], self.reduction)
        return axis, (max if axis else sum)(x[axis] for x in positions)

    def _by_axis(self) -> Score:
        job, (axis, size) = self.job, self._indices("by_axis", self.by_axis or 0)
        sums = {
            name: np.zeros(size, int if name == "count" else float)
            for name in ("total", "weight", "count")
        }
        options: dict[str, Any] = {"reduction": "sum", "by_axis": axis}
        for part in job.parts():
            loss, own = job.call(part, **options), part.place[axis]
            for name in ("total", "weight", "count"):
                sums[name][own] += to_host(getattr(loss, name))
            job.inspect(part, bool(np.isfinite(sums["total"][own]).all()))
            if (correct := job.correct(part)) is not None:
                others = tuple(i for i in range(correct.ndim) if i != axis)
                sums.setdefault("correct", np.zeros(size, int))[own] += correct.sum(axis=others)
        divisor = self._divisor(sums["weight"]) if self.reduction == "mean" else np.ones(size)
        upstream = np.where(divisor == 0, 0, self.grad_scale / divisor)
        for part in job.parts() if self.wants_gradient else ():
            self._through_tape(part, lambda x: x, upstream[part.place[axis]], **options)
        return {"value": mean_value(sums["total"], divisor, self.empty), **sums}

    def _dice(self) -> Score:
        """The blocks' overlaps are added up first. Their gradient then takes a second pass."""
        job, shards = self.job, self.job.shards
        task = task_for(job.formula, job.parameters)
        if shards.axis is None:  # with a sigmoid the classes are positions, which a block may cut
            axis, classes = self._indices("axis", task.by_axis or 0)
        else:
            axis, classes = None, shards.inputs[0].shape[shards.axis]
        dice = Dice.of_task(task, classes)
        shapes.dice_left_out(classes, dice.include_background, dice.ignored)
        # A block's first class need not be the background. Its sums are the same either way.
        options: dict[str, Any] = {"reduction": self.reduction, "include_background": True}
        is_pooled = self.reduction == "mean" or not shards.positions[0]  # which the loss refuses
        samples = 1 if is_pooled else sum(positions[0] for positions in shards.positions)
        table, whole = np.zeros((samples, OVERLAPS, classes)), slice(None)

        def own(part: Part) -> Block:
            its_classes = whole if axis is None else part.place[axis]
            return whole if is_pooled else part.place[0], whole, its_classes

        for part in job.parts():
            loss = job.call(part, **options)
            if math.prod(x.stop - x.start for x in part.block):
                table[own(part)] += to_host(loss._overlaps.value)
            self._finish(part, loss)
        tape = rm.Tape()
        overlaps = tape.watch(table)
        loss = dice_result(dice, overlaps, self.reduction, self.empty, FLOAT64)
        upstream = tape.gradient(loss, overlaps, self.grad_scale)
        for part in job.parts() if self.wants_gradient else ():
            self._through_tape(part, lambda x: x._overlaps, upstream[own(part)], **options)
        result = {name: float(getattr(loss, name)) for name in ("value", "total", "weight")}
        return result | self.sums

    def _token_stats(self) -> Score:
        """The value is the mean log-probability."""
        job, sums = self.job, self.sums
        for part in job.parts():
            fields = [to_host(getattr(x, "value", x)) for x in job.call(part)]
            for name, values in zip(("total", "entropy", "correct", "count"), fields, strict=True):
                sums[name] += values.sum(dtype=int if values.dtype == bool else float).item()
            job.look_for_nan(part, fields[0])
            if output := job.outputs.get("per_position"):
                output.write(part.place, np.rec.fromarrays(fields, output.dtype))
        scale = _reciprocal(sums["count"])
        return {
            "value": sums["total"] * scale,
            **sums,
            "weight": float(sums["count"]),
            "entropy": sums["entropy"] * scale,
        }


def _reciprocal(x: float) -> float:
    return 1 / x if x else 0.0
