"""A module for each loss. Those that `torch.nn` has too are its subclasses."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from rawmask._problem.options import unknown_option
from rawmask.torch import _classes, _linear, _pointwise
from rawmask.torch._dispatch import OPTIONS


class _Criterion(nn.Module):
    """It takes its `torch.nn` base's arguments, and its function's other keywords besides."""

    _function: ClassVar[tuple[Callable[..., Tensor]]]  # in a tuple, or it would become a method
    _inherited: ClassVar[list[str]]
    _keywords: ClassVar[list[str]]

    def __init_subclass__(cls, of: Callable[..., Tensor] | None = None) -> None:
        if of is None:  # a user's subclass
            return
        base, accepted = cls.__bases__[-1], inspect.signature(of).parameters.values()
        inherited = [] if base is _Criterion else list(inspect.signature(base).parameters)
        keywords = [x.name for x in accepted if x.default is not x.empty] + list(OPTIONS)
        cls._function, cls._inherited, cls._keywords = (of,), inherited, keywords
        cls.__doc__ = cls.__doc__ or f"`{of.__name__}` as a module, with that function's keywords."
        cls.__module__ = "rawmask.torch"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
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
        *tensors: Any,
        mask: Tensor | None = None,
        sample_weight: Tensor | None = None,
        denominator: Any = None,
        **keywords: Any,
    ) -> Tensor:
        given = {name: getattr(self, name) for name in self._keywords if hasattr(self, name)}
        for name, x in (
            ("mask", mask),
            ("sample_weight", sample_weight),
            ("denominator", denominator),
        ):
            if x is not None:
                given[name] = x
        return self._function[0](*tensors, **given | keywords)


class CrossEntropyLoss(_Criterion, nn.CrossEntropyLoss, of=_classes.cross_entropy):
    pass


class NLLLoss(_Criterion, nn.NLLLoss, of=_classes.nll_loss):
    pass


class MSELoss(_Criterion, nn.MSELoss, of=_pointwise.mse_loss):
    pass


class L1Loss(_Criterion, nn.L1Loss, of=_pointwise.l1_loss):
    pass


class HuberLoss(_Criterion, nn.HuberLoss, of=_pointwise.huber_loss):
    pass


class SmoothL1Loss(_Criterion, nn.SmoothL1Loss, of=_pointwise.smooth_l1_loss):
    pass


class GaussianNLLLoss(_Criterion, nn.GaussianNLLLoss, of=_pointwise.gaussian_nll_loss):
    pass


class BCELoss(_Criterion, nn.BCELoss, of=_pointwise.binary_cross_entropy):
    pass


class BCEWithLogitsLoss(
    _Criterion, nn.BCEWithLogitsLoss, of=_pointwise.binary_cross_entropy_with_logits
):
    pass


class FocalLoss(_Criterion, of=_classes.focal_loss):
    pass


class SigmoidFocalLoss(_Criterion, of=_pointwise.sigmoid_focal_loss):
    pass


class SoftCrossEntropyLoss(_Criterion, of=_classes.soft_cross_entropy):
    pass


class KLDivergenceLoss(_Criterion, of=_classes.kl_divergence):
    pass


class DistillationLoss(_Criterion, of=_classes.distillation_loss):
    pass


class LinearDistillationLoss(_Criterion, of=_linear.linear_distillation_loss):
    pass


class CosineLoss(_Criterion, of=_classes.cosine_loss):
    pass


class DiceLoss(_Criterion, of=_classes.dice_loss):
    pass


class SigmoidDiceLoss(_Criterion, of=_classes.sigmoid_dice_loss):
    pass


class MaskedMean(_Criterion, of=_pointwise.masked_mean):
    pass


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
        device: Any = None,
        dtype: Any = None,
        **keywords: Any,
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

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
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

    def forward(self, input: Tensor, target: Tensor, **keywords: Any) -> Tensor:  # type: ignore[override]
        layer = self.linear
        return super().forward(input, layer.weight, target, linear_bias=layer.bias, **keywords)
