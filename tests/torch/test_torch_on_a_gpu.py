"""The adapter's GPU path under the emulator, with CPU tensors that it is told are on a GPU."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from tests.emulator import emulated_gpu, memory

torch = pytest.importorskip("torch")
ours = pytest.importorskip("rawmask.torch")
bridge = pytest.importorskip("rawmask.torch._bridge")
passes = pytest.importorskip("rawmask.torch._passes")
F = torch.nn.functional


@pytest.fixture(params=[False, True], ids=["legacy stream", "per-thread stream"])
def gpu(request, monkeypatch):
    """PyTorch computes at once, and is on the default stream. So that is run before it looks."""
    pytest.importorskip("numba_cuda")
    with emulated_gpu(per_thread_default_stream=request.param) as gpu:
        default, owners = gpu.driver.queues[0, 1], []

        def adopt(address, size, owner, index):
            owners.append(owner)  # so that no address is used twice
            if address and not memory.Allocation.at(address):
                bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
                owners.append(memory.Allocation(bytes, initialised=True))
            return memory.UnownedMemory(address, size, owner, index)

        def submit(action, after=(), submit=default.submit):
            submit(action, after)
            default.run_until(default.submitted)

        def attach(call, tensors, attach=passes._attach):
            bridge.arrays_of(tensors)  # which makes their memory known to the emulator
            attach(call, tensors)

        monkeypatch.setattr(passes, "_attach", attach)
        monkeypatch.setattr(default, "submit", submit)
        monkeypatch.setattr(gpu.xp.cuda, "UnownedMemory", adopt)
        monkeypatch.setattr(bridge, "gpu_of", lambda tensor: 0)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
        torch.manual_seed(0)
        yield gpu


@pytest.mark.parametrize("classes", [10, 1001])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_each_pass_is_one_launch_into_pytorchs_own_memory(gpu, classes, reduction):
    x, y = torch.randn(3, 20, classes, requires_grad=True), torch.randint(classes, (3, 19))
    y[0, 5:] = -100
    own_stream, results = gpu.cupy.cuda.Stream(non_blocking=True).use(), []
    for module in (ours, F):
        loss = module.cross_entropy(x[:, 1:].transpose(1, 2), y, reduction=reduction)
        results.append((loss, *torch.autograd.grad(loss.sum(), x)))
    torch.testing.assert_close(*results)
    assert gpu.launches == 2 and gpu.host_reads == 0
    assert results[0][0].untyped_storage().resizable()  # which a wrapped pointer is not
    assert gpu.cupy.cuda.get_current_stream() is own_stream


def test_the_linear_loss_multiplies_with_pytorch(gpu):
    factors = [torch.randn(shape, requires_grad=True) for shape in ((9, 4), (21, 4), (21,))]
    (x, w, b), y, results = factors, torch.tensor([1, -100, 20] * 3), []
    for module, options in ((ours, {"max_kept": 7, "denominator": torch.tensor(6)}), (F, {})):
        loss = module.linear_cross_entropy(x, w, y, linear_bias=b, **options)
        results.append((loss, *torch.autograd.grad(loss, factors)))
    torch.testing.assert_close(*results)
    assert gpu.launches and not gpu.products and results[0][0].untyped_storage().resizable()


def test_a_number_on_the_cpu_may_stand_beside_tensors_elsewhere():
    x, y = torch.empty(4, 5, device="meta"), torch.empty(4, dtype=torch.long, device="meta")
    assert ours.cross_entropy(x, y, denominator=torch.tensor(3)).is_meta
