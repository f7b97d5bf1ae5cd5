"""Scoring a dataset block by block, with the result of one call on the whole."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

import rawmask as rm
from rawmask._arrays.device import get_device
from rawmask._arrays.placement import to_host
from rawmask._cli.dataset import Dataset
from rawmask._cli.outputs import Output
from rawmask._cli.stored import Block, FileError
from rawmask._losses.result import mean_value
from rawmask._problem.options import MEANS


@dataclass
class Score:
    value: float | None  # None for reduction="none"
    total: float
    weight: float
    count: int


@dataclass
class Scorer:
    loss: str
    dataset: Dataset
    parameters: dict[str, Any]  # the loss's own, arrays among them
    backend: str
    reduction: str = "mean"
    denominator: float | None = None
    empty: float = 0.0
    grad_scale: float = 1.0

    def __post_init__(self) -> None:
        self.blocks = self.dataset.blocks()
        self.placed = _on_backend(self.parameters, self.backend)
        # A sequence that spans blocks needs its own weight before any of them can be scored.
        is_split = any(block[1:] != self.blocks[0][1:] for block in self.blocks)
        self.splits_sequences = is_split and self.reduction == "sequence_mean"

    def run(
        self, gradient: Output | None, per_position: Output | None, advance: Callable[[], None]
    ) -> Score:
        weights: dict[int, float] = defaultdict(float)  # by the start on the first axis
        averages = self.reduction in MEANS
        if self.splits_sequences or (gradient and averages and self.denominator is None):
            for block in self.blocks:
                weights[block[0].start if block else 0] += self._weight(block)
        found = weights.values()
        planned = sum(x != 0 for x in found) if self.splits_sequences else math.fsum(found)
        scale = self.grad_scale * (_reciprocal(self._divisor(planned)) if averages else 1)

        total, weight, count = 0.0, 0.0, 0
        for block in self.blocks:
            share = _reciprocal(weights[block[0].start]) if self.splits_sequences else 1.0
            arrays = {name: self.dataset.read(name, block) for name in self.dataset.arrays}
            placed = _on_backend(arrays, self.backend)
            with self._locating_bad_data(block):
                loss, slopes = self._score(placed, scale * share if gradient else None)
                if to_host(loss.invalid):  # a GPU only counts bad data; the CPU says where it is
                    getattr(rm, self.loss)(**arrays, **self.parameters, **self._summing())
                if per_position:
                    values = self._call(placed, reduction="none").value
                    per_position.write(block, to_host(values))
            if gradient:
                gradient.write(self.dataset.region("input", block), to_host(slopes))
            total += share * float(to_host(loss.total))
            weight, count = weight + float(to_host(loss.weight)), count + int(to_host(loss.count))
            advance()

        weight = planned if self.splits_sequences else weight
        value = None if self.reduction == "none" else total
        if averages:
            value = float(mean_value(np.array(total), np.array(self._divisor(weight)), self.empty))
        return Score(value, total, float(weight), count)

    def _divisor(self, weight: float) -> float:
        return weight if self.denominator is None else self.denominator

    def _summing(self) -> dict[str, Any]:
        """The options that make a block's value its `total`."""
        if self.reduction == "sequence_mean" and not self.splits_sequences:
            return {"reduction": "sequence_mean", "denominator": 1.0}
        return {"reduction": "sum"}

    def _call(self, arrays: dict[str, Any], **options: Any) -> rm.Loss:
        return getattr(rm, self.loss)(**arrays, **self.placed, backend=self.backend, **options)

    def _score(self, placed: dict[str, Any], grad_scale: float | None) -> tuple[rm.Loss, Any]:
        options = self._summing()
        if grad_scale is None:
            loss, gradient = self._call(placed, **options), None
        elif "linear_weight" in self.parameters:
            tape = rm.Tape()
            input = tape.watch(placed["input"])
            loss = self._call(placed | {"input": input}, **options)
            gradient = tape.gradient(loss, input, grad_scale)
        else:
            loss = self._call(placed, grad=True, grad_scale=grad_scale, **options)
            gradient = loss.grad
        return loss, gradient

    def _weight(self, block: Block) -> float:
        """The counting pass alone, which reads as little as it can."""
        dataset = self.dataset
        options: dict[str, Any] = {
            name: dataset.read(name, block)
            for name in ("mask", "sample_weight")
            if name in dataset.arrays
        }
        options |= {
            k: x
            for k, x in self.parameters.items()
            if k in ("ignore_index", "ignore_value", "class_weight")
        }
        if dataset.has_labels or options.get("ignore_value") is not None:
            target = dataset.read("target" if "target" in dataset.arrays else "input", block)
        else:
            target = np.broadcast_to(0.0, [part.stop - part.start for part in block])
        try:
            return float(rm.denominator(target, reduction=self._summing()["reduction"], **options))
        except rm.DataError:  # scoring will name the first, which may lie in an earlier block
            return math.nan

    @contextmanager
    def _locating_bad_data(self, block: Block) -> Iterator[None]:
        try:
            yield
        except rm.DataError as error:
            raise FileError(self.dataset.describe(error.args[0], block)) from None


def _reciprocal(x: float) -> float:
    return 1 / x if x else 0.0


def _on_backend(values: dict[str, Any], backend: str) -> dict[str, Any]:
    if backend == "cpu":
        return values
    return {
        name: get_device().upload(x) if isinstance(x, np.ndarray) else x
        for name, x in values.items()
    }
