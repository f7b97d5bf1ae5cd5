"""Tensors go into rawmask's call path here. Eager calls and the operators both use this."""

import functools
import hashlib
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from rawmask._arrays.errors import ARGUMENT_ERRORS, Message, Name, named, parts_of
from rawmask._losses.backward import Backward
from rawmask._losses.calls import start
from rawmask._losses.layer import FACTORS
from rawmask._losses.linear_call import LinearCall
from rawmask._problem.catalogue import CATALOGUE, PARAMETERS, Formula, task_for
from rawmask._problem.options import VALUE_OPTIONS, check_options
from rawmask._problem.record import SAVED
from rawmask.torch import _bridge as bridge

Tensors = dict[str, Tensor]  # by their names in the record
Arguments = Mapping[str, Any]  # all that are no tensors

FORMULAS = dict(CATALOGUE)  # and those of users
_OPTIONS = VALUE_OPTIONS | {"by_axis"}


class Registration:
    """An operator's arguments are plain values, so a user's formula goes by a name.

    That name stands for the same code in every process. Unpickling this registers it again.
    """

    def __init__(self, formula: Formula, name: str | None = None) -> None:
        code = repr((formula.source, [x.name for x in formula.parameters]))
        unique = hashlib.sha256(code.encode()).hexdigest() if formula.source else uuid.uuid4().hex
        self.name = name or f"{formula.loss}@{unique[:16]}"
        FORMULAS.setdefault(self.name, formula)

    def __reduce__(self) -> tuple[Any, ...]:
        return Registration, (FORMULAS[self.name], self.name)


def formula_named(name: str) -> Formula:
    if name not in FORMULAS:
        raise ValueError(
            f"this graph uses the loss {shown(name)}, whose code it does not hold. Apply "
            "fused_loss to the same formula before you load it. A pointwise_loss cannot be saved."
        )
    return FORMULAS[name]


def shown(name: str) -> str:
    return name.partition("@")[0]


def in_users_words(error: Exception, arguments: Arguments) -> Exception:
    """PyTorch's `weight`, for one, has another name inside."""
    if alias := arguments.get("alias"):
        ours, theirs = alias
        parts = (theirs if isinstance(x, Name) and x == ours else x for x in parts_of(error))
        error.args = (Message(*parts),)
    return error


def _options(arguments: Arguments, denominator: object) -> dict[str, object]:
    options = {name: arguments[name] for name in _OPTIONS.intersection(arguments)}
    return options if denominator is None else options | {"denominator": denominator}


class LossOnTensors:
    """A loss with its checked arguments."""

    def __init__(self, name: str, arguments: Arguments, has_denominator: bool) -> None:
        self.name, self.arguments, formula = name, arguments, formula_named(name)
        options = _options(arguments, () if has_denominator else None)
        try:
            self.task = task_for(formula, arguments)
            self.settings = check_options(options, _OPTIONS, {})
            if formula.is_soft and arguments.get("label_smoothing"):
                smoothing = PARAMETERS["label_smoothing"].checked(arguments["label_smoothing"])
                self.task = self.task._replace(parameters=(smoothing,))
        except ARGUMENT_ERRORS as error:
            raise in_users_words(named(shown(name), error), arguments) from None

    def forward(self, tensors: Tensors, for_backward: bool) -> tuple[Tensor, Tensors]:
        """The value, the values or the table; and what a backward pass needs."""
        input, arrays = tensors["input"], dict(tensors)
        try:
            library = bridge.library_on(input.device)
            call, backend = start(shown(self.name), self.task, arrays, self.settings, library)
            problem = call.problem
            result = (
                "table" if problem.table else "values" if problem.reduction == "none" else "value"
            )
            if result == "value":  # an operator's outputs may share no memory
                call.allocate("value", (), problem.real)
            with bridge.device_of(input):
                backend.forward(call, False, for_backward)
        except ARGUMENT_ERRORS as error:
            raise in_users_words(error, self.arguments) from None
        return arrays[result], {name: arrays[name] for name in SAVED if name in arrays}

    def backward(
        self, tensors: Tensors, saved: Tensors, upstream: Tensor, wants_second: bool
    ) -> list[Tensor]:
        """It counts nothing. Autograd sums a broadcast second input's gradient, and casts it."""
        input, library = tensors["input"], bridge.library_on(upstream.device)
        backward = Backward(self.task, self.settings, library, tensors, saved, wants_second)
        with bridge.device_of(input):
            if self.settings.by_axis is None and not self.task.formula.table:
                return backward.of_value(upstream)
            upstream = bridge.loadable("upstream", upstream).to(bridge.real_dtype(input.dtype))
            return backward.of_table(upstream.contiguous())


def linear(
    name: str,
    tensors: Tensors,
    arguments: Arguments,
    wanted: Sequence[bool],
    upstream: Tensor | None,
    max_kept: int | None,
) -> list[Tensor]:
    """The loss; the `wanted` factors' gradients, or empty tensors; and what those reach."""
    input = tensors["input"]
    names = [key for key, is_wanted in zip(FACTORS, wanted, strict=True) if is_wanted]
    with bridge.device_of(input):
        arrays = bridge.arrays_of(tensors)
        options = _options(arguments, arrays.pop("denominator", None))
        try:
            multiply = functools.partial(bridge.multiply, input)
            call = LinearCall(
                task_for(CATALOGUE[name], arguments), arrays, options, max_kept, multiply
            )
            loss, gradients = call.run(
                names, None if upstream is None else bridge.array_of(upstream)
            )
        except ARGUMENT_ERRORS as error:
            raise in_users_words(error, arguments) from None
        value = bridge.tensor_of(loss.value, input)
        finished = call.projection.finish(gradients, dict.fromkeys(names, call.projection.real))
        found = {key: bridge.tensor_of(x, input) for key, x in finished.items()}
        reached = [bridge.tensor_of(x, input) for x in call.projection.reached()]
        return [value, *(found.get(key, value.new_empty(0)) for key in FACTORS), *reached]
