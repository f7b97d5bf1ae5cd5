// The formula as it is written on paper, with a thread for each row.
//
// It already has the one idea that matters most: read the label first, and never touch a masked
// row. But it reads each kept row three times, and neighbouring threads read far apart.
extern "C" __global__ void thread_per_row(const float* logits, const long long* labels, float* losses,
                                          float* gradient, int rows, int classes, float scale) {
  const long long row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const float* x = logits + row * classes;
  float* g = gradient + row * classes;
  const int label = labels[row];
  if (label < 0) {
    for (int j = 0; j < classes; j++) g[j] = 0;
    losses[row] = 0;
    return;
  }
  float maximum = x[0], sum = 0;
  for (int j = 0; j < classes; j++) maximum = fmaxf(maximum, x[j]);
  for (int j = 0; j < classes; j++) sum += expf(x[j] - maximum);
  for (int j = 0; j < classes; j++) g[j] = scale * (expf(x[j] - maximum) / sum - (j == label));
  losses[row] = logf(sum) + maximum - x[label];
}
