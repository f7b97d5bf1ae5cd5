// The losses' mathematics. formulas.py has the same in Python, with the derivations.
// A formula is scalar code that never sees a mask, a reduction or a storage type. Its members are
// its parameters, in the catalogue's order.
#pragma once
#include "operands.cuh"

// factor * x, where a factor of 0 also cancels an infinite x. A NaN still shows.
DEVICE Real unless_cancelled(Real factor, Real x) { return (factor == 0) & isinf(x) ? 0 : x; }
DEVICE Real times(Real factor, Real x) { return factor * unless_cancelled(factor, x); }

// For a base from 0 to 1, and an exponent of 0 or more.
DEVICE Real power(Real base, Real exponent) { return exp_nonpositive(times(exponent, log(base))); }

// Pointwise formulas. The others are written once, in rawmask/_fusion/formulas.py, and their
// struct is pasted in before this file.

struct Logistic {
  Real pos_weight;
  DEVICE Point at(Real x, Real y) const {
    const Real positive = pos_weight * y, negative = 1 - y;
    // The weights of the answer that x leans to, and of the other, which costs |x| more.
    const Real favoured = x < 0 ? negative : positive, other = x < 0 ? positive : negative;
    const Real odds = exp_nonpositive(-fabs(x));
    const Real outward = (other - favoured * odds) / (1 + odds);  // d loss / d |x|
    return {(positive + negative) * log1p(odds) + times(other, fabs(x)),
            x < 0 ? -outward : outward};
  }
};

// sigmoid(x), sigmoid(-x), and minus their logarithms, all accurate when saturated.
struct Sigmoids {
  Real yes, no, nll_of_yes, nll_of_no;
  DEVICE Sigmoids(Real x) {
    const Real odds = exp_nonpositive(-fabs(x)), likely = 1 / (1 + odds), excess = log1p(odds);
    yes = x < 0 ? odds * likely : likely, nll_of_yes = x < 0 ? excess - x : excess;
    no = x < 0 ? likely : odds * likely, nll_of_no = x < 0 ? excess : excess + x;
  }
};

struct SigmoidFocal {
  Real alpha, gamma;  // a negative alpha means none
  DEVICE Point at(Real x, Real y) const {
    const Sigmoids s(x);
    const Real entropy = times(y, s.nll_of_yes) + times(1 - y, s.nll_of_no);
    const Real miss = y * s.no + (1 - y) * s.yes;
    const Real d_log_miss = miss == 0 ? 0 : (1 - 2 * y) * s.yes * s.no / miss;
    const Real factor = power(miss, gamma) * (alpha < 0 ? 1 : alpha * y + (1 - alpha) * (1 - y));
    const Real grad = (1 - y) * s.yes - y * s.no + times(gamma * d_log_miss, entropy);
    return {factor * entropy, factor * grad};
  }
};

// Softmax formulas

struct Row {
  Real p, q, nll, log_sum_exp, label_weight, classes, other_weight, weighted_nll;
};

// The gradient of every class j but the label is a * p[j] + b * weight[j].
struct RowResult {
  Real loss, a, b, label_gradient;
};

struct CrossEntropy {
  Real label_smoothing, z_loss;
  DEVICE RowResult at(const Row& row) const {
    const Real weight = row.label_weight, z_term = z_loss * row.log_sum_exp;
    return {weight * (row.nll + z_term * row.log_sum_exp), weight * (1 + 2 * z_term), 0,
            weight * (2 * z_term * row.p - row.q)};
  }
};

struct SoftCrossEntropy {
  DEVICE RowResult at(const Row& row) const {
    return {row.weighted_nll, row.label_weight + row.other_weight, -1,
            row.other_weight * row.p - row.label_weight * row.q};
  }
};

struct KlDivergence {
  DEVICE RowResult at(const Row& row) const {
    RowResult result = SoftCrossEntropy{}.at(row);
    if (result.loss < 0 && result.a > Real(0.99999)) result.loss = 0;
    return result;
  }
};

struct SmoothedCrossEntropy {
  Real label_smoothing, z_loss;
  DEVICE RowResult at(const Row& row) const {
    const Real hard = (1 - label_smoothing) * row.label_weight,
               soft = label_smoothing / row.classes;
    const RowResult uniform = SoftCrossEntropy{}.at(row);
    const Real z_term = row.label_weight * z_loss * row.log_sum_exp;
    return {times(hard, row.nll) + soft * uniform.loss + z_term * row.log_sum_exp,
            hard + soft * uniform.a + 2 * z_term, -soft,
            soft * uniform.label_gradient - hard * row.q + 2 * z_term * row.p};
  }
};

struct Focal {
  Real gamma;
  DEVICE RowResult at(const Row& row) const {
    const Real factor = row.label_weight * power(row.q, gamma);
    const Real ratio = row.q == 0 ? 1 : times(row.p, row.nll) / row.q;  // 1 is the limit
    const Real a = factor * (1 + gamma * ratio);
    return {factor * row.nll, a, 0, -a * row.q};
  }
};

struct Likelihood {
  DEVICE RowResult at(const Row& row) const {
    return {row.label_weight * row.nll, 0, 0, -row.label_weight};
  }
};

struct LogLikelihood {
  DEVICE RowResult at(const Row& row) const { return {-row.nll, -1, 0, row.q}; }
};

// For the losses that take several passes, whose kernels have the mathematics too.
struct OwnKernel {
  DEVICE RowResult at(const Row&) const { return {}; }
};

// A file is compiled for one formula, which Python defines as FORMULA, along with its traits.
using Formula = FORMULA;

// The first parameter may differ between positions.
DEVICE Formula formula_of(const Call& call, Real first) {
  Real parameters[MAX_PARAMETERS] = {first};
#pragma unroll
  for (int i = 1; i < MAX_PARAMETERS; i++) parameters[i] = parameter_of(call, i);
  return reinterpret_cast<const Formula&>(parameters);
}
