// What the rungs with a warp for each row share. They are launched with exactly that many warps.
#pragma once

constexpr float LOWEST = -3.4e38f;

__device__ float warp_sum(float x) {
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(~0, x, distance);
  return x;
}

__device__ float warp_maximum(float x) {
  for (int distance = 16; distance > 0; distance /= 2)
    x = fmaxf(x, __shfl_xor_sync(~0, x, distance));
  return x;
}

struct Row {
  const long long index = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  const int lane = threadIdx.x % 32, label, classes;
  const float* x;
  float *g, *loss;

  __device__ Row(const float* logits, const long long* labels, float* losses, float* gradient,
                 int classes)
      : label(labels[index]),
        classes(classes),
        x(logits + index * classes),
        g(gradient + index * classes),
        loss(losses + index) {}

  __device__ void clear() const {
    for (int j = lane; j < classes; j += 32) g[j] = 0;
    if (lane == 0) *loss = 0;
  }

  __device__ void store_loss(float maximum, float sum) const {
    if (lane == 0) *loss = logf(sum) + maximum - x[label];
  }
};
