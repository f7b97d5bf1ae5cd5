// The pointwise loop. Whole 16-byte vectors take the fast path when the layouts allow it; the
// elements after them, or else all, take the path that reads any operand.
#include "formulas.cuh"
#include "operands.cuh"
#include "reduce.cuh"

// A thread adds this many terms in its own type before it moves their sum to float64.
constexpr int TERMS_PER_SUM = 8;

template <class Formula, class Real>
DEVICE bool is_outside_domain(Real x, Real y) {
  return (Formula::UNIT_INPUT && (x < 0 || x > 1)) || (Formula::UNIT_TARGET && (y < 0 || y > 1));
}

// A byte for each of N positions, which is not 0 where the mask keeps.
template <int N>
DEVICE u64 mask_bytes(const Operand& mask, i64 position) {
  if (!mask.address) return ~0ull;
  const char* address = locate(mask, position);
  if (mask.strides[mask.axes - 1] == 0) return *address ? ~0ull : 0;
  if (N == 2) return *reinterpret_cast<const u16*>(address);
  if (N == 4) return *reinterpret_cast<const u32*>(address);
  return *reinterpret_cast<const u64*>(address);
}

template <class Formula, class T, bool GRADIENT>
struct PointwiseLoop {
  using Real = typename T::Real;
  static constexpr int N = WIDTH<T>;

  const Call& call;
  const Parameters<Real> parameters = parameters_of<Real>(call);
  const Real scale = GRADIENT ? narrowed<Real>(gradient_scale(call)) : 0;

  DEVICE Point<Real> evaluate(Real x, Real y, Real first) const {
    if (!is_outside_domain<Formula>(x, y)) return Formula::at(x, y, {first, parameters.second});
    report_bad_position(call);
    return {not_a_number<Real>(), not_a_number<Real>()};
  }

  // Returns the sum of the losses at `position` and the N - 1 after it.
  DEVICE Real vector(i64 position, Real gain) const {
    Real x[N] = {}, y[N] = {}, losses[N] = {}, slopes[N] = {}, sum = 0;
    u64 kept = mask_bytes<N>(call.mask, position);
    if (kept && call.target.address) {
      const auto target = *reinterpret_cast<const Vector<T>*>(locate(call.target, position));
      target.unpack(y);
      if (call.sentinel_count || call.ignores_nan) kept &= without_sentinels(y);
    }
    if (kept) {
      load_vector<T>(locate(call.input, position), x);
#pragma unroll
      for (int i = 0; i < N; i++) {
        if (!u8(kept >> 8 * i)) continue;
        const Point<Real> point = evaluate(x[i], y[i], parameters.first);
        sum += losses[i] = point.loss, slopes[i] = point.slope * gain;
      }
    }
    if (GRADIENT) store_vector<T>(locate(call.gradient, position), slopes);
    if (call.values) {
      using Wide = Plain<Real, FLOAT32>;
#pragma unroll
      for (int i = 0; i < N; i += WIDTH<Wide>)
        store_vector<Wide>((char*)(static_cast<Real*>(call.values) + position + i), losses + i);
    }
    return sum;
  }

  // A byte of ones for each target that is no sentinel.
  DEVICE u64 without_sentinels(const Real* y) const {
    u64 kept = 0;
#pragma unroll
    for (int i = 0; i < N; i++) kept |= u64(call.ignores_nan && isnan(y[i]) ? 0 : 0xFF) << 8 * i;
#pragma unroll 1
    for (int s = 0; s < int(call.sentinel_count); s++) {
      const Real sentinel =
          T::widen(reinterpret_cast<const typename T::Element&>(call.sentinels[s]));
#pragma unroll
      for (int i = 0; i < N; i++) kept &= ~(u64(same_bits(y[i], sentinel) ? 0xFF : 0) << 8 * i);
    }
    return kept;
  }

  // Returns the weighted loss at `position`.
  DEVICE Real element(i64 position) const {
    const Selection selection = select(call, position, call.target.address);
    Real loss = selection.state == BAD_DATA ? not_a_number<Real>() : 0, slope = loss;
    if (selection.state == KEPT) {
      const Real x = load<T>(locate(call.input, position));
      const Real y = as_real<Real>(call.target, selection.target);
      const Point<Real> point =
          evaluate(x, y, real_or(call.pos_weight, position, parameters.first));
      const Real weight =
          sample_weight_of<Real>(call, selection) * sequence_scale<Real>(call, position);
      loss = weight * point.loss;
      if (GRADIENT)
        slope = point.slope * (weight * scale * real_or<Real>(call.upstream, position, 1));
    }
    if (GRADIENT) store<T>(locate(call.gradient, position), slope);
    if (call.values) static_cast<Real*>(call.values)[position] = loss;
    return loss;
  }
};

// The sum of term(i) over this thread's share of `begin` to `end`.
template <class Real, class Term>
DEVICE double grid_sum(i64 begin, i64 end, Term term) {
  const i64 stride = i64(gridDim.x) * blockDim.x;
  double total = 0;
  for (i64 i = begin + i64(blockIdx.x) * blockDim.x + threadIdx.x; i < end;) {
    Real sum = 0;
#pragma unroll 1
    for (int terms = 0; terms < TERMS_PER_SUM && i < end; terms++, i += stride) sum += term(i);
    total += sum;
  }
  return total;
}

template <class Formula, class T, bool GRADIENT>
DEVICE void pointwise(const Call& call) {
  using Real = typename T::Real;
  constexpr int N = WIDTH<T>;
  const PointwiseLoop<Formula, T, GRADIENT> loop = {call};
  const i64 vectors = call.vectorised ? call.positions / N : 0;
  const Real gain = GRADIENT && vectors ? loop.scale * real_or<Real>(call.upstream, 0, 1) : 0;
  double total = grid_sum<Real>(0, vectors, [&](i64 i) { return loop.vector(i * N, gain); });
  total += grid_sum<Real>(vectors * N, call.positions, [&](i64 i) { return loop.element(i); });
  if (!call.replay) finish(call, total);
}
