"""`Variable`: an array and its place on a tape. The derivatives are in `operations.py`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_index

from rawmask._arrays.device import Array, ArrayLike, on_device
from rawmask._arrays.dtypes import DType
from rawmask._arrays.foreign import give_back, is_foreign
from rawmask._arrays.placement import as_arrays, device_of, to_host
from rawmask._autodiff.expression import Expression

if TYPE_CHECKING:
    from rawmask._autodiff.tape import Node


Function = Callable[..., object]
Keywords = dict[str, object]
Operator = Callable[["Variable", ArrayLike], "Variable"]
# NumPy and CuPy turn `array + variable` into a ufunc. These are the variable's methods for it.
_REFLECTED = {
    "add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv", "power": "rpow",
    "matmul": "rmatmul", "less": "gt", "less_equal": "ge", "greater": "lt", "greater_equal": "le",
    "equal": "eq", "not_equal": "ne",
}  # fmt: skip


@functools.cache
def _operations() -> ModuleType:
    from rawmask._autodiff import operations as _operations  # which imports this module

    return _operations


def _binary(name: str) -> tuple[Operator, Operator]:
    """An operator's two methods: with the variable on the left, and on the right."""
    return (
        lambda self, other: getattr(_operations(), name)(self, other),
        lambda self, other: getattr(_operations(), name)(other, self),
    )


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: Variable, other: ArrayLike) -> Array:
        if isinstance(other, list | tuple | range) or is_foreign(other):  # CuPy takes none of these
            other = as_arrays({"the variable": self.value, "the other": other})["the other"]
        with device_of(self.value):
            result = compare(self.value, value_of(other))
        give_back()
        return result

    return method


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Variable) else x


def is_watched(x: object) -> bool:
    return isinstance(x, Variable) and x._node is not None


class Variable:
    """An array whose history a `Tape` can differentiate. `Tape.watch` makes one.

    While it is watched, it refuses whatever would lose its gradient. Off the tape it acts as its
    value.

    Args:
        value: The plain array, of any shape. It stays available as `.value`.
    """

    __module__ = "rawmask"

    def __init__(self, value: Array, _node: Node | None = None) -> None:
        self.value = value
        self._node = _node

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def __hash__(self) -> int:
        return hash(self.value) if isinstance(self.value, Expression) else object.__hash__(self)

    def __float__(self) -> float:
        if self._node and self._node.tape._refuses_numbers:
            raise TypeError(
                "A Python number would lose this Variable's gradient. Use rawmask's functions, "
                "such as rm.sqrt. To log it, use float(variable.value), or return it as aux."
            )
        return self._number()

    def _number(self) -> float:
        if self.value.size != 1:
            raise TypeError(f"float() needs one number, but the shape is {self.shape}. Use .value.")
        return float(to_host(self.value).reshape(()))

    def __int__(self) -> int:
        return int(float(self))

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __format__(self, spec: str) -> str:
        return format(self._number(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"Variable({self._describe_value()}{', watched' if self._node else ''})"

    def _describe_value(self) -> str:
        if on_device(self.value):  # showing the numbers would make the host wait
            return f"<on the GPU>, shape={self.shape}, dtype={self.dtype}"
        numbers = np.array2string(self.value, threshold=20, separator=", ")
        return f"{numbers}, shape={self.shape}, dtype={self.dtype}"

    def __getstate__(self) -> dict[str, object]:
        return {"value": self.value, "_node": None}  # a copy is off the tape

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __pow__, __rpow__ = _binary("power")
    __matmul__, __rmatmul__ = _binary("matmul")

    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __neg__(self) -> Variable:
        return _operations().negative(self)

    def __abs__(self) -> Variable:
        return _operations().absolute(self)

    def __getitem__(self, index: object) -> Variable:
        return _operations().take(self, index=index)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Variable]:
        return (self[index] for index in range(len(self)))

    @property
    def T(self) -> Variable:
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> Variable:
        return _operations().transpose(self, axes=_one_or_many(axes) if axes else None)

    def swapaxes(self, axis1: int, axis2: int) -> Variable:
        axes = list(range(self.ndim))
        first, second = (normalize_axis_index(x, self.ndim) for x in (axis1, axis2))
        axes[first], axes[second] = second, first
        return self.transpose(axes)

    def reshape(self, *shape: int | Sequence[int]) -> Variable:
        return _operations().reshape(self, shape=_one_or_many(shape))

    def sum(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Variable:
        return _operations().total(self, axis=axis, keepdims=keepdims, average=False)

    def mean(
        self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False
    ) -> Variable:
        return _operations().total(self, axis=axis, keepdims=keepdims, average=True)

    def max(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> Variable:
        """Equal maxima share the gradient evenly."""
        return _operations().largest(self, axis=axis, keepdims=keepdims)

    def astype(self, dtype: npt.DTypeLike) -> Variable:
        return _operations().astype(self, dtype=np.dtype(dtype))

    def clip(self, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Variable:
        """The gradient passes where `min <= x <= max`."""
        clipped = self if min is None else _operations().at_least(self, min)
        return clipped if max is None else _operations().at_most(clipped, max)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        if on_device(value := _unwatched(self, "Converting it to an array")):
            raise TypeError("This value is on the GPU. Use float(), or .value, which stays there.")
        return np.array(value, dtype, copy=copy)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> object:
        name = ufunc.__name__
        if name in _REFLECTED and method == "__call__" and not options and inputs[1] is self:
            return getattr(self, f"__{_REFLECTED[name]}__")(inputs[0])
        return _on_values(getattr(ufunc, method), f"The ufunc {name}", inputs, options)

    def __array_function__(
        self, function: Function, _: object, inputs: Sequence[object], options: Keywords
    ) -> object:
        return _on_values(function, f"numpy.{function.__name__}", inputs, options)

    def __bool__(self) -> bool:
        if self._node:
            raise TypeError(
                "A watched Variable has no truth value. Branch with rm.where, or test its .value."
            )
        return bool(self.value)


def _unwatched(x: Any, action: str) -> Any:
    if is_watched(x):
        raise TypeError(
            f"{action} would lose a Variable's gradient. Use the variable's methods, rawmask's "
            "functions or rm.primitive, or pass variable.value."
        )
    return type(x)(_unwatched(y, action) for y in x) if type(x) in (list, tuple) else value_of(x)


def _on_values(
    function: Function, action: str, inputs: Sequence[object], options: Keywords
) -> object:
    keywords = {name: _unwatched(x, action) for name, x in options.items()}
    return function(*_unwatched(tuple(inputs), action), **keywords)


def _one_or_many(arguments: tuple[object, ...]) -> object:
    """Accept both `f(2, 3)` and `f((2, 3))`, as NumPy's methods do."""
    if len(arguments) == 1 and not isinstance(arguments[0], int | np.integer):
        return arguments[0]
    return arguments
