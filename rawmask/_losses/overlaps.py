"""From each class's overlaps to the Dice loss. This small step runs on the tape, or in PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rawmask._problem.catalogue import Task
from rawmask._problem.record import OVERLAPS


class Dice(NamedTuple):
    has_softmax: bool
    include_background: float
    smooth: float
    alpha: float
    beta: float
    cross_entropy_weight: float

    @classmethod
    def of(cls, task: Task) -> "Dice":
        return cls(task.formula.has_labels, *task.parameters)

    def losses(self, table: Any, where: Callable[..., Any]) -> tuple[Any, Any]:
        """Each sample's loss, which is 0 if it keeps nothing, and its kept weight."""

        def ratio(a: Any, b: Any) -> Any:
            return a / where(b == 0, 1, b)  # `a` is 0 there too

        tp, fp, fn, cost, weight = (table[:, field] for field in range(OVERLAPS))
        first, kept = 0 if self.include_background else 1, weight.sum(-1)
        missed = 2 * self.alpha * fp + 2 * self.beta * fn
        by_class = ratio(missed, 2 * tp + missed + self.smooth)[:, first:]
        # With a softmax, a class that is nobody's label still has false positives.
        is_counted = (weight != (-1 if self.has_softmax else 0))[:, first:]
        losses = ratio(by_class.sum(-1), is_counted.sum(-1))
        if self.cross_entropy_weight:
            losses = losses + self.cross_entropy_weight * ratio(cost.sum(-1), kept)
        return losses + 0 * kept, kept  # a NaN weight stands for bad data
