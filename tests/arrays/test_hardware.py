"""What only a real GPU can show: the real libraries' streams, graphs and allocators, and size."""

import os
import subprocess
import sys

import numpy as np
import pytest

import rawmask as rm
from tests.reference import compute
from tests.table import CROSS_ENTROPY

pytestmark = pytest.mark.hardware
(X, Y), _ = CROSS_ENTROPY.sample(np.random.default_rng(0), (64,), classes=3001)
Y[::3] = -100
EXPECTED = compute("cross_entropy", X, Y)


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


def keep_busy(cupy):
    """Occupy CuPy's current stream for about half a second, and return the event at its end."""
    code = """extern "C" __global__ void spin() {
        for (long long start = clock64(); clock64() - start < 1000000000;) {} }"""
    cupy.RawKernel(code, "spin")((1,), (1,), ())
    return cupy.cuda.get_current_stream().record()


def assert_right(value, gradient=None):
    np.testing.assert_allclose(float(value), EXPECTED.value, rtol=1e-5)
    if gradient is not None:
        np.testing.assert_allclose(gradient.tolist(), EXPECTED.grad, atol=1e-7)


def objective(module, linear, **options):
    if linear:
        return lambda x, w, y: 3 * module.linear_cross_entropy(x, w, y, **options)
    return lambda x, w, y: 3 * module.cross_entropy(x @ w.T, y, **options)


def batch(torch):
    labels = torch.randint(1003, (40,)).masked_fill(torch.rand(40) < 0.5, -100)
    return (
        torch.randn(40, 64).requires_grad_(),
        (torch.randn(1003, 64) / 8).requires_grad_(),
        labels,
    )


def step(torch, function, x, w, y):
    loss = function(x, w, y)
    return loss.detach(), *torch.autograd.grad(loss, (x, w))


def plain(torch, *arguments):
    return step(torch, objective(torch.nn.functional, False), *arguments)


# rawmask.torch


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(torch, ours, mode, linear):
    torch.compiler.reset()
    compiled = torch.compile(objective(ours, linear), fullgraph=True, mode=mode)
    for _ in range(4):  # it warms up, records, and replays
        arguments = batch(torch)
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(step(torch, compiled, *arguments), plain(torch, *arguments))


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("name", ["cupy", "numba-cuda"])
def test_a_pytorch_graph(torch, ours, name, linear):
    function, static = objective(ours, linear, backend=name), batch(torch)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step(torch, function, *static)
    with torch.cuda.graph(graph, stream=side):
        results = step(torch, function, *static)
    for _ in range(2):
        for old, new in zip(static, fresh := batch(torch), strict=True):
            old.data.copy_(new.detach())
        others = [torch.ones(2**n) for n in range(2, 12)]  # which would get freed scratch memory
        graph.replay()
        torch.testing.assert_close(results, plain(torch, *fresh))
        assert torch.cat(others).eq(1).all()


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_autocast(torch, ours, dtype, linear):
    arguments = batch(torch)
    with torch.autocast("cuda", getattr(torch, dtype)):
        actual = step(torch, objective(ours, linear), *arguments)
    torch.testing.assert_close(actual, plain(torch, *arguments), rtol=0.03, atol=0.01)


def test_the_linear_loss_uses_tf32_only_if_pytorch_does(torch, ours, monkeypatch):
    arguments, gradients = batch(torch), {}
    exact = plain(torch, *(x.double() for x in arguments[:2]), arguments[2])[2]
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        gradients[allowed] = step(torch, objective(ours, True), *arguments)[2]
    torch.testing.assert_close(gradients[False], exact.float())
    assert torch.equal(*gradients.values()) == (torch.cuda.get_device_capability() < (8, 0))


def test_a_side_stream_without_a_wait_or_cupys_pool(torch, ours, cupy):
    x, y, side = torch.tensor(X).requires_grad_(), torch.tensor(Y), torch.cuda.Stream()
    ours.cross_entropy(x, y).backward()
    torch.cuda.synchronize()
    held = cupy.get_default_memory_pool().used_bytes()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)  # on any other stream, the loss would run before its input exists
        awake, late = side.record_event(), x.detach().clone().requires_grad_()
        loss = ours.cross_entropy(late, y)
        loss.backward()
        assert not awake.query()
    torch.cuda.synchronize()
    assert_right(loss.detach(), late.grad)
    assert cupy.get_default_memory_pool().used_bytes() <= held


def test_record_stream_protects_a_result(torch, ours):
    values = ours.cross_entropy(torch.tensor(X), torch.tensor(Y), reduction="none")
    side, expected = torch.cuda.Stream(), values.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        copy = values.clone()
    values.record_stream(side)
    del values
    others = [torch.ones_like(expected) for _ in range(50)]
    torch.cuda.synchronize()
    assert torch.equal(copy, expected) and others


