// The softmax kernel for short rows that lie side by side, with labels. A row of ten classes is no
// whole number of vectors, but a tile of many rows is. So a block moves its tile through shared
// memory in vectors, and there a group of one or a few threads takes each row.
//
// Reads:  input, target, mask, sample_weight, class_weight, upstream
// Writes: summary, values, saved_rows (which a backward pass reads instead), gradient
#include "include/softmax.cuh"
#include "include/transfers.cuh"

// Shared memory holds a byte for each row, which says if it is kept, and then the tile.
struct Tile {
  int classes, elements;
  bool* is_kept = reinterpret_cast<bool*>(shared_memory);
  Element* logits = reinterpret_cast<Element*>(shared_memory + blockDim.x);

  DEVICE Vector<>& vector(int first) const { return *reinterpret_cast<Vector<>*>(logits + first); }
  DEVICE int in_vectors() const { return elements / WIDTH * WIDTH; }

  // A vector is read if any row in it is kept. Memory moves no less than 32 bytes anyway.
  DEVICE void read(const Element* source) const {
#pragma unroll 1
    for (int first = threadIdx.x * WIDTH; first < in_vectors(); first += blockDim.x * WIDTH) {
      bool is_needed = false;
      for (int row = u32(first) / u32(classes); row * classes < first + WIDTH; row++)
        is_needed |= is_kept[row];
      if (is_needed) copy_async(&vector(first), reinterpret_cast<const Vector<>*>(source + first));
    }
    commit_copies();
    const int rest = in_vectors() + threadIdx.x;  // only the last tile has any
    if (rest < elements && is_kept[u32(rest) / u32(classes)]) logits[rest] = source[rest];
    await_copies<0>();
  }

  DEVICE void write(Element* target) const {
#pragma unroll 1
    for (int first = threadIdx.x * WIDTH; first < in_vectors(); first += blockDim.x * WIDTH)
      *reinterpret_cast<Vector<>*>(target + first) = vector(first);
    const int rest = in_vectors() + threadIdx.x;
    if (rest < elements) target[rest] = logits[rest];
  }
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS) tiles(const __grid_constant__ Call call) {
  const int classes = call.classes, group = call.group, rows = blockDim.x / group;
  const int lane = threadIdx.x % group, own = threadIdx.x / group;
  // Each row starts at another class, so that a warp's lanes meet different banks of shared memory.
  const int bank = max(group, 4 / SIZE),
            start = own * ((bank - classes) & (2 * bank - 1)) % classes;
  const auto class_at = [=](int i) { return i + start - (i + start < classes ? 0 : classes); };
  const Real scale = GRADIENT ? gradient_scale(call) : 0;
  Sums sums = {};

  for (i64 first = i64(blockIdx.x) * rows; first < call.positions; first += i64(gridDim.x) * rows) {
    const Tile tile = {classes, int(min(i64(rows), call.positions - first)) * classes};
    const i64 row = first + own;
    const bool has_row = row < call.positions;
    const int label = has_row ? label_of(call, row) : MASKED;
    if (lane == 0) tile.is_kept[own] = label >= 0, sums.count_position(call, row, label);
    __syncthreads();
    tile.read(reinterpret_cast<const Element*>(call.input.address) + first * classes);
    __syncthreads();

    Element* const logits = tile.logits + own * classes;
    Saved saved;
    if (has_saved_rows(call)) {
      saved = saved_row(call, row, label);
    } else {
      Statistics found;
      Real largest = found.maximum;
      for (int i = lane; label >= 0 && i < classes; i += group)
        largest = fmax(largest, logit_of(call, logits[class_at(i)]).values[0]);
      found.maximum = group_reduce(largest, group, Maximum{});
      for (int i = lane; label >= 0 && i < classes; i += group) {
        const int j = class_at(i);
        found.add_below(logit_of(call, logits[j]).values[0], weight_of_class(call, j), j - label);
      }
      found.sum_over_group(group);
      saved = conclude_row(call, row, label, found, has_row && lane == 0, sums);
    }
    if (!GRADIENT) continue;

    const RowGradient grad = label >= 0 ? row_gradient(call, row, saved, scale) : RowGradient{};
    for (int i = lane; has_row && i < classes; i += group) {
      const int j = class_at(i);
      Real x = label == MASKED ? 0 : not_a_number();
      if (label >= 0) x = grad.at(logit_of(call, logits[j]), weight_of_class(call, j), j == label);
      logits[j] = Storage::narrow(x);
    }
    __syncthreads();
    tile.write(reinterpret_cast<Element*>(call.gradient.address) + first * classes);
  }
  call.is_backward ? finish_backward(call) : finish(call, block_sums(sums));
}
