"""JAX with optax's losses, compiled as one function."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax import numpy as jnp

from bench.cases import Case, Data
from bench.contenders import Contender


def contenders(case: Case, data: Data, on_gpu: bool) -> Iterator[Contender]:
    if on_gpu and jax.default_backend() != "gpu":
        return
    jax.config.update("jax_enable_x64", case.dtype == "float64")

    def objective(inputs: list[Any], target: Any, mask: Any) -> Any:
        x = inputs[0] @ inputs[1].T if case.loss == "linear_cross_entropy" else inputs[0]
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        axes = (0, *range(2, x.ndim))
        if case.option == "by_axis":
            kept = target == target
            return jnp.square(jnp.where(kept, x - target, 0)).sum(axes) / kept.sum(axes)
        if case.loss == "confusion_matrix":
            n = x.shape[1]
            cells = jnp.where(mask, n * target + x.argmax(1), n * n).ravel()
            return jnp.bincount(cells, length=n * n + 1)[:-1].reshape(n, n)
        if case.option == "softcap":
            x = 30 * jnp.tanh(x / 30)
        if case.has_labels:
            losses = optax.softmax_cross_entropy_with_integer_labels(
                x, jnp.maximum(target, 0), axis=1
            )
        elif case.loss == "fused_poisson":
            losses = jnp.exp(x) - target * x
        elif "mse" in case.loss:
            losses = optax.squared_error(x, target)
        elif case.loss == "distillation_loss":
            logs = (jax.nn.log_softmax(a.astype(x.dtype)) for a in (x, target))
            losses = optax.losses.kl_divergence_with_log_targets(*logs)
        elif case.loss == "gaussian_nll_loss":
            var = jnp.maximum(inputs[1], 1e-6)
            losses = (jnp.log(var) + jnp.square(x - target) / var) / 2
        else:
            losses = optax.sigmoid_binary_cross_entropy(x, target)
        if case.loss == "token_stats":
            log_p = jax.nn.log_softmax(x)
            return jnp.where(mask, -0.1 * (jnp.exp(log_p) * log_p).sum(1) - losses, 0).mean()
        mean = jnp.where(mask, losses, 0).sum() / mask.sum()
        if case.loss != "dice_loss":
            return mean
        p = jax.nn.softmax(x, 1) * mask[:, None]
        one_hot = jax.nn.one_hot(target, x.shape[1], axis=1)
        return (
            mean
            + 1
            - ((2 * (p * one_hot).sum(axes) + 1e-5) / ((p + one_hot).sum(axes) + 1e-5)).mean()
        )

    def results(*arguments: Any) -> tuple[Any, ...]:
        if case.mode == "loss":
            return (objective(*arguments),)
        loss, pull_back = jax.vjp(lambda x: objective(x, *arguments[1:]), arguments[0])
        return loss, *pull_back(jnp.ones_like(loss))[0]

    compiled = jax.jit(results)
    arguments = jax.device_put(tuple(data), jax.devices("gpu" if on_gpu else "cpu")[0])

    def run() -> tuple[Any, ...]:
        outputs = compiled(*arguments)
        outputs[-1].block_until_ready()
        return outputs

    yield Contender("JAX", "peer", run, np.asarray, capture=None)
