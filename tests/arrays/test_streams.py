"""Graph capture, and two streams at once. The emulator models their order."""

import numpy as np
import pytest

import rawmask as rm
from tests.reference import compute
from tests.table import CROSS_ENTROPY, MSE

pytestmark = pytest.mark.parametrize(
    ("row", "rows", "classes"),
    [(CROSS_ENTROPY, 512, 3001), (CROSS_ENTROPY, 100, 90_001), (MSE, 10**6, 0)],
    ids=["rows", "split rows", "pointwise"],
)


@pytest.fixture
def cupy(gpu):
    return gpu.cupy


@pytest.fixture
def arguments(gpu, rng, row, rows, classes):
    return row.sample(rng, (rows // 50 if gpu.is_slow else rows,), classes=classes)[0]


def every(step, arguments):
    return np.arange(len(arguments[0])) % step == 0


def assert_right(gpu, row, arguments, mask, value, gradient):
    expected = compute(row.name, *arguments, mask=mask)
    np.testing.assert_allclose(gpu.numpy(value), expected.value, rtol=1e-5)
    np.testing.assert_allclose(
        gpu.numpy(gradient), expected.grad, atol=1e-5 * abs(expected.grad).max()
    )


@pytest.mark.parametrize("through_tape", [False, True])
def test_a_captured_graph_follows_a_new_mask(gpu, cupy, row, arguments, through_tape):
    """Capture fails if the host waits, and a replay is wrong if the host did the counting."""
    x, y, mask = map(cupy.asarray, (*arguments, every(1, arguments)))

    def step():
        function = getattr(rm, row.name)
        if through_tape:
            return rm.value_and_grad(function)(x, y, mask=mask, backend=gpu.name)
        options = {"mask": mask, "backend": gpu.name}
        divisor = rm.denominator(y, mask=mask)
        loss = function(x, y, grad=True, denominator=divisor, **options)
        return rm.merge([loss, function(x, y, **options)]), loss.grad

    stream, pool = cupy.cuda.Stream(), cupy.cuda.MemoryPool()
    with stream, cupy.cuda.using_allocator(pool.malloc):
        step()
        stream.begin_capture()
        loss, gradient = step()
        graph = stream.end_capture()
    for kept in (every(2, arguments), ~every(3, arguments)):
        with stream:
            mask[...] = cupy.asarray(kept)
            graph.launch()
        stream.synchronize()
        assert_right(gpu, row, arguments, kept, loss.value, gradient)


def test_two_streams_at_once_repeat_bit_for_bit(gpu, cupy, row, arguments):
    masks = every(2, arguments), ~every(3, arguments)
    x, y, *device_masks = map(cupy.asarray, (*arguments, *masks))
    cupy.cuda.Device().synchronize()
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in masks], ([], [])
    for _ in range(2 if gpu.is_slow else 20):
        for stream, mask, losses in zip(streams, device_masks, results, strict=True):
            with stream:
                losses.append(getattr(rm, row.name)(x, y, mask=mask, grad=True, backend=gpu.name))
    cupy.cuda.Device().synchronize()
    for mask, (first, *others) in zip(masks, results, strict=True):
        assert_right(gpu, row, arguments, mask, first.value, first.grad)
        for other in others:
            assert gpu.numpy(other.total) == gpu.numpy(first.total)
            assert (gpu.numpy(other.grad) == gpu.numpy(first.grad)).all()
