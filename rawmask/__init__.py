"""Masked losses with fused forward and backward kernels, on a minimal reverse-mode tape."""

from rawmask._differentiate import check_grad, value_and_grad
from rawmask._errors import BackendError, DataError, ShapeError
from rawmask._linear import linear_cross_entropy
from rawmask._losses import (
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
from rawmask._masks import denominator, eos_mask, length_mask
from rawmask._operations import (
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
from rawmask._recording import primitive
from rawmask._result import Loss, merge
from rawmask._tape import Tape
from rawmask._variable import Variable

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
