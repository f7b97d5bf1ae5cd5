// Sums for each index of one axis of the positions, in a fixed order and with no atomics.
#pragma once
#include "summary.cuh"

// A group of lanes takes one piece of one index's positions, and leaves its sums in a table of the
// piece's own. Neighbouring groups have neighbouring indices, so the last axis is read in order
// too.
template <int FIELDS, class AddTerms>
DEVICE void sum_by_index(const Call& call, AddTerms add_terms) {
  const int group = call.group, groups = blockDim.x / group, lane = threadIdx.x % group;
  const u64 indices = call.indices, run = call.index_run, length = call.sequence_length;
  const u64 items = call.samples * call.pieces * indices;
  for (u64 first = u64(blockIdx.x) * groups; first < items; first += u64(gridDim.x) * groups) {
    const u64 item = first + threadIdx.x / group, part = item / indices, index = item % indices;
    const u64 start = part / call.pieces * length + index * run;
    const u64 begin = part % call.pieces * call.chunk;
    const u64 end = item < items ? min(begin + call.chunk, length / indices) : 0;
    double sums[FIELDS] = {};
#pragma unroll 1
    for (u64 k = begin + lane; k < end; k += group)
      add_terms(start + k + k / run * run * (indices - 1), sums);
#pragma unroll
    for (int field = 0; field < FIELDS; field++) {
      const double sum = group_reduce(sums[field], group);
      if (lane == 0 && item < items)
        static_cast<double*>(call.piece_results)[(part * FIELDS + field) * indices + index] = sum;
    }
  }
}
