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
from rawmask._losses.functions import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    focal_loss,
    huber_loss,
    kl_divergence,
    l1_loss,
    masked_mean,
    mse_loss,
    pointwise_loss,
    sigmoid_focal_loss,
    soft_cross_entropy,
)
from rawmask._losses.linear import linear_cross_entropy
from rawmask._losses.masks import denominator, eos_mask, length_mask
from rawmask._losses.result import Loss, merge

__all__ = [
    "BackendError",
    "DataError",
    "Loss",
    "ShapeError",
    "Tape",
    "Variable",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "check_grad",
    "concatenate",
    "cross_entropy",
    "denominator",
    "eos_mask",
    "exp",
    "focal_loss",
    "huber_loss",
    "kl_divergence",
    "l1_loss",
    "leaky_relu",
    "length_mask",
    "linear_cross_entropy",
    "log",
    "masked_mean",
    "merge",
    "mse_loss",
    "pointwise_loss",
    "primitive",
    "relu",
    "sigmoid",
    "sigmoid_focal_loss",
    "soft_cross_entropy",
    "stack",
    "tanh",
    "value_and_grad",
    "where",
]
