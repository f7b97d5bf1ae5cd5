"""Masked losses with fused forward and backward kernels, on a minimal reverse-mode tape."""

from rawmask._arrays.errors import BackendError, DataError, ShapeError
from rawmask._autodiff.operations import absolute as abs
from rawmask._autodiff.operations import (
    concatenate,
    exp,
    leaky_relu,
    log,
    log1p,
    log_softmax,
    maximum,
    minimum,
    relu,
    sigmoid,
    softmax,
    softplus,
    sqrt,
    stack,
    stop_gradient,
    tanh,
    where,
)
from rawmask._autodiff.recording import primitive
from rawmask._autodiff.tape import Tape
from rawmask._autodiff.transforms import check_grad, value_and_grad
from rawmask._autodiff.variable import Variable
from rawmask._losses.classes import (
    TokenStats,
    cosine_loss,
    cross_entropy,
    distillation_loss,
    focal_loss,
    kl_divergence,
    nll_loss,
    soft_cross_entropy,
    token_stats,
)
from rawmask._losses.confusion import Confusion, confusion_matrix
from rawmask._losses.custom import fused_loss, pointwise_loss
from rawmask._losses.dice import dice_loss, sigmoid_dice_loss
from rawmask._losses.linear import (
    linear_cross_entropy,
    linear_distillation_loss,
    linear_token_stats,
)
from rawmask._losses.masks import denominator, eos_mask, length_mask, next_token_labels
from rawmask._losses.pointwise import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    gaussian_nll_loss,
    huber_loss,
    l1_loss,
    masked_mean,
    mse_loss,
    sigmoid_focal_loss,
    smooth_l1_loss,
)
from rawmask._losses.result import Loss, merge

__all__ = [
    "BackendError",
    "Confusion",
    "DataError",
    "Loss",
    "ShapeError",
    "Tape",
    "TokenStats",
    "Variable",
    "abs",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "check_grad",
    "concatenate",
    "confusion_matrix",
    "cosine_loss",
    "cross_entropy",
    "denominator",
    "dice_loss",
    "distillation_loss",
    "eos_mask",
    "exp",
    "focal_loss",
    "fused_loss",
    "gaussian_nll_loss",
    "huber_loss",
    "kl_divergence",
    "l1_loss",
    "leaky_relu",
    "length_mask",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_stats",
    "log",
    "log1p",
    "log_softmax",
    "masked_mean",
    "maximum",
    "merge",
    "minimum",
    "mse_loss",
    "next_token_labels",
    "nll_loss",
    "pointwise_loss",
    "primitive",
    "relu",
    "sigmoid",
    "sigmoid_dice_loss",
    "sigmoid_focal_loss",
    "smooth_l1_loss",
    "soft_cross_entropy",
    "softmax",
    "softplus",
    "sqrt",
    "stack",
    "stop_gradient",
    "tanh",
    "token_stats",
    "value_and_grad",
    "where",
]
