"""Checking that the contenders agree, then timing them in turn."""

import contextlib
import gc
import math
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from bench.cases import DTYPES, Case, Data
from bench.contenders import PEERS, Contender, ours, serves, theirs, uploaded
from bench.sweep import variants
from rawmask._backends.gpu.timing import EventClock, calls_in_a_sample

Result = dict[str, Any]
Found = TypeVar("Found")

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

    def free_memory(self) -> None:
        gc.collect()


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

    def free_memory(self) -> None:
        """Each library's pool would otherwise keep the most that any case took."""
        gc.collect()
        self.cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def _answer(contender: Contender) -> list[np.ndarray]:
    """The loss, and the first and last rows of each gradient."""
    loss, *gradients = contender.run()
    ends = [(x, 8 if x.ndim <= 2 else 1) for x in gradients]
    rows = [part for x, length in ends for part in (x[:length], x[-length:])]
    return [contender.to_numpy(x).astype(np.float64) for x in (loss, *rows)]


def _compare(answer: list[np.ndarray], expected: list[np.ndarray], case: Case, role: str) -> None:
    spacing = 1e-7 if case.dtype == "float16" else 0  # of its subnormals, as a mean's gradients are
    tolerance = _TOLERANCES[case.dtype]
    if role in ("rawmask", "variant") and not case.is_linear:
        tolerance = max(1e-5, 2 * float(ml_dtypes.finfo(DTYPES[case.dtype]).eps))
    for found, right in zip(answer, expected, strict=True):
        error = abs(found - right).max(initial=0)
        if not error <= tolerance * abs(right).max(initial=0) + spacing:
            raise ArithmeticError(f"its answer is off by {error:.3g}")


class _Field:
    """The contenders that are left. One that fails drops out, and the others go on."""

    def __init__(self) -> None:
        self.contenders: dict[str, Contender] = {}
        self.left_out: dict[str, str] = {}
        self.failed: list[str] = []  # those of rawmask's own that dropped out

    @contextlib.contextmanager
    def trying(self, name: str, role: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.contenders.pop(name, None)
            self.left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            if role != "peer":
                self.failed.append(name)
                traceback.print_exc()

    def each(self, action: Callable[[Contender], Found]) -> dict[str, Found]:
        found = {}
        for x in list(self.contenders.values()):
            with self.trying(x.name, x.role):
                found[x.name] = action(x)
        return found

    def drop_slow_peers(self, clock: Any) -> None:
        """One sample rules out those that take half as long again as another."""
        seconds = self.each(lambda x: clock.seconds(x.run, 1) if x.role == "peer" else math.inf)
        for name in (x for x in seconds if 1.5 * min(seconds.values()) < seconds[x] < math.inf):
            del self.contenders[name]


def measure(
    case: Case,
    backends: list[str],
    peers: list[str],
    rounds: int,
    clock: Any,
    graphs: bool = False,
    sweep: bool = False,
    kernel: Callable[..., Any] | None = None,
    is_brief: bool = False,
) -> Result:
    """With 0 `rounds`, it only checks. The right answer is the CPU backend's.

    If it `is_brief`, only the backends, the copy and the peers that may be the fastest are timed.
    """
    data, field, on_gpu = case.data(), _Field(), backends != ["cpu"]
    placed = uploaded(data) if on_gpu else data
    contenders = list(ours(case, placed, backends, kernel))
    # A CPU would take minutes over the largest products.
    is_too_large = case.is_linear and math.prod(case.shape) > 1e11
    expected = _answer(contenders[0] if is_too_large else next(ours(case, data, ["cpu"])))
    for peer in (x for x in peers if serves(x, case, on_gpu)):
        with field.trying(PEERS[peer][0], "peer"):
            contenders += theirs(peer, case, data, placed)
    if sweep and contenders[0].capture:
        with field.trying("the sweep", "variant"):
            contenders += variants(contenders[0])
    if is_brief:
        contenders = [x for x in contenders if x.role != "plain" and x.name != "rawmask.torch"]
    field.contenders = {x.name: x for x in contenders}

    def check(x: Contender) -> None:
        if x.role in ("copy", "plain"):
            x.run()
        else:
            _compare(_answer(x), expected, case, x.role)

    field.each(check)
    if is_brief:
        field.drop_slow_peers(clock)
    if graphs or sweep:
        for x in list(field.contenders.values()):
            with field.trying(x.name, x.role if x.capture else "peer"):
                if x.capture is None:
                    raise RuntimeError("a graph cannot capture it")
                field.contenders[x.name] = x._replace(run=x.capture(x.run))
    rows = _timed(field, case, data, rounds, clock) if rounds else []
    return {
        "title": f"{case}{', by graph replay' * (graphs or sweep)}",
        "case": asdict(case),
        "right": [x.name for x in field.contenders.values() if x.role == "rawmask"],
        "contenders": rows,
        "left_out": field.left_out,
        "failed": field.failed,
    }


def _timed(field: _Field, case: Case, data: Data, rounds: int, clock: Any) -> list[dict[str, Any]]:
    """Each round times every contender once, so that a noisy moment hits all alike."""
    calls, samples = field.each(lambda x: calls_in_a_sample(x.run, clock)), []
    for _ in range(rounds):
        samples.append(field.each(lambda x: clock.seconds(x.run, calls[x.name])))
        print(".", end="", file=sys.stderr, flush=True)
    peaks, rows = field.each(lambda x: clock.peak_bytes(x.run)), []
    output_bytes = sum(x.nbytes for x in data.inputs)
    for x in field.contenders.values():
        low, median, high = statistics.quantiles(
            [times[x.name] for times in samples], n=4, method="inclusive"
        )
        moved = (
            2 * output_bytes
            if x.role == "copy"
            else case.least_bytes(data, isinstance(clock, GpuClock))
        )
        outputs = output_bytes if x.role == "copy" or case.mode != "loss" else 0
        peak = peaks[x.name]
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
    return rows
