// Coalescing: a warp shares a row, so its 32 loads are adjacent and become one transaction.
//
// The bytes and instructions are those of the first rung; what changes is how memory serves them.
// The price is a reduction, which shuffles do without touching memory.
#include "warp.cuh"

extern "C" __global__ void warp_per_row(const float* logits, const long long* labels, float* losses,
                                        float* gradient, int rows, int classes, float scale) {
  const Row row(logits, labels, losses, gradient, classes);
  if (row.label < 0) return row.clear();
  float maximum = LOWEST, sum = 0;
  for (int j = row.lane; j < classes; j += 32) maximum = fmaxf(maximum, row.x[j]);
  maximum = warp_maximum(maximum);
  for (int j = row.lane; j < classes; j += 32) sum += expf(row.x[j] - maximum);
  sum = warp_sum(sum);
  for (int j = row.lane; j < classes; j += 32)
    row.g[j] = scale * (expf(row.x[j] - maximum) / sum - (j == row.label));
  row.store_loss(maximum, sum);
}
