"""Masked losses with fused forward and backward kernels, on a minimal reverse-mode tape."""

from rawmask._arrays.errors import BackendError, DataError, ShapeError
from rawmask._autodiff.operations import (
    concatenate,
    exp,
    leaky_relu,
    log,
    relu,
    sigmoid,
    stack,
    tanh,
    where,
)
from rawmask._autodiff.recording import primitive
from rawmask._autodiff.tape import Tape
from rawmask._autodiff.transforms import check_grad, value_and_grad
from rawmask._autodiff.variable import Variable
from rawmask._losses.classes import (
    TokenStats,
    cross_entropy,
    distillation_loss,
    focal_loss,
    kl_divergence,
    nll_loss,
    soft_cross_entropy,
    token_stats,
)
from rawmask._losses.linear import (
    linear_cross_entropy,
    linear_distillation_loss,
    linear_token_stats,
)
from rawmask._losses.masks import denominator, eos_mask, length_mask, next_token_labels
from rawmask._losses.pointwise import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    l1_loss,
    masked_mean,
    mse_loss,
    pointwise_loss,
    sigmoid_focal_loss,
)
from rawmask._losses.result import Loss, merge

__all__ = [
    "BackendError",
    "DataError",
    "Loss",
    "ShapeError",
    "Tape",
    "TokenStats",
    "Variable",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "check_grad",
    "concatenate",
    "cross_entropy",
    "denominator",
    "distillation_loss",
    "eos_mask",
    "exp",
    "focal_loss",
    "huber_loss",
    "kl_divergence",
    "l1_loss",
    "leaky_relu",
    "length_mask",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_stats",
    "log",
    "masked_mean",
    "merge",
    "mse_loss",
    "next_token_labels",
    "nll_loss",
    "pointwise_loss",
    "primitive",
    "relu",
    "sigmoid",
    "sigmoid_focal_loss",
    "soft_cross_entropy",
    "stack",
    "tanh",
    "token_stats",
    "value_and_grad",
    "where",
]
