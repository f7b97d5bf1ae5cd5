"""Expressions as straight-line code: in CUDA C++, and in Python for Numba."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from rawmask._autodiff.expression import LOGIC, Expression

_LONGEST = 32  # characters of a part that is written where it is used, and gets no name
_RESULTS = ("loss", "d_input", "d_target")
# Each operator's text, and how tightly it binds. A function's call binds tightest.
_ATOM = 5
_SHARED = {
    "negative": ("-{}", 4),
    "multiply": ("{} * {}", 3),
    "divide": ("{} / {}", 3),
    "add": ("{} + {}", 2),
    "subtract": ("{} - {}", 2),
    "less": ("{} < {}", 1),
    "less_equal": ("{} <= {}", 1),
    "greater": ("{} > {}", 1),
    "greater_equal": ("{} >= {}", 1),
    "equal": ("{} == {}", 1),
    "not_equal": ("{} != {}", 1),
    "logical_and": ("{} & {}", 0),
    "logical_or": ("{} | {}", 0),
    "power": ("pow({}, {})", _ATOM),
}
_CUDA = _SHARED | {
    "where": ("{} ? {} : {}", 0),
    "logical_not": ("!{}", 4),
    "absolute": ("fabs({})", _ATOM),
}
_PYTHON = _SHARED | {
    "where": ("{1} if {0} else {2}", 0),
    "logical_not": ("not {}", 0),
    "absolute": ("abs({})", _ATOM),
}
Statement = tuple[str, str, bool]  # a name, its value, and whether that is a bool


def as_cuda(outputs: Sequence[Expression], parameters: Sequence[str]) -> str:
    def constant(number: float, is_beside_a_real: bool) -> str:
        if not math.isfinite(number):
            return "not_a_number()" if number != number else "-" * (number < 0) + "infinity()"
        if number.is_integer() and abs(number) < 2**24 and repr(number) != "-0.0":
            return str(int(number)) if is_beside_a_real else f"Real({int(number)})"
        return f"Real({number!r})"

    statements, results = _statements(outputs, _CUDA, constant)
    lines = [f"const {'bool' if is_test else 'Real'} {x} = {y};" for x, y, is_test in statements]
    members = f"  Real {', '.join(parameters)};  // the parameters\n" * bool(parameters)
    body = "".join(f"    {line}\n" for line in [*lines, f"return {{{results}}};"])
    return (
        "// x is the input and y the target. Real is float, or double for float64 input.\n"
        f"struct Fused {{\n{members}  DEVICE Point at(Real x, Real y) const {{\n{body}  }}\n}};\n"
    )


def as_python(outputs: Sequence[Expression], parameters: Sequence[str]) -> str:
    """Each constant is cast, because in Numba a bare one makes float32 arithmetic float64."""
    statements, results = _statements(outputs, _PYTHON, lambda number, _: f"real({number!r})")
    lines = ["real = type(x)", *(f"{x} = {y}" for x, y, _ in statements), f"return {results}"]
    return "\n    ".join([f"def fused({', '.join(['x', 'y', *parameters])}):", *lines])


def _statements(
    outputs: Sequence[Expression],
    operators: dict[str, tuple[str, int]],
    constant: Callable[[float, bool], str],
) -> tuple[list[Statement], str]:
    """A name for each part that is long or used twice; and the outputs in those names."""
    steps, uses = in_order(outputs)
    names = dict(zip(map(id, outputs[::-1]), _RESULTS[::-1], strict=True))  # the first name wins
    statements: list[Statement] = []
    texts: dict[int, tuple[str, int]] = {}

    def text_of(x: Expression, least: int, is_beside_a_real: bool = False) -> str:
        if x.number is not None:
            return constant(x.number, is_beside_a_real)
        text, tightness = texts.get(id(x), (x.name, _ATOM))
        return text if tightness >= least else f"({text})"

    for step in steps:
        template, tightness = operators.get(step.name, (f"{step.name}({{}})", _ATOM))
        # Floats are not associative, so an operand on the right keeps its parentheses.
        left = _ATOM if step.name in LOGIC else 0 if tightness == _ATOM else max(tightness, 1)
        least = [left + (i > 0 or tightness == 4) for i in range(len(step.operands))]
        operands = zip(step.operands, least, strict=True)
        text = template.format(*(text_of(x, min(n, _ATOM), 0 < tightness < 4) for x, n in operands))
        is_costly = tightness == _ATOM and step.name != "absolute"
        if id(step) in names or uses[id(step)] > 1 or len(text) > _LONGEST or is_costly:
            name = names.get(id(step)) or f"t{len(statements)}"
            statements.append((name, text, step.is_test))
            text, tightness = name, _ATOM
        texts[id(step)] = text, tightness
    return statements, ", ".join(text_of(x, 0) for x in outputs)


def in_order(outputs: Sequence[Expression]) -> tuple[list[Expression], Counter[int]]:
    """The operations, each after its operands; and how often each is used, by its `id`."""
    steps: list[Expression] = []
    uses: Counter[int] = Counter()
    waiting = [(x, False) for x in reversed(outputs)]
    while waiting:
        x, is_ready = waiting.pop()
        uses[id(x)] += not is_ready
        if is_ready:
            steps.append(x)
        elif uses[id(x)] == 1 and x.operands:
            waiting += [(x, True), *((operand, False) for operand in reversed(x.operands))]
    return steps, uses
