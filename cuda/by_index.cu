// The sums of `by_axis`. This reads no input: the loss's own kernel has left each position's value.
//
// Reads:  values, target, mask, sample_weight, class_weight
// Writes: piece_results
#include "include/by_index.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    by_index(const __grid_constant__ Call call) {
  sum_by_index<INDEX_FIELDS>(call, [&](i64 position, double* sums) {
    if (call.values) sums[TOTAL] += static_cast<const Real*>(call.values)[position];
    if (call.is_counted) return;
    Sums own = {};
    own.count_position(call, position, label_of(call, position));
    sums[WEIGHT] += own.weight, sums[COUNT] += own.count;
  });
}
