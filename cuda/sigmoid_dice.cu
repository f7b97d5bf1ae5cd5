// Dice with a sigmoid. The first pass adds up each class's TP, FP and FN. The second, with
// GRADIENT, gets the gradients of those sums.
//
// Reads:  input, target, mask, sample_weight; with GRADIENT, table_gradient
// Writes: summary and piece_results; with GRADIENT, only gradient
#include "include/by_index.cuh"
#include "include/formulas.cuh"

struct Observation {
  State state;
  Real x, y, weight;
};

// Bad data has a weight of NaN.
DEVICE Observation element_at(const Call& call, i64 position) {
  const auto [state, target, weight] = select(call, position, true);
  if (state == DROPPED) return {DROPPED};
  const Real y = as_real(call.target, target);
  if (state == BAD_DATA || y < 0 || y > 1) return {BAD_DATA, 0, 0, not_a_number()};
  return {KEPT, load(locate(call.input, position)), y,
          call.sample_weight.address ? as_real(call.sample_weight, weight) : 1};
}

DEVICE void write_gradient(const Call& call, const IndexPiece& piece) {
  if (!piece.exists) return;
  const i64 classes = call.indices, sample = piece.part / call.pieces;
  const Real* of =
      static_cast<const Real*>(call.table_gradient) + sample * DICE_FIELDS * classes + piece.index;
  const Real of_hit = of[TP * classes] - of[FN * classes], of_fp = of[FP * classes];
  const Real of_cost = of[CROSS_ENTROPY * classes];
  piece.for_each(1, [&](i64 position) {
    const auto [state, x, y, weight] = element_at(call, position);
    const Sigmoids s(x);
    const Real grad =
        s.yes * s.no * (y * of_hit + (1 - y) * of_fp) + of_cost * ((1 - y) * s.yes - y * s.no);
    store(locate(call.gradient, position), state == DROPPED ? 0 : weight * grad);
  });
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    sigmoid_dice(const __grid_constant__ Call call) {
  if (GRADIENT) {
    for_each_piece(call, [&](const IndexPiece& piece) { write_gradient(call, piece); });
    return finish_backward(call);
  }
  Sums counted = {};
  sum_by_index<DICE_FIELDS>(call, [&](i64 position, double* sums) {
    const auto [state, x, y, weight] = element_at(call, position);
    if (state == DROPPED) return;
    counted.count++, counted.invalid += state == BAD_DATA;
    const Sigmoids s(x);
    sums[TP] += weight * s.yes * y, sums[FP] += weight * s.yes * (1 - y);
    sums[FN] += weight * s.no * y, sums[KEPT_WEIGHT] += weight;
    sums[CROSS_ENTROPY] += weight * (times(y, s.nll_of_yes) + times(1 - y, s.nll_of_no));
  });
  finish(call, block_sums(counted));
}
