// Copies rows in the order of an index, for the linear forms. `Backend.take` has the rules.
//
// Reads:  source (rows, columns), index, factor
// Writes: out (rows, columns)
#include "include/operands.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    take(const __grid_constant__ Operand source, const __grid_constant__ Operand out,
         const __grid_constant__ Operand factor, const i64* index, i64 rows, i64 columns,
         int group) {
  constexpr int BATCH = 4;  // loads in flight
  const int groups = blockDim.x / group;
  const Real scale = real_or(factor, 0, Real(1));
  for (i64 row = i64(blockIdx.x) * groups + threadIdx.x / group; row < rows;
       row += i64(gridDim.x) * groups) {
    const i64 picked = index ? index[row] : row;
    const char* const from = locate(source, max(picked, 0ll));
    char* const to = locate(out, row);
    for (i64 first = threadIdx.x % group; first < columns; first += BATCH * group) {
      u64 bits[BATCH] = {};
#pragma unroll
      for (i64 k = 0, j = first; k < BATCH; k++, j += group)
        if (picked >= 0 && j < columns) bits[k] = load_bits(source, from + j * source.step);
#pragma unroll
      for (i64 k = 0, j = first; k < BATCH; k++, j += group) {
        const Real x = picked == BAD ? not_a_number() : as_real(source, bits[k]);
        if (j < columns) store(to + j * out.step, x == 0 ? 0 : x * scale);
      }
    }
  }
}
