"""JAX, compiled as one function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.nn import log_sigmoid, log_softmax, logsumexp, sigmoid

from bench.cases import Case, Data
from bench.contenders import Contender

Array = Any


def _picked(x: Array, y: Array) -> Array:
    return jnp.take_along_axis(x, jnp.maximum(y, 0)[:, None], 1)[:, 0]


def _cross_entropy(x: Array, y: Array) -> Array:
    return logsumexp(x, 1) - _picked(x, y)


def _logistic(x: Array, y: Array) -> Array:
    return -y * log_sigmoid(x) - (1 - y) * log_sigmoid(-x)


def _sigmoid_focal(x: Array, y: Array) -> Array:
    miss = sigmoid(x) * (1 - y) + (1 - sigmoid(x)) * y
    return (0.25 * y + 0.75 * (1 - y)) * miss**2 * _logistic(x, y)


def _huber(x: Array, y: Array) -> Array:
    return jnp.where(abs(x - y) < 1, (x - y) ** 2 / 2, abs(x - y) - 0.5)


def _kl(log_s: Array, log_t: Array) -> Array:
    return (jnp.exp(log_t) * (log_t - log_s)).sum(1)


def _jensen_shannon(x: Array, y: Array) -> Array:
    log_s, log_t = log_softmax(x, 1), log_softmax(y, 1)
    log_m = jnp.log((jnp.exp(log_s) + jnp.exp(log_t)) / 2)
    return (_kl(log_m, log_s) + _kl(log_m, log_t)) / 2


# Each position's loss, by option or loss.
_UNREDUCED: dict[str, Callable[[Array, Array], Array]] = {
    **dict.fromkeys(("cross_entropy", "linear_cross_entropy", "dice_loss"), _cross_entropy),
    "softcap": lambda x, y: _cross_entropy(30 * jnp.tanh(x / 30), y),
    "logit_scale": lambda x, y: _cross_entropy(0.3 * x, y),
    "label_smoothing": lambda x, y: logsumexp(x, 1) - 0.9 * _picked(x, y) - 0.1 * x.mean(1),
    "focal_loss": lambda x, y: (1 - jnp.exp(-_cross_entropy(x, y))) ** 2 * _cross_entropy(x, y),
    "nll_loss": lambda x, y: -_picked(x, y),
    "token_stats": lambda x, y: -0.1 * _kl(0, log_softmax(x, 1)) - _cross_entropy(x, y),
    "soft_cross_entropy": lambda x, y: -(y * log_softmax(x, 1)).sum(1),
    "kl_divergence": lambda x, y: (jax.scipy.special.xlogy(y, y) - y * log_softmax(x, 1)).sum(1),
    "distillation_loss": lambda x, y: _kl(log_softmax(x, 1), log_softmax(y, 1)),
    "beta": _jensen_shannon,
    "cosine_loss": lambda x, y: 1 - (x * y).sum(1) / jnp.sqrt((x * x).sum(1) * (y * y).sum(1)),
    **dict.fromkeys(("mse_loss", "fused_mse"), lambda x, y: (x - y) ** 2),
    "l1_loss": lambda x, y: abs(x - y),
    **dict.fromkeys(("huber_loss", "smooth_l1_loss"), _huber),
    "binary_cross_entropy": lambda x, y: -y * jnp.log(x) - (1 - y) * jnp.log1p(-x),
    "binary_cross_entropy_with_logits": _logistic,
    "sigmoid_focal_loss": _sigmoid_focal,
    "masked_mean": lambda x, y: x,
    "fused_poisson": lambda x, y: jnp.exp(x) - y * x,
    "fused_tanh": lambda x, y: abs(jnp.tanh(x) - y) ** 1.5,
}


def _objective(case: Case, inputs: list[Array], y: Array, mask: Array, extra: Array) -> Array:
    x = inputs[0] @ inputs[1].T if case.is_linear else inputs[0]
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    y, axes = y if case.has_labels else y.astype(x.dtype), (0, *range(2, x.ndim))

    def dice(p: Array, y: Array) -> Array:
        return 1 - ((2 * (p * y).sum(axes) + 1e-5) / ((p + y).sum(axes) + 1e-5)).mean()

    if case.option == "by_axis":
        return jnp.square(jnp.where(y == y, x - y, 0)).sum(axes) / (y == y).sum(axes)
    if case.loss == "confusion_matrix":
        n = x.shape[1]
        cells = jnp.where(mask, n * y + x.argmax(1), n * n).ravel()
        return jnp.bincount(cells, length=n * n + 1)[:-1].reshape(n, n)
    if case.loss == "sigmoid_dice_loss":
        return dice(sigmoid(x) * mask, y * mask)
    if case.option.endswith("class_mask"):
        allowed = extra.reshape(-1, *[1] * (x.ndim - 2)) if extra.ndim == 1 else extra
        x = jnp.where(allowed, x, -jnp.inf)
    if case.loss == "gaussian_nll_loss":
        var = jnp.maximum(inputs[1], 1e-6)
        losses = (jnp.log(var) + jnp.square(x - y) / var) / 2
    else:
        losses = _UNREDUCED.get(case.option, _UNREDUCED[case.loss])(x, y)
    losses = jnp.where(mask, losses, 0)

    if case.option == "no_reduction":
        return losses
    if case.loss == "token_stats":
        return losses.mean()
    if case.option.endswith("weight"):
        weights = jnp.where(mask, extra[y] if case.has_labels else extra, 0)
        return (losses * weights).sum() / weights.sum()
    mean = losses.sum() / mask.sum()
    if case.loss != "dice_loss":
        return mean
    return mean + dice(jax.nn.softmax(x, 1) * mask[:, None], jax.nn.one_hot(y, x.shape[1], axis=1))


def contender(case: Case, data: Data, on_gpu: bool) -> Contender:
    jax.config.update("jax_enable_x64", case.dtype == "float64")

    def moved(tree: Any, source: int, to: int) -> Any:
        """JAX has no strides, so it holds a channels-last array with its axes in that order."""

        def move(x: Array) -> Array:
            is_moved = case.channels_last and x.ndim == len(case.shape)
            return x.__array_namespace__().moveaxis(x, source, to) if is_moved else x

        return jax.tree.map(move, tree)

    def results(*arguments: Any) -> tuple[Any, ...]:
        def objective(inputs: list[Array]) -> Array:
            return _objective(case, *moved((inputs, *arguments[1:]), -1, 1))

        if case.mode == "loss":
            return (objective(arguments[0]),)
        loss, pull_back = jax.vjp(objective, arguments[0])
        return loss, *pull_back(jnp.ones_like(loss))[0]

    compiled, device = jax.jit(results), jax.devices("gpu" if on_gpu else "cpu")[0]
    arguments = jax.device_put(moved(tuple(data), 1, -1), device)

    def run() -> tuple[Any, ...]:
        outputs = compiled(*arguments)
        outputs[-1].block_until_ready()
        return outputs

    return Contender("JAX", "peer", run, lambda x: moved(np.asarray(x), -1, 1), capture=None)
