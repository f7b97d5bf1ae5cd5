"""Logits that are not computed unless somebody needs them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rawmask.torch._conventions import NAN_IF_EMPTY, is_autocast
from rawmask.torch._dispatch import run

_CASTS = ("to", "float", "type", "type_as", "contiguous", "clone")
_OPERATORS = (
    "add radd sub rsub mul rmul truediv rtruediv pow neg matmul getitem setitem len lt gt le ge"
)


@contextlib.contextmanager
def _overriding(module: nn.Module, **methods: Any) -> Iterator[None]:
    own = vars(module)
    before = {name: own.pop(name) for name in ("forward", "_call_impl") if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own.update(before)


class DeferredHead:
    """Puts a head's call off until it is known whether the logits or only their loss are needed.

    The head's hooks wait too, because those of FSDP hold its weight only during the call.
    """

    def __init__(self, module: nn.Linear, max_kept: int | None) -> None:
        self.module, self.max_kept = module, max_kept
        self.needed_by: str | None = None  # the operation for which the logits were built
        self.gave_loss = False

    def deferring(self) -> contextlib.AbstractContextManager[None]:
        return _overriding(self.module, forward=self._defer, _call_impl=self._defer)

    def _defer(self, hidden: Tensor) -> "DeferredLogits":
        is_cast = is_autocast(hidden) and hidden.dtype != torch.float64
        dtype = torch.get_autocast_dtype(hidden.device.type) if is_cast else hidden.dtype
        like = hidden.new_zeros([], dtype=dtype).expand(*hidden.shape[:-1], len(self.module.weight))
        return DeferredLogits(self, _Recipe(hidden), functools.partial(self._call, hidden), like)

    def _call(self, hidden: Tensor, **methods: Any) -> Tensor:
        with _overriding(self.module, **methods):
            return self.module(hidden)

    def cross_entropy(self, recipe: "_Recipe", target: Tensor, own: dict[str, Any]) -> Tensor:
        max_kept, losses = self.max_kept, []
        if max_kept is None and not target.is_cpu:
            max_kept = int((target != own["ignore_index"]).sum())  # the host's one wait

        def forward(hidden: Tensor) -> Tensor:
            weight, bias = self.module.weight, self.module.bias
            if recipe.bias is not None:
                bias = (recipe.bias if bias is None else bias + recipe.bias).to(weight.dtype)
            arguments = {"linear_weight": weight, "linear_bias": bias, "max_kept": max_kept}
            arguments |= {
                "logit_scale": recipe.inner * (recipe.outer or 1),
                "softcap": recipe.outer,
            }
            arguments["target"] = target.reshape(hidden.shape[:-1])
            # Not the public function, which would round the loss to the model's dtype.
            losses.append(run("linear_cross_entropy", hidden, own | arguments, NAN_IF_EMPTY))
            return losses[0]

        self._call(recipe.hidden, forward=forward)  # whose result FSDP may round, too
        self.gave_loss = True
        return losses[0].reshape(-1) if own["reduction"] == "none" else losses[0]


@dataclass(frozen=True)
class _Recipe:
    """`outer * tanh(inner * z)`, or `inner * z`, with `z = head(hidden) + bias`."""

    hidden: Tensor
    bias: Tensor | None = None
    inner: float = 1.0
    outer: float | None = None


class DeferredLogits:
    """It notes a bias, a scale, a tanh, a cast and a reshape, and serves `F.cross_entropy`.

    Any other use computes the real logits, as the model would have, and goes on with those. So a
    model that does something unforeseen is still right.
    """

    def __init__(
        self, head: DeferredHead, recipe: _Recipe, compute: Callable[[], Tensor], like: Tensor
    ) -> None:
        """`like` has the logits' shape, dtype and device, but holds one number."""
        self.head, self.recipe, self.compute, self.like = head, recipe, compute, like
        self.computed: Tensor | None = None

    def tensor(self, needed_by: str) -> Tensor:
        self.head.needed_by = self.head.needed_by or needed_by
        if self.computed is None:
            self.computed = self.compute()
        return self.computed

    def _apply(
        self, name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        """`function(logits, *arguments, **keywords)`."""

        def compute() -> Any:
            rest, named = _real((arguments, keywords), name)
            return function(self.tensor(name), *rest, **named)

        recipe, like = self.recipe, self.like
        other: Any = arguments[0] if len(arguments) == 1 and not keywords else None
        is_scale = isinstance(other, (int, float)) and 0 < other < float("inf")
        is_plain = recipe.bias is None and recipe.inner == 1 and recipe.outer is None
        if self.head.needed_by:
            return compute()
        if function is nn.functional.cross_entropy and _are_labels(other := arguments[0], like):
            own = {"class_weight": keywords["weight"]}
            own |= {x: keywords[x] for x in ("ignore_index", "reduction", "label_smoothing")}
            is_legacy = keywords["size_average"] is not None or keywords["reduce"] is not None
            return compute() if is_legacy else self.head.cross_entropy(recipe, other, own)
        if is_scale and name in ("mul", "rmul", "div", "truediv"):
            scaled = "inner" if recipe.outer is None else "outer"
            factor = other if "mul" in name else 1 / other
            recipe = replace(recipe, **{scaled: getattr(recipe, scaled) * factor})
        elif name == "tanh" and recipe.outer is None and not keywords:
            recipe = replace(recipe, outer=1.0)
        elif name in ("add", "radd") and is_plain and _is_bias(other, like):
            recipe = replace(recipe, bias=other.reshape(-1))
        elif name in ("view", "reshape", "flatten"):
            like = function(like, *arguments, **keywords)
            if (like.shape[-1:], like.dtype) != (self.like.shape[-1:], self.like.dtype):
                return compute()
        elif name in _CASTS:
            cast = function(like.new_zeros([]), *_real(arguments, name), **keywords)
            if not (
                torch.is_tensor(cast) and cast.is_floating_point() and cast.device == like.device
            ):
                return compute()
            like = cast.expand(like.shape)
        else:
            return compute()
        return DeferredLogits(self.head, recipe, compute, like)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name, keywords = function.__name__, keywords or {}
        if arguments and isinstance(arguments[0], cls):
            return arguments[0]._apply(name, function, *arguments[1:], **keywords)
        return function(*_real(arguments, name), **_real(keywords, name))

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "device", "ndim", "size", "dim"):
            return getattr(self.like, name)
        if name.startswith("__"):
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name)):
            return getattr(self.tensor(name), name)
        return lambda *arguments, **keywords: self._apply(name, method, *arguments, **keywords)


def _are_labels(target: Any, like: Tensor) -> bool:
    return torch.is_tensor(target) and like.dim() == 2 and target.shape == like.shape[:1]


def _is_bias(x: Any, like: Tensor) -> bool:
    is_vector = torch.is_tensor(x) and 0 < x.dim() <= like.dim() and x.numel() == x.shape[-1]
    return is_vector and x.shape[-1] == like.shape[-1] and x.is_floating_point()


def _real(tree: Any, needed_by: str) -> Any:
    return tree_map_only(DeferredLogits, lambda x: x.tensor(needed_by), tree)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self._apply(name, getattr(Tensor, f"__{name}__"), *others)


for _name in _OPERATORS.split():
    setattr(DeferredLogits, f"__{_name}__", _operator(_name))
