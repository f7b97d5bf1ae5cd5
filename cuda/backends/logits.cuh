// The one place where stored numbers become logits. TRANSFORM is 0 to leave them, 1 for
// `inner * x`, and 2 for `outer * tanh(inner * x)`.
#pragma once
#include "arrays/numbers.cuh"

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

  DEVICE Logits(const Call& call, const Vector<N>& stored) {
    const Real inner = SIZE == 8 ? Real(call.transform[0]) : call.transform32[0];
    const Real outer = SIZE == 8 ? Real(call.transform[1]) : call.transform32[1];
    stored.unpack(values);
#pragma unroll
    for (int i = 0; i < N; i++) {
      slopes[i] = TRANSFORM ? inner : 1;
      if (TRANSFORM == 1) values[i] *= inner;
      if (TRANSFORM != 2) continue;
      const Real capped = outer * tanh_with_slope(inner * values[i], slopes[i]);
      values[i] = values[i] == -infinity() ? values[i] : capped, slopes[i] *= outer * inner;
    }
  }
};

DEVICE Logits<1> logit_of(const Call& call, Element stored) { return {call, {stored}}; }
