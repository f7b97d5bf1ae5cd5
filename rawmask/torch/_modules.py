"""A module for each loss. Those that `torch.nn` has too are its subclasses."""

import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from types import FunctionType
from typing import ClassVar

import torch
from torch import Tensor, nn

from rawmask._losses.docstrings import arguments_section, meanings_for
from rawmask._problem.options import unknown_option
from rawmask.torch import _classes, _linear, _pointwise
from rawmask.torch._dispatch import OPTIONS

_PER_CALL = ("mask", "sample_weight", "denominator")
_OF_THE_LAYER = {
    "in_features": "The size of a hidden state.",
    "num_classes": "The number of classes.",
    "out_features": "Must be empty.",
    "bias": "Whether the layer has a bias.",
    "device": "Where the layer is made.",
    "dtype": "The layer's dtype.",
}


def _show_signature(
    cls: type, name: str, usual: Iterable[Parameter], keywords: Iterable[Parameter]
) -> list[str]:
    """Give the class a copy of a method, with its arguments in place of `*` and `**`."""
    method = getattr(cls, name)
    self, *own = inspect.signature(method).parameters.values()
    first = [x for x in own if x.kind != x.VAR_KEYWORD] if name in vars(cls) else usual
    shown = {x.name: x for x in first}
    shown |= {x.name: x.replace(kind=x.KEYWORD_ONLY) for x in keywords if x.name not in shown}
    copy = FunctionType(method.__code__, method.__globals__, name, None, method.__closure__)
    copy.__kwdefaults__ = method.__kwdefaults__
    vars(copy)["__signature__"] = inspect.Signature([self, *shown.values()])
    setattr(cls, name, copy)
    return list(shown)


class _Criterion(nn.Module):
    """It takes its `torch.nn` base's arguments, and its function's other keywords besides."""

    _function: ClassVar[tuple[Callable[..., Tensor]]]  # in a tuple, or it would become a method
    _inherited: ClassVar[list[str]]
    _keywords: ClassVar[list[str]]

    def __init_subclass__(cls, of: Callable[..., Tensor] | None = None) -> None:
        if of is None:  # a user's subclass
            return
        base, accepted = cls.__bases__[-1], inspect.signature(of).parameters.values()
        inherited = {} if base is _Criterion else inspect.signature(base).parameters
        keywords = [x for x in accepted if x.default is not x.empty]
        cls._function, cls._inherited = (of,), list(inherited)
        cls._keywords = [x.name for x in keywords] + list(OPTIONS)
        cls.__module__ = "rawmask.torch"

        # What `help` shows.
        tensors = [x for x in accepted if x.default is x.empty]
        per_call = [x for x in keywords if x.name in _PER_CALL]
        made_with = _show_signature(cls, "__init__", inherited.values(), keywords)
        called_with = _show_signature(cls, "forward", tensors, per_call)
        meanings = meanings_for(of.__name__) | _OF_THE_LAYER
        summary = inspect.cleandoc(cls.__doc__ or "")
        cls.__doc__ = f"{summary}\n\n{arguments_section(made_with, meanings)}"
        result = f"Returns:\n    What `{of.__name__}` does: a scalar, or a tensor of values."
        cls.forward.__doc__ = f"The loss.\n\n{arguments_section(called_with, meanings)}\n\n{result}"

    def __init__(self, *arguments: object, **keywords: object) -> None:
        own = {name: keywords.pop(name) for name in list(keywords) if name not in self._inherited}
        super().__init__(*arguments, **keywords)
        for name, value in own.items():
            if name not in self._keywords:
                raise unknown_option(name, self._keywords)
            if isinstance(value, Tensor):  # a state_dict is that of the base, if there is one
                self.register_buffer(name, value, persistent=not self._inherited)
            else:
                setattr(self, name, value)

    def forward(
        self,
        *tensors: Tensor,
        mask: Tensor | None = None,
        sample_weight: Tensor | None = None,
        denominator: Tensor | float | None = None,
        **keywords: object,
    ) -> Tensor:
        given = {name: getattr(self, name) for name in self._keywords if hasattr(self, name)}
        for name, x in zip(_PER_CALL, (mask, sample_weight, denominator), strict=True):
            if x is not None:
                given[name] = x
        return self._function[0](*tensors, **given | keywords)


