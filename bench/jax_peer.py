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
        if case.has_labels:
            losses = optax.softmax_cross_entropy_with_integer_labels(
                x, jnp.maximum(target, 0), axis=1
            )
        elif case.loss == "mse_loss":
            losses = optax.squared_error(x, target)
        else:
            losses = optax.sigmoid_binary_cross_entropy(x, target)
        return jnp.where(mask, losses, 0).sum() / mask.sum()

    def results(*arguments: Any) -> tuple[Any, ...]:
        if case.mode == "loss":
            return (objective(*arguments),)
        loss, gradients = jax.value_and_grad(objective)(*arguments)
        return loss, *gradients

    compiled = jax.jit(results)
    arguments = jax.device_put(tuple(data), jax.devices("gpu" if on_gpu else "cpu")[0])

    def run() -> tuple[Any, ...]:
        outputs = compiled(*arguments)
        outputs[-1].block_until_ready()
        return outputs

    yield Contender("JAX", "peer", run, np.asarray, capture=None)
