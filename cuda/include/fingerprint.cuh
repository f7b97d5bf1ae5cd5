// The tape copies no array, so a caller could refill one between a loss and its backward pass.
// One warp samples the inputs in both passes. If the samples differ, the gradient becomes NaN.
#pragma once
#include "operands.cuh"
#include "reduce.cuh"

constexpr int FINGERPRINTED = 8;                // the first operands of the record
constexpr u64 FINGERPRINT_STRIDE = 2654435761;  // a prime, so it meets every row and class

DEVICE i64 row_length(const Call& call) { return call.classes ? call.classes : 1; }

// A sum, so that it holds when a symmetric loss swaps its input and its target.
DEVICE u64 fingerprint_word(const Call& call) {
  const u64 length = row_length(call), elements = call.positions * length;
  u64 word = 0;
#pragma unroll 1
  for (int i = 0; i < FINGERPRINTED && elements; i++) {
    const Operand& operand = (&call.input)[i];
    const u64 element = threadIdx.x * FINGERPRINT_STRIDE % elements;
    if (!operand.address) continue;
    const u64 bits =
        load_bits(operand, locate(operand, element / length) + element % length * operand.step);
    word += bits * (2 * bits + 1);
  }
  return word;
}

// For the first warp of the block that finishes a backward pass last.
DEVICE void compare_fingerprint(const Call& call) {
  if (!any_in_warp(fingerprint_word(call) != call.fingerprint[threadIdx.x])) return;
  const u64 length = row_length(call);
#pragma unroll 1
  for (u64 i = threadIdx.x; i < call.positions * length; i += WARP) {
    store(locate(call.gradient, i / length) + i % length * call.gradient.step, not_a_number());
    if (call.second_gradient) static_cast<Real*>(call.second_gradient)[i] = not_a_number();
  }
}
