"""The catalogue of losses. The record, the backends, the adapter and the command all read it."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from rawmask._arrays.errors import integer
from rawmask._problem.options import ignored_indices, ignored_values, in_range

# What is done to each logit as it is loaded: nothing, `inner * x`, or `outer * tanh(inner * x)`.
UNCHANGED, SCALED, CAPPED = range(3)


class Parameter(NamedTuple):
    """A number from 0 to `high`."""

    name: str
    default: float
    high: float = math.inf
    allows_zero: bool = True
    allows_none: bool = False  # which the formula gets as -1
    allows_array: bool = False  # with a value for each position; only the first parameter may

    def checked(self, value: Any) -> float:
        if value is None and self.allows_none:
            return -1.0
        value = in_range(self.name, value, self.high)
        if value == 0 and not self.allows_zero:
            raise ValueError(f"{self.name} is 0; expected a positive number.")
        return value


@dataclass(frozen=True, eq=False)
class Formula:
    """An entry: what a loss takes, and what the kernels must know about its mathematics."""

    loss: str  # the public function
    kind: Literal["pointwise", "labels", "soft targets"]
    name: str  # of its function in formulas.py; in CamelCase, of its struct in formulas.cuh
    parameters: tuple[Parameter, ...] = ()
    has_target: bool = True
    unit_input: bool = False  # an input outside [0, 1] is bad data
    unit_target: bool = False
    weighs_classes: bool = False  # the kernel sums `weight[j]` and `weight[j] * log p[j]`
    subtracts_entropy: bool = False  # and then also `weight[j] * log weight[j]`
    has_perplexity: bool = False  # while its parameters are 0
    smoothed: "Formula | None" = None  # takes over where the first parameter is not 0
    transform: int = UNCHANGED
    function: Callable[..., Any] | None = None  # a user's, in place of the two files

    @functools.cached_property
    def has_labels(self) -> bool:
        return self.kind == "labels"

    @functools.cached_property
    def is_soft(self) -> bool:
        return self.kind == "soft targets"


# The traits that the kernels are compiled for.
TRAITS = (
    "has_target", "has_labels", "is_soft", "unit_input", "unit_target", "weighs_classes",
    "subtracts_entropy", "transform",
)  # fmt: skip
variant = functools.cache(replace)  # the same changes give the same object

_GAMMA = Parameter("gamma", 2.0)
_CROSS_ENTROPY = Formula(
    "cross_entropy",
    "labels",
    "cross_entropy",
    (Parameter("label_smoothing", 0.0, high=1), Parameter("z_loss", 0.0)),
    has_perplexity=True,
)
_SOFT = Formula("soft_cross_entropy", "soft targets", "soft_cross_entropy", weighs_classes=True)
_ENTRIES = (
    replace(
        _CROSS_ENTROPY,
        smoothed=replace(_CROSS_ENTROPY, name="smoothed_cross_entropy", weighs_classes=True),
    ),
    Formula("focal_loss", "labels", "focal", (_GAMMA,)),
    _SOFT,
    replace(_SOFT, loss="kl_divergence", subtracts_entropy=True),
    Formula("mse_loss", "pointwise", "squared_error"),
    Formula("l1_loss", "pointwise", "absolute_error"),
    Formula("huber_loss", "pointwise", "huber", (Parameter("delta", 1.0, allows_zero=False),)),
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
CATALOGUE["linear_cross_entropy"] = CATALOGUE["cross_entropy"]
PARAMETERS = {x.name: x for entry in _ENTRIES for x in entry.parameters}


class Task(NamedTuple):
    """A formula with the values of a loss's own arguments, other than arrays."""

    formula: Formula
    sentinels: tuple[float, ...] = ()  # the targets that are ignored
    axis: int | None = None  # None for a pointwise loss
    parameters: tuple[float, ...] = ()
    transform: tuple[float, ...] = ()  # its `inner` and `outer`


def task_for(formula: Formula, given: Mapping[str, Any]) -> Task:
    """Check the arguments. Those that are not `given` take their defaults."""
    values: tuple[float, ...] = ()
    for parameter in formula.parameters:
        value = given.get(parameter.name, parameter.default)
        is_default = type(value) is float and value == parameter.default
        values += (value if is_default else parameter.checked(value),)
    if formula.kind == "pointwise":
        return Task(formula, ignored_values(given.get("ignore_value")), None, values)
    sentinels = ignored_indices(given.get("ignore_index", -100)) if formula.has_labels else ()
    if formula.smoothed and values[0]:
        formula = formula.smoothed
    return Task(formula, sentinels, integer("axis", given.get("axis", -1)), values)
