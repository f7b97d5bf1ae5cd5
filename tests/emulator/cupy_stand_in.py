"""Enough of CuPy's names for the docs' snippets and the hardware tests to run as written.

A graph replays its launches with the same arguments. Streams and pools do nothing, so this shows
that such code has no typo, not that it works on a GPU.
"""

from contextlib import nullcontext
from types import SimpleNamespace

from tests.emulator.device import EmulatedGpu


def cupy_stand_in(gpu: EmulatedGpu) -> SimpleNamespace:
    class Stream(nullcontext):
        def __init__(self, non_blocking=False):
            super().__init__(self)

        def begin_capture(self):
            gpu.captured = []

        def end_capture(self):
            launches, gpu.captured = gpu.captured, None
            return SimpleNamespace(launch=lambda: [run() for run, _ in launches])

        def synchronize(self):
            pass

    cuda = SimpleNamespace(
        Stream=Stream,
        Device=Stream,
        MemoryPool=lambda: SimpleNamespace(malloc=None),
        using_allocator=nullcontext,
    )
    return SimpleNamespace(
        **vars(gpu.xp) | {"asarray": gpu.array, "asnumpy": gpu.read, "cuda": cuda}
    )
