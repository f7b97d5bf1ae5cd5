"""A loss's backward pass, from what its forward pass left. The tape and PyTorch both use it."""

from dataclasses import dataclass, field, replace
from typing import Self

from rawmask._arrays.device import Array
from rawmask._autodiff.fingerprint import Fingerprint
from rawmask._backends import choose_backend
from rawmask._problem.call import Call
from rawmask._problem.catalogue import Task, variant
from rawmask._problem.layout import Shape
from rawmask._problem.library import Library
from rawmask._problem.options import Settings
from rawmask._problem.record import INPUTS, SAVED, TOTAL

Arrays = dict[str, Array]  # by their names in the record
Gradients = list[Array | None]  # of the input, and of the formula's `second_input` at each position


def with_second_gradient(task: Task) -> Task:
    return task._replace(formula=variant(task.formula, second_gradient=True))


def along(by_index: Array, by_axis: Shape, axes: int, library: Library) -> Array:
    """A view with the positions' number of `axes`, in which its own are those of `by_axis`."""
    own = [axis % axes for axis in by_axis]
    order = own + [axis for axis in range(axes) if axis not in own]
    padded = by_index.reshape(*by_index.shape, *[1] * (axes - len(own)))
    return library.transpose(padded, [order.index(axis) for axis in range(axes)])


@dataclass(slots=True)
class Backward:
    """It keeps the call's inputs and saved arrays, and none of its scratch memory."""

    task: Task
    settings: Settings
    library: Library
    operands: Arrays
    saved: Arrays
    wants_second: bool
    early: Arrays = field(default_factory=dict)  # both gradients, for an upstream of 1
    fingerprint: Fingerprint | None = None  # of the operands; a GPU's kernels compare their own

    @classmethod
    def after(cls, call: Call, wants_second: bool, is_later: bool) -> Self:
        """If it `is_later`, the caller could change the arrays in between."""
        backward = cls(call.task, call.settings, call.library, {}, {}, wants_second)
        for name, array in call.arrays.items():
            if name in INPUTS:
                backward.operands[name] = array
            elif name in SAVED or name == "fingerprint":
                backward.saved[name] = array
            elif name in ("gradient", "second_gradient") and call.task.formula.second_gradient:
                backward.early[name] = array
        if is_later:
            backward.fingerprint = Fingerprint(call.task.formula.loss, backward.operands.values())
        return backward

    def of_value(self, upstream: Array) -> Gradients:
        task, operands = self.task, self.operands | {"upstream": upstream}
        if not self.wants_second:
            return [self.run(task, operands)["gradient"], None]
        if task.formula.kind == "pairs":  # which is symmetric
            swapped = operands | {"input": operands["target"], "target": operands["input"]}
            return [self.run(task, dict(x))["gradient"] for x in (operands, swapped)]
        arrays, self.early = self.early, {}  # the caller will own them
        if not (arrays and upstream == 1):
            arrays = self.run(with_second_gradient(task), operands, **arrays)
        return [arrays["gradient"], arrays["second_gradient"]]

    def of_total(self, upstream: Array) -> Gradients:
        """As for a divisor of 1. With one of 0, the value's gradient tells nothing of this."""
        operands = {name: x for name, x in self.operands.items() if name != "denominator"}
        undivided = self.settings._replace(denominator=1.0)
        return replace(self, settings=undivided, operands=operands, early={}).of_value(upstream)

    def of_index(self, upstream: Array) -> Gradients:
        """`upstream` is that of each index's total."""
        axes = self.operands["input"].ndim - (self.task.axis is not None)
        return self.of_value(along(upstream, self.settings.by_axis or (), axes, self.library))

    def of_table(self, upstream: Array) -> Gradients:
        """`upstream` is contiguous, with a real for each of the table's sums."""
        if not self.task.formula.table:
            return self.of_index(upstream[0, TOTAL])
        return [self.run(self.task, dict(self.operands), table_gradient=upstream)["gradient"], None]

    def run(self, task: Task, operands: Arrays, **more: Array) -> Arrays:
        if self.fingerprint:
            self.fingerprint.check()
        call = Call(task, operands, self.settings, self.library)
        for name, array in (self.saved | more).items():
            call.attach(name, array)
        choose_backend(call).backward(call)
        return call.arrays