def test_cupys_stream_is_left_alone_and_a_cpu_scalar_is_a_number(torch, ours, cupy):
    stream, count = cupy.cuda.Stream().use(), torch.tensor(EXPECTED.count, device="cpu")
    try:
        assert_right(ours.cross_entropy(torch.tensor(X), torch.tensor(Y), denominator=count))
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
    finally:
        cupy.cuda.Stream.null.use()


def test_cupys_per_thread_default_stream(torch):
    code = (
        "import torch, rawmask.torch as F; x = torch.ones(9, device='cuda');"
        "torch.cuda._sleep(10**9); assert F.masked_mean(x * 2).item() == 2"
    )
    environment = os.environ | {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize("shape", [(43_000, 50_257), (400, 21, 512, 512), (2**28 + 8, 8)])
def test_more_than_2_to_the_31_logits(torch, ours, shape):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("the GPU has too little free memory")
    x = torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
    y = torch.randint(shape[1], (shape[0], *shape[2:]))
    ours.cross_entropy(x, y, reduction="sum").backward()
    last = x[-1:].detach().float().requires_grad_()
    torch.nn.functional.cross_entropy(last, y[-1:], reduction="sum").backward()
    torch.testing.assert_close(x.grad[-1:], last.grad.bfloat16())
    assert float(rm.masked_mean(x.detach().fill_(1), reduction="sum").total) == x.numel()
    del x, y
    torch.cuda.empty_cache()


def test_hidden_states_that_lie_more_than_2_to_the_32_bytes_apart(torch, ours):
    x, w, y = batch(torch)
    apart = torch.empty(2, 2**24 + 8, 64)[:, :20].copy_(x.detach().view(2, 20, 64))
    actual = 3 * ours.linear_cross_entropy(apart, w.detach(), y.view(2, 20))
    torch.testing.assert_close(actual, plain(torch, x, w, y)[0])


# Other libraries' arrays, passed to rawmask itself


def test_a_pytorch_temporary_and_grad_out_on_a_side_stream(torch, cupy):
    x, y, out = torch.tensor(X), torch.tensor(Y), torch.zeros(X.shape)
    rm.cross_entropy(x, y, grad=True)
    torch.cuda.synchronize()
    keep_busy(cupy)
    with torch.cuda.stream(torch.cuda.Stream()):
        loss = rm.cross_entropy(x * 1, y, grad_out=out)
        torch.zeros_like(x)  # gets the temporary's memory
        seen = out.clone()
    assert_right(float(loss), seen)


def test_a_jax_temporary(jnp, cupy):
    x, y = jnp.asarray(X), jnp.asarray(Y)
    rm.cross_entropy(x, y, grad=True), (x * 0.0).block_until_ready()
    keep_busy(cupy)
    loss = rm.cross_entropy(x * 1.0, y, grad=True)
    others = [(x * 0.0).block_until_ready() for _ in range(4)]
    assert_right(float(loss), jnp.from_dlpack(loss.grad))
    assert not others[0].any()


def test_a_jax_array_is_no_grad_out(jnp):
    x = jnp.asarray(X)
    with pytest.raises(ValueError, match="read-only"):
        rm.cross_entropy(x, jnp.asarray(Y), grad_out=x)


def test_a_numba_array_stays_on_the_gpu(cupy):
    vars(np).setdefault("row_stack", np.vstack)
    lengths = pytest.importorskip("numba.cuda").to_device(np.array([1, 2]))
    mask = rm.length_mask(lengths, 2)
    assert isinstance(mask, cupy.ndarray) and mask.tolist() == [[True, False], [True, True]]


# CuPy


def test_the_host_never_waits(cupy):
    x, y, w = map(cupy.asarray, (X, Y, X[:9]))

    def work():
        rm.value_and_grad(rm.linear_cross_entropy, (0, 1))(x, w, y % 9, max_kept=64)
        rm.cross_entropy(w[:2, :3], [0, 1], class_weight=[1.0, 2.0, 3.0], grad=True)
        rm.value_and_grad(lambda w: w[y % 9].sum())(w)

    work(), work()  # which compiles, and fills the pools
    cupy.cuda.Device().synchronize()
    awake = keep_busy(cupy)
    work()
    assert not awake.done


def test_float_waits_for_a_stream_that_is_no_longer_current(cupy):
    x, y = cupy.asarray(X), cupy.asarray(Y)
    float(rm.cross_entropy(x * 0, y))
    with cupy.cuda.Stream(non_blocking=True):
        keep_busy(cupy)
        loss = rm.cross_entropy(x, y)
    assert_right(loss)
