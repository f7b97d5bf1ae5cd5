// The one place where stored numbers become logits. TRANSFORM is 0 to leave them, 1 for
// `inner * x`, and 2 for `outer * tanh(inner * x)`.
#pragma once
#include "backends/reduce.cuh"
#include "problem/operands.cuh"

// Also gives the derivative, which 1 - tanh^2 would lose where the tangent saturates.
DEVICE Real tanh_with_slope(Real y, Real& slope) {
  const Real small = fast_exp(-2 * fabs(y)), share = fast_reciprocal(1 + small), square = y * y;
  const Real far = (1 - small) * share;  // near 0 this cancels, and the Taylor series takes over
  Real series = Real(-17. / 315) + square * Real(62. / 2835);
  series = 1 + square * (Real(-1. / 3) + square * (Real(2. / 15) + square * series));
  slope = 4 * small * share * share;
  return fabs(y) < Real(SIZE == 8 ? 0.03 : 0.25) ? y * series : copysign(far, y);
}

// N adjacent logits, and their slopes: d value / d stored. A stored -inf stays -inf.
template <int N = WIDTH>
struct Logits {
  Real values[N], slopes[N];

  Logits() = default;
  DEVICE Logits(const Call& call, const Vector<N>& stored) {
    stored.unpack(values);
    transform<TRANSFORM>(call, 0);
  }

  // `first` says where its numbers are: at 0, or at 2 for a teacher.
  template <int KIND>
  DEVICE void transform(const Call& call, int first) {
    const Real inner = SIZE == 8 ? Real(call.transform[first]) : call.transform32[first];
    const Real outer = SIZE == 8 ? Real(call.transform[first + 1]) : call.transform32[first + 1];
#pragma unroll
    for (int i = 0; i < N; i++) {
      slopes[i] = KIND ? inner : 1;
      if (KIND == 1) values[i] *= inner;
      if (KIND != 2) continue;
      const Real capped = outer * tanh_with_slope(inner * values[i], slopes[i]);
      values[i] = values[i] == -infinity() ? values[i] : capped, slopes[i] *= outer * inner;
    }
  }

  DEVICE void exclude(int i) { values[i] = -infinity(), slopes[i] = 0; }

  // From the gradient of a logit to that of its stored number.
  DEVICE Real chain(int i, Real gradient) const {
    if (MASKS_CLASSES && slopes[i] == 0) return 0;
    return TRANSFORM ? gradient * slopes[i] : gradient;
  }
};

DEVICE Logits<1> logit_of(const Call& call, Element stored) { return {call, {stored}}; }

// The classes that a row's mask allows, or 0 if it is a float mask with other values than 0 and 1.
// The whole warp or block must call this; a group that has no row to count passes `is_kept` false.
DEVICE int allowed_classes(const Call& call, i64 row, bool is_kept, int lane, int group) {
  if (!MASKS_CLASSES) return call.classes;
  const Operand& mask = call.class_mask;
  const char* flags = locate(mask, row);
  int allowed = 0, invalid = 0;
#pragma unroll 1
  for (int j = lane; is_kept && j < call.classes; j += group) {
    const u64 bits = load_bits(mask, flags + j * mask.step);
    if (!is_zero(mask, bits)) allowed++, invalid += mask.kind > SIGNED && bits != mask.one;
  }
  allowed = group_reduce(allowed, group);
  return group_reduce(invalid, group) ? 0 : allowed;
}
