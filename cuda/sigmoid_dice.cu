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

DEVICE Real gradient_at(const Call& call, i64 position) {
  const auto [state, x, y, weight] = element_at(call, position);
  if (state == DROPPED) return 0;
  const i64 sample = u64(position) / u64(call.sequence_length), classes = call.indices;
  const i64 j = u64(position) / u64(call.index_run) % u64(classes);
  const Real* of =
      static_cast<const Real*>(call.table_gradient) + sample * DICE_FIELDS * classes + j;
  const Real of_yes = y * (of[TP * classes] - of[FN * classes]) + (1 - y) * of[FP * classes];
  const Sigmoids s(x);
  return weight *
         (s.yes * s.no * of_yes + of[CROSS_ENTROPY * classes] * ((1 - y) * s.yes - y * s.no));
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    sigmoid_dice(const __grid_constant__ Call call) {
  if (GRADIENT) {
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < call.positions;
         i += i64(gridDim.x) * blockDim.x)
      store(locate(call.gradient, i), gradient_at(call, i));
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
