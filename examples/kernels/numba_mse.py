"""Masked mean squared error in Numba CUDA. One thread takes one element.

rawmask check examples/kernels/numba_mse.py:mse --loss mse_loss
"""

import cupy as cp
from numba import cuda, float32

THREADS = 128


@cuda.jit
def kernel(
    x: cp.ndarray,
    y: cp.ndarray,
    mask: cp.ndarray,
    kept: cp.ndarray,
    value: cp.ndarray,
    gradient: cp.ndarray,
) -> None:
    losses, t, i = cuda.shared.array(THREADS, float32), cuda.threadIdx.x, cuda.grid(1)
    losses[t] = 0
    if i < x.size:
        error = x[i] - y[i] if mask[i] else float32(0)
        losses[t] = error * error / max(kept[0], 1)
        gradient[i] = 2 * error / max(kept[0], 1)
    half = THREADS // 2
    while half > 0:
        cuda.syncthreads()
        if t < half:
            losses[t] += losses[t + half]
        half //= 2
    if t == 0:
        cuda.atomic.add(value, 0, losses[0])


def mse(x: cp.ndarray, y: cp.ndarray, mask: cp.ndarray) -> tuple[cp.ndarray, cp.ndarray]:
    kept, value, gradient = mask.sum().reshape(1), cp.zeros(1, cp.float32), cp.empty_like(x)
    blocks = (x.size + THREADS - 1) // THREADS
    kernel[blocks, THREADS](x.ravel(), y.ravel(), mask.ravel(), kept, value, gradient.ravel())
    return value, gradient
