"""Differentiating whole functions: `value_and_grad`, and `check_grad` to test one."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.errors import integer
from rawmask._arrays.placement import as_array, as_arrays, device_of, to_host
from rawmask._autodiff.tape import Tape
from rawmask._autodiff.variable import Variable, is_watched, value_of


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Wrap `fn`, which returns a scalar, so that it returns `(value, gradient)`.

    Args:
        fn: A function of arrays, or of lists, tuples and dicts of them.
        argnums: The positional argument to differentiate, or several.
        has_aux: `fn` returns `(value, aux)`, and then the wrapper `((value, aux), gradient)`.

    Returns:
        The wrapper. Each gradient has its argument's structure and shapes.
    """
    single = np.ndim(argnums) == 0
    chosen = [integer("argnums", index) for index in np.atleast_1d(argnums).tolist()]

    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= index < len(args) for index in chosen):
            raise TypeError(
                f"argnums is {argnums}, but there are {len(args)} positional arguments."
            )
        tape, arguments = Tape(), list(args)
        for index in chosen:
            arguments[index] = _map(tape.watch, args[index])
        tape._refuses_numbers = True
        try:
            output = fn(*arguments, **kwargs)
        finally:
            tape._refuses_numbers = False
        if has_aux:
            if not (isinstance(output, tuple | list) and len(output) == 2):
                raise TypeError("With has_aux=True, the function must return (value, aux).")
            output, aux = output
        output = _scalar_variable(output)

        trees = tuple(arguments[index] for index in chosen)
        flat = iter(_gradients(tape, output, _leaves(trees)))
        gradients = _map(lambda _: next(flat), trees)
        value = (copy.copy(output), _map(_off_tape, aux)) if has_aux else copy.copy(output)
        return value, gradients[0] if single else gradients

    return differentiated


def check_grad(fn: Callable[..., Any], *args: Any, rtol: float = 1e-4, atol: float = 1e-6) -> None:
    """Compare the gradient of `fn`'s first argument with central differences in float64.

    Args:
        fn: A function of `args`. An output that is no scalar is projected on a random direction.
        *args: The arguments. The first is an array of any shape, or a list or dict of them.
        rtol: The relative tolerance of each element.
        atol: Its absolute tolerance.

    Raises:
        AssertionError: It names the worst element.
    """
    if not args:
        raise TypeError("check_grad needs the argument to differentiate: check_grad(fn, x).")
    first = args[0]
    if isinstance(first, list) and all(isinstance(x, int | float) for x in _leaves(first)):
        first = np.array(first)
    point = _map(_in_float64, first)

    def scalar(x: Any) -> Any:
        output = fn(x, *args[1:])
        if not getattr(output, "shape", ()):
            return output
        direction = np.random.default_rng(0).normal(size=output.shape).tolist()
        direction = as_arrays({"output": value_of(output), "direction": direction})["direction"]
        with device_of(direction):
            return (output * direction).sum()

    gradients = _leaves(value_and_grad(scalar)(point)[1])
    for number, (leaf, gradient) in enumerate(zip(_leaves(point), gradients, strict=True)):
        # Watched, so that `fn` sees the same type as when it was differentiated.
        with device_of(leaf):
            expected = _differences(lambda: float(scalar(_map(Tape().watch, point))), leaf)
        actual = to_host(gradient)
        excess = np.nan_to_num(abs(actual - expected) - rtol * abs(expected) - atol, nan=np.inf)
        if (excess > 0).any():
            worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
            raise AssertionError(
                f"check_grad: at index {worst}{f' of array {number}' if len(gradients) > 1 else ''}"
                f" the gradient is {actual[worst]:.8g} but finite differences give "
                f"{expected[worst]:.8g}. {(excess > 0).sum()} of {excess.size} elements differ."
            )


def _in_float64(x: object) -> Array:
    array = as_array(value_of(x), "the argument")
    with device_of(array):
        return array.astype(np.float64)


def _differences(evaluate: Callable[[], float], x: Array) -> np.ndarray:
    """The derivative of `evaluate` along each element of `x`, which it reads."""
    derivatives = np.zeros(x.shape)
    for index, centre in np.ndenumerate(to_host(x).copy()):
        step = 1e-6 * max(1.0, abs(centre)) if np.isfinite(centre) else 1.0
        x[index] = centre + step
        above = evaluate()
        x[index] = centre - step
        derivatives[index] = (above - evaluate()) / (2 * step)
        x[index] = centre
    return derivatives


def _scalar_variable(output: object) -> Variable:
    if isinstance(output, tuple | list | dict):
        raise TypeError(
            f"The function returned a {type(output).__name__}; expected a scalar. "
            "To return more, return (value, aux) and pass has_aux=True."
        )
    if not isinstance(output, Variable):
        output = Variable(as_array(output, "the function's output"))
    if output.shape != ():
        raise TypeError(f"The function returned shape {output.shape}; expected a scalar.")
    return output


def _gradients(tape: Tape, output: Variable, variables: list[Variable]) -> list[Array]:
    if is_watched(output):
        return tape.gradient(output, variables)
    if variables:
        raise TypeError(
            "value_and_grad: the function's output is not on the tape, so it has no gradient. "
            "Compute it from the arguments themselves: a variable's .value is a constant."
        )
    return []


def _off_tape(x: Any) -> Any:
    """A subclass, such as `Loss`, keeps its fields."""
    return copy.copy(x) if isinstance(x, Variable) and type(x) is not Variable else value_of(x)


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to the leaves of nested lists, tuples and dicts."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        mapped.update((key, _map(function, branch)) for key, branch in tree.items())
        return mapped
    if isinstance(tree, list | tuple):
        rebuild = getattr(tree, "_make", type(tree))  # a named tuple is built differently
        return rebuild(_map(function, branch) for branch in tree)
    return None if tree is None else function(tree)


def _leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _map(leaves.append, tree)
    return leaves
