"""A catalogue entry as Numba needs it: its function and its traits, known at compile time."""

import functools
import itertools
import math
import re
from typing import Any

from rawmask._backends.jit import Static, elementary, formulas, inline, inline_any
from rawmask._backends.jit.kinds import Real
from rawmask._problem.catalogue import COSINE, JENSEN_SHANNON, TRAITS, Variant

_NOISE = ("During:", "File ", "Failed in", "TypingError: Failed in", "raised from", "^", "<source")
_TRANSFORMS = [Static(f"teacher{x}", transform=x, transforms=bool(x)) for x in range(3)]
_user_numbers = itertools.count()


def _scalar_function(formula: Variant) -> tuple[str, Any]:
    """With a name that differs wherever the code does, because the disk cache goes by that."""
    if formula.function:
        return f"user{next(_user_numbers)}", inline_any(formula.function)
    if not formula.source:
        return formula.name, vars(formulas).get(formula.name)
    name = f"{formula.name}_{formula.source.digest}"
    known = vars(math) | vars(elementary)
    exec(formula.source.python.replace("fused", name, 1), known)
    return name, inline(known[name])


@functools.cache
def bind(formula: Variant) -> Static:
    """Its `function` takes the record's parameters as one tuple."""
    is_builtin, count = formula.function is None, len(formula.parameters)
    name, scalar = _scalar_function(formula)

    @inline
    def builtin(x: Real, y: Real, parameters: tuple[Real, ...]) -> tuple[Real, Real, Real]:
        """The loss, and its grads by the input and by the `second_input`."""
        found, real = scalar(x, y, *parameters[:count]), type(x)
        return real(found[0]), real(found[1]), real(found[-1] if len(found) > 2 else -found[1])

    @inline
    def users(x: Real, y: Real, parameters: tuple[Real, ...]) -> tuple[Real, Real, Real]:
        loss, grad = scalar(x, y)
        return type(x)(loss), type(x)(grad), type(x)(0)

    @inline
    def softmax(row: formulas.Row, parameters: tuple[Real, ...]) -> formulas.SoftmaxResult:
        return scalar(row, *parameters[:count])

    traits = {name: getattr(formula, name) for name in TRAITS}
    return Static(
        f"{name}_{''.join(str(int(x)) for x in traits.values())}",
        function=softmax if formula.kind != "pointwise" else builtin if is_builtin else users,
        is_builtin=is_builtin,
        transforms=bool(formula.transform),
        folds_derivatives=bool(formula.transform)
        and not (formula.weighs_classes or formula.planes),
        teacher=_TRANSFORMS[formula.teacher_transform],
        is_pair=formula.kind == "pairs",
        is_cosine=formula.pairing == COSINE,
        is_mixture=formula.pairing == JENSEN_SHANNON,
        **traits,
    )


def uncompilable(loss: str, error: Exception) -> TypeError:
    """For a user's function: one line in place of Numba's many, the innermost cause."""
    lines = [line.strip(" >") for line in str(error).splitlines()]
    causes = [
        line
        for previous, line in itertools.pairwise(["", *lines])
        if line and not line.startswith(_NOISE) and re.search("Failed in|specific error", previous)
    ]
    cause = (causes or lines or [type(error).__name__])[-1].removeprefix("TypingError: ")[:200]
    return TypeError(
        f"pointwise_loss: Numba cannot compile {loss}: {cause.rstrip('.:')}. It must use "
        "only scalar arithmetic and `math`, and return (loss, d loss / d input)."
    )
