// The forward pass for a few very long rows, which would leave most of the GPU idle. Each block
// scans one piece of a row, and the last block merges them. `rows` then writes the gradient.
#include "row_passes.cuh"

template <class Formula, class T, bool>
DEVICE void split_rows(const Call& call) {
  using Found = Statistics<Formula, typename T::Real>;
  Found* const pieces = static_cast<Found*>(call.piece_results);
  const auto [row, begin, end] = Piece(call, blockIdx.x);
  if (const int label = call.labels[row]; label >= 0) {
    const Found found = RowView<Formula, T>(call, row, label, begin, end).scan();
    if (threadIdx.x == 0) pieces[blockIdx.x] = found;
  }
  if (!is_last_block(call)) return;

  double total = 0;
  for (int row = threadIdx.x / WARP; row < call.positions; row += blockDim.x / WARP) {
    const int label = call.labels[row], lane = threadIdx.x % WARP;
    Found found;
#pragma unroll 1
    for (int i = lane; label >= 0 && i < call.pieces; i += WARP)
      found.merge(pieces[row * call.pieces + i]);
    found.merge_team(WARP);
    conclude_row(call, row, label, found, lane == 0, total);
  }
  close_summary(call, total);
}
