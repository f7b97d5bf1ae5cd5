// The softmax loop: a team of threads takes one row at a time. A team is one thread, a few lanes
// or a whole block, as the row's length suits. It serves every layout.
#include "row_passes.cuh"

extern __shared__ __align__(16) char row_caches[];

template <class Formula, class T, bool GRADIENT>
DEVICE void rows(const Call& call) {
  using Real = typename T::Real;
  const int team = call.team, teams = blockDim.x / team, team_index = threadIdx.x / team;
  const i64 items = call.positions * call.pieces;
  const bool replay = GRADIENT && call.replay;
  double total = 0;

  // The teams of a warp shuffle together, so one without work goes along with an empty range.
  for (i64 first = i64(blockIdx.x) * teams; first < items; first += i64(gridDim.x) * teams) {
    const bool has_row = first + team_index < items;
    const auto [row, begin, end] = Piece(call, has_row ? first + team_index : 0);
    const int label = has_row ? call.labels[row] : MASKED;
    RowView<Formula, T> view(call, row, label, begin, label >= 0 ? end : begin);
    if (GRADIENT) view.use_cache(row_caches + team_index * int(call.cache_bytes), call.cache_bytes);

    const bool owner = has_row && view.lane == 0;
    const Slope<Real> slope = replay ? saved_slope<Real>(call, row, label)
                                     : conclude_row(call, row, label, view.scan(), owner, total);
    if (!GRADIENT) continue;

    team_barrier(team);  // the cache is complete, and the gradient may overwrite the logits
    char* gradient = locate(call.gradient, row);
    view.end = end;
    if (label >= 0)
      view.write_gradient(gradient, slope * row_gain<Real>(call, row));
    else if (has_row)
      view.fill_gradient(gradient, label == MASKED ? 0 : not_a_number<Real>());
    team_barrier(team);  // the cache is free
  }
  if (!replay) finish(call, total);
}
