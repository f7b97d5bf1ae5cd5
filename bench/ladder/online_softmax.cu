// The online softmax: find the maximum and the sum in one pass, by rescaling the sum whenever the
// maximum rises. That saves a read of the row, and costs an exponential for each element.
#include "warp.cuh"

extern "C" __global__ void online_softmax(const float* logits, const long long* labels, float* losses,
                                          float* gradient, int rows, int classes, float scale) {
  const Row row(logits, labels, losses, gradient, classes);
  if (row.label < 0) return row.clear();
  float own = LOWEST, sum = 0;
  for (int j = row.lane; j < classes; j += 32) {
    const float x = row.x[j], raised = fmaxf(own, x);
    sum = sum * expf(own - raised) + expf(x - raised);
    own = raised;
  }
  const float maximum = warp_maximum(own);
  sum = warp_sum(sum * expf(own - maximum));
  for (int j = row.lane; j < classes; j += 32)
    row.g[j] = scale * (expf(row.x[j] - maximum) / sum - (j == row.label));
  row.store_loss(maximum, sum);
}
