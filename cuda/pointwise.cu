// The pointwise kernel. Whole 16-byte vectors take the fast path when the layouts allow it; the
// elements after them, or else all, take the path that reads any operand.
//
// Reads:  input, target, mask, sample_weight, weight, parameter, upstream
// Writes: summary, values or with FILLS_TABLE piece_results, gradient, second_gradient
#include "include/by_index.cuh"
#include "include/formulas.cuh"

// A thread adds this many terms in its own type before it moves their sum to float64.
constexpr int TERMS_PER_SUM = 8;

DEVICE bool is_outside_domain(Real x, Real y, Real first) {
  return (UNIT_INPUT && (x < 0 || x > 1)) || (UNIT_TARGET && (y < 0 || y > 1)) ||
         (POSITIVE_PARAMETER && first < 0);
}

// A byte for each of WIDTH positions, which is not 0 where the mask keeps.
DEVICE u64 mask_bytes(const Operand& mask, i64 position) {
  if (!mask.address) return ~0ull;
  const char* address = locate(mask, position);
  if (mask.strides[mask.axes - 1] == 0) return *address ? ~0ull : 0;
  if (WIDTH == 2) return *reinterpret_cast<const u16*>(address);
  if (WIDTH == 4) return *reinterpret_cast<const u32*>(address);
  return *reinterpret_cast<const u64*>(address);
}

struct PointwiseLoop {
  const Call& call;
  const Real scale = GRADIENT ? gradient_scale(call) : 0;
  Sums sums = {};
  int counted = 0;  // positions that are kept, and not for bad data in their mask or weight

  DEVICE Partial counts() const {
    const double weight = call.sample_weight.address ? sums.weight : counted;
    return {0, weight, sums.count + counted, sums.invalid};
  }

  // No launch needs both, so the two share their registers.
  DEVICE Real* second_output() const {
    return static_cast<Real*>(SECOND_GRADIENT ? call.second_gradient : call.values);
  }

  DEVICE Point evaluate(Real x, Real y, Real first) {
    if (!is_outside_domain(x, y, first)) return formula_of(call, first).at(x, y);
    sums.invalid++;
    return {not_a_number(), not_a_number()};
  }

