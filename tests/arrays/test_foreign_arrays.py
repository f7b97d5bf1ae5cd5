"""Other libraries' GPU arrays, passed to rawmask itself. Each library has a stream of its own."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

import rawmask as rm
from rawmask._arrays.device import get_device
from tests.arrays.test_hardware import EXPECTED, X, Y, assert_right, keep_busy

pytestmark = pytest.mark.hardware


@pytest.fixture(params=["torch", "numba", "immutable"])
def foreign(request, cupy):
    """Makes an array that is still being computed. Its memory is reused once it is dropped."""
    if request.param == "torch":
        torch = request.getfixturevalue("torch")
        with torch.cuda.stream(torch.cuda.Stream()):
            yield lambda host: torch.tensor(host).clone()
        return
    stream = cupy.cuda.Stream(non_blocking=True)

    def make(host):
        with stream:
            array = cupy.asarray(host).copy()
            if request.param == "numba":
                interface = array.__cuda_array_interface__
                return SimpleNamespace(__cuda_array_interface__=interface, owner=array)

        def export(**request):  # as JAX's capsules, this has no version
            with stream:
                return array.__dlpack__(stream=request["stream"])

        return SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__)

    yield make


def test_a_temporary_outlives_the_kernels_that_read_it(cupy, foreign):
    y = cupy.asarray(Y)
    keep_busy(cupy)
    loss = rm.cross_entropy(foreign(X), foreign(Y))
    _, gradient = rm.value_and_grad(lambda x: rm.cross_entropy(x * 1, y))(foreign(X))
    weight = rm.denominator(foreign(Y))
    others = [foreign(np.zeros_like(x)) for x in (X, Y) * 4]  # which take any free memory
    assert_right(loss, gradient)
    assert weight == EXPECTED.count and others
    assert not get_device()._held


def test_a_library_that_can_wait_gets_its_memory_back_at_once(torch):
    float(rm.cross_entropy(torch.tensor(X), torch.tensor(Y)))
    rm.cross_entropy(torch.tensor(X), torch.tensor(Y))
    assert not get_device()._held


def test_the_recipe_for_capturing_a_graph(cupy, foreign):
    """As in docs/gpu.md."""
    x, y, stream, pool = foreign(X), foreign(Y), cupy.cuda.Stream(), cupy.cuda.MemoryPool()
    with stream, cupy.cuda.using_allocator(pool.malloc):
        rm.cross_entropy(x, y, grad=True)
        stream.begin_capture()
        try:
            loss = rm.cross_entropy(x, y, grad=True)
        finally:
            graph = stream.end_capture()
    with stream:
        graph.launch()
    assert_right(loss, loss.grad)
    assert not get_device()._dropped_in_capture


@pytest.mark.parametrize("where", ["no capture", "its own stream's", "another stream's"])
def test_an_array_that_is_dropped_in_a_capture_outlives_earlier_kernels(torch, cupy, where):
    gc.collect()  # the tensors of earlier tests
    is_own = where != "another stream's"
    capturing = cupy.cuda.Stream(non_blocking=is_own)
    with capturing if is_own else cupy.cuda.Stream.null:
        rm.Tape().watch(cupy.ones(1000, np.float32)) * 2  # which compiles
        variable = rm.Tape().watch(torch.ones(1000))
        keep_busy(cupy)
        doubled = (variable * 2).value
    with capturing:
        if where != "no capture":
            capturing.begin_capture()
        del variable
        if where != "no capture":
            capturing.end_capture()
    with torch.cuda.stream(torch.cuda.default_stream()):
        assert not torch.cat([torch.zeros(1000) for _ in range(20)]).any()
    assert (get_device().read(doubled) == 2).all()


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


@pytest.mark.silicon
def test_a_jax_temporary(jnp, cupy):
    x, y = jnp.asarray(X), jnp.asarray(Y)
    rm.cross_entropy(x, y, grad=True), (x * 0.0).block_until_ready()
    keep_busy(cupy)
    loss = rm.cross_entropy(x * 1.0, y, grad=True)
    others = [(x * 0.0).block_until_ready() for _ in range(4)]
    assert_right(float(loss), jnp.from_dlpack(loss.grad))
    assert not others[0].any()


@pytest.mark.silicon
def test_a_jax_array_is_no_grad_out(jnp):
    x = jnp.asarray(X)
    with pytest.raises(ValueError, match="read-only"):
        rm.cross_entropy(x, jnp.asarray(Y), grad_out=x)


def test_a_numba_array_stays_on_the_gpu_and_its_next_work_comes_after_the_loss(cupy):
    vars(np).setdefault("row_stack", np.vstack)
    cuda = pytest.importorskip("numba.cuda")
    mask = rm.length_mask(cuda.to_device(np.array([1, 2])), 2)
    assert isinstance(mask, cupy.ndarray) and mask.tolist() == [[True, False], [True, True]]
    stream = cuda.stream()
    x, out = cuda.to_device(X, stream), cuda.to_device(np.zeros_like(X), stream)
    with cupy.cuda.Stream(non_blocking=True):
        keep_busy(cupy)
        loss = rm.cross_entropy(x, cupy.asarray(Y), grad_out=out)
    seen = out.copy_to_host(stream=stream)
    stream.synchronize()
    assert_right(loss, seen)


@pytest.mark.parametrize("foreign", ["immutable"], indirect=True)
def test_an_immutable_array_is_no_grad_out(foreign):
    with pytest.raises(ValueError, match="grad_out is read-only"):
        rm.cross_entropy(x := foreign(X), foreign(Y), grad_out=x)


@pytest.mark.parametrize(
    ("host", "call"),
    [
        (X, lambda x, y, w: rm.linear_cross_entropy(x, w, y).value),
        (X, lambda x, y, w: rm.cross_entropy(rm.Tape().watch(x), y).value),
        (X, lambda x, y, w: rm.value_and_grad(rm.cross_entropy)(x, y)[1]),
        (X, lambda x, y, w: rm.exp(x)),
        (X, lambda x, y, w: rm.Tape().watch(x) > 0),
        (Y, lambda x, y, w: rm.Tape().watch(x).value),
        (Y, lambda x, y, w: rm.denominator(x)),
        (Y, lambda x, y, w: rm.length_mask(x, 5)),
        (Y, lambda x, y, w: rm.next_token_labels(x)),
    ],
)
def test_an_array_may_be_overwritten_straight_after_any_call(torch, cupy, host, call):
    others = cupy.asarray(Y), cupy.asarray(np.eye(3001, dtype=np.float32))
    expected = get_device().read(call(cupy.asarray(host), *others))
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.tensor(host)
        keep_busy(cupy)
        found = call(x, *others)
        x.fill_(-100)
        torch.cuda.current_stream().synchronize()
    np.testing.assert_array_equal(get_device().read(found), expected)
