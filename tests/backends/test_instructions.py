"""How many PTX instructions the GPU kernels may execute, counted by the emulator."""

import numpy as np
import pytest

from tests import backends
from tests.emulator import H100
from tests.table import BFLOAT16, CROSS_ENTROPY, DISTILLATION, KL, MSE

pytestmark = pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")


@pytest.mark.parametrize(("kept", "budget"), [(8, 27), (4, 28)])
def test_each_kept_logit_of_a_language_model(rng, kept, budget):
    """With as many rows as multiprocessors, it takes the kernel that a large batch would."""
    (x, y), _ = CROSS_ENTROPY.sample(rng, (8,), BFLOAT16, 128_256)
    y[kept:] = -100
    with backends.opened("cupy@emulator", H100._replace(multiprocessors=8)) as backend:
        backend.call("cross_entropy", x, y, grad=True)
        assert backend.emulator.instructions <= budget * kept * 128_256


@pytest.mark.parametrize(
    ("row", "positions", "classes", "axis", "budget"),
    [
        (CROSS_ENTROPY, (64,), 4099, -1, 320),
        (KL, (64,), 4099, -1, 320),
        (DISTILLATION, (64,), 4099, -1, 320),
        (CROSS_ENTROPY, (8192,), 10, -1, 400),
        (CROSS_ENTROPY, (2, 8192), 21, 1, 500),
        (MSE, (2**16,), 0, -1, 400),
    ],
    ids=["long rows", "soft targets", "pairs", "short rows", "images", "elements"],
)
def test_a_thread_with_nothing_kept(emulated, rng, row, positions, classes, axis, budget):
    """That leaves what each block does once, and finding that its positions are masked."""
    arguments, options = row.sample(rng, positions, np.float32, classes, axis)
    emulated.call(row.name, *arguments, mask=np.zeros(positions, bool), **options)
    (grid,) = emulated.emulator.grids
    assert emulated.emulator.instructions <= budget * grid.blocks * grid.threads
