// What the softmax kernels share: a row's running statistics, and the step from those to its loss
// and its gradient.
#pragma once
#include "formulas.cuh"
#include "logits.cuh"
#include "summary.cuh"

constexpr Real LARGEST = sizeof(Real) == 4 ? 3.4028234663852886e38 : 1.7976931348623157e308;

// For a `below_max`, which then gives 0 when it is multiplied by its exp(-below_max).
DEVICE Real finite(Real below_max) { return fmin(below_max, LARGEST); }

// What a row's gradient needs of the forward pass: four numbers, and no probability.
struct alignas(16) Saved {
#if HAS_ENTROPY
  Real maximum, reciprocal, mean_below_max, odds;  // 1 / the terms' sum; the odds against the label
#else
  Real maximum, per_term, per_weight, at_label;  // as in RowGradient, before any factor
#endif

  static DEVICE Saved of_bad_data() {
    return {not_a_number(), not_a_number(), not_a_number(), not_a_number()};
  }
};

// With term[j] = exp(x[j] - maximum), a row's gradient is `at_label` at the label, and elsewhere
// per_term * term[j] + per_weight * weight[j]. An entropy adds per_moment * term[j] * below_max[j].
struct RowGradient {
  Real maximum, per_term, per_weight, at_label, per_moment;

  // Of the stored number behind `logits.values[i]`.
  template <int N>
  DEVICE Real at(const Logits<N>& logits, int i, Real weight, bool is_label) const {
    const Real x = logits.values[i];
    // Soft targets have no label: a maximum that is not shared stands in, see `Statistics`.
    if (IS_SOFT) is_label = x == maximum && !isnan(at_label);
    const Real term = exp_nonpositive(x - maximum), softmax = per_term * term;
    const Real gradient = is_label         ? at_label
                          : WEIGHS_CLASSES ? fma(per_weight, weight, softmax)
                                           : softmax;
    return logits.chain(
        i, HAS_ENTROPY ? fma(per_moment * term, finite(maximum - x), gradient) : gradient);
  }

  DEVICE Real at(const Logits<1>& logit, Real weight, bool is_label) const {
    return at(logit, 0, weight, is_label);
  }

  // For a vector without the label.
  DEVICE Vector<> at(const Logits<>& logits, const Real* weights = nullptr) const {
    Real x[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; i++) x[i] = at(logits, i, weights ? weights[i] : 1, false);
    return Vector<>::pack(x);
  }

  // A gradient in half precision hides the errors of a rough soft cap, unless the cap is high.
  DEVICE Vector<> at(const Call& call, const Vector<>& stored) const {
    return at(Logits<>(call, stored, !HAS_HIGH_CAP));
  }
};

// An empty sum. The compiler may drop an addition of -0, but not one of +0, which can change a
// sign.
constexpr Real NOTHING = -0.0;

// Statistics of the classes seen so far, with below_max[j] = maximum - x[j].
//
// The label is left out of `others`: for a confident prediction its term, 1, would round away the
// rest, and with it the whole loss. With soft targets, the classes at the maximum are left out.
struct Statistics {
  // Finite, so that a run of -inf logits gives exp(-inf), not exp(-inf + inf).
  Real maximum = -LARGEST;
  Real label_logit = NOTHING;
  Real others = NOTHING;                                // the sum of exp(-below_max[j])
  Real label_weight = NOTHING, other_weight = NOTHING;  // sums of weight[j]
  // The sum of weight[j] * below_max[j]. For KL, log weight[j] is added to the below_max. For an
  // entropy, the weights are the terms of `others`.
  Real below_max_sum = NOTHING;
  Real ties = 0;  // classes at the maximum: of soft targets, or for an entropy before the label
  Real negatives = 0;  // bad soft targets

  DEVICE void raise_maximum(Real x) {
    const Real raised = fmax(maximum, x);
    if (WEIGHS_CLASSES) below_max_sum += times(label_weight + other_weight, raised - maximum);
    if (IS_SOFT && raised > maximum) {
      others += ties, other_weight += label_weight;
      ties = label_weight = 0;
    }
    if (HAS_ENTROPY && raised > maximum) ties = 0;
    const Real shrink = exp_nonpositive(maximum - raised);
    others *= shrink;
    if (HAS_ENTROPY) below_max_sum = below_max_sum * shrink + others * finite(raised - maximum);
    maximum = raised;
  }