  // Returns the sum of the losses at `position` and the WIDTH - 1 after it.
  DEVICE Real vector(i64 position, Real grad_factor) {
    Real x[WIDTH] = {}, y[WIDTH] = {}, losses[WIDTH] = {}, grads[WIDTH] = {}, sum = 0;
    u64 kept = mask_bytes(call.mask, position);
    if (kept && call.target.address) {
      vector_at(locate(call.target, position)).unpack(y);
      if (call.sentinel_count || call.ignores_nan) kept &= without_sentinels(y);
    }
    if (kept) {
      vector_at(locate(call.input, position)).unpack(x);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) {
        if (!u8(kept >> 8 * i)) continue;
        const Point point = evaluate(x[i], y[i], parameter_of(call, 0));
        counted++;
        sum += losses[i] = SECOND_GRADIENT ? point.second_grad * grad_factor : point.loss;
        grads[i] = point.grad * grad_factor;
      }
    }
    if (GRADIENT) store_vector(locate(call.gradient, position), grads);
    if (second_output()) {
      constexpr int REALS = 16 / sizeof(Real);
      char* values = reinterpret_cast<char*>(second_output() + position);
#pragma unroll
      for (int i = 0; i < WIDTH; i += REALS, values += 16)
        store_vector<REALS, Plain<Real, FLOAT32>>(values, losses + i);
    }
    return sum;
  }

  // A byte of ones for each target that is no sentinel.
  DEVICE u64 without_sentinels(const Real* y) const {
    u64 kept = 0;
#pragma unroll
    for (int i = 0; i < WIDTH; i++)
      kept |= u64(call.ignores_nan && isnan(y[i]) ? 0 : 0xFF) << 8 * i;
#pragma unroll 1
    for (int s = 0; s < int(call.sentinel_count); s++) {
      const Real sentinel = Storage::widen(reinterpret_cast<const Element&>(call.sentinels[s]));
#pragma unroll
      for (int i = 0; i < WIDTH; i++) kept &= ~(u64(same_bits(y[i], sentinel) ? 0xFF : 0) << 8 * i);
    }
    return kept;
  }

  // Returns the weighted loss at `position`.
  DEVICE Real element(i64 position, Real upstream) {
    const Selection selection = select(call, position, call.target.address);
    Real loss = selection.state == BAD_DATA ? not_a_number() : 0, grad = loss;
    if (selection.state == BAD_DATA) sums.count++, sums.invalid++;
    if (selection.state == KEPT) {
      Real weight = sequence_scale(call, position);
      if (call.sample_weight.address) {
        weight *= as_real(call.sample_weight, selection.weight);
        sums.weight += as_real<double>(call.sample_weight, selection.weight);
      }
      counted++;
      const Real uncounted = HAS_WEIGHT ? real_or(call.weight, position, Real(1)) : 1;
      if (uncounted > 0) {
        const Real x = load(locate(call.input, position));
        const Real y = as_real(call.target, selection.target);
        const Point point =
            evaluate(x, y, real_or(call.parameter, position, parameter_of(call, 0)));
        weight *= uncounted;
        const Real grad_factor = GRADIENT ? weight * scale * upstream : 0;
        loss = SECOND_GRADIENT ? point.second_grad * grad_factor : weight * point.loss;
        grad = point.grad * grad_factor;
      } else if (uncounted != 0) {
        sums.invalid++, loss = grad = not_a_number();
      }
    }
    if (GRADIENT) store(locate(call.gradient, position), grad);
    if (second_output()) second_output()[position] = loss;
    return loss;
  }
};

// The sum of term(i) over this thread's share of `begin` to `end`.
template <class Term>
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

// This thread's sums, for `by_axis`. It also leaves each index's sums.
DEVICE Partial sums_by_index(const Call& call) {
  Partial total = {};
  for_each_piece(call, [&](const IndexPiece& piece) {
    PointwiseLoop own = {call};
    double sum = 0;
    const i64 first = piece.index * call.index_run;
    const Real upstream = first < call.positions ? real_or(call.upstream, first, Real(1)) : 0;
    piece.for_each(call.vectorised ? WIDTH : 1, [&](i64 position) {
      sum += call.vectorised ? own.vector(position, own.scale * upstream)
                             : own.element(position, upstream);
    });
    const Partial found = own.counts();
    const bool counts = !call.is_counted;
    piece.leave({sum, counts ? found.weight : 0, counts ? double(found.count) : 0});
    total += found, total.total += sum;
  });
  return total;
}

DEVICE Partial sums_in_order(const Call& call) {
  PointwiseLoop loop = {call};
  const auto upstream = [&](i64 i) { return GRADIENT ? real_or(call.upstream, i, Real(1)) : 0; };
  const i64 vectors = call.vectorised ? call.positions / WIDTH : 0;
  const Real grad_factor = vectors ? loop.scale * upstream(0) : 0;
  double total = grid_sum(0, vectors, [&](i64 i) {
    return loop.vector(i * WIDTH, BY_INDEX ? loop.scale * upstream(i * WIDTH) : grad_factor);
  });
  total += grid_sum(vectors * WIDTH, call.positions,
                    [&](i64 i) { return loop.element(i, upstream(i)); });
  Partial own = loop.counts();
  own.total = total;
  return own;
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    pointwise(const __grid_constant__ Call call) {
#ifdef FILLS_TABLE
  const Partial own = sums_by_index(call);
#else
  const Partial own = sums_in_order(call);
#endif
  call.is_backward ? finish_backward(call) : finish(call, block_sums(own));
}
