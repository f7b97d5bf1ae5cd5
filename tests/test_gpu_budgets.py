"""What the GPU kernels may move and launch, counted by the emulator."""

import numpy as np
import pytest

import rawmask as rm
from tests import backends
from tests.emulator import T4
from tests.table import BFLOAT16, CROSS_ENTROPY, KL, MSE, SMOOTHED, each

KEPT = np.array([1, 0, 1, 1, 0, 1, 0, 1], bool)


def traffic(backend, rng, row, classes, dtype, grad):
    """Reads of the kept logits and writes of the gradient, each as a multiple of its size."""
    gpu = backend.emulator
    arguments, options = row.sample(rng, KEPT.shape, dtype, classes)
    x, target = map(gpu.array, arguments)
    loss = backend.call(row.name, x, target, mask=KEPT, grad=grad, **options)
    assert not any(gpu.bytes_read(x[i]) + gpu.bytes_read(target[i]) for i in np.flatnonzero(~KEPT))
    assert gpu.host_reads == 0
    written = gpu.bytes_written(loss.grad) / x.nbytes if grad else None
    return gpu.bytes_read(x) / (x.nbytes * KEPT.mean()), written


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32])
@pytest.mark.parametrize("classes", [1, 3, 10, 21, 1000, 2049, 16_384, 50_257])
def test_each_kept_logit_is_read_once(emulated, rng, dtype, classes):
    assert traffic(emulated, rng, CROSS_ENTROPY, classes, dtype, grad=False) == (1, None)
    assert traffic(emulated, rng, CROSS_ENTROPY, classes, dtype, grad=True) == (1, 1)


@each([SMOOTHED, KL])
def test_weighted_rows_are_read_once(emulated, rng, row):
    assert traffic(emulated, rng, row, 5001, np.float32, grad=True) == (1, 1)


def test_rows_beyond_shared_memory_are_read_at_most_twice(emulated, rng):
    assert traffic(emulated, rng, CROSS_ENTROPY, 70_000, np.float32, grad=False) == (1, None)
    reads, writes = traffic(emulated, rng, CROSS_ENTROPY, 70_000, np.float32, grad=True)
    assert reads <= 2 and writes == 1


@pytest.mark.parametrize("label", backends.EMULATED)
def test_the_smallest_shared_memory_nearly_holds_16384_classes(label, rng):
    with backends.opened(label, T4) as backend:
        reads, writes = traffic(backend, rng, CROSS_ENTROPY, 16_384, np.float32, grad=True)
    assert reads <= 1.02 and writes == 1


def test_masked_runs_of_pixels_and_elements_are_not_read(emulated, rng):
    gpu, mask = emulated.emulator, np.tile(np.arange(64) // 16 != 1, (2, 1))
    image = gpu.array(rng.normal(size=(2, 5, 64)).astype(BFLOAT16))
    loss = emulated.call("cross_entropy", image, np.where(mask, 1, -100), axis=1, grad=True)
    assert gpu.bytes_read(image[:, :, 16:32]) == 0
    assert gpu.bytes_read(image) <= 2 * 0.75 * image.nbytes
    assert gpu.bytes_written(loss.grad) == image.nbytes
    for options in ({"mask": mask}, {"sample_weight": mask}):
        x, y = (gpu.array(rng.normal(size=(2, 64)).astype(BFLOAT16)) for _ in range(2))
        loss = emulated.call("mse_loss", x, y, grad=True, **options)
        assert gpu.bytes_read(x) == gpu.bytes_read(y) == 0.75 * x.nbytes
        assert gpu.bytes_written(loss.grad) == x.nbytes


@pytest.mark.parametrize("steps", [slice(None), slice(-1)])
def test_odd_bfloat16_rows_move_in_vectors(emulated, rng, steps):
    gpu = emulated.emulator
    x = gpu.array(rng.normal(size=(3, 3, 50_257)).astype(BFLOAT16))[:, steps]
    grad = emulated.call("cross_entropy", x, rng.integers(0, 50_257, x.shape[:2]), grad=True).grad
    moved = gpu.bytes_read(x) + gpu.bytes_written(grad)
    assert gpu.bytes_in_vectors(x) + gpu.bytes_in_vectors(grad) >= 0.95 * moved


@pytest.mark.parametrize("mask_shape", [(4, 8, 64), (4, 8, 1)])
def test_pointwise_losses_move_in_vectors(emulated, rng, mask_shape):
    gpu = emulated.emulator
    x, y = (gpu.array(rng.normal(size=(4, 8, 64)).astype(np.float32)) for _ in range(2))
    grad = emulated.call("mse_loss", x, y, mask=np.ones(mask_shape, bool), grad=True).grad
    assert [gpu.bytes_in_vectors(array) for array in (x, y, grad)] == [x.nbytes] * 3


@each([CROSS_ENTROPY, MSE])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none", "sequence_mean"])
@pytest.mark.parametrize("classes", [7, 70_000])
def test_launches(emulated, rng, row, reduction, classes):
    gpu, is_split = emulated.emulator, row.has_classes and classes > 7
    arguments, options = row.sample(rng, (2, 2), classes=classes)
    emulated.run(row.name, *arguments, reduction=reduction, **options)
    fused = gpu.launches
    upstream = np.ones((2, 2), np.float32) if reduction == "none" else None
    emulated.through_tape(row.name, *arguments, reduction=reduction, upstream=upstream, **options)
    assert (fused, gpu.launches - fused, gpu.host_reads) == (3 + is_split, 4, 0)


def test_a_few_long_rows_fill_the_gpu(emulated):
    emulated.call("cross_entropy", np.zeros((8, 262_144), BFLOAT16), np.zeros(8, int), grad=True)
    assert min(grid.blocks for grid in emulated.emulator.grids[2:]) >= 128


def test_short_rows_share_a_warp(emulated):
    gpu = emulated.emulator
    gpu.only_last_blocks = 1
    x, y = gpu.sparse_zeros((10**6, 10), np.float32), gpu.sparse_zeros(10**6, np.int32)
    grad = rm.cross_entropy(x, y, grad=True, backend=emulated.name).grad
    rows = np.flatnonzero(gpu.numpy(grad).any(axis=1))
    rows_at_once = np.argmax(np.diff(rows) > 1) + 1
    assert rows_at_once >= 4 * gpu.grids[-1].threads // 32


def test_grids_follow_the_device(rng):
    def blocks(multiprocessors):
        with backends.opened(
            "cupy@emulator", T4._replace(multiprocessors=multiprocessors)
        ) as backend:
            backend.call("cross_entropy", np.zeros((1, 200_000), BFLOAT16), np.zeros(1, int))
            return backend.emulator.grids[-1].blocks

    if not backends.EMULATED:
        pytest.skip("NVIDIA's compilers are missing")
    assert blocks(4) == 2 * blocks(2)


@each([CROSS_ENTROPY, MSE])
def test_the_order_of_blocks_changes_no_bit(gpu, rng, row):
    arguments, options = row.sample(rng, (3000,), classes=21)
    first, second = (gpu.run(row.name, *arguments, **options) for _ in range(2))
    assert first.total == second.total and (first.grad == second.grad).all()
