// Reductions in a fixed order, so that a call always gives the same bits. No float atomics.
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

// A team is 1, 2, ... 32 adjacent lanes, or the whole block. All its threads get the result.
// Every thread of the warp must call this, or of the block if that is the team.
template <class Number, class Combine = Add>
DEVICE Number team_reduce(Number value, int team, Combine combine = {}) {
  value = butterfly(value, min(team, WARP), combine);
  if (team <= WARP) return value;
  __shared__ Number warp_results[WARP];
  const int warps = team / WARP;
  __syncthreads();  // the previous reduction may still be reading
  if (threadIdx.x % WARP == 0) warp_results[threadIdx.x / WARP] = value;
  __syncthreads();
  return butterfly(warp_results[threadIdx.x & (warps - 1)], warps, combine);
}

DEVICE void team_barrier(int team) { team <= WARP ? __syncwarp() : __syncthreads(); }

// True in the one block that gets here last. That block sees all that the others wrote.
DEVICE bool is_last_block(const Call& call) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicAdd(&call.summary->ticket, 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

// Bad data that only a loop can see. It is rare, and integers add up the same in any order.
DEVICE void report_bad_position(const Call& call) {
  if (!call.replay) atomicAdd(reinterpret_cast<u64*>(&call.summary->invalid), 1);
}

// Adds up one block's shares of the total, and writes the loss's value.
DEVICE void close_summary(const Call& call, double share) {
  double total = team_reduce(share, blockDim.x);
  if (threadIdx.x != 0) return;
  Summary& summary = *call.summary;
  if (summary.invalid) total = not_a_number<double>();
  double value = total;
  if (call.averages && summary.divisor != 0)
    value = total / summary.divisor;
  else if (call.averages && isfinite(total))
    value = call.empty;
  summary.total = total, summary.value = value, summary.value32 = value;
}

// Ends a forward pass without another launch: the last block adds up the others' sums.
DEVICE void finish(const Call& call, double own) {
  const double block = team_reduce(own, blockDim.x);
  if (threadIdx.x == 0) call.partials[blockIdx.x].sum = block;
  if (!is_last_block(call)) return;
  double share = 0;
  for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) share += call.partials[i].sum;
  close_summary(call, share);
}

// What every position's gradient is multiplied by, besides its weight and its upstream.
DEVICE double gradient_scale(const Call& call) { return call.summary->scale * call.grad_scale; }
