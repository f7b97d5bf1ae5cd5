"""Check each rung under the emulator, count what it moves, and time it where there is a GPU."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

import rawmask as rm
from bench.measure import GpuClock
from bench.report import gpu_is_emulated, markdown
from rawmask._arrays.device import Array, Program, get_device
from rawmask._arrays.dtypes import FLOAT32
from rawmask._backends.gpu import cpp
from rawmask._backends.gpu.plan import Kernel
from rawmask._backends.gpu.tuning import SETTINGS
from rawmask._problem.catalogue import CATALOGUE, variant
from tests.emulator import emulated_gpu, machine_code

SHIPPED = "cross_entropy"
RUNGS = {  # threads for each row, and the idea
    "thread_per_row": (1, "skip masked rows"),
    "warp_per_row": (32, "coalesce"),
    "online_softmax": (32, "one pass for the statistics"),
    "vectors": (32, "fewer instructions a byte"),
    SHIPPED: (0, "keep the row on the chip"),
}
THREADS = 128


def program(rung: str) -> Program:
    if rung == SHIPPED:
        settings = [(x.upper(), SETTINGS[rung][x]) for x in ("held", "ahead")]
        macros = ("THREADS", 32), *settings, ("SHIFTED", 0)
        return cpp.build(
            Kernel(rung, variant(CATALOGUE["cross_entropy"]), FLOAT32, True, macros), 90
        )
    return Program(rung, "cuda", cpp.with_headers(f"{rung}.cu", set(), Path(__file__).parent))


def sample(rows: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Every other row is masked."""
    rng = np.random.default_rng(0)
    labels = np.where(np.arange(rows) % 2, -100, rng.integers(0, classes, rows)).astype(np.int32)
    return rng.standard_normal((rows, classes), np.float32), labels


def run(rung: str, code: Program, logits: Array, labels: Array) -> tuple[Array, Array]:
    """Each row's loss, and the gradient of their sum."""
    if rung == SHIPPED:
        loss = rm.cross_entropy(logits, labels, reduction="none", grad=True)
        return loss.value, loss.grad
    device, (rows, classes) = get_device(), logits.shape
    outputs = device.xp.empty(rows, np.float32), device.xp.empty(logits.shape, np.float32)
    arguments = [logits, labels, *outputs, np.int32(rows), np.int32(classes), np.float32(1)]
    grid = rows * RUNGS[rung][0] // THREADS, THREADS, 0
    device.launch(code, grid, tuple(arguments))
    return outputs


def instructions_per_logit(code: Program, is_shipped: bool) -> float:
    """Over the passes that a kept row takes, each in its widest unrolling."""
    passes: dict[tuple[bool, bool], float] = {}
    for loop in machine_code.inspect(code).tightest_loops(r"LDG?\.E"):
        vectors = loop.count(r"LDG?\.E.*128")
        logits = 4 * vectors + loop.count(r"LDG?\.E") - vectors
        if (vectors and loop.count("MUFU.EX2")) if is_shipped else True:
            kind = bool(loop.count("MUFU.EX2")), bool(loop.count(r"STG?\.E"))
            passes[kind] = min(passes.get(kind, np.inf), len(loop.opcodes) / logits)
    return sum(passes.values())


def emulate(rung: str) -> list[str]:
    logits, labels = sample(THREADS, 2048)
    expected, code = rm.cross_entropy(logits, labels, reduction="none", grad=True), program(rung)
    with emulated_gpu() as gpu:
        x = gpu.array(logits)
        losses, gradient = run(rung, code, x, gpu.array(labels))
        np.testing.assert_allclose(gpu.numpy(losses), expected.value, rtol=1e-5)
        np.testing.assert_allclose(gpu.numpy(gradient), expected.grad, atol=1e-5)
        moved = gpu.bytes_read(x) + gpu.bytes_written(gradient)
        wide = gpu.bytes_in_vectors(x) + gpu.bytes_in_vectors(gradient)
    return [
        f"{moved / x.nbytes:.2f}",
        f"{wide / moved:.0%}",
        f"{instructions_per_logit(code, rung == SHIPPED):.1f}",
    ]


def time_on_gpu(rung: str, clock: Any) -> str:
    code, (logits, labels) = program(rung), map(get_device().upload, sample(16_384, 8192))
    samples = [clock.seconds(lambda: run(rung, code, logits, labels), 3) for _ in range(6)]
    return f"{1000 * statistics.median(samples[1:]):.2f} ms"


def main() -> None:
    try:
        get_device()
        clock = None if gpu_is_emulated() else GpuClock()
    except rm.BackendError:
        clock = None
    lines = [
        [
            "Kernel",
            "Idea",
            "Bytes moved / input",
            "In 16-byte accesses",
            "Instructions per logit",
            "Time",
        ]
    ]
    for rung, (_, idea) in RUNGS.items():
        lines.append([rung, idea, *emulate(rung), time_on_gpu(rung, clock) if clock else "no GPU"])
    print(markdown(lines))


if __name__ == "__main__":
    main()
