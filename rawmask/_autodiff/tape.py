"""Reverse-mode differentiation. The tape knows no operation and no loss.

A variable points to its node, and a node to its parents' nodes; nothing points the other way.
So a computation's memory goes when its last variable does, without the cycle collector.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import overload

from rawmask._arrays.device import Array, ArrayLike
from rawmask._arrays.dtypes import DType, arithmetic_dtype, is_float
from rawmask._arrays.errors import ShapeError
from rawmask._arrays.foreign import give_back
from rawmask._arrays.placement import (
    as_array,
    as_arrays,
    as_dtype,
    device_of,
    float_dtype,
    is_scalar,
    namespace,
    scalar_like,
    zeros_like,
)
from rawmask._autodiff.variable import Variable, value_of

# Maps the output's gradient, which it must leave unchanged, to one gradient (or None) per input.
Backward = Callable[[Array], Sequence[Array | None]]


@dataclass(eq=False, repr=False, slots=True)
class Node:
    tape: Tape
    dtype: DType
    parents: tuple[Node | None, ...] = ()
    backward: Backward | None = None
    # A node is made after its parents, so age alone gives an order for the backward pass.
    birth: int = field(default_factory=itertools.count().__next__)


def new_node(inputs: Sequence[object], dtype: DType, backward: Backward) -> Node | None:
    """The node for a value computed from `inputs`; None if none of them is on a tape."""
    tape, parents = None, []
    for x in inputs:
        parents.append(parent := x._node if isinstance(x, Variable) else None)
        if parent and tape and parent.tape is not tape:
            raise ValueError(
                "These variables are on different tapes. Watch them all with one Tape, "
                "or pass variable.value for those that are constants here."
            )
        tape = parent.tape if parent else tape
    return Node(tape, dtype, tuple(parents), backward) if tape else None


class Tape:
    """Differentiates what is computed from the arrays that it watches.

    It copies nothing: leave the arrays that it saw unchanged until the last `gradient`.
    """

    _refuses_numbers = False  # while `value_and_grad` runs its function

    def watch(self, array: ArrayLike) -> Variable:
        """Start to record what is computed from an array.

        Args:
            array: An array of any shape. Numbers, lists and integer arrays become float64.

        Returns:
            A variable with that value.
        """
        if isinstance(array, Variable):
            if array._node:
                raise ValueError("watch: this variable is on a tape already. Pass its .value.")
            array = array.value
        array = as_array(array, "the watched array")
        is_usual = is_float(array.dtype)
        value = array if is_usual else as_dtype(array, float_dtype(array, "the watched array"))
        give_back()
        return Variable(value, Node(self, value.dtype))

    @overload
    def gradient(
        self, output: Variable, variables: Variable, upstream: ArrayLike | None = None
    ) -> Array: ...
    @overload
    def gradient(
        self, output: Variable, variables: Sequence[Variable], upstream: ArrayLike | None = None
    ) -> list[Array]: ...
    def gradient(
        self,
        output: Variable,
        variables: Variable | Sequence[Variable],
        upstream: ArrayLike | None = None,
    ) -> Array | list[Array]:
        """d output / d variable.

        Args:
            output: A variable that was computed from what this tape watches.
            variables: One variable on this tape, or several.
            upstream: The gradient that arrives at `output`, in its shape. For a scalar it is 1.

        Returns:
            An array of the variable's shape and dtype, or a list of them for several.
        """
        listed = [variables] if isinstance(variables, Variable) else list(variables)
        root = self._node_of(output, "the output")
        wanted = [self._node_of(x, f"variable {index}") for index, x in enumerate(listed)]
        with device_of(output.value):
            seed = _seed(output, upstream)
            found = backpropagate(root, seed, set(wanted))
            claimed = {id(seed if seed.base is None else seed.base)}
            gradients = [
                _unshared(found[node], claimed) if node in found else zeros_like(x.value)
                for x, node in zip(listed, wanted, strict=True)
            ]
        give_back()
        return gradients[0] if isinstance(variables, Variable) else gradients

    def _node_of(self, variable: object, name: str) -> Node:
        if isinstance(variable, Variable) and variable._node and variable._node.tape is self:
            return variable._node
        raise ValueError(
            f"gradient: {name} ({type(variable).__name__}) is not on this tape. It must come "
            "from this tape's watch(), or be computed from a variable that does."
        )


def _seed(output: Variable, upstream: ArrayLike | None) -> Array:
    if upstream is None:
        if output.value.shape != ():
            raise ValueError(
                f"gradient: the output has shape {output.shape}, so it needs upstream=, "
                "an array of that shape. Or reduce it to a scalar first."
            )
        return namespace(output.value).full((), 1, output.value.dtype)
    upstream = value_of(upstream)
    if is_scalar(upstream):
        upstream = scalar_like(output.value, upstream, output.dtype)
    upstream = as_arrays({"output": output.value, "upstream": upstream})["upstream"]
    if upstream.shape != output.shape:
        raise ShapeError(
            f"gradient: upstream has shape {upstream.shape}; expected the output's, {output.shape}."
        )
    return upstream


def backpropagate(root: Node, seed: Array, wanted: set[Node]) -> dict[Node, Array]:
    xp = namespace(seed)
    pending, found = {root: seed}, {}
    for node in _youngest_first(root):
        if node not in pending:
            continue
        gradient = xp.asarray(pending.pop(node)).astype(node.dtype, copy=False)
        if node in wanted:
            found[node] = gradient
        shares = node.backward(gradient) if node.backward else ()
        for parent, share in zip(node.parents, shares, strict=True):
            if parent is None or share is None:
                continue
            if parent in pending:
                wide = arithmetic_dtype(parent.dtype)
                share = pending[parent].astype(wide, copy=False) + share.astype(wide, copy=False)
            pending[parent] = share
    return found


def _youngest_first(root: Node) -> list[Node]:
    seen, stack = {root}, [root]
    while stack:
        for parent in stack.pop().parents:
            if parent and parent not in seen:
                seen.add(parent)
                stack.append(parent)
    return sorted(seen, key=operator.attrgetter("birth"), reverse=True)


def _unshared(gradient: Array, claimed: set[int]) -> Array:
    """`gradient`, copied if writing to it could change another one, or itself twice."""
    owner = gradient if gradient.base is None else gradient.base
    axes = zip(gradient.shape, gradient.strides, strict=True)
    repeats = 0 in gradient.strides and any(n > 1 and not stride for n, stride in axes)
    if id(owner) in claimed or repeats or not getattr(gradient.flags, "writeable", True):
        return gradient.copy()
    claimed.add(id(owner))
    return gradient
