"""Timing on a real GPU. The benchmark and the lab share this."""

import statistics
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

Run = Callable[[], object]
_SHORTEST_SAMPLE = 0.02  # seconds; quicker calls are repeated within a sample


class Clock(Protocol):
    def seconds(self, run: Run, calls: int) -> float: ...


class EventClock:
    """Events on the default stream, which CuPy and PyTorch share. JAX waits for its own."""

    def __init__(self) -> None:
        import cupy

        self.cupy = cupy
        self.larger_than_l2 = cupy.empty(2 * cupy.cuda.Device().attributes["L2CacheSize"], np.uint8)

    def seconds(self, run: Run, calls: int) -> float:
        start, stop = self.cupy.cuda.Event(), self.cupy.cuda.Event()
        self.larger_than_l2.fill(0)
        start.record()
        for _ in range(calls):
            run()
        stop.record()
        stop.synchronize()
        return self.cupy.cuda.get_elapsed_time(start, stop) / 1000 / calls


def calls_in_a_sample(run: Run, clock: Clock) -> int:
    return max(1, int(_SHORTEST_SAMPLE / clock.seconds(run, 2)))


def median_seconds(runs: Mapping[str, Run], rounds: int = 11) -> dict[str, float]:
    """Each round times every contender once, so that a noisy moment hits all alike."""
    for run in runs.values():  # which compiles it
        run()
    clock = EventClock()
    calls = {name: calls_in_a_sample(run, clock) for name, run in runs.items()}
    samples = [{x: clock.seconds(runs[x], calls[x]) for x in runs} for _ in range(rounds)]
    return {name: statistics.median(x[name] for x in samples) for name in runs}
