"""Timing on a real GPU. The benchmark and the lab share this."""

import statistics
from collections.abc import Callable, Iterator, Mapping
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


def in_turn(runs: Mapping[str, Run], clock: Clock, rounds: int) -> Iterator[dict[str, float]]:
    """Each round times every contender once, so that a noisy moment hits all alike."""
    calls = {name: max(1, int(_SHORTEST_SAMPLE / clock.seconds(x, 2))) for name, x in runs.items()}
    for _ in range(rounds):
        yield {name: clock.seconds(run, calls[name]) for name, run in runs.items()}


def median_seconds(runs: Mapping[str, Run], rounds: int = 11) -> dict[str, float]:
    for run in runs.values():  # which compiles it
        run()
    samples = list(in_turn(runs, EventClock(), rounds))
    return {name: statistics.median(x[name] for x in samples) for name in runs}
