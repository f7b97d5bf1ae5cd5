// Reductions over threads, in a fixed order, so that a call always gives the same bits.
#pragma once
#include "numbers.cuh"

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = 0xFFFFFFFF;

struct Add {
  template <class Number>
  DEVICE Number operator()(Number a, Number b) const {
    return a + b;
  }
};

struct Maximum {
  template <class Number>
  DEVICE Number operator()(Number a, Number b) const {
    return fmax(a, b);
  }
};

template <class Number, class Combine>
DEVICE Number butterfly(Number value, int lanes, Combine combine) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  return value;
}

__shared__ u64 reduction_memory[WARP];

// A group is 1, 2, ... 32 adjacent lanes, or the whole block. All its threads get the result.
// Every thread of the warp must call this, or of the block if that is the group.
template <class Number, class Combine = Add>
DEVICE Number group_reduce(Number value, int group, Combine combine = {}) {
  value = butterfly(value, min(group, WARP), combine);
  if (group <= WARP) return value;
  Number* const warp_results = reinterpret_cast<Number*>(reduction_memory);
  const int warps = group / WARP;
  __syncthreads();  // the previous reduction may still be reading
  if (threadIdx.x % WARP == 0) warp_results[threadIdx.x / WARP] = value;
  __syncthreads();
  return butterfly(warp_results[threadIdx.x & (warps - 1)], warps, combine);
}

DEVICE void group_barrier(int group) { group <= WARP ? __syncwarp() : __syncthreads(); }
