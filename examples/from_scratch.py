"""A masked loss from scratch: a tape, a count that stays on the GPU, and a fused kernel.

    python examples/from_scratch.py             # on a GPU
    rawmask emulate examples/from_scratch.py    # anywhere else

Sequences are padded to one length, and the padding has the label -100. Its logits may hold
anything. The loss is the mean over the other rows, and the host never learns how many those are.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import cupy as cp
import numpy as np
from numba import config, cuda, float32

config.CUDA_ARRAY_INTERFACE_SYNC = False  # or Numba would wait for CuPy before each launch
Array: TypeAlias = cp.ndarray
IGNORED, WARP = -100, 32


# 1. The tape. Each operation computes its value, and notes how to send a gradient back.


class Variable:
    def __init__(self, value: Array) -> None:
        self.value, self.grad = value, cp.zeros_like(value)


tape: list[Callable[[], None]] = []


def backward(loss: Variable) -> None:
    """The newest step goes first, so each gradient is complete before it is sent on."""
    loss.grad += 1
    while tape:
        tape.pop()()


def matmul(a: Variable, b: Variable) -> Variable:
    out = Variable(a.value @ b.value)

    def step() -> None:
        a.grad += out.grad @ b.value.T
        b.grad += a.value.T @ out.grad

    tape.append(step)
    return out


# 2. The count. Python's `int(mask.sum())` would wait until the GPU had finished all its work.
# This kernel leaves the number in device memory instead, where the next kernels read it.
#
# 3. The loss. A warp of 32 threads takes one row. It reads the label first, and leaves at once if
# the row is masked. That is the whole masking rule: what is never read cannot spoil a result.

SOURCE = r"""
constexpr int IGNORED = -100, WARP = 32;

extern "C" __global__ void count(const long long* labels, int rows, int* kept) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < rows && labels[row] != IGNORED) atomicAdd(kept, 1);
}

// Lanes swap values with a partner 16, 8, 4, 2 and 1 lanes away. Then each has the result.
__device__ float warp_max(float x) {
  for (int d = WARP / 2; d > 0; d /= 2) x = fmaxf(x, __shfl_xor_sync(~0, x, d));
  return x;
}

__device__ float warp_sum(float x) {
  for (int d = WARP / 2; d > 0; d /= 2) x += __shfl_xor_sync(~0, x, d);
  return x;
}

// loss = -log p[label], where p = exp(x - maximum) / sum. Subtracting the maximum avoids overflow.
extern "C" __global__ void forward(const float* logits, const long long* labels, int classes,
                                   const int* kept, float* losses, float* saved) {
  const long long row = blockIdx.x, label = labels[row];
  if (label == IGNORED) return;
  const float* x = logits + row * classes;
  float maximum = -3.4e38f, sum = 0;
  for (int j = threadIdx.x; j < classes; j += WARP) maximum = fmaxf(maximum, x[j]);
  maximum = warp_max(maximum);
  for (int j = threadIdx.x; j < classes; j += WARP) sum += expf(x[j] - maximum);
  sum = warp_sum(sum);
  if (threadIdx.x != 0) return;
  losses[row] = (logf(sum) + (maximum - x[label])) / *kept;
  saved[2 * row] = maximum, saved[2 * row + 1] = sum;  // two numbers, not a row of probabilities
}

// d loss / d x[j] = p[j] - (j == label). A masked row adds nothing to its gradient.
extern "C" __global__ void backward(const float* logits, const long long* labels, int classes,
                                    const int* kept, const float* saved, const float* upstream,
                                    float* grad) {
  const long long row = blockIdx.x, label = labels[row];
  if (label == IGNORED) return;
  const float maximum = saved[2 * row], sum = saved[2 * row + 1], scale = *upstream / *kept;
  for (int j = threadIdx.x; j < classes; j += WARP) {
    const float p = expf(logits[row * classes + j] - maximum) / sum;
    grad[row * classes + j] += scale * (p - (j == label));
  }
}
"""
CPP = {name: cp.RawKernel(SOURCE, name) for name in ("count", "forward", "backward")}


# 4. The same two kernels in Numba CUDA. The casts keep float32 from becoming float64.


@cuda.jit
def forward_in_numba(
    logits: Array, labels: Array, classes: int, kept: Array, losses: Array, saved: Array
) -> None:
    row, lane = cuda.blockIdx.x, cuda.threadIdx.x
    if labels[row] == IGNORED:
        return
    x, maximum, total = logits[row], float32(-3.4e38), float32(0)
    for j in range(lane, classes, WARP):
        maximum = max(maximum, x[j])
    for d in (16, 8, 4, 2, 1):
        maximum = max(maximum, cuda.shfl_xor_sync(0xFFFFFFFF, maximum, d))
    for j in range(lane, classes, WARP):
        total += math.exp(x[j] - maximum)
    for d in (16, 8, 4, 2, 1):
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, d)
    if lane == 0:
        losses[row] = (math.log(total) + (maximum - x[labels[row]])) / float32(kept[0])
        saved[row, 0], saved[row, 1] = maximum, total


@cuda.jit
def backward_in_numba(
    logits: Array, labels: Array, classes: int, kept: Array, saved: Array, up: Array, grad: Array
) -> None:
    row, lane = cuda.blockIdx.x, cuda.threadIdx.x
    if labels[row] == IGNORED:
        return
    maximum, total, scale = saved[row, 0], saved[row, 1], up[0] / float32(kept[0])
    for j in range(lane, classes, WARP):
        p = math.exp(logits[row, j] - maximum) / total
        grad[row, j] += scale * (p - float32(j == labels[row]))


NUMBA = {"forward": forward_in_numba, "backward": backward_in_numba}


# 5. The loss on the tape. A launch only joins the GPU's queue, and Python goes on at once.


def cross_entropy(logits: Variable, labels: Array, in_numba: bool = False) -> Variable:
    rows, classes = logits.value.shape
    kept = cp.zeros(1, np.int32)
    CPP["count"]((-(-rows // 256),), (256,), (labels, np.int32(rows), kept))

    def launch(name: str, *arrays: Array) -> None:
        arguments = logits.value, labels, np.int32(classes), kept, *arrays
        if in_numba:
            NUMBA[name][rows, WARP](*arguments)
        else:
            CPP[name]((rows,), (WARP,), arguments)

    losses, saved = cp.zeros(rows, np.float32), cp.empty((rows, 2), np.float32)
    launch("forward", losses, saved)
    out = Variable(losses.sum(keepdims=True))  # which is 0 if nothing is kept
    tape.append(lambda: launch("backward", saved, out.grad, logits.grad))
    return out


# 6. Training. The model learns which digit follows which, from sequences that count upwards.


def train(in_numba: bool) -> None:
    rng = np.random.default_rng(0)
    digits = (rng.integers(0, 10, (16, 1)) + np.arange(8)) % 10
    is_real = np.arange(8) < rng.integers(1, 9, (16, 1))
    labels = cp.asarray(np.where(is_real, (digits + 1) % 10, IGNORED).ravel())
    features = cp.asarray(np.eye(10, dtype=np.float32)[digits.ravel()])
    weight = cp.zeros((10, 10), np.float32)

    for step in range(21):
        w = Variable(weight)
        loss = cross_entropy(matmul(Variable(features), w), labels, in_numba)
        backward(loss)
        weight -= 10 * w.grad
        if step % 10 == 0:  # only here does the host wait for the GPU
            print(f"  step {step:2}  loss {float(loss.value[0]):.4f}")


if __name__ == "__main__":
    print("CUDA C++")
    train(in_numba=False)
    print("Numba CUDA")
    train(in_numba=True)