  // For a logit that is not above the maximum. `offset` is its class less the label.
  DEVICE void add_below(Real x, Real weight, int offset) {
    const bool is_label = offset == 0, apart = IS_SOFT ? x == maximum : is_label;
    if (is_label) label_logit = x;
    const Real below_max = maximum - x;
    const Real term = apart ? NOTHING : exp_nonpositive(-below_max);
    others += term;
    if (HAS_ENTROPY) {
      below_max_sum = fma(term, finite(below_max), below_max_sum);
      ties += offset < 0 && x == maximum;
    }
    if (WEIGHS_CLASSES) {
      label_weight += apart ? weight : NOTHING, other_weight += apart ? NOTHING : weight;
      const Real cost = SUBTRACTS_ENTROPY && weight > 0 ? below_max + log(weight) : below_max;
      below_max_sum = fma(weight, unless_cancelled(weight, cost), below_max_sum);
    }
    if (IS_SOFT) ties += apart, negatives += weight < 0;
  }

  DEVICE void add(const Logits<1>& logit, Real weight, int offset) {
    raise_maximum(logit.values[0]);
    add_below(logit.values[0], weight, offset);
  }

  // Adds a vector without the label, and rescales once for all of it.
  DEVICE void add(const Logits<>& logits, bool is_before_label, const Real* weights = nullptr) {
    const Real* x = logits.values;
    Real largest;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) largest = i ? fmax(largest, x[i]) : x[0];
    raise_maximum(largest);
    // Short sums first, which keeps the long ones accurate. Soft targets have no registers for
    // that.
    Statistics own = {maximum};
#pragma unroll
    for (int i = 0; i < WIDTH; i++)
      (IS_SOFT ? *this : own).add_below(x[i], weights ? weights[i] : 1, is_before_label ? -1 : 1);
    if (!IS_SOFT) add_sums(own, Add{});
  }

  // Replaces each sum by `total(mine, theirs)`. Both sets must have the same maximum.
  template <class Total>
  DEVICE void add_sums(const Statistics& other, Total total) {
    others = total(others, other.others);
    if (!IS_SOFT) label_logit = total(label_logit, other.label_logit);
    if (WEIGHS_CLASSES) {
      label_weight = total(label_weight, other.label_weight);
      other_weight = total(other_weight, other.other_weight);
    }
    if (WEIGHS_CLASSES || HAS_ENTROPY) below_max_sum = total(below_max_sum, other.below_max_sum);
    if (IS_SOFT || HAS_ENTROPY) ties = total(ties, other.ties);
    if (IS_SOFT) negatives = total(negatives, other.negatives);
  }

  DEVICE void merge(Statistics other) {
    raise_maximum(other.maximum);
    other.raise_maximum(maximum);
    add_sums(other, Add{});
  }

  DEVICE void sum_over_group(int group) {
    add_sums(*this, [group](Real mine, Real) { return group_reduce(mine, group); });
  }

  DEVICE void merge_group(int group) {
    raise_maximum(group_reduce(maximum, group, Maximum{}));
    sum_over_group(group);
  }
};

// What class j weighs in a formula with labels.
DEVICE Real weight_of_class(const Call& call, int j) {
  return WEIGHS_CLASSES ? class_weight_of(call, j) : 1;
}

// Applies the class mask to logit i and its weight, or else PyTorch's smoothing and class weight.
template <int N>
DEVICE void adjust_class(const Call& call, int j, bool is_allowed, int classes, Logits<N>& x, int i,
                         Real& weight) {
  if (!is_allowed) {
    x.exclude(i);
    weight = IS_SOFT && weight > 0 ? -1 : 0;  // a negative soft target is bad data
  } else if (ADJUSTS_TARGET && weight >= 0) {
    const Real smoothing = parameter_of(call, 0);
    weight = weight * (1 - smoothing) + smoothing * fast_reciprocal(Real(classes));
    if (call.weight.address)
      weight *= load_real(call.weight, call.weight.address + j * call.weight.step);
  }
}

struct Evaluation {
  Real loss;
  Saved saved;
  Real entropy, log_sum_exp;
};

