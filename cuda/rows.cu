// The general softmax kernel, for every layout and formula: a group of threads takes one row at a
// time. A group is one thread, a few lanes or a whole block, as the row's length suits.
//
// Reads:  input, target, mask, sample_weight, class_weight, class_mask, weight, upstream
// Writes: summary, values, saved_rows (which a backward pass reads instead), gradient
#include "include/row_passes.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS) rows(const __grid_constant__ Call call) {
  const int group = call.group, bits = __popc(group - 1);
  const int groups = blockDim.x >> bits, group_index = threadIdx.x >> bits;
  const i64 items = call.positions * call.pieces;
  Sums sums = {};

  // The groups of a warp shuffle together, so one without work goes along with an empty range.
  for (u32 turn = blockIdx.x; i64(turn) * groups < items; turn += gridDim.x) {
    const i64 first = i64(turn) * groups;
    const bool has_row = first + group_index < items;
    const auto [row, begin, end] = Piece(call, has_row ? first + group_index : 0);
    const int label = has_row ? label_of(call, row) : MASKED;
    RowView view(call, row, label, begin, label >= 0 ? end : begin);
    if (GRADIENT) view.use_cache(group_index * int(call.group_cache_bytes), call.group_cache_bytes);

    const bool owner = has_row && view.lane == 0;
    // The scan counts the allowed classes, unless it needs their number or the mask may be bad.
    const bool counts_first = ADJUSTS_TARGET || call.class_mask.kind > SIGNED;
    if (counts_first) view.classes = allowed_classes(call, row, label >= 0, view.lane, group);
    Saved saved;
    if (has_saved_rows(call)) {
      saved = saved_row(call, row, label);
    } else {
      const Statistics found = view.scan();
      if (MASKS_CLASSES && !counts_first) view.classes = group_reduce(view.seen, group);
      saved = conclude_row(call, row, label, found, owner, sums, view.classes);
    }
    if (!GRADIENT) continue;

    group_barrier(group);  // the cache is complete, and the gradient may overwrite the logits
    char* gradient = locate(call.gradient, row);
    view.end = end;
    if (label >= 0 && !PICKS_LABEL)
      view.write_gradient(gradient, row_gradient(call, row, saved, gradient_scale(call)));
    else if (has_row)
      fill_row(gradient, call.gradient.step, begin, end, view.lane, group,
               label == BAD ? not_a_number() : 0);
    group_barrier(group);  // the cache is free
    if (PICKS_LABEL && owner && label >= 0)
      store(gradient + label * call.gradient.step,
            row_gradient(call, row, saved, gradient_scale(call)).at_label);
  }
  if (call.is_backward) return finish_backward(call);
  // Counting comes last, because the passes above have no registers to spare for it.
  for (i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x; row < call.positions;
       row += i64(gridDim.x) * blockDim.x)
    sums.count_position(call, row, label_of(call, row));
  finish(call, block_sums(sums));
}
