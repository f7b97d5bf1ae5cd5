"""The catalogue of losses. The record, the backends, the adapter and the command all read it."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from rawmask._arrays.errors import integer
from rawmask._problem.options import flag, ignored_indices, ignored_values, in_range, number

# What is done to each logit as it is loaded: nothing, `inner * x`, or `outer * tanh(inner * x)`.
UNCHANGED, SCALED, CAPPED = range(3)
HIGH_CAP = 32  # up to this, a tanh that errs by 3e-7 moves no probability by more than 1e-5

# What is computed from a pair of rows. For distillation, the first is the student's.
COSINE, FORWARD_KL, REVERSE_KL, JENSEN_SHANNON = range(4)


class Parameter(NamedTuple):
    """A number from 0 to `high`, or a flag if its default is a bool."""

    name: str
    default: float
    high: float = math.inf
    allows_zero: bool = True
    allows_none: bool = False  # which the formula gets as -1
    allows_array: bool = False  # with a value for each position; only the first parameter may
    is_bound: bool = False  # so that it may round to infinity

    def checked(self, value: Any) -> float:
        if value is None and self.allows_none:
            return -1.0
        if isinstance(self.default, bool):
            return float(flag(self.name, value))
        if not self.allows_zero and not 0 < number(self.name, value) < math.inf:
            raise ValueError(f"{self.name} is {value:g}; expected a finite, positive number.")
        return in_range(self.name, value, self.high)


@dataclass(frozen=True, eq=False)
class Formula:
    """An entry: what a loss takes, and what the kernels must know about its mathematics."""

    loss: str  # the public function
    kind: Literal["pointwise", "labels", "soft targets", "pairs"]
    name: str  # of its function in formulas.py; in CamelCase, of its struct in formulas.cuh
    parameters: tuple[Parameter, ...] = ()
    has_target: bool = True
    unit_input: bool = False  # an input outside [0, 1] is bad data
    unit_target: bool = False
    positive_parameter: bool = False  # a negative value of the first parameter is bad data
    second_input: str | None = None  # the other argument that has a gradient
    weighs_classes: bool = False  # the kernel sums `weight[j]` and `weight[j] * log p[j]`
    subtracts_entropy: bool = False  # and then also `weight[j] * log weight[j]`
    has_perplexity: bool = False  # while its parameters are 0
    smoothed: "Formula | None" = None  # takes over where the first parameter is not 0
    takes_logits: bool = False  # and so `logit_scale`, `softcap` and `class_mask`
    has_entropy: bool = False  # its values are a row's STATS, not one loss
    picks_label: bool = False  # the input holds log-probabilities, of which it reads one
    pairing: int = COSINE
    has_overlaps: bool = False  # the kernel gives OVERLAPS for each class, not a loss
    # These follow from a call's arguments.
    transform: int = UNCHANGED
    teacher_transform: int = UNCHANGED
    has_high_cap: bool = False  # above HIGH_CAP
    masks_classes: bool = False
    adjusts_target: bool = False  # a soft target is smoothed, and multiplied by `weight`
    has_weight: bool = False  # a pointwise loss is multiplied by `weight`
    by_index: bool = False  # there is a result, and an upstream, for each index of `by_axis`
    second_gradient: bool = False  # that of `second_input` is written to `values`
    function: Callable[..., Any] | None = None  # a user's, in place of the two files

    @functools.cached_property
    def has_labels(self) -> bool:
        return self.kind == "labels"

    @functools.cached_property
    def is_soft(self) -> bool:
        return self.kind == "soft targets"

    @functools.cached_property
    def has_domain(self) -> bool:
        return self.unit_target or self.positive_parameter

    @functools.cached_property
    def saved_fields(self) -> int:
        """The reals that a backward pass needs of each long row."""
        if self.kind == "pairs":
            return 6 * self.takes_logits
        return 0 if self.picks_label or self.has_overlaps else 4


# The traits that the kernels are compiled for.
TRAITS = (
    "has_target", "has_labels", "is_soft", "unit_input", "unit_target", "weighs_classes",
    "subtracts_entropy", "has_entropy", "picks_label", "pairing", "transform", "teacher_transform",
    "masks_classes", "adjusts_target", "positive_parameter", "has_domain", "has_weight", "by_index",
    "second_gradient", "has_high_cap",
)  # fmt: skip
variant = functools.cache(replace)  # the same changes give the same object

_GAMMA = Parameter("gamma", 2.0)
_DICE = (
    Parameter("include_background", True, high=1),
    Parameter("smooth", 1e-5),
    Parameter("alpha", 0.5),
    Parameter("beta", 0.5),
    Parameter("cross_entropy_weight", 0.0),
)
_CROSS_ENTROPY = Formula(
    "cross_entropy",
    "labels",
    "cross_entropy",
    (Parameter("label_smoothing", 0.0, high=1), Parameter("z_loss", 0.0)),
    has_perplexity=True,
    takes_logits=True,
)
_SOFT = Formula(
    "soft_cross_entropy",
    "soft targets",
    "soft_cross_entropy",
    weighs_classes=True,
    takes_logits=True,
)
_ENTRIES = (
    replace(
        _CROSS_ENTROPY,
        smoothed=replace(_CROSS_ENTROPY, name="smoothed_cross_entropy", weighs_classes=True),
    ),
    Formula("focal_loss", "labels", "focal", (_GAMMA,), takes_logits=True),
    Formula("nll_loss", "labels", "likelihood", has_perplexity=True, picks_label=True),
    Formula("token_stats", "labels", "token_stats", takes_logits=True, has_entropy=True),
    Formula(
        "distillation_loss",
        "pairs",
        "own_kernel",
        (Parameter("temperature", 1.0, allows_zero=False), Parameter("beta", 0.0, high=1)),
        takes_logits=True,
    ),
    _SOFT,
    replace(_SOFT, loss="kl_divergence", name="kl_divergence", subtracts_entropy=True),
    Formula("mse_loss", "pointwise", "squared_error", second_input="target"),
    Formula("l1_loss", "pointwise", "absolute_error", second_input="target"),
    Formula(
        "huber_loss",
        "pointwise",
        "huber",
        (Parameter("delta", 1.0, allows_zero=False, is_bound=True),),
        second_input="target",
    ),
    Formula(
        "smooth_l1_loss", "pointwise", "smooth_l1", (Parameter("beta", 1.0),), second_input="target"
    ),
    Formula(
        "gaussian_nll_loss",
        "pointwise",
        "gaussian",
        (
            Parameter("var", 1.0, allows_array=True),
            Parameter("full", False, high=1),
            Parameter("eps", 1e-6),
        ),
        positive_parameter=True,
        second_input="var",
    ),
    Formula("cosine_loss", "pairs", "own_kernel", (Parameter("eps", 1e-8),), second_input="target"),
    Formula("dice_loss", "labels", "own_kernel", _DICE, has_overlaps=True),
    Formula(
        "sigmoid_dice_loss", "pointwise", "own_kernel", _DICE, unit_target=True, has_overlaps=True
    ),
    Formula(
        "binary_cross_entropy",
        "pointwise",
        "binary_cross_entropy",
        unit_input=True,
        unit_target=True,
    ),
    Formula(
        "binary_cross_entropy_with_logits",
        "pointwise",
        "logistic",
        (Parameter("pos_weight", 1.0, allows_array=True),),
        unit_target=True,
    ),
    Formula(
        "sigmoid_focal_loss",
        "pointwise",
        "sigmoid_focal",
        (Parameter("alpha", 0.25, high=1, allows_none=True), _GAMMA),
        unit_target=True,
    ),
    Formula("masked_mean", "pointwise", "identity", has_target=False),
)
CATALOGUE = {entry.loss: entry for entry in _ENTRIES}
LINEAR_FORMS = {f"linear_{x}": x for x in ("cross_entropy", "token_stats", "distillation_loss")}
CATALOGUE |= {name: CATALOGUE[plain] for name, plain in LINEAR_FORMS.items()}
PARAMETERS = {x.name: x for entry in _ENTRIES for x in entry.parameters}  # the last of each name


class Task(NamedTuple):
    """A formula with the values of a loss's own arguments, other than arrays."""

    formula: Formula
    sentinels: tuple[float, ...] = ()  # the targets that are ignored
    axis: int | None = None  # None for a pointwise loss
    parameters: tuple[float, ...] = ()
    transform: tuple[float, ...] = ()  # its `inner` and `outer`, and then the teacher's
    by_axis: int | None = None  # an axis of the positions, for each index of which there are sums


