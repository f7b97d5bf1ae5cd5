"""From each class's overlaps to the Dice loss. This small step runs on the tape, or in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rawmask._problem.catalogue import Task
from rawmask._problem.record import OVERLAPS
from rawmask._problem.shapes import ignored_classes


class Dice(NamedTuple):
    has_softmax: bool
    include_background: float
    smooth: float
    alpha: float
    beta: float
    cross_entropy_weight: float
    ignored: tuple[int, ...] = ()  # the classes that are an `ignore_index`

    @classmethod
    def of(
        cls,
        has_softmax: bool,
        parameters: Sequence[float],
        ignore_index: Sequence[float],
        classes: int,
    ) -> "Dice":
        ignored = ignored_classes(ignore_index, classes) if has_softmax else ()
        return cls._make([has_softmax, *parameters, ignored])

    @classmethod
    def of_task(cls, task: Task, classes: int) -> "Dice":
        return cls.of(task.formula.has_labels, task.parameters, task.sentinels, classes)

    def losses(self, table: Any, classes: Any, where: Callable[..., Any]) -> tuple[Any, Any]:
        """Each sample's loss and kept weight, both 0 if it has nothing to score.

        `classes` counts from 0, where the table lives.
        """

        def ratio(a: Any, b: Any) -> Any:
            return a / where(b == 0, 1, b)  # `a` is 0 there too

        tp, fp, fn, cost, weight = (table[:, field] for field in range(OVERLAPS))
        missed, kept = 2 * self.alpha * fp + 2 * self.beta * fn, weight.sum(-1)
        # With a softmax, a class that is nobody's label still has false positives.
        is_scored = weight != (-1 if self.has_softmax else 0)
        for left_out in self.ignored + (0,) * (not self.include_background):
            is_scored = is_scored & (classes != left_out)
        # A NaN in a class that is left out reaches the gradient, and so it reaches the value too.
        by_class, scored = (
            ratio(missed, 2 * tp + missed + self.smooth) * is_scored,
            is_scored.sum(-1),
        )
        losses = ratio(by_class.sum(-1), scored) + 0 * kept  # a NaN weight stands for bad data
        if self.cross_entropy_weight:
            return losses + self.cross_entropy_weight * ratio(cost.sum(-1), kept), kept
        return losses, kept * (scored != 0)
