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
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  return value;
}

__shared__ u64 reduction_memory[WARP];

// Each thread gets one of the warps' values, so that `warps` adjacent lanes have them all.
template <class Number>
DEVICE Number exchange_between_warps(Number value, int warps) {
  Number* const warp_results = reinterpret_cast<Number*>(reduction_memory);
  __syncthreads();  // the previous reduction may still be reading
  if (threadIdx.x % WARP == 0) warp_results[threadIdx.x / WARP] = value;
  __syncthreads();
  return warp_results[threadIdx.x & (warps - 1)];
}

// A group is 1, 2, ... 32 adjacent lanes, or the whole block. All its threads get the result.
// Every thread of the warp must call this, or of the block if that is the group.
template <class Number, class Combine = Add>
DEVICE Number group_reduce(Number value, int group, Combine combine = {}) {
  value = butterfly(value, min(group, WARP), combine);
  if (group <= WARP) return value;
  return butterfly(exchange_between_warps(value, group / WARP), group / WARP, combine);
}

DEVICE bool any_in_warp(bool condition) { return __any_sync(WHOLE_WARP, condition); }

// The block's sum, for its first warp alone. Most warps often have nothing to add.
template <class Number>
DEVICE Number block_sum(Number value) {
  if (any_in_warp(value != 0)) value = butterfly(value, WARP, Add{});
  value = exchange_between_warps(value, blockDim.x / WARP);
  return threadIdx.x < WARP ? butterfly(value, blockDim.x / WARP, Add{}) : 0;
}

DEVICE void group_barrier(int group) { group <= WARP ? __syncwarp() : __syncthreads(); }
