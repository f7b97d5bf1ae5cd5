// Gives each kept row of a linear form a slot, in order. `KeptRows` in Python describes the
// outputs. One block is enough: each of these rows is about to be multiplied with a whole matrix.
//
// Reads:  labels, sample_weight, sequence_scales, summary
// Writes: its other arguments
#include "include/summary.cuh"

struct Numbers {
  i64 left_out;
  double nan_if_left_out, scale, largest;
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    compact(const __grid_constant__ Call call, i64 slots, i64* slot_of, i64* rows, int* labels,
            double* weights, Numbers* numbers) {
  // A thread takes a run of rows, and finds its first slot from the counts of those before it.
  i64* const counts = reinterpret_cast<i64*>(reduction_memory);
  const i64 run = (call.positions + blockDim.x - 1) / blockDim.x;
  const i64 begin = threadIdx.x * run, end = min(begin + run, call.positions);
  i64 own = 0;
  for (i64 row = begin; row < end; row++) own += call.labels[row] != MASKED;
  i64 slot = own, kept = 0;
  for (int distance = 1; distance < WARP; distance *= 2) {
    const i64 before = __shfl_up_sync(WHOLE_WARP, slot, distance);
    if (threadIdx.x % WARP >= distance) slot += before;
  }
  if (threadIdx.x % WARP == WARP - 1) counts[threadIdx.x / WARP] = slot;
  __syncthreads();
  slot -= own;
  for (int warp = 0; warp < blockDim.x / WARP; warp++)
    kept += counts[warp], slot += warp < threadIdx.x / WARP ? counts[warp] : 0;

  double largest = 0;
  for (i64 row = begin; row < end; row++) {
    const int label = call.labels[row];
    slot_of[row] = label == MASKED ? MASKED : slot < slots ? slot : BAD;
    if (label == MASKED || slot++ >= slots) continue;
    double weight = label == BAD ? not_a_number() : real_or(call.sample_weight, row, 1.0);
    if (call.sequence_scales) weight *= call.sequence_scales[row / call.sequence_length];
    rows[slot - 1] = row, labels[slot - 1] = label, weights[slot - 1] = weight;
    if (isfinite(weight)) largest = fmax(largest, weight);
  }
  for (i64 spare = kept + threadIdx.x; spare < slots; spare += blockDim.x)
    rows[spare] = labels[spare] = MASKED, weights[spare] = 0;

  largest = group_reduce(largest, blockDim.x, Maximum{});
  if (threadIdx.x != 0) return;
  const double nan_if_left_out = kept > slots ? not_a_number() : 1;
  *numbers = {max(kept - slots, 0ll), nan_if_left_out, call.summary->scale * nan_if_left_out,
              largest ? largest : 1};
}
