// The confusion matrix. A group of lanes finds a row's first maximum, and counts it with an integer
// atomic, whose order changes no result. A block counts in shared memory if the matrix fits there.
//
// Reads:  input or prediction, target, mask
// Writes: summary, matrix
#include "include/summary.cuh"
#include "include/tile.cuh"

// BAD for a row with a NaN. The whole warp must call this; a row that is not kept reads nothing.
DEVICE int first_maximum(const Call& call, const char* logits, bool is_kept) {
  const int group = call.group, lane = threadIdx.x % group, classes = is_kept ? call.classes : 0;
  const char* logit = logits + lane * call.input.step;
  Real best = -infinity();
  int first = lane;
  bool has_nan = false;
#pragma unroll 8
  for (int j = lane; j < classes; j += group, logit += group * call.input.step) {
    const Real x = load(logit);
    has_nan |= isnan(x);
    if (x > best) best = x, first = j;
  }
  const bool holds_maximum = best == group_reduce(best, group, Maximum{});
  const auto least = [](int a, int b) { return min(a, b); };
  return group_reduce(has_nan ? BAD : holds_maximum ? first : classes, group, least);
}

DEVICE int given_prediction(const Call& call, i64 row) {
  const Operand& given = call.prediction;
  const u64 prediction = as_integer(given, load_bits(given, locate(given, row)));
  return prediction < u64(call.classes) ? int(prediction) : BAD;
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    confusion(const __grid_constant__ Call call) {
  const int group = call.group, groups = blockDim.x / group, classes = call.classes;
  const int on_chip = call.sums_on_chip ? classes * classes : 0;
  // Short rows that lie side by side come through a tile, which follows the counts.
  u32* const block_counts = reinterpret_cast<u32*>(shared_memory);
  bool* const is_kept = reinterpret_cast<bool*>(shared_memory + (4 * on_chip + 15 & -16));
  const Tile<false> tile = {call.input, reinterpret_cast<char*>(is_kept + blockDim.x), SIZE,
                            classes};
  for (int i = threadIdx.x; i < on_chip; i += blockDim.x) block_counts[i] = 0;
  __syncthreads();

  Sums sums = {};
  for (i64 first = i64(blockIdx.x) * groups; first < call.positions;
       first += i64(gridDim.x) * groups) {
    const i64 row = first + threadIdx.x / group;
    const int label = row < call.positions ? label_of(call, row) : MASKED;
    if (IN_TILES) {
      is_kept[threadIdx.x] = label >= 0;
      __syncthreads();
      tile.read(first, min(i64(groups), call.positions - first), is_kept);
      commit_copies();
      await_copies<0>();
      __syncthreads();
    }
    const char* const logits = IN_TILES ? tile.at(threadIdx.x, 0) : locate(call.input, row);
    const int prediction = !call.prediction.address ? first_maximum(call, logits, label >= 0)
                           : label >= 0             ? given_prediction(call, row)
                                                    : 0;
    if (label == MASKED || threadIdx.x % group != 0) continue;
    sums.count++;
    if (label == BAD || prediction == BAD)
      sums.invalid++;
    else if (on_chip)
      atomicAdd(&block_counts[label * classes + prediction], 1);
    else
      atomicAdd(&call.matrix[label * classes + prediction], 1);
  }

  __syncthreads();
  for (int i = threadIdx.x; i < on_chip; i += blockDim.x)
    if (block_counts[i]) atomicAdd(&call.matrix[i], block_counts[i]);
  finish(call, block_sums(sums));
}
