"""One right answer from each kernel. CI repeats these with the real CuPy and the oldest Numba."""

import numpy as np

from rawmask._arrays.device import get_device
from rawmask._backends import cpu
from rawmask._backends.gpu.cpp import SOURCES
from tests.losses import test_confusion, test_dice, test_linear
from tests.losses.test_losses import check_masked
from tests.table import BFLOAT16, CROSS_ENTROPY, DISTILLATION, KL, MSE

GPU_KERNELS = {x.stem for x in SOURCES.glob("*.cu")}
KERNELS = {
    "cupy": GPU_KERNELS,
    "numba-cuda": GPU_KERNELS - {"cross_entropy", "columns", "tiles"},
    "cpu": {"pointwise", "columns", "rows", "pairs", "dice", "sigmoid_dice", "confusion"},
}


def kernels_met(backend, monkeypatch):
    """A set, to which the name of each kernel is added when it runs."""
    met, original = set(), cpu.plan_for if backend.on_host else get_device().launch

    def plan_for(*arguments):
        met.add((plan := original(*arguments)).loop.__name__)
        return plan

    def launch(program, *arguments):
        name = program.name.removeprefix("rawmask_")
        met.update(filter(name.startswith, GPU_KERNELS))
        original(program, *arguments)

    if backend.on_host:
        monkeypatch.setattr(cpu, "plan_for", plan_for)
    else:
        monkeypatch.setattr(get_device(), "launch", launch)
    return met


def test_every_kernel(backend, rng, monkeypatch):
    met = kernels_met(backend, monkeypatch)
    check_masked(backend, rng, MSE, (3, 701), reduction="sequence_mean")
    for positions, classes, axis in (((3, 4), 301, -1), ((2, 4, 6), 21, 1), ((5, 9), 3, -1)):
        for row in (CROSS_ENTROPY, KL, DISTILLATION):
            check_masked(backend, rng, row, positions, classes=classes, axis=axis)
    check_masked(backend, rng, CROSS_ENTROPY, (3,), classes=100_003, tape=True)
    check_masked(backend, rng, CROSS_ENTROPY, (9,), BFLOAT16, classes=1000)
    for name in test_dice.NAMES:
        test_dice.check(backend, rng, name, (3, 5, 37, 41))
    test_confusion.test_logits(backend, rng, (3, 21, 17, 23), 1, np.float32)
    test_linear.check(backend, *test_linear.sample(rng))
    x = rng.normal(size=(5, 3)).astype(np.float32)
    by_column = backend.run("mse_loss", x, 0 * x, by_axis=1)
    np.testing.assert_allclose(by_column.value, (x**2).mean(0), 1e-6)
    assert met == KERNELS[backend.name]
