"""Running a formula on the tape with symbols for numbers, which also gives its derivatives."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rawmask._autodiff.expression import (
    MAX_OPERATIONS,
    ONE,
    TOO_LONG,
    ZERO,
    Expression,
    Gradient,
    apply,
    lifted,
    symbol,
)
from rawmask._autodiff.tape import Node, Tape, backpropagate
from rawmask._autodiff.variable import Variable, value_of
from rawmask._fusion.printing import as_cuda, as_python, in_order


class Source(NamedTuple):
    """Code for the loss at `x` and `y`, and for its derivatives by those two."""

    cuda: str
    python: str
    constants: tuple[float, ...] = ()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.python.encode()).hexdigest()[:16]


def trace(formula: Callable[..., object], parameters: Sequence[str]) -> Source:
    """A formula that returns a tuple gives its own derivatives after its loss."""
    tape, names = Tape(), [f"p{i}" for i in range(len(parameters))]
    nodes = [Node(tape, ONE.dtype) for _ in "xy"]
    variables = map(Variable, map(symbol, "xy"), nodes)
    result = formula(*variables, **dict(zip(parameters, map(symbol, names), strict=True)))
    if isinstance(result, tuple):
        loss, grad, *second = map(_real, result)
        outputs = [loss, grad, *(second or [-grad])]
    else:
        root = result._node if isinstance(result, Variable) else None
        found: Any = backpropagate(root, Gradient(ONE), set(nodes)) if root else {}
        outputs = [_real(result), *(found[x].expression() if x in found else ZERO for x in nodes)]
    steps, _ = in_order(outputs)
    if len(steps) > MAX_OPERATIONS:
        raise ValueError(TOO_LONG)
    leaves = (*outputs, *(x for step in steps for x in step.operands))
    constants = sorted({x.number for x in leaves if x.number and x.number == x.number})
    return Source(as_cuda(outputs, names), as_python(outputs, names), tuple(constants))


def _real(result: object) -> Expression:
    return apply("add", lifted(value_of(result)), 0)
