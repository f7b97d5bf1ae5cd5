// The softmax loop for images (NCHW): a thread owns a few adjacent pixels and walks over the
// classes, so a warp's accesses are contiguous without a transpose. Only for plain labels.
#include "softmax.cuh"

template <class Formula, class T, bool GRADIENT>
DEVICE void columns(const Call& call) {
  using Real = typename T::Real;
  constexpr int PIXELS = SIZE<T> == 8 ? 2 : 4;  // eight half-precision ones would spill registers
  const int classes = call.classes;
  const bool replay = GRADIENT && call.replay;
  const Real no_weight = 1;
  const i64 stride = i64(gridDim.x) * blockDim.x * PIXELS;
  double total = 0;

  for (i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * PIXELS; first < call.positions;
       first += stride) {
    int labels[PIXELS];
    bool any_kept = false;
#pragma unroll
    for (int i = 0; i < PIXELS; i++) any_kept |= (labels[i] = call.labels[first + i]) >= 0;
    const char* logits = locate(call.input, first);

    Real x[PIXELS] = {};
    Statistics<Formula, Real> found[PIXELS];
#pragma unroll 1
    for (int j = 0; j < (any_kept && !replay ? classes : 0); j++) {
      load_vector<T, PIXELS>(logits + j * call.input.step, x);
#pragma unroll
      for (int i = 0; i < PIXELS; i++) found[i].template add<1>(x + i, &no_weight, j == labels[i]);
    }

    Slope<Real> slopes[PIXELS];
#pragma unroll
    for (int i = 0; i < PIXELS; i++) {
      slopes[i] = replay ? saved_slope<Real>(call, first + i, labels[i])
                         : conclude_row(call, first + i, labels[i], found[i], true, total);
      if (GRADIENT && labels[i] >= 0) slopes[i] = slopes[i] * row_gain<Real>(call, first + i);
    }
    if (!GRADIENT) continue;

    logits = locate(call.input, first);  // again, to free its registers in between
    char* gradient = locate(call.gradient, first);
#pragma unroll 1
    for (int j = 0; j < classes; j++) {
      if (any_kept) load_vector<T, PIXELS>(logits + j * call.input.step, x);
#pragma unroll
      for (int i = 0; i < PIXELS; i++)
        x[i] = labels[i] == MASKED ? 0 : slopes[i].template at<Formula>(x[i], 1, j == labels[i]);
      store_vector<T, PIXELS>(gradient + j * call.gradient.step, x);
    }
  }
  if (!replay) finish(call, total);
}
