// Fewer instructions for each byte: 16-byte accesses, one rescaling for four elements, the
// hardware's exponential, and a reciprocal in place of the division.
//
// It needs rows that are a multiple of four long. The shipped kernel, cuda/cross_entropy.cu, peels
// rows of any length, and keeps the row on the chip so that it is read only once.
#include "warp.cuh"

extern "C" __global__ void vectors(const float* logits, const long long* labels, float* losses,
                                   float* gradient, int rows, int classes, float scale) {
  const Row row(logits, labels, losses, gradient, classes);
  const float4* x = reinterpret_cast<const float4*>(row.x);
  float4* g = reinterpret_cast<float4*>(row.g);
  if (row.label < 0) {
    for (int v = row.lane; v < classes / 4; v += 32) g[v] = {};
    if (row.lane == 0) *row.loss = 0;
    return;
  }
  float own = LOWEST, sum = 0;
  for (int v = row.lane; v < classes / 4; v += 32) {
    const auto [a, b, c, d] = x[v];
    const float top = fmaxf(fmaxf(fmaxf(a, b), fmaxf(c, d)), own);
    sum = sum * __expf(own - top) + __expf(a - top) + __expf(b - top) + __expf(c - top) +
          __expf(d - top);
    own = top;
  }
  const float maximum = warp_maximum(own);
  sum = warp_sum(sum * __expf(own - maximum));
  const float factor = scale / sum;
  const auto grad = [&](float logit, int j) {
    return factor * __expf(logit - maximum) - (j == row.label ? scale : 0);
  };
  for (int v = row.lane; v < classes / 4; v += 32) {
    const auto [a, b, c, d] = x[v];
    g[v] = {grad(a, 4 * v), grad(b, 4 * v + 1), grad(c, 4 * v + 2), grad(d, 4 * v + 3)};
  }
  row.store_loss(maximum, sum);
}
