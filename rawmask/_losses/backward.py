"""A loss's backward pass, from what its forward pass left."""

import copy

from rawmask._arrays.device import Array
from rawmask._arrays.placement import namespace
from rawmask._autodiff.recording import sum_to_shape
from rawmask._backends import SAVED, Backend, allocate_values
from rawmask._losses.calls import make_call
from rawmask._problem.call import Call
from rawmask._problem.catalogue import Task, variant
from rawmask._problem.options import Settings
from rawmask._problem.record import INPUTS


def with_second_gradient(task: Task) -> Task:
    return task._replace(formula=variant(task.formula, second_gradient=True))


class Backward:
    """It keeps the call's inputs and saved arrays, and none of its scratch memory."""

    def __init__(
        self, task: Task, settings: Settings, backend: Backend, call: Call, wants_second: bool
    ) -> None:
        self.task, self.settings, self.backend = task, settings, backend
        self.wants_second = wants_second
        self.operands = {name: x for name, x in call.arrays.items() if name in INPUTS}
        self.saved = {name: x for name, x in call.arrays.items() if name in SAVED}
        # Both gradients for an upstream of 1, if the forward pass has computed them.
        early = ("gradient", "values") if task.formula.second_gradient else ()
        self.early = {name: call.arrays[name] for name in early}

    def __call__(self, upstream: Array) -> list[Array | None]:
        """The gradients of the input and of the formula's `second_input`."""
        task, operands = self.task, self.operands | {"upstream": upstream}
        if not self.wants_second:
            return [self.run(task, operands)["gradient"], None]
        if task.formula.kind == "pairs":  # which is symmetric
            swapped = operands | {"input": operands["target"], "target": operands["input"]}
            return [self.run(task, x)["gradient"] for x in (operands, swapped)]
        arrays, self.early = self.early, {}  # the caller will own them
        if not (arrays and upstream == 1):
            arrays = self.run(with_second_gradient(task), operands, **arrays)
        second = operands[task.formula.second_input or ""]
        return [arrays["gradient"], sum_to_shape(arrays["values"], second.shape)]

    def of_total(self, upstream: Array) -> list[Array | None]:
        """As for a divisor of 1. With one of 0, the value's gradient tells nothing of this."""
        undivided = copy.copy(self)
        undivided.settings, undivided.early = self.settings._replace(denominator=1.0), {}
        undivided.operands = {k: x for k, x in self.operands.items() if k != "denominator"}
        return undivided(upstream)

    def run(self, task: Task, operands: dict[str, Array], **more: Array) -> dict[str, Array]:
        call = make_call(task, dict(operands), self.settings)
        for name, array in (self.saved | more).items():
            call.attach(name, array)
        if task.formula.second_gradient:
            allocate_values(call, namespace(operands["input"]).empty)
        self.backend.backward(call)
        return call.arrays
