"""What the C libraries import. Each of these modules registers its share of CUDA's functions."""

from tests.real_cupy import blas, device, kernels, memory, streams
from tests.real_cupy.calls import dispatch

__all__ = ["blas", "device", "dispatch", "kernels", "memory", "streams"]
