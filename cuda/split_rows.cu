// The forward pass for a few very long rows, which would leave most of the GPU idle. Each block
// scans one piece of a row, and the last block merges them. `rows` then writes the gradient.
//
// Reads:  input, target, mask, sample_weight, class_weight, weight
// Writes: summary, values, saved_rows
#include "include/row_passes.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    split_rows(const __grid_constant__ Call call) {
  Statistics* const pieces = static_cast<Statistics*>(call.piece_results);
  const auto [row, begin, end] = Piece(call, blockIdx.x);
  if (const int label = label_of(call, row); label >= 0) {
    const Statistics found = RowView(call, row, label, begin, end).scan();
    if (threadIdx.x == 0) pieces[blockIdx.x] = found;
  }
  if (!is_last_block(call)) return;

  Sums sums = {};
  for (int row = threadIdx.x / WARP; row < call.positions; row += blockDim.x / WARP) {
    const int label = label_of(call, row), lane = threadIdx.x % WARP;
    Statistics found;
#pragma unroll 1
    for (int i = lane; label >= 0 && i < call.pieces; i += WARP)
      found.merge(pieces[row * call.pieces + i]);
    found.merge_group(WARP);
    if (lane == 0) sums.count_position(call, row, label);
    conclude_row(call, row, label, found, lane == 0, sums);
  }
  write_summary(call, sums);
}
