"""Other streams and other devices, under the stand-in for CuPy, which has two GPUs."""

import numpy as np
import pytest

import rawmask as rm
from tests import backends
from tests.emulator import emulated_gpu
from tests.reference import compute
from tests.table import CROSS_ENTROPY

pytestmark = pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
(X, Y), _ = CROSS_ENTROPY.sample(np.random.default_rng(0), (12,))
EXPECTED = compute("cross_entropy", X, Y)


@pytest.fixture(params=[False, True], ids=["legacy stream", "per-thread stream"])
def gpu(request):
    with emulated_gpu(per_thread_default_stream=request.param) as gpu:
        yield gpu


def test_float_waits_for_the_stream_that_computes_the_loss(gpu):
    with gpu.cupy.cuda.Stream(non_blocking=True):
        loss = rm.cross_entropy(gpu.array(X), gpu.array(Y))
    np.testing.assert_allclose(float(loss), EXPECTED.value, rtol=1e-5)


def test_everything_works_on_the_arrays_device(gpu):
    with gpu.cupy.cuda.Device(1):
        x, y, w, nothing = map(gpu.array, (X, Y, np.eye(7, dtype="f4"), np.zeros((2, 0))))

    def objective(x, w, unused):
        logits = rm.where(x.value, rm.stack(list(x)), 0)
        return rm.cross_entropy(logits, y) + rm.linear_cross_entropy(x, w, y, max_kept=12)

    loss, gradients = rm.value_and_grad(objective, (0, 1, 2))(x, w, x)
    _, (_, zeros) = rm.value_and_grad(lambda x: x[0].sum())([x, x])
    rm.check_grad(lambda w: w[:2, :2] * 2, w)
    merged = rm.merge([rm.cross_entropy(x, y, denominator=rm.denominator(y))] * 2)
    results = [*gradients, zeros, rm.eos_mask(nothing, 0), rm.length_mask(y, 3), merged.value]
    assert {result.device.id for result in results} == {1}
    np.testing.assert_allclose([float(loss) / 2, float(merged)], EXPECTED.value, rtol=1e-5)
    np.testing.assert_allclose(gpu.numpy(gradients[0]), 2 * EXPECTED.grad, atol=1e-6)


@pytest.mark.parametrize("join", [rm.stack, lambda rows: rm.concatenate([x[None] for x in rows])])
def test_a_graph_can_join_more_than_eight_arrays(gpu, join):
    x, y, cuda = gpu.array(X), gpu.array(Y), gpu.cupy.cuda
    step, pool = rm.value_and_grad(lambda x: rm.cross_entropy(join(list(x)), y)), cuda.MemoryPool()
    with cuda.Stream() as stream, cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        _, gradient = step(x)
        stream.end_capture().launch()
    np.testing.assert_allclose(gpu.numpy(gradient), EXPECTED.grad, atol=1e-6)


def test_a_capture_with_the_default_pool_is_refused(gpu):
    x, stream = gpu.array(np.ones(3, np.float32)), gpu.cupy.cuda.Stream()
    with stream:
        stream.begin_capture()
        try:
            for call in (rm.masked_mean, rm.denominator, rm.exp):
                with pytest.raises(rm.BackendError, match=r"using_allocator\(pool.malloc\)"):
                    call(x)
        finally:
            stream.end_capture()
        assert gpu.numpy(rm.masked_mean(x).value) == 1
