// What the softmax loops share: a row's running statistics, and the step from those to its loss
// and its gradient.
#pragma once
#include "formulas.cuh"
#include "operands.cuh"
#include "reduce.cuh"

// A row's gradient: `label` at the label, else a * exp(x[j] - maximum) + b * weight[j].
template <class Real>
struct alignas(16) Slope {
  Real maximum, a, b, label;

  static DEVICE Slope of_bad_data() {
    const Real nan = not_a_number<Real>();
    return {nan, nan, nan, nan};
  }
  DEVICE Slope operator*(Real gain) const { return {maximum, a * gain, b * gain, label * gain}; }

  template <class Formula>
  DEVICE Real at(Real x, Real weight, bool is_label) const {
    // Soft targets have no label: a maximum that is not shared stands in, see `Statistics`.
    if (Formula::IS_SOFT) is_label = x == maximum && !isnan(label);
    const Real softmax = a * fast_exp(x - maximum);
    return is_label ? label : Formula::WEIGHS_CLASSES ? softmax + b * weight : softmax;
  }
};

// Statistics of the classes seen so far, with gap[j] = maximum - x[j].
//
// The label is left out of `others`: for a confident prediction its term, 1, would round away the
// rest, and with it the whole loss. With soft targets, the classes at the maximum are left out.
template <class Formula, class Real>
struct Statistics {
  // Finite, so that a run of -inf logits gives exp(-inf), not exp(-inf + inf).
  Real maximum = sizeof(Real) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308;
  Real label_logit = 0;
  Real others = 0;                          // the sum of exp(-gap[j])
  Real label_weight = 0, other_weight = 0;  // sums of weight[j]
  Real spread = 0;                          // the sum of weight[j] * (gap[j] + offset(weight[j]))
  Real ties = 0, negatives = 0;             // soft targets: classes at the maximum, and bad ones

  DEVICE void raise_maximum(Real x) {
    const Real raised = fmax(maximum, x);
    if (Formula::WEIGHS_CLASSES) spread += times(label_weight + other_weight, raised - maximum);
    if (Formula::IS_SOFT && raised > maximum) {
      others += ties, other_weight += label_weight;
      ties = label_weight = 0;
    }
    others *= fast_exp(maximum - raised);
    maximum = raised;
  }

  // Adds N classes, and rescales once for all of them. Only a single class can be the label.
  template <int N>
  DEVICE void add(const Real* x, const Real* weights, bool is_label = false) {
    Real largest = x[0], sum = 0;
#pragma unroll
    for (int i = 1; i < N; i++) largest = fmax(largest, x[i]);
    raise_maximum(largest);
    if (is_label) label_logit = x[0];
#pragma unroll
    for (int i = 0; i < N; i++) {
      const bool apart = Formula::IS_SOFT ? x[i] == maximum : is_label;
      sum += apart ? 0 : fast_exp(x[i] - maximum);
      if (Formula::WEIGHS_CLASSES) {
        label_weight += apart ? weights[i] : 0, other_weight += apart ? 0 : weights[i];
        spread += times(weights[i], maximum - x[i] + Formula::offset(weights[i]));
      }
      if (Formula::IS_SOFT) ties += apart, negatives += weights[i] < 0;
    }
    others += sum;
  }

  // Replaces each sum by `total(mine, theirs)`. Both sets must have the same maximum.
  template <class Total>
  DEVICE void add_sums(const Statistics& other, Total total) {
    others = total(others, other.others);
    if (!Formula::IS_SOFT) label_logit = total(label_logit, other.label_logit);
    if (Formula::WEIGHS_CLASSES) {
      label_weight = total(label_weight, other.label_weight);
      other_weight = total(other_weight, other.other_weight);
      spread = total(spread, other.spread);
    }
    if (Formula::IS_SOFT)
      ties = total(ties, other.ties), negatives = total(negatives, other.negatives);
  }

  DEVICE void merge(Statistics other) {
    raise_maximum(other.maximum);
    other.raise_maximum(maximum);
    add_sums(other, Add{});
  }

  DEVICE void merge_team(int team) {
    raise_maximum(team_reduce(maximum, team, Maximum{}));
    add_sums(*this, [team](Real mine, Real) { return team_reduce(mine, team); });
  }
};

template <class Real>
struct Evaluation {
  Real loss;
  Slope<Real> slope;
};

template <class Formula, class Real>
DEVICE Evaluation<Real> evaluate_row(const Call& call, Statistics<Formula, Real> found, int label) {
  if (Formula::IS_SOFT) {
    found.label_logit = found.ties ? found.maximum : -infinity<Real>();
    found.others += fmax(found.ties - 1, Real(0));
  } else if (!Formula::WEIGHS_CLASSES) {
    found.label_weight = class_weight_of<Real>(call, label);
  }
  const Real gap = found.maximum - found.label_logit, own = fast_exp(-gap);
  const Real log_sum = log1p(found.others + (own - 1)), reciprocal = 1 / (found.others + own);
  const Real q = found.others * reciprocal, all_weight = found.label_weight + found.other_weight;
  const Row<Real> row = {own * reciprocal,   q > 1 ? 1 : q,
                         gap + log_sum,      found.maximum + log_sum,
                         found.label_weight, Real(call.classes),
                         found.other_weight, found.spread + all_weight * log_sum};
  const auto [loss, a, b, label_gradient] = Formula::at(row, parameters_of<Real>(call));
  // A shared maximum has p <= 1/2, where the expression for the other classes is accurate.
  const bool has_label = !Formula::IS_SOFT || found.ties == 1;
  return {loss,
          {found.maximum, a * reciprocal, b, has_label ? label_gradient : not_a_number<Real>()}};
}

// Evaluates a row whose `label` may be MASKED or BAD. One thread, the `owner`, records the result.
template <class Formula, class Real>
DEVICE Slope<Real> conclude_row(const Call& call, i64 row, int label,
                                const Statistics<Formula, Real>& found, bool owner, double& total) {
  Evaluation<Real> result = {label == MASKED ? 0 : not_a_number<Real>(),
                             Slope<Real>::of_bad_data()};
  if (label >= 0 && found.negatives == 0) result = evaluate_row(call, found, label);
  if (owner) {
    const Real loss = label == MASKED ? 0 : row_weight<Real>(call, row) * result.loss;
    total += loss;
    if (label >= 0 && found.negatives > 0) report_bad_position(call);
    if (call.values) static_cast<Real*>(call.values)[row] = loss;
    if (call.slopes && label >= 0) static_cast<Slope<Real>*>(call.slopes)[row] = result.slope;
  }
  return result.slope;
}

// The slope that the forward pass saved.
template <class Real>
DEVICE Slope<Real> saved_slope(const Call& call, i64 row, int label) {
  return label >= 0 ? static_cast<const Slope<Real>*>(call.slopes)[row]
                    : Slope<Real>::of_bad_data();
}

// What a row's slope is multiplied by in the gradient.
template <class Real>
DEVICE Real row_gain(const Call& call, i64 row) {
  return row_weight<Real>(call, row) * narrowed<Real>(gradient_scale(call)) *
         real_or<Real>(call.upstream, row, 1);
}
