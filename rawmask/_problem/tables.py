"""Some kernels give a table of sums, not one total. A `Table` says how that becomes a loss.

The kernels take this small step themselves. It is written here again for sums that were added up
over batches, blocks or ranks, in operations that the tape and PyTorch both have.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeAlias

from rawmask._arrays.errors import Advice, Keyword, Message, ShapeError, about, either
from rawmask._problem.layout import Shape
from rawmask._problem.options import MEANS, Settings
from rawmask._problem.record import DICE_FIELDS, INDEX_FIELDS, TOTAL, WEIGHT

Differentiable: TypeAlias = Any  # an array, a Variable or a PyTorch tensor
Where = Callable[..., Differentiable]
MAX_DICE_CLASSES = 4096  # a CPU thread holds the probabilities of 64 positions


@dataclass(frozen=True)
class Table:
    """That of `by_axis`: each index has a loss of its own."""

    fields: ClassVar[int] = INDEX_FIELDS
    axis_name: ClassVar[str] = "by_axis"  # the argument that picks the indices among the positions
    is_additive: ClassVar[bool] = True  # parts can add their totals; otherwise only their sums

    @classmethod
    def of(
        cls, has_labels: bool, parameters: Sequence[float], ignored: Sequence[float], indices: int
    ) -> Self:
        return cls()

    @staticmethod
    def check(settings: Settings, has_denominator: bool) -> None:
        """Raise for the options that it cannot serve."""

    def weighted(self, class_weight: Differentiable | None) -> Self:
        """With the call's class weights, as float64, where they are no part of the sums."""
        return self

    def left_out(self, indices: int) -> Shape:
        """The indices that are no part of the loss."""
        return ()

    def totals(
        self, sums: Differentiable, indices: Differentiable, where: Where
    ) -> tuple[Differentiable, Differentiable, Differentiable]:
        """The total, a mean's divisor, and the kept weight. `indices` counts from 0."""
        return sums[0, TOTAL], sums[0, WEIGHT], sums[0, WEIGHT]


@dataclass(frozen=True)
class Dice(Table):
    """Each class has its TP, FP, FN, cross-entropy and kept weight. A `Loss` pickles the fields."""

    fields, axis_name, is_additive = DICE_FIELDS, "axis", False

    has_softmax: bool
    include_background: float
    smooth: float
    alpha: float
    beta: float
    cross_entropy_weight: float
    ignored: tuple[int, ...] = ()  # the classes that are an `ignore_index`
    include_absent: float = 1.0
    class_weight: Differentiable | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls, has_labels: bool, parameters: Sequence[float], ignored: Sequence[float], indices: int
    ) -> Self:
        classes = sorted({int(x) for x in ignored if has_labels and 0 <= x < indices})
        background, smooth, alpha, beta, cross_entropy, absent = parameters
        return cls(has_labels, background, smooth, alpha, beta, cross_entropy, (*classes,), absent)

    def weighted(self, class_weight: Differentiable | None) -> Self:
        return replace(self, class_weight=class_weight)

    @staticmethod
    def check(settings: Settings, has_denominator: bool) -> None:
        if settings.reduction not in MEANS:
            raise ValueError(
                f"reduction is {settings.reduction!r}, but Dice is no sum over positions; "
                "expected 'mean' or 'sequence_mean'."
            )
        if has_denominator or settings.by_axis is not None:
            advice = Advice(" To pool batches, use merge.")
            raise ValueError(Message("Dice takes neither denominator nor by_axis.", advice))

    def left_out(self, indices: int) -> Shape:
        if self.has_softmax and indices > MAX_DICE_CLASSES:
            raise ShapeError(f"input has {indices} classes; expected at most {MAX_DICE_CLASSES}.")
        left_out = tuple(sorted({*self.ignored, *[0] * (not self.include_background)}))
        if indices and len(left_out) == indices:
            causes: list[str] = ["ignore_index"] if self.ignored else []
            if not self.include_background:
                causes.insert(0, Keyword("include_background", False))
            found = f"has {indices} class(es) on its class axis, and with "
            raise ShapeError(
                about("input", found, either(causes, " and "), " none is left to score.")
            )
        return left_out

    def totals(
        self, sums: Differentiable, indices: Differentiable, where: Where
    ) -> tuple[Differentiable, Differentiable, Differentiable]:
        """The total is over the samples, and the divisor counts those with something to score."""

        def ratio(a: Differentiable, b: Differentiable) -> Differentiable:
            return a / where(b == 0, 1, b)  # `a` is 0 there too

        tp, fp, fn, nll, weight = (sums[:, i] for i in range(DICE_FIELDS))
        missed, kept = 2 * self.alpha * fp + 2 * self.beta * fn, weight.sum(-1)
        # With a softmax, a class that is nobody's label still has false positives.
        is_scored = weight != (-1 if self.has_softmax else 0)
        for left_out in self.ignored + (0,) * (not self.include_background):
            is_scored = is_scored & (indices != left_out)
        if not self.include_absent:
            is_scored = is_scored & (tp + fn != 0)
        given = self.class_weight  # a negative one is bad data
        class_weight = 1 if given is None else where(given < 0, math.nan, given)
        # A NaN in a class that is left out reaches the gradient, and so it reaches the value too.
        by_class = ratio(missed, 2 * tp + missed + self.smooth) * (is_scored * class_weight)
        scored = (is_scored * class_weight).sum(-1)
        losses = ratio(by_class.sum(-1), scored) + 0 * kept  # a NaN weight stands for bad data
        if self.cross_entropy_weight:
            mean_nll = ratio((nll * class_weight).sum(-1), (weight * class_weight).sum(-1))
            losses = losses + self.cross_entropy_weight * mean_nll
        else:
            kept = kept * (scored != 0)
        return losses.sum(), (kept != 0).sum(), kept.sum()


def mean_value(
    total: Differentiable, divisor: Differentiable, empty: float, where: Where
) -> Differentiable:
    """`total / divisor`; for a divisor of 0, `empty`, unless that would hide a NaN or inf."""
    divisor = where((divisor >= 0) & (divisor < math.inf), divisor, math.nan)  # or it is bad data
    is_empty = (divisor == 0) & (total < math.inf) & (total > -math.inf)
    return where(is_empty, empty, total / where(divisor == 0, 1, divisor))
