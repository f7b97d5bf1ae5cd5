"""Logits that are not computed unless somebody needs them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_CASTS = ("to", "float", "type", "type_as", "contiguous", "clone")
_OPERATORS = (
    "add radd sub rsub mul rmul truediv rtruediv pow neg matmul getitem setitem len lt gt le ge"
)


class DeferredLogits:
    """Stands for `outer * tanh(inner * z)`, or `inner * z`, with z the output of a linear head.

    It notes a scale, a tanh and a cast. Any other use computes the real logits, as the model would
    have, and goes on with those. So a model that does something unforeseen is still right.
    """

    def __init__(
        self,
        hidden: Tensor,
        head: Any,
        compute: Callable[[], Tensor],
        like: Tensor,
        inner: float = 1.0,
        outer: float | None = None,
    ) -> None:
        """`like` has the logits' shape, dtype and device, but holds one number."""
        self.hidden, self.head, self.inner, self.outer = hidden, head, inner, outer
        self.compute, self.like, self.computed = compute, like, None

    @classmethod
    def of(cls, head: Any, hidden: Tensor) -> "DeferredLogits":
        with torch.no_grad():  # a product of no rows, for the dtype that autocast gives
            nothing = torch.nn.functional.linear(hidden[..., :0], head.weight[:0, :0])
        like = nothing.new_zeros([]).expand(*hidden.shape[:-1], len(head.weight))
        return cls(hidden, head, lambda: torch.nn.Linear.forward(head, hidden), like)

    def tensor(self) -> Tensor:
        if self.computed is None:
            self.computed = self.compute()
        return self.computed

    def _apply(
        self, name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        """`function(logits, *arguments, **keywords)`."""

        def compute() -> Any:
            rest, named = _real((arguments, keywords))
            return function(self.tensor(), *rest, **named)

        inner, outer, like = self.inner, self.outer, self.like
        factor = arguments[0] if len(arguments) == 1 and not keywords else None
        is_scale = isinstance(factor, (int, float)) and 0 < factor < float("inf")
        if self.computed is not None:
            return compute()
        if is_scale and name in ("mul", "rmul", "div", "truediv"):
            factor = factor if "mul" in name else 1 / factor  # type: ignore[operator]
            inner, outer = (inner * factor, None) if outer is None else (inner, outer * factor)  # type: ignore[operator]
        elif name == "tanh" and outer is None and not keywords:
            outer = 1.0
        elif name in _CASTS:
            cast = function(like.new_zeros([]), *_real(arguments), **keywords)
            if not (
                torch.is_tensor(cast) and cast.is_floating_point() and cast.device == like.device
            ):
                return compute()
            like = cast.expand(like.shape)
        else:
            return compute()
        return DeferredLogits(self.hidden, self.head, compute, like, inner, outer)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if arguments and isinstance(arguments[0], cls):
            return arguments[0]._apply(
                function.__name__, function, *arguments[1:], **keywords or {}
            )
        return function(*_real(arguments), **_real(keywords or {}))

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "device", "ndim", "size", "dim"):
            return getattr(self.like, name)
        if name.startswith("__"):
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name)):
            return getattr(self.tensor(), name)
        return lambda *arguments, **keywords: self._apply(name, method, *arguments, **keywords)


def _real(tree: Any) -> Any:
    return tree_map_only(DeferredLogits, DeferredLogits.tensor, tree)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self._apply(name, getattr(Tensor, f"__{name}__"), *others)


for _name in _OPERATORS.split():
    setattr(DeferredLogits, f"__{_name}__", _operator(_name))
