// Adds up the pieces' tables, and takes the small step from those sums to a loss's `results`: the
// means of `by_axis`, or Dice and its gradient by the sums. cpu/table.py has the same in Python.
//
// Reads:  piece_results, class_weight
// Writes: table, results, table_gradient
#include "include/summary.cuh"

constexpr int FIELDS = BY_INDEX ? int(INDEX_FIELDS) : int(DICE_FIELDS);

// `results` has a plane for each field of a Summary, with `length` entries.
DEVICE void write_result(const Call& call, i64 entry, i64 length, const Summary& summary) {
  reinterpret_cast<Real*>(call.results)[entry] = summary.value;
  const double fields[] = {summary.total, summary.weight, summary.divisor, summary.scale,
                           __longlong_as_double(summary.count)};
#pragma unroll
  for (int i = 0; i < 5; i++) call.results[(1 + i) * length + entry] = fields[i];
}

// A group of threads takes one index of one sample.
DEVICE void add_pieces(const Call& call) {
  const int group = call.group, groups = blockDim.x / group, lane = threadIdx.x % group;
  const i64 indices = call.indices, entries = call.samples * indices;
  const double* const pieces = static_cast<const double*>(call.piece_results);
  for (i64 first = i64(blockIdx.x) * groups; first < entries; first += i64(gridDim.x) * groups) {
    const i64 entry = first + threadIdx.x / group, sample = entry / indices,
              index = entry % indices;
    double sums[FIELDS] = {};
#pragma unroll 2
    for (i64 piece = lane; entry < entries && piece < call.pieces; piece += group)
#pragma unroll
      for (int field = 0; field < FIELDS; field++)
        sums[field] += pieces[((sample * call.pieces + piece) * FIELDS + field) * indices + index];
    double* const table = static_cast<double*>(call.table) + sample * FIELDS * indices + index;
    const bool is_owner = lane == 0 && entry < entries;
#pragma unroll
    for (int field = 0; field < FIELDS; field++) {
      sums[field] = group_reduce(sums[field], group);
      if (is_owner && call.is_counted) sums[field] += table[field * indices];
      if (is_owner) table[field * indices] = sums[field];
    }
    if (BY_INDEX && is_owner && call.results)
      write_result(
          call, index, indices,
          summary_of(call, {sums[TOTAL], sums[WEIGHT], i64(sums[COUNT])}, call.table_mean));
  }
}

// A class's weight in the mean. It is a factor even where it is 0, so that a NaN still shows.
DEVICE double weight_in_mean(const Call& call, const double* sums, int j) {
  const bool include_absent = call.parameters[5];
  // With a softmax, a class that is nobody's label still has false positives.
  bool scored = call.has_labels || sums[KEPT_WEIGHT * call.indices + j] != 0;
  for (const i64 left_out : call.left_out) scored &= j != left_out;
  scored &= include_absent || sums[TP * call.indices + j] + sums[FN * call.indices + j] != 0;
  return scored ? class_weight_of<double>(call, j) : 0;
}

// One sample's Dice loss, by a group of threads. It writes the grads if it is given their `scale`.
DEVICE Partial dice_of(const Call& call, i64 sample, int group, const double* scale) {
  const double *options = call.parameters, smooth = options[1], cost_weight = options[4];
  const double alpha = options[2], beta = options[3];
  const int lane = threadIdx.x % group, n = call.indices, classes = sample < call.samples ? n : 0;
  const double* const sums = static_cast<const double*>(call.table) + sample * DICE_FIELDS * n;
  const auto missed = [&](int j) {
    return 2 * (alpha * sums[FP * n + j] + beta * sums[FN * n + j]);
  };
  const auto found = [&](int j) { return 2 * sums[TP * n + j] + smooth; };

  double kept = 0, cost = 0, cost_divisor = 0, ratios = 0, scored = 0;
  for (int j = lane; j < classes; j += group) {
    const double counts = weight_in_mean(call, sums, j), weight = class_weight_of<double>(call, j);
    kept += sums[KEPT_WEIGHT * n + j];
    cost += weight * sums[CROSS_ENTROPY * n + j];
    cost_divisor += weight * sums[KEPT_WEIGHT * n + j];
    ratios += counts * missed(j) * reciprocal_or_zero(found(j) + missed(j)), scored += counts;
  }
  kept = group_reduce(kept, group), cost = group_reduce(cost, group);
  const double each = reciprocal_or_zero(group_reduce(scored, group));
  cost_divisor = group_reduce(cost_divisor, group);
  const double of_cost = cost_weight ? cost_weight * reciprocal_or_zero(cost_divisor) : 0;
  // A NaN weight stands for bad data.
  const double loss =
      group_reduce(ratios, group) * each + (of_cost ? of_cost * cost : 0) + 0 * kept;

  Real* const grads = static_cast<Real*>(call.table_gradient) + sample * DICE_FIELDS * n;
  for (int j = lane; scale && j < classes; j += group) {
    const double share = reciprocal_or_zero(found(j) + missed(j));
    const double factor = 2 * *scale * each * weight_in_mean(call, sums, j) * share;
    grads[TP * n + j] = -factor * (missed(j) * share);
    grads[FP * n + j] = alpha * factor * (found(j) * share);
    grads[FN * n + j] = beta * factor * (found(j) * share);
    grads[CROSS_ENTROPY * n + j] = *scale * of_cost * class_weight_of<double>(call, j);
    grads[KEPT_WEIGHT * n + j] = 0;
  }
  kept *= each || cost_weight;
  return lane == 0 ? Partial{loss, kept, kept != 0} : Partial{};
}

DEVICE void conclude_dice(const Call& call) {
  int group = WARP;
  while (group > 1 && group * call.samples > blockDim.x) group /= 2;
  const int groups = blockDim.x / group, own = threadIdx.x / group;
  Partial sum = {};
  for (i64 first = 0; first < call.samples; first += groups)
    sum += dice_of(call, first + own, group, nullptr);
  // Its count is of the samples that have something to score.
  const Partial all = {group_reduce(sum.total, blockDim.x), group_reduce(sum.weight, blockDim.x),
                       group_reduce(sum.count, blockDim.x)};

  Summary summary = summary_of(call, {all.total, double(all.count)}, true);
  if (call.table_mean) summary.total *= summary.weight = all.weight;  // so their ratio is the value
  if (threadIdx.x == 0) write_result(call, 0, 1, summary);
  const double scale = summary.scale * call.grad_scale;
  for (i64 first = 0; call.table_gradient && first < call.samples; first += groups)
    dice_of(call, first + own, group, &scale);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS) table(const __grid_constant__ Call call) {
  add_pieces(call);
  if (!BY_INDEX && call.results && is_last_block(call)) conclude_dice(call);
}
