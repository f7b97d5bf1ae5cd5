"""Each fault that the emulator claims to catch is planted here."""

from math import erf, lgamma

import numpy as np
import pytest

from rawmask._arrays import namespace
from rawmask._device import Grid, Program
from tests import backends
from tests.emulator import T4, HostAccess, KernelFault, UnknownPtx, emulated_gpu

pytestmark = pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")

GRID = Grid(2, 64)


@pytest.fixture
def device():
    with emulated_gpu() as gpu:
        yield gpu


def launch(gpu, body, grid=GRID, arguments=None):
    """Run `body`, which stands on line 3, with `x` = 0 ... 127, `out`, and a zeroed `ticket`."""
    code = (
        'extern "C" __global__ void planted(float* x, float* out, int* ticket, int n) {\n'
        "__shared__ float tile[64]; const int t = threadIdx.x, i = blockIdx.x * 64 + t;\n"
        f"{body}\n}}"
    )
    x, out = gpu.array(np.arange(128, dtype=np.float32)), gpu.xp.empty(128, np.float32)
    ticket = gpu.array(np.zeros(1, np.int32))
    arguments = [x, out, ticket, *([np.int32(128)] if arguments is None else arguments)]
    gpu.launch(Program("planted", "cuda", code), grid, arguments, reads=[x], writes=[out, ticket])
    return x, out


LAST_BLOCK = (
    "out[i] = x[i]; __syncthreads(); if (t == 0) {{ {} "
    "if (atomicAdd(ticket, 1) == 1) {{ {} out[i] += ((volatile float*)out)[65 - i]; }} }}"
)
FENCE = "__threadfence();"

FAULTS = {
    "read past the end": ("out[i] = x[i + 1];", "out-of-bounds"),
    "write before the start": ("out[i - 1] = 1;", "out-of-bounds"),
    "past shared memory": ("((volatile float*)tile)[t + n] = 1;", "out-of-bounds"),
    "misaligned vector": ("if (i == 0) *(float4*)out = *(float4*)(x + 1);", "misaligned 16-byte"),
    "write to an input": ("x[i] = 0;", "write to an input"),
    "unwritten global": ("out[i] += 1;", "unwritten"),
    "unwritten shared": (
        "if (t) tile[t] = 1; __syncthreads(); out[i] = tile[63 - t];",
        "unwritten",
    ),
    "two writers": ("out[t] = i;", "race with a write"),
    "no barrier after a write": (
        "tile[t] = 0; __syncthreads(); tile[t] = x[i]; out[i] = tile[63 - t];",
        "race",
    ),
    "no barrier before a write": (
        "tile[t] = 0; __syncthreads(); out[i] = tile[63 - t]; "
        "__shfl_xor_sync(~0, t, 1); tile[t] = 1;",
        "race with a read",
    ),
    "a warp barrier for two warps": (
        "tile[t] = 0; __syncthreads(); tile[t] = x[i]; __syncwarp(); out[i] = tile[63 - t];",
        "race",
    ),
    "no fence before the ticket": (LAST_BLOCK.format("", FENCE), "race"),
    "no fence after the ticket": (LAST_BLOCK.format(FENCE, ""), "race"),
    "half a warp shuffles": (
        "if (t % 2) out[i] = __shfl_xor_sync(~0, x[i], 2);",
        "divergent shuffle",
    ),
    "a source outside the mask": (
        "if (t % 32 < 16) out[i] = __shfl_xor_sync(0xFFFF, x[i], 16);",
        "divergent shuffle",
    ),
    "half a block waits": ("if (t < n / 4) __syncthreads();", "divergent barrier"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported_with_its_line(device, fault):
    body, message = FAULTS[fault]
    # A shuffle is inlined from a header, whose line it gets.
    line = r"\w+.*:\d+" if "shuffle" in message else "kernel.cu:3"
    with pytest.raises(KernelFault, match=rf"{message}.* at {line}"):
        launch(device, body)


def test_the_same_kernels_pass_once_mended(device):
    _, out = launch(device, "tile[t] = x[i]; __syncthreads(); out[i] = tile[63 - t];")
    assert (device.numpy(out).reshape(2, 64) == np.arange(128).reshape(2, 64)[:, ::-1]).all()
    _, out = launch(
        device, "tile[t] = x[i]; __syncwarp(); out[i] = tile[t ^ 1] - __shfl_xor_sync(~0, x[i], 1);"
    )
    assert not device.numpy(out).any()
    _, out = launch(device, LAST_BLOCK.format(FENCE, FENCE))
    assert device.numpy(out)[[0, 64]].tolist() in ([0, 65], [65, 64])


@pytest.mark.parametrize("arguments", [[], [np.int32(1)] * 2, [128], [np.float32(128)]])
def test_arguments_must_match_the_parameters(device, arguments):
    with pytest.raises(KernelFault, match="argument"):
        launch(device, "out[i] = n;", arguments=arguments)


def test_impossible_launches():
    with emulated_gpu(T4) as gpu:
        for grid in (Grid(0, 64), Grid(1, 2048), Grid(1, 64, 100_000)):
            with pytest.raises(KernelFault, match="Grid"):
                launch(gpu, "out[i] = n;", grid)


@pytest.mark.parametrize(
    "body", ["atomicAdd(out, 1.0f);", "out[i] = clock();", "out[i] = __brev(i);"]
)
def test_unknown_ptx_raises(device, body):
    with pytest.raises(UnknownPtx):
        launch(device, body)


def test_the_seed_decides_the_order_of_threads():
    def order(seed):
        with emulated_gpu(seed=seed) as gpu:
            return gpu.numpy(launch(gpu, "out[i] = atomicAdd(ticket, 1);")[1]).tolist()

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)) == list(range(128))


def test_bytes_are_counted(device):
    x, out = launch(
        device, "if (i < 8) ((float4*)out)[i] = ((float4*)x)[i / 2]; if (i == 9) out[99] = x[99];"
    )
    assert (device.bytes_read(x), device.bytes_read(x[:4]), device.bytes_written(out)) == (
        132,
        32,
        132,
    )
    assert (device.bytes_in_vectors(out), device.launches) == (128, 1)
    with pytest.raises(HostAccess, match="unwritten"):
        device.numpy(out)


def test_library_mathematics(device):
    x = np.arange(128.0) + 1
    body = "const double v = x[i] + 1; "
    body += "out[i] = pow(v, 0.3) + sin(v * 1e6) + log1pf(v) + lgammaf(v) + erff(v);"
    expected = x**0.3 + np.sin(x * 1e6) + np.log1p(x) + [lgamma(v) + erf(v) for v in x]
    np.testing.assert_allclose(device.numpy(launch(device, body)[1]), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "action",
    [
        lambda x: float(x.sum()),
        lambda x: bool(x[0]),
        lambda x: np.asarray(x),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.__setitem__(x > 0, 0),
        lambda x: x[[0, 1]],
        lambda x: x + np.ones(3),
        lambda x: x < [1, 2, 3],
        lambda x: namespace(x).where(True, x, 0),
        lambda x: namespace(x).stack([x[0], 1.0]),
    ],
)
def test_what_would_involve_the_host_raises(device, action):
    with pytest.raises(HostAccess):
        action(device.array(np.ones(3)))