def task_for(formula: Formula, given: Mapping[str, Any]) -> Task:
    """Check the arguments. Those that are not `given` take their defaults."""
    values = tuple([x.checked(given.get(x.name, x.default)) for x in formula.parameters])
    if formula.kind == "pointwise":
        by_axis = integer("axis", given.get("axis", -1)) if formula.has_overlaps else None
        return Task(formula, ignored_values(given.get("ignore_value")), None, values, (), by_axis)
    sentinels = ignored_indices(given.get("ignore_index", -100)) if formula.has_labels else ()
    if formula.smoothed and values[0]:
        formula = formula.smoothed
    axis = integer("axis", given.get("axis", -1))
    task = Task(formula, sentinels, axis, values)
    return _with_transforms(task, given) if formula.takes_logits else task


def _with_transforms(task: Task, given: Mapping[str, Any]) -> Task:
    if task.formula.kind != "pairs":
        kind, numbers = _transform(given, "", 1.0)
        if kind == UNCHANGED:
            return task
        formula = variant(task.formula, transform=kind, has_high_cap=numbers[1] > HIGH_CAP)
        return task._replace(formula=formula, transform=numbers)
    temperature, beta = task.parameters
    (kind, numbers), (teachers, more) = (
        _transform(given, x, temperature) for x in ("", "teacher_")
    )
    formula = variant(
        task.formula,
        pairing={0.0: FORWARD_KL, 1.0: REVERSE_KL}.get(beta, JENSEN_SHANNON),
        transform=kind or SCALED,  # which costs little here, and saves compiling
        teacher_transform=teachers or SCALED,
    )
    return task._replace(formula=formula, transform=numbers + more)


def _transform(
    given: Mapping[str, Any], prefix: str, temperature: float
) -> tuple[int, tuple[float, float]]:
    def positive(name: str) -> float:
        return Parameter(prefix + name, 1.0, allows_zero=False).checked(given.get(prefix + name, 1))

    scale = positive("logit_scale")
    if given.get(prefix + "softcap") is None:
        return UNCHANGED if scale == temperature else SCALED, (scale / temperature, 0.0)
    cap = positive("softcap")
    return CAPPED, (scale / cap, cap / temperature)
