import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("jax"), reason="JAX is missing")

# In a process of its own, since JAX's threads do not survive the forks of other tests.
CODE = """
import jax, pytest, rawmask as rm
x = jax.numpy.ones(3)
assert float(rm.mse_loss(x, 3 * x)) == 4
for transform in (jax.grad, jax.jit, jax.vmap):
    for function in (lambda x: rm.mse_loss(x, x), rm.relu, rm.Tape().watch, rm.denominator):
        with pytest.raises(TypeError, match="JAX tracer.*custom_vjp"):
            transform(function)(x)
"""


def test_a_tracer_is_pointed_to_the_recipe():
    result = subprocess.run([sys.executable, "-c", CODE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
