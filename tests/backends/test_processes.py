"""Threads, forks, imports, caches and long runs."""

import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rawmask as rm
from rawmask._backends.jit import source_digest

ROOT = Path(__file__).parents[2]


def python(code, cwd=ROOT, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def fingerprint():
    """The bits from each CPU loop, on inputs large enough for the thread pool."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 2000)).astype(np.float32)
    losses = [
        rm.cross_entropy(x, rng.integers(0, 2000, 600), grad=True),
        rm.cross_entropy(x.reshape(-1, 10), rng.integers(0, 10, 120_000), grad=True),
        rm.mse_loss(x, x[::-1], sample_weight=rng.random(x.shape), grad=True),
    ]
    return [(float(x.total).hex(), float(x.weight).hex(), zlib.crc32(x.grad)) for x in losses]


@pytest.mark.parametrize("size", [9, 16, 40, 300])
def test_the_same_bits_wherever_the_arrays_lie(rng, size):
    """LLVM chooses between vector and scalar loops by the distance between arrays."""
    values, results = rng.normal(size=(2, size)).astype(np.float32), set()
    for gap in range(40):
        for order in ((0, 1, 2), (2, 1, 0), (0, 2, 1)):
            x, y, grad_out = map(np.zeros((3, size + gap), np.float32)[:, :size].__getitem__, order)
            x[:], y[:] = values
            losses = rm.mse_loss(x, y, grad_out=grad_out), rm.cross_entropy(x, 3, grad_out=grad_out)
            results.add(tuple(float(loss.total) for loss in losses))
    assert len(results) == 1


def test_eight_python_threads_at_once():
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: fingerprint(), range(16)))
    assert results == [fingerprint()] * 16


def test_eight_python_threads_on_a_gpu(gpu):
    def mean(value):
        return float(
            gpu.call(
                "mse_loss", np.full(5000, value, np.float32), np.zeros(5000, np.float32), grad=True
            )
        )

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(mean, range(16))) == [value**2 for value in range(16)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_after_the_parent():
    expected = fingerprint()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(fingerprint).get(timeout=120) == expected


@pytest.mark.parametrize("threads", ["1", "7"])
def test_the_same_bits_for_any_number_of_threads(threads):
    expected = fingerprint()
    code = "import threading, tests.backends.test_processes as t; "
    code += "print(t.fingerprint(), threading.active_count() > 1)"
    assert python(code, NUMBA_NUM_THREADS=threads).strip() == f"{expected} {threads != '1'}"


def test_an_install_where_nothing_can_be_written(tmp_path):
    # Files in the folders' places stop root too, which permissions would not.
    shutil.copytree(
        ROOT / "rawmask", tmp_path / "rawmask", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in [path.parent for path in tmp_path.rglob("__init__.py")]:
        (folder / "__pycache__").touch()
    blocked = str(tmp_path / "rawmask" / "__pycache__")
    code = "import rawmask as rm; print(float(rm.mse_loss([3.0], [1.0])))"
    assert (
        python(code, tmp_path, HOME=blocked, XDG_CACHE_HOME=blocked, NUMBA_CACHE_DIR=blocked)
        == "4.0\n"
    )
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_later_process_compiles_nothing_and_loads_no_framework():
    rm.mse_loss([3.0], [1.0])
    code = """
import sys, numba.core.event, rawmask as rm
with numba.core.event.install_recorder("numba:run_pass") as compiled:
    rm.mse_loss([3.0], [1.0])
slow_imports = {"cupy", "numba.cuda", "numba_cuda", "torch", "jax", "ml_dtypes", "rawmask.lab"}
print(len(compiled.buffer), sorted(slow_imports & set(sys.modules)))
"""
    assert python(code) == "0 []\n"


def test_10000_steps_without_the_cycle_collector(rng):
    x, labels, w = rng.normal(size=(8, 4)), rng.integers(0, 3, 8), np.zeros((4, 3))
    step = rm.value_and_grad(
        lambda w: rm.cross_entropy(rm.tanh(x @ w), labels) + rm.masked_mean(w * w)
    )
    step(w)
    gc.disable()
    tracemalloc.start()
    try:
        for number in range(10_000):
            if number == 2000:  # by now, Python's free lists are full
                before = tracemalloc.get_traced_memory()[0]
            w = w - 0.01 * step(w)[1]
        growth = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
        gc.enable()
    assert growth < 8000  # a byte a step


def test_no_kernel_needs_a_large_stack():
    code = """
import threading, numpy as np, rawmask as rm
rng, y = np.random.default_rng(0), np.zeros(300, int)
def work():
    x, soft = rng.random((2, 300, 2000))
    yield rm.dice_loss(x, y, grad=True)
    yield rm.sigmoid_dice_loss(x, soft, grad=True)
    yield rm.distillation_loss(x, soft, grad=True)
    yield rm.mse_loss(x, soft, grad=True)
    for classes in (10, 2000):
        yield rm.cross_entropy(x[:, :classes], y, grad=True)
        yield rm.kl_divergence(x[:, :classes], soft[:, :classes], grad=True)
list(work())  # the compiler itself needs more
threading.stack_size(192 * 1024)
threading.Thread(target=lambda: print(sum(np.isfinite(x.grad).all() for x in work()))).start()
"""
    assert python(code) == "8\n"


SWITCHES = {
    "debugging": "DEBUGINFO=1 ENABLE_PROFILING=1 EXTEND_VARIABLE_LIFETIMES=1 BOUNDSCHECK=1 "
    "CUDA_DEBUGINFO=1 DEVELOPER_MODE=1 NRT_STATS=1 DEBUG_NRT=1 JIT_COVERAGE=1 DEBUG_JIT=1",
    "plain code": "OPT=0 LOOP_VECTORIZE=0 ENABLE_AVX=0 CPU_NAME=generic LLVM_REFPRUNE_PASS=0",
    "dumps": "DUMP_IR=1 DUMP_LLVM=1 DUMP_OPTIMIZED=1 DUMP_ASSEMBLY=1 DUMP_ANNOTATION=1 "
    "DEBUG_CACHE=1 LLVM_PASS_TIMINGS=1 OPT=max SLP_VECTORIZE=1 DISABLE_CUDA=1 ENABLE_CUDASIM=1",
}


@pytest.mark.parametrize("switches", SWITCHES)
def test_numbas_switches_work_and_leave_the_usual_cache_alone(switches, tmp_path):
    code = """
import numpy as np, rawmask as rm
from rawmask._backends.jit import source_digest
loss = rm.cross_entropy(np.zeros((3, 5), "f2"), [1, 2, -100], grad=True)
print(source_digest(), f"{float(loss):.4f} {loss.grad[0, 0]:.2f}")
"""
    environment = dict(f"NUMBA_{x}".split("=") for x in SWITCHES[switches].split())
    digest, *results = python(code, NUMBA_CACHE_DIR=str(tmp_path), **environment).split()[-3:]
    assert results == ["1.6094", "0.10"] and digest != source_digest()


@pytest.mark.parametrize(
    ("backend", "switch"), [("cpu", "NUMBA_DISABLE_JIT"), ("numba-cuda", "NUMBA_ENABLE_CUDASIM")]
)
def test_a_switch_that_cannot_work_is_refused_by_name(backend, switch):
    pytest.importorskip("numba" if backend == "cpu" else "numba_cuda")
    code = f"""
from rawmask._backends import BackendError, load_backend
try:
    load_backend({backend!r})
except BackendError as error:
    print(error)
"""
    assert switch in python(code, **{switch: "1"})
