"""The two ways in which a function on plain arrays becomes an operation of the tape."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import FLOAT32, INTEGERS, is_float, is_half
from rawmask._arrays.errors import ShapeError
from rawmask._arrays.foreign import give_back
from rawmask._arrays.placement import (
    as_array,
    as_arrays,
    device_of,
    is_scalar,
    namespace,
    scalar_like,
)
from rawmask._autodiff.expression import Expression, lifted
from rawmask._autodiff.fingerprint import Fingerprint
from rawmask._autodiff.tape import Backward, new_node
from rawmask._autodiff.variable import Variable, is_watched, value_of


def operation(*, widen: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a built-in operation, which returns its value and one pullback per argument.

    A pullback maps the value's gradient to its argument's, before broadcasting is undone; it
    runs only if that argument is watched. With `widen`, half precision is computed in float32.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def apply(*inputs: Any, **settings: object) -> Any:
            operands = _operands(inputs, keeps_numbers=widen)
            arrays = [x for x in operands if hasattr(x, "shape")]
            with device_of(arrays[0]):
                arguments = map(widened, operands) if widen else operands
                value, *pullbacks = function(*arguments, **settings)
                value = namespace(arrays[0]).asarray(value)
                if widen and any(is_half(x.dtype) for x in arrays):
                    value = _narrowed(value, arrays)
            shapes = [x.shape if is_watched(x) else None for x in inputs]
            wanted = (x for x, shape in zip(pullbacks, shapes, strict=True) if shape is not None)
            fingerprint = Fingerprint(function.__name__, _closed_over(wanted))

            def backward(gradient: Array) -> list[Array | None]:
                fingerprint.check()
                gradient = widened(gradient) if widen else gradient
                return [
                    None if shape is None else sum_to_shape(pullback(gradient), shape)
                    for pullback, shape in zip(pullbacks, shapes, strict=True)
                ]

            return _result(function.__name__, value, inputs, backward)

        return apply

    return decorate


def primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a tape operation of a function that returns `(output, backward)`.

    Args:
        function: It gets plain arrays. `backward(grad)` may write to `grad`, and returns a gradient
            of each positional argument's shape: a tuple, bare if there is one, None for none.

    Returns:
        A function that also takes variables.

    Example:
        >>> @primitive
        ... def square(x):
        ...     return x * x, lambda grad: 2 * x * grad
    """
    name = getattr(function, "__name__", repr(function))

    @functools.wraps(function)
    def apply(*inputs: Any, **settings: object) -> Any:
        if any(map(is_watched, settings.values())):
            raise TypeError(
                f"{name}: only positional arguments are differentiated. "
                "Pass the watched variable by position, or pass its .value."
            )
        result = function(*map(value_of, inputs), **{k: value_of(v) for k, v in settings.items()})
        if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
            raise TypeError(
                f"{name} returned {type(result).__name__}; expected (output, backward)."
            )
        value, user_backward = result
        shapes = [x.shape if is_watched(x) else None for x in inputs]
        given = map(value_of, (*inputs, *settings.values())) if any(map(is_watched, inputs)) else ()
        fingerprint = Fingerprint(name, given)

        def backward(gradient: Array) -> list[Array | None]:
            fingerprint.check()
            return _checked_gradients(name, user_backward(gradient.copy()), shapes, gradient)

        return _result(name, as_array(value, f"the output of {name}"), inputs, backward)

    return apply


def _closed_over(pullbacks: Iterable[Any]) -> Iterator[object]:
    """All that they will read. A sum's, for one, reads neither of its terms."""
    for value in (x.cell_contents for pullback in pullbacks for x in pullback.__closure__ or ()):
        yield from value if type(value) is tuple else (value,)


def widened(x: Any) -> Any:
    return x.astype(FLOAT32) if hasattr(x, "dtype") and is_half(x.dtype) else x


def _operands(inputs: Sequence[Any], keeps_numbers: bool) -> list[Any]:
    """Arrays in one place. Python numbers may stay numbers, which take the arrays' dtype."""
    plain = list(map(value_of, inputs))
    if {type(x) for x in plain} - ({int, float} if keeps_numbers else set()) == {np.ndarray}:
        return plain
    if Expression in map(type, plain):
        return list(map(lifted, plain))
    values = {f"operand {index}": x for index, x in enumerate(plain)}
    arrays = as_arrays({name: x for name, x in values.items() if not is_scalar(x)} or values)
    like = next(iter(arrays.values()))
    for name in values.keys() - arrays.keys():
        if isinstance(values[name], np.generic) or not keeps_numbers:
            arrays[name] = scalar_like(like, values[name])
    return list((values | arrays).values())


def _narrowed(value: Array, arrays: Sequence[Array]) -> Array:
    """Round a float32 result to half precision if that is its operands' common type."""
    try:
        common = np.result_type(*(x.dtype for x in arrays))
    except TypeError:  # float16 with bfloat16
        return value
    return value.astype(common) if is_half(common) else value


def sum_to_shape(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting: a value that was used many times gets the sum of the gradients."""
    if gradient.shape == shape:
        return gradient
    added = gradient.ndim - len(shape)
    stretched = [added + axis for axis, size in enumerate(shape) if size == 1]
    return widened(gradient).sum(axis=(*range(added), *stretched)).reshape(shape)


def _result(name: str, value: Array, inputs: Sequence[Any], backward: Backward) -> Any:
    give_back()
    if not any(isinstance(x, Variable) for x in inputs):
        return value
    node = new_node(inputs, value.dtype, backward)
    if node and not is_float(value.dtype):
        advice = " Apply it to variable.value." if value.dtype in INTEGERS else ""
        raise TypeError(f"{name}: a result of dtype {value.dtype} can carry no gradient.{advice}")
    return Variable(value, node)


def _checked_gradients(
    name: str, gradients: Any, shapes: Sequence[tuple[int, ...] | None], upstream: Array
) -> list[Array | None]:
    if not isinstance(gradients, tuple):
        gradients = (None,) * len(shapes) if gradients is None else (gradients,)
    if len(gradients) != len(shapes):
        raise ValueError(
            f"{name}: backward returned {len(gradients)} gradient(s); expected a tuple with one "
            f"for each of the {len(shapes)} positional arguments (None for a constant)."
        )
    checked: list[Array | None] = []
    for index, (gradient, shape) in enumerate(zip(gradients, shapes, strict=True)):
        if gradient is None or shape is None:
            checked.append(None)
            continue
        _, gradient = as_arrays(
            {f"the output of {name}": upstream, f"the gradient from {name}": gradient}
        ).values()
        if gradient.shape != shape:
            raise ShapeError(
                f"{name}: backward returned a gradient of shape {gradient.shape} for argument "
                f"{index}, whose shape is {shape}."
            )
        checked.append(gradient)
    return checked
