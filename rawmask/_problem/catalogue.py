"""The catalogue of losses: what each takes, and which formula computes it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rawmask._backends.jit import formulas
from rawmask._backends.jit.formulas import Formula
from rawmask._problem.call import Task
from rawmask._problem.options import ignored_indices, ignored_values, in_range, integer


class Parameter(NamedTuple):
    """A number from 0 to `high`."""

    name: str
    default: float
    high: float = math.inf
    allows_zero: bool = True
    allows_none: bool = False  # which the formula gets as -1

    def checked(self, value: Any) -> float:
        if value is None and self.allows_none:
            return -1.0
        value = in_range(self.name, value, self.high)
        if value == 0 and not self.allows_zero:
            raise ValueError(f"{self.name} is 0; expected a positive number.")
        return value


class Entry(NamedTuple):
    formula: Formula
    parameters: tuple[Parameter, ...] = ()
    smoothed: Formula | None = None  # takes over if the first parameter is not 0


_GAMMA = Parameter("gamma", 2.0)
CATALOGUE = {
    entry.formula.loss: entry
    for entry in (
        Entry(
            formulas.CROSS_ENTROPY,
            (Parameter("label_smoothing", 0.0, 1), Parameter("z_loss", 0.0)),
            formulas.SMOOTHED_CROSS_ENTROPY,
        ),
        Entry(formulas.FOCAL, (_GAMMA,)),
        Entry(formulas.SOFT_CROSS_ENTROPY),
        Entry(formulas.KL_DIVERGENCE),
        Entry(formulas.SQUARED_ERROR),
        Entry(formulas.ABSOLUTE_ERROR),
        Entry(formulas.HUBER, (Parameter("delta", 1.0, allows_zero=False),)),
        Entry(formulas.BINARY_CROSS_ENTROPY),
        Entry(formulas.LOGISTIC, (Parameter("pos_weight", 1.0),)),
        Entry(formulas.SIGMOID_FOCAL, (Parameter("alpha", 0.25, 1, allows_none=True), _GAMMA)),
        Entry(formulas.IDENTITY),
    )
}


def task_for(name: str, given: Mapping[str, Any]) -> Task:
    """Check a loss's own arguments, other than arrays. Those not `given` take their defaults."""
    formula, parameters, smoothed = CATALOGUE[name]
    values = [0.0, 0.0]
    for index, parameter in enumerate(parameters):
        value = given.get(parameter.name, parameter.default)
        is_default = type(value) is float and value == parameter.default
        values[index] = value if is_default else parameter.checked(value)
    if formula.has_labels:
        sentinels: tuple[float, ...] = ignored_indices(given.get("ignore_index", -100))
    else:
        sentinels = ignored_values(given.get("ignore_value"))
    axis = integer("axis", given.get("axis", -1)) if formula.has_labels or formula.is_soft else None
    return Task(
        smoothed if smoothed and values[0] else formula, sentinels, axis, (values[0], values[1])
    )
