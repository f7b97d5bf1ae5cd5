// Dice with a softmax, with no one-hot array and no stored probabilities. The first pass adds up
// each class's overlaps. The second, with GRADIENT, gets the gradients of those sums in the table.
//
// A block takes a tile of pixels, one for each thread, and keeps their logits in shared memory if
// they fit. To add up, the threads change roles: a warp takes one class, over all the tile's
// pixels.
#include "arrays/transfers.cuh"
#include "backends/softmax.cuh"

constexpr int THREADS = 128;

// What the warps need of each pixel. The logits' cache follows it.
struct Tile {
  Real maximum[THREADS], reciprocal[THREADS], weight[THREADS], q[THREADS], surprise[THREADS];
  int label[THREADS];
};

DEVICE Element& slot(int j, int pixel) {
  return reinterpret_cast<Element*>(shared_memory + sizeof(Tile))[j * THREADS + pixel];
}

DEVICE Real logit(const Call& call, i64 start, int pixel, int j) {
  if (call.cache_bytes) return Storage::widen(slot(j, pixel));
  return load(locate(call.input, start + pixel) + j * call.input.step);
}

struct Softmax {
  Real maximum, reciprocal, p, q, surprise;  // p is the label's probability, and q the others'
  Real rest;                                 // the sum of their p[j] * of_fp[j]
};

DEVICE Softmax softmax_at(const Call& call, i64 start, int label, const Real* of_fp) {
  const int classes = call.classes, pixel = threadIdx.x;
  if (call.cache_bytes) {
    const char* logits = locate(call.input, start + pixel);
#pragma unroll 4
    for (int j = 0; j < classes; j++, logits += call.input.step)
      copy_async(&slot(j, pixel), reinterpret_cast<const Element*>(logits));
    commit_copies();
    await_copies<0>();
  }
  Real maximum = -LARGEST, others = 0, rest = 0;
  for (int j = 0; j < classes; j++) maximum = fmax(maximum, logit(call, start, pixel, j));
  for (int j = 0; j < classes; j++) {
    const Real term = j == label ? 0 : fast_exp(logit(call, start, pixel, j) - maximum);
    others += term;
    if (GRADIENT) rest += term * of_fp[j];
  }
  const Real gap = maximum - logit(call, start, pixel, label), own = fast_exp(-gap);
  const Real reciprocal = 1 / (others + own);
  return {maximum,
          reciprocal,
          own * reciprocal,
          others * reciprocal,
          gap + log1p(others + (own - 1)),
          rest * reciprocal};
}

DEVICE void write_gradient(const Call& call, i64 start, int label, const Real* of) {
  const int classes = call.classes, pixel = threadIdx.x;
  char* gradient = locate(call.gradient, start + pixel);
  if (label < 0) {
    for (int j = 0; j < classes; j++)
      store(gradient + j * call.gradient.step, label == BAD ? not_a_number() : 0);
    return;
  }
  const Real *of_fp = of + FP * classes, weight = row_weight(call, start + pixel);
  const Real of_p = of[TP * classes + label] - of[FN * classes + label];
  const Real of_cost = of[CROSS_ENTROPY * classes + label];
  const Softmax s = softmax_at(call, start, label, of_fp);
  const Real offset = of_cost - s.rest - s.p * of_p,
             at_label = s.p * (of_p * s.q - s.rest) - of_cost * s.q;
  for (int j = 0; j < classes; j++) {
    const Real p = fast_exp(logit(call, start, pixel, j) - s.maximum) * s.reciprocal;
    store(gradient + j * call.gradient.step,
          weight * (j == label ? at_label : p * (of_fp[j] + offset)));
  }
}

// Only a warp's first lane touches its classes' entries of `table`.
DEVICE void add_overlaps(const Call& call, i64 start, int label, bool is_first, double* table) {
  Tile& tile = *reinterpret_cast<Tile*>(shared_memory);
  const int classes = call.classes, own = threadIdx.x;
  tile.label[own] = label;
  if (label >= 0) {
    const Softmax s = softmax_at(call, start, label, nullptr);
    tile.maximum[own] = s.maximum, tile.reciprocal[own] = s.reciprocal, tile.q[own] = s.q;
    tile.surprise[own] = s.surprise, tile.weight[own] = row_weight(call, start + own);
  }
  __syncthreads();
  for (int j = own / WARP; j < classes; j += THREADS / WARP) {
    Real sums[OVERLAPS] = {};
    for (int pixel = own % WARP; pixel < THREADS; pixel += WARP) {
      if (tile.label[pixel] == BAD) sums[FP] = sums[KEPT_WEIGHT] = not_a_number();
      if (tile.label[pixel] < 0) continue;
      const Real weight = tile.weight[pixel],
                 gap = tile.maximum[pixel] - logit(call, start, pixel, j);
      const Real share = weight * fast_exp(-gap) * tile.reciprocal[pixel];
      if (tile.label[pixel] != j) {
        sums[FP] += share;
        continue;
      }
      sums[TP] += share, sums[FN] += weight * tile.q[pixel];
      sums[CROSS_ENTROPY] += weight * tile.surprise[pixel], sums[KEPT_WEIGHT] += weight;
    }
#pragma unroll
    for (int field = 0; field < OVERLAPS; field++) {
      const Real sum = group_reduce(sums[field], WARP);
      if (own % WARP == 0)
        table[field * classes + j] = is_first ? sum : table[field * classes + j] + sum;
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) dice(const __grid_constant__ Call call) {
  const i64 length = call.sequence_length, parts = call.positions / length * call.pieces;
  Sums counted = {};
  for (i64 part = blockIdx.x; part < parts; part += gridDim.x) {  // a piece of a sample
    const i64 sample = part / call.pieces,
              begin = sample * length + part % call.pieces * call.chunk;
    const i64 end = min(begin + call.chunk, (sample + 1) * length), size = OVERLAPS * call.classes;
    for (i64 start = begin; start < end; start += THREADS) {
      const i64 position = start + threadIdx.x;
      const int label = position < end ? label_of(call, position) : MASKED;
      if (GRADIENT) {
        if (position < end)
          write_gradient(call, start, label, static_cast<const Real*>(call.table) + sample * size);
      } else {
        counted.count_position(call, position, label);
        add_overlaps(call, start, label, start == begin,
                     static_cast<double*>(call.piece_results) + part * size);
      }
    }
  }
  if (!GRADIENT) finish(call, counted);
}
