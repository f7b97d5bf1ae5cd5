"""Checking that the contenders agree, then timing them in turn."""

import contextlib
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from bench.cases import Case
from bench.contenders import Contender, everyone
from bench.sweep import variants
from rawmask._backends.gpu.timing import EventClock, in_turn

Result = dict[str, Any]

# Peers round their half-precision intermediates, and sum millions of float32 terms in sequence.
_TOLERANCES = {"float64": 1e-5, "float32": 2e-3, "float16": 5e-2, "bfloat16": 5e-2}
_LONG_SAMPLE = 2.0  # seconds


class HostClock:
    def seconds(self, run: Callable[[], Any], calls: int) -> float:
        time.sleep(0.05)  # until the previous contender's threads stop spinning
        # On a virtual machine, memory that has lain free for a while can be slow to touch again.
        # So all but long samples get a warm-up.
        for _ in range(2):
            start = time.perf_counter()
            for _ in range(calls):
                run()
            if (elapsed := time.perf_counter() - start) > _LONG_SAMPLE:
                break
        return elapsed / calls

    def peak_bytes(self, run: Callable[[], Any]) -> int | None:
        """How far the resident set rises. It misses what an allocator already holds."""

        def kilobytes(field: str) -> int:
            return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            before = kilobytes("VmRSS")
            run()
            return 1024 * (kilobytes("VmHWM") - before)
        return None


class GpuClock(EventClock):
    def peak_bytes(self, run: Callable[[], Any]) -> int | None:
        """From CuPy's and PyTorch's allocators."""
        pool, torch = self.cupy.cuda.MemoryPool(), sys.modules.get("torch")
        if uses_torch := torch is not None and torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        with self.cupy.cuda.using_allocator(pool.malloc):
            run()
        peak = pool.total_bytes()
        if torch and uses_torch:
            peak += torch.cuda.max_memory_allocated() - before
        return peak or None


def _answer(contender: Contender) -> list[np.ndarray]:
    """The loss, and the first and last rows of each gradient."""
    loss, *gradients = contender.run()
    rows = [x[part] for x in gradients for part in (slice(8), slice(-8, None))]
    return [contender.to_numpy(x).astype(np.float64) for x in (loss, *rows)]


def _compare(answer: list[np.ndarray], expected: list[np.ndarray], dtype: str) -> None:
    spacing = 1e-7 if dtype == "float16" else 0  # of its subnormals, which a mean's gradients are
    for theirs, ours in zip(answer, expected, strict=True):
        error = abs(theirs - ours).max(initial=0)
        if not error <= _TOLERANCES[dtype] * abs(ours).max(initial=0) + spacing:
            raise ArithmeticError(f"its answer is off by {error:.3g}")


def _agreeing(case: Case, contenders: list[Contender]) -> tuple[list[Contender], dict[str, str]]:
    """A peer that fails or disagrees is reported, and not timed. For rawmask that is fatal."""
    expected, agreeing, left_out = _answer(contenders[0]), contenders[:1], {}
    for contender in contenders[1:]:
        try:
            if contender.role not in ("copy", "plain"):
                _compare(_answer(contender), expected, case.dtype)
            agreeing.append(contender)
        except Exception as error:
            if contender.role == "rawmask":
                raise
            left_out[contender.name] = _reason(error)
    return agreeing, left_out


def _as_graphs(contenders: list[Contender], left_out: dict[str, str]) -> list[Contender]:
    replays = []
    for contender in contenders:
        try:
            if contender.capture is None:
                raise RuntimeError("a graph cannot capture it")
            replays.append(contender._replace(run=contender.capture(contender.run)))
        except Exception as error:
            left_out[contender.name] = _reason(error)
    return replays


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def measure(
    case: Case,
    backends: list[str],
    peers: list[str],
    rounds: int,
    clock: Any,
    graphs: bool = False,
    sweep: bool = False,
    kernel: Callable[..., Any] | None = None,
) -> Result:
    data = case.data()
    contenders = list(everyone(case, data, backends, peers, kernel))
    contenders += variants(contenders[0]) if sweep and contenders[0].capture else []
    contenders, left_out = _agreeing(case, contenders)
    if graphs or sweep:
        contenders = _as_graphs(contenders, left_out)
    samples = []
    for times in in_turn({x.name: x.run for x in contenders}, clock, rounds):
        samples.append(times)
        print(".", end="", file=sys.stderr, flush=True)

    output_bytes = sum(x.nbytes for x in data.inputs)
    rows = []
    for x in contenders:
        low, median, high = statistics.quantiles(
            [times[x.name] for times in samples], n=4, method="inclusive"
        )
        moved = 2 * output_bytes if x.role == "copy" else case.least_bytes(data)
        outputs = output_bytes if x.role == "copy" or case.mode != "loss" else 0
        peak = clock.peak_bytes(x.run)
        rows.append(
            {
                "name": x.name,
                "role": x.role,
                "seconds": median,
                "spread": (high - low) / median,
                "gigabytes_per_second": moved / median / 1e9,
                "extra_bytes": None if peak is None else max(0, peak - outputs),
            }
        )
    title = f"{case}{', by graph replay' * (graphs or sweep)}"
    return {"title": title, "case": asdict(case), "contenders": rows, "left_out": left_out}
