"""Masked cross-entropy in CUDA C++, through CuPy. One block takes one row.

rawmask check examples/kernels/raw_cross_entropy.py:cross_entropy --loss cross_entropy
"""

import cupy as cp

THREADS = 128
kernel = cp.RawKernel(
    r"""
constexpr int THREADS = 128;

// Every thread of the block gets the maximum, or the sum, of all their values.
__device__ float reduce(float value, bool is_maximum) {
  __shared__ float values[THREADS];
  const int t = threadIdx.x;
  values[t] = value;
  __syncthreads();  // all values are there
  for (int half = THREADS / 2; half > 0; half /= 2) {
    if (t < half)
      values[t] = is_maximum ? fmaxf(values[t], values[t + half]) : values[t] + values[t + half];
    __syncthreads();  // this step is complete
  }
  const float result = values[0];
  __syncthreads();  // everyone has read it, so the next call may overwrite it
  return result;
}

extern "C" __global__ void cross_entropy(const float* logits, const long long* labels,
                                         const long long* kept, float* value, float* gradient,
                                         int classes) {
  const float* x = logits + (long long)blockIdx.x * classes;
  float* g = gradient + (long long)blockIdx.x * classes;
  const long long label = labels[blockIdx.x];
  if (label == -100) {
    for (int j = threadIdx.x; j < classes; j += THREADS) g[j] = 0;
    return;
  }
  float maximum = -3.4e38f, sum = 0;
  for (int j = threadIdx.x; j < classes; j += THREADS) maximum = fmaxf(maximum, x[j]);
  maximum = reduce(maximum, true);
  for (int j = threadIdx.x; j < classes; j += THREADS) sum += expf(x[j] - maximum);
  sum = reduce(sum, false);
  const float scale = 1.0f / *kept;
  for (int j = threadIdx.x; j < classes; j += THREADS)
    g[j] = scale * (expf(x[j] - maximum) / sum - (j == label));
  if (threadIdx.x == 0) atomicAdd(value, scale * (logf(sum) + (maximum - x[label])));
}
""",
    "cross_entropy",
)


def cross_entropy(logits: cp.ndarray, labels: cp.ndarray) -> tuple[cp.ndarray, cp.ndarray]:
    rows, classes = logits.shape
    kept, value, gradient = (labels != -100).sum(), cp.zeros(1, cp.float32), cp.empty_like(logits)
    kernel((rows,), (THREADS,), (logits, labels, kept, value, gradient, classes))
    return value, gradient
