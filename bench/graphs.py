"""Turning a contender into the replay of a CUDA graph, whose time is the kernels' alone."""

from collections.abc import Callable
from typing import Any

from rawmask._arrays.device import get_device

Run = Callable[[], tuple[Any, ...]]


def captured_by_cupy(run: Run) -> Run:
    cuda = get_device().cuda
    stream, pool = cuda.Stream(), cuda.MemoryPool()
    with stream, cuda.using_allocator(pool.malloc):
        run()  # compiles, and fills the pool
        stream.synchronize()
        stream.begin_capture()
        try:
            outputs = run()
        finally:
            graph = stream.end_capture()

    def replay(keeps_alive: Any = (run, pool)) -> tuple[Any, ...]:
        graph.launch()
        return outputs

    return replay


def captured_by_pytorch(run: Run) -> Run:
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        outputs = run()

    def replay(keeps_alive: Any = run) -> tuple[Any, ...]:
        graph.replay()
        return outputs

    return replay
