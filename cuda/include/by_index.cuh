// Sums for each index of one axis of the positions, in a fixed order and with no atomics.
#pragma once
#include "summary.cuh"

// A group of lanes takes one piece of one index's positions, in units of `width` adjacent ones. The
// pieces take turns, and neighbouring groups have neighbouring indices, so that a warp reads in
// order even along the last axis.
struct IndexPiece {
  const Call& call;
  u64 part, index;  // `part` counts the pieces of all samples
  bool exists;

  template <class Visit>
  DEVICE void for_each(int width, Visit visit) const {
    const u64 indices = call.indices, run = call.index_run, length = call.sequence_length;
    const u64 start = part / call.pieces * length + index * run, group = call.group;
    const u64 end = exists ? length / indices : 0, stride = call.pieces * group * width;
#pragma unroll 1
    for (u64 k = (part % call.pieces * group + threadIdx.x % group) * width; k < end; k += stride)
      visit(start + k + k / run * run * (indices - 1));
  }

  // Each piece leaves its sums in a table of its own. The whole warp must call this.
  template <int FIELDS>
  DEVICE void leave(const double (&sums)[FIELDS]) const {
    double* const table = static_cast<double*>(call.piece_results);
#pragma unroll
    for (int field = 0; field < FIELDS; field++) {
      const double sum = group_reduce(sums[field], call.group);
      if (threadIdx.x % call.group == 0 && exists)
        table[(part * FIELDS + field) * call.indices + index] = sum;
    }
  }
};

template <class Visit>
DEVICE void for_each_piece(const Call& call, Visit visit) {
  const u32 group = call.group, groups = blockDim.x / group;
  const u64 indices = call.indices, items = call.samples * call.pieces * indices;
  for (u64 first = u64(blockIdx.x) * groups; first < items; first += u64(gridDim.x) * groups) {
    const u64 item = first + threadIdx.x / group;
    visit(IndexPiece{call, item / indices, item % indices, item < items});
  }
}

template <int FIELDS, class AddTerms>
DEVICE void sum_by_index(const Call& call, AddTerms add_terms) {
  for_each_piece(call, [&](const IndexPiece& piece) {
    double sums[FIELDS] = {};
    piece.for_each(1, [&](i64 position) { add_terms(position, sums); });
    piece.leave(sums);
  });
}
