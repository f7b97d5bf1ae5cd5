"""The real GPU libraries."""

import os

import pytest


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA")
    with torch.device("cuda"):
        yield torch


@pytest.fixture
def ours(torch):
    return pytest.importorskip("rawmask.torch")


@pytest.fixture
def jnp():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA")
    return jax.numpy
