// The one place where stored numbers become logits. TRANSFORM is 0 to leave them, 1 for
// `inner * x`, and 2 for `outer * tanh(inner * x)`.
#pragma once
#include "operands.cuh"
#include "reduce.cuh"

// Gives `outer * tanh(inner * x)`, or -inf for -inf, and (1 - tanh^2) / 4 without cancelling.
DEVICE Real soft_cap(Real x, Real inner, Real outer, Real& quarter_derivative) {
  const Real y = inner * x, square = y * y;
  const Real small = exp_nonpositive(-2 * fabs(y)), share = fast_reciprocal(1 + small);
  const Real far = (1 - small) * share;  // near 0 this cancels, and the Taylor series takes over
  Real series = fma(square, fma(square, Real(62. / 2835), Real(-17. / 315)), Real(2. / 15));
  series = fma(square, fma(square, series, Real(-1. / 3)), Real(1));
  quarter_derivative = small * share * share;
  if (x == -infinity()) return x;
  return outer * (fabs(y) < Real(SIZE == 8 ? 0.03 : 0.25) ? y * series : copysign(far, y));
}

// The same for half precision, which leaves time for only half the instructions. If it `is_rough`,
// it errs by up to 3e-7 * outer even near 0, and takes -inf as any other number.
DEVICE float quick_cap(float x, float inner, float outer, bool is_rough, Real& quarter_derivative) {
  constexpr float K = 2.885390082f;  // 2 / ln 2
  const float y = K * inner * x, square = y * y, odds = exp2f(y);
  const float share = fast_reciprocal(is_rough || x > -infinity() ? 1 + odds : odds);
  quarter_derivative = __saturatef(odds * share * share);  // which also makes 0 of inf * 0
  const float half = outer / 2;  // `outer` itself would be loaded again for each logit
  const float far = fmaf(-4 * half, share, half + half);
  // Up to 0.2, this polynomial is within 1.3e-7 of tanh.
  const float a = outer / K, b = -0.33329698f / (K * K) * a, c = 0.13038027f / (K * K * K * K) * a;
  return !is_rough && fabs(y) < 0.2f * K ? y * fmaf(square, fmaf(square, c, b), a) : far;
}

DEVICE Real transform_number(const Call& call, int i) {
  return SIZE == 8 ? Real(call.transform[i]) : call.transform32[i];
}

// The factor of d value / d stored that all logits share. It goes into a RowGradient.
DEVICE Real common_derivative(const Call& call) {
  const Real inner = transform_number(call, 0);
  return TRANSFORM == 2 ? 4 * inner * transform_number(call, 1) : TRANSFORM ? inner : 1;
}

// N adjacent logits, and the other factor of their derivatives. A stored -inf stays -inf.
template <int N = WIDTH>
struct Logits {
  Real values[N], derivatives[N];

  Logits() = default;
  DEVICE Logits(const Call& call, const Vector<N>& stored, bool is_rough = false) {
    stored.unpack(values);
    transform<TRANSFORM>(call, 0, is_rough);
  }

  // `first` says where its numbers are: at 0, or at 2 for a teacher.
  template <int KIND>
  DEVICE void transform(const Call& call, int first, bool is_rough = false) {
    const Real inner = transform_number(call, first), outer = transform_number(call, first + 1);
#pragma unroll
    for (int i = 0; i < N; i++) {
      derivatives[i] = 1;
      if (KIND == 1) values[i] *= inner;
      if (KIND == 2)
        values[i] = SIZE == 2 ? quick_cap(values[i], inner, outer, is_rough, derivatives[i])
                              : soft_cap(values[i], inner, outer, derivatives[i]);
    }
  }

  DEVICE void exclude(int i) { values[i] = -infinity(), derivatives[i] = 0; }

  // From the gradient of a logit to that of its stored number.
  DEVICE Real chain(int i, Real gradient) const {
    if (MASKS_CLASSES && derivatives[i] == 0) return 0;
    return TRANSFORM == 2 ? gradient * derivatives[i] : gradient;
  }
};

DEVICE Logits<1> logit_of(const Call& call, Element stored) { return {call, {stored}}; }

// The classes that a kept row's mask allows, or 0 for a float mask with other values than 0 and 1.
// The whole warp or block must call this; a group that has no row to count passes `is_kept` false.
DEVICE int allowed_classes(const Call& call, i64 row, bool is_kept, int lane, int group) {
  if (!MASKS_CLASSES || !any_in_warp(is_kept)) return call.classes;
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