DEVICE Evaluation evaluate_row(const Call& call, Statistics found, int label, int classes) {
  if (IS_SOFT) {
    found.label_logit = found.ties ? found.maximum : -infinity();
    found.others += fmax(found.ties - 1, Real(0));
  } else if (!WEIGHS_CLASSES) {
    found.label_weight = class_weight_of(call, label);
  }
  const Real below_max = found.maximum - found.label_logit, own = exp_nonpositive(-below_max);
  const Real log_sum = PICKS_LABEL ? 0 : log1p(found.others + (own - 1));
  const Real reciprocal = 1 / (found.others + own);
  const Real mean_below_max = (found.below_max_sum + own * finite(below_max)) * reciprocal;
  const Real q = found.others * reciprocal, all_weight = found.label_weight + found.other_weight;
  const Row row = {own * reciprocal,    q > 1 ? 1 : q,
                   below_max + log_sum, found.maximum + log_sum,
                   found.label_weight,  Real(classes),
                   found.other_weight,  found.below_max_sum + all_weight * log_sum};
  const auto [loss, a, b, at_label] = formula_of(call, parameter_of(call, 0)).at(row);
  // A shared maximum has p <= 1/2, where the expression for the other classes is accurate.
  const bool has_label = !IS_SOFT || found.ties == 1;
  const Saved saved =
      HAS_ENTROPY ? Saved{found.maximum, reciprocal, mean_below_max, row.q / row.p}
                  : Saved{found.maximum, a * reciprocal, b, has_label ? at_label : not_a_number()};
  return {loss, saved, log_sum + mean_below_max, row.log_sum_exp};
}

// The planes after the first, as `STATS` in record.py lists them.
DEVICE void write_stats(const Call& call, i64 row, int label, const Statistics& found,
                        const Evaluation& result) {
  const bool is_correct = found.label_logit == found.maximum && !found.ties && !isnan(result.loss);
  const Real stats[] = {result.entropy, result.log_sum_exp, result.saved.maximum,
                        Real(1 + is_correct)};
#pragma unroll
  for (int i = 0; i < 4; i++)
    static_cast<Real*>(call.values)[(1 + i) * call.positions + row] =
        label == MASKED ? 0 : stats[i];
}

// Evaluates a row whose `label` may be MASKED or BAD. One thread, the `owner`, records the result.
// `classes` is the number that are allowed.
DEVICE Saved conclude_row(const Call& call, i64 row, int label, const Statistics& found, bool owner,
                          Sums& sums, int classes) {
  const bool is_bad = found.negatives > 0 || (MASKS_CLASSES && classes == 0);
  Evaluation result = {not_a_number(), Saved::of_bad_data(), not_a_number(), not_a_number()};
  if (label >= 0 && !is_bad) result = evaluate_row(call, found, label, classes);
  if (owner && !call.is_backward) {
    const Real loss = label == MASKED ? 0 : row_weight(call, row) * result.loss;
    sums.total += loss, sums.invalid += label >= 0 && is_bad;
    if (call.values) static_cast<Real*>(call.values)[row] = loss;
    if (HAS_ENTROPY) write_stats(call, row, label, found, result);
    if (call.saved_rows)
      static_cast<Saved*>(call.saved_rows)[row] = label >= 0 ? result.saved : Saved{};
  }
  return result.saved;
}

DEVICE Saved conclude_row(const Call& call, i64 row, int label, const Statistics& found, bool owner,
                          Sums& sums) {
  return conclude_row(call, row, label, found, owner, sums, call.classes);
}

// A backward pass finds long rows saved. Short rows it scans again, which moves fewer bytes.
DEVICE bool has_saved_rows(const Call& call) {
  return GRADIENT && call.is_backward && call.saved_rows;
}

DEVICE Saved saved_row(const Call& call, i64 row, int label) {
  return label >= 0 ? static_cast<const Saved*>(call.saved_rows)[row] : Saved::of_bad_data();
}

// The row's weight, its upstream and `scale`, the call's `gradient_scale`.
DEVICE Real grad_factor_of(const Call& call, i64 row, Real scale) {
  return row_weight(call, row) * scale * real_or(call.upstream, row, Real(1)) *
         common_derivative(call);
}

DEVICE RowGradient row_gradient(const Call& call, i64 row, const Saved& saved, Real scale) {
  const Real common = common_derivative(call), factor = grad_factor_of(call, row, scale);
#if HAS_ENTROPY  // then the log-probability, the entropy and the log-sum-exp each have an upstream
  const auto [maximum, reciprocal, mean_below_max, odds] = saved;
  const char* upstream = locate(call.upstream, row);
  const Real of_entropy = common * load_real(call.upstream, upstream + call.upstream.step);
  const Real of_sum = common * load_real(call.upstream, upstream + 2 * call.upstream.step);
  const Real of_p = of_sum - of_entropy * mean_below_max;
  const Real at_label = factor / (1 + 1 / odds) + of_p / (1 + odds);
  return {maximum, reciprocal * (of_p - factor), 0, at_label, reciprocal * of_entropy};
#else
  return {saved.maximum, saved.per_term * factor, saved.per_weight * factor,
          saved.at_label * factor};
#endif
}