class CrossEntropyLoss(_Criterion, nn.CrossEntropyLoss, of=_classes.cross_entropy):
    """`cross_entropy` as a module."""


class NLLLoss(_Criterion, nn.NLLLoss, of=_classes.nll_loss):
    """`nll_loss` as a module."""


class MSELoss(_Criterion, nn.MSELoss, of=_pointwise.mse_loss):
    """`mse_loss` as a module."""


class L1Loss(_Criterion, nn.L1Loss, of=_pointwise.l1_loss):
    """`l1_loss` as a module."""


class HuberLoss(_Criterion, nn.HuberLoss, of=_pointwise.huber_loss):
    """`huber_loss` as a module."""


class SmoothL1Loss(_Criterion, nn.SmoothL1Loss, of=_pointwise.smooth_l1_loss):
    """`smooth_l1_loss` as a module."""


class GaussianNLLLoss(_Criterion, nn.GaussianNLLLoss, of=_pointwise.gaussian_nll_loss):
    """`gaussian_nll_loss` as a module."""


class BCELoss(_Criterion, nn.BCELoss, of=_pointwise.binary_cross_entropy):
    """`binary_cross_entropy` as a module."""


class BCEWithLogitsLoss(
    _Criterion, nn.BCEWithLogitsLoss, of=_pointwise.binary_cross_entropy_with_logits
):
    """`binary_cross_entropy_with_logits` as a module."""


class FocalLoss(_Criterion, of=_classes.focal_loss):
    """`focal_loss` as a module."""


class SigmoidFocalLoss(_Criterion, of=_pointwise.sigmoid_focal_loss):
    """`sigmoid_focal_loss` as a module."""


class SoftCrossEntropyLoss(_Criterion, of=_classes.soft_cross_entropy):
    """`soft_cross_entropy` as a module."""


class KLDivergenceLoss(_Criterion, of=_classes.kl_divergence):
    """`kl_divergence` as a module."""


class DistillationLoss(_Criterion, of=_classes.distillation_loss):
    """`distillation_loss` as a module."""


class LinearDistillationLoss(_Criterion, of=_linear.linear_distillation_loss):
    """`linear_distillation_loss` as a module."""


class CosineLoss(_Criterion, of=_classes.cosine_loss):
    """`cosine_loss` as a module."""


class DiceLoss(_Criterion, of=_classes.dice_loss):
    """`dice_loss` as a module."""


class SigmoidDiceLoss(_Criterion, of=_classes.sigmoid_dice_loss):
    """`sigmoid_dice_loss` as a module."""


class MaskedMean(_Criterion, of=_pointwise.masked_mean):
    """`masked_mean` as a module."""


class LinearCrossEntropyLoss(_Criterion, of=_linear.linear_cross_entropy):
    """`torch.nn.LinearCrossEntropyLoss`, which owns its layer. Older PyTorch has none to extend."""

    _non_persistent_buffers_set: set[str]

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **keywords: object,
    ) -> None:
        if out_features:
            raise ValueError(
                "LinearCrossEntropyLoss: the weight has two axes. Leave out_features out."
            )
        defaults = {
            "reduction": "mean",
            "ignore_index": None,
            "label_smoothing": 0.0,
            "options": None,
        }
        weight = keywords.pop("weight", None)
        super().__init__(**defaults | keywords)
        # The state_dict is that of PyTorch's module.
        self._non_persistent_buffers_set.update(self._buffers)
        self.register_buffer("weight", weight)
        self.num_classes, self.out_features = num_classes, out_features
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: object) -> None:
        """Earlier releases saved every buffer."""
        unsaved = self._non_persistent_buffers_set
        self._non_persistent_buffers_set = {x for x in unsaved if prefix + x not in state}
        try:
            super()._load_from_state_dict(state, prefix, *others)
        finally:
            self._non_persistent_buffers_set = unsaved

    def extra_repr(self) -> str:
        names = "num_classes", "out_features", "reduction", "ignore_index", "label_smoothing"
        return ", ".join(f"{name}={getattr(self, name, None)}" for name in names)

    def forward(self, input: Tensor, target: Tensor, **keywords: object) -> Tensor:  # type: ignore[override]
        layer = self.linear
        return super().forward(input, layer.weight, target, linear_bias=layer.bias, **keywords)
