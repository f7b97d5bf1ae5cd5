// Copies rows in the order of an index, for the linear forms. `Backend.take` has the rules.
// The record's `input` is the source, its `gradient` the target, and its `upstream` the factor.
#include "problem/operands.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    take(const __grid_constant__ Call call, const i64* index) {
  constexpr int BATCH = 4;  // loads in flight
  const int group = call.group, groups = blockDim.x / group;
  const Real factor = real_or(call.upstream, 0, Real(1));
  for (i64 row = i64(blockIdx.x) * groups + threadIdx.x / group; row < call.positions;
       row += i64(gridDim.x) * groups) {
    const i64 from = index ? index[row] : row;
    const char* const source = locate(call.input, max(from, 0ll));
    char* const target = locate(call.gradient, row);
    for (i64 first = threadIdx.x % group; first < call.classes; first += BATCH * group) {
      u64 bits[BATCH] = {};
#pragma unroll
      for (i64 k = 0, j = first; k < BATCH; k++, j += group)
        if (from >= 0 && j < call.classes)
          bits[k] = load_bits(call.input, source + j * call.input.step);
#pragma unroll
      for (i64 k = 0, j = first; k < BATCH; k++, j += group) {
        const Real x = from == BAD ? not_a_number() : as_real(call.input, bits[k]);
        if (j < call.classes) store(target + j * call.gradient.step, x == 0 ? 0 : x * factor);
      }
    }
  }
}
