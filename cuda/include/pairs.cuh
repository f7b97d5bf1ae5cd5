// The formulas on a pair of rows, x and y. jit/pairs.py has the same in Python, with the
// derivations.
#pragma once
#include "softmax.cuh"

enum Pairing { COSINE, FORWARD_KL, REVERSE_KL, JENSEN_SHANNON };

// weight * x, where a weight of 0 cancels any x.
DEVICE Real weighted(Real weight, Real x) { return weight == 0 ? 0 : weight * x; }

// Sums over the classes seen so far: of exp(-below) in each row, and of the difference of the two
// `below` under one row's weights. For the cosine, they are of x * x, y * y and x * y.
struct Moments {
  Real top_x = -LARGEST, top_y = -LARGEST, sum_x = 0, sum_y = 0, cross = 0;

  DEVICE void raise_maxima(Real x, Real y) {
    if (PAIRING == COSINE) return;
    x = fmax(top_x, x), y = fmax(top_y, y);
    const Real shrink_x = exp_nonpositive(top_x - x), shrink_y = exp_nonpositive(top_y - y);
    const Real shift = (x - top_x) - (y - top_y);
    sum_x *= shrink_x, sum_y *= shrink_y, top_x = x, top_y = y;
    if (PAIRING == FORWARD_KL) cross = weighted(shrink_y, cross) + weighted(sum_y, shift);
    if (PAIRING == REVERSE_KL) cross = weighted(shrink_x, cross) - weighted(sum_x, shift);
  }

  // For logits that are not above the maxima.
  DEVICE void add(Real x, Real y) {
    if (PAIRING == COSINE) {
      sum_x = fma(x, x, sum_x), sum_y = fma(y, y, sum_y), cross = fma(x, y, cross);
      return;
    }
    const Real below_x = top_x - x, below_y = top_y - y;
    const Real term_x = exp_nonpositive(-below_x), term_y = exp_nonpositive(-below_y);
    sum_x += term_x, sum_y += term_y;
    if (PAIRING == FORWARD_KL) cross += weighted(term_y, below_x - below_y);
    if (PAIRING == REVERSE_KL) cross += weighted(term_x, below_y - below_x);
  }

  DEVICE void merge_group(int group) {
    if (PAIRING != COSINE)
      raise_maxima(group_reduce(top_x, group, Maximum{}), group_reduce(top_y, group, Maximum{}));
    sum_x = group_reduce(sum_x, group), sum_y = group_reduce(sum_y, group);
    cross = group_reduce(cross, group);
  }
};

struct Divergences {
  Real student, teacher;  // from the mixture
};

// All that the gradient needs of a pair of rows.
struct PairGradient {
  Real top_x, top_y, a, b, centre, log_ratio;

  // Returns the loss, unless that takes the mixture.
  DEVICE Real conclude(const Moments& found, Real eps) {
    const auto [x, y, sum_x, sum_y, cross] = found;
    if (PAIRING == COSINE) {
      const Real length = sqrt(sum_x), scale = 1 / fmax(length, eps);
      const Real both = scale / fmax(sqrt(sum_y), eps), cosine = cross * both;
      a = length == 0 ? 0 : cosine * scale / length, b = -both;
      return 1 - cosine + 0 * (sum_x + sum_y);  // squares that overflow give NaN, not 1
    }
    *this = {x, y, 1 / sum_x, 1 / sum_y, cross / sum_x, log(sum_x / sum_y)};
    return PAIRING == FORWARD_KL ? cross * b + log_ratio : centre - log_ratio;
  }

  // One class's terms. Also gives the student's probability.
  DEVICE Divergences from_mixture(Real x, Real y, Real beta, Real& s) const {
    const Real below_x = top_x - x, below_y = top_y - y, t = b * exp_nonpositive(-below_y);
    const Real log_odds = below_x - below_y + log_ratio;  // log(t / s)
    const Real smaller = exp_nonpositive(-fabs(log_odds));
    const Real excess =
        -log(log_odds < 0 ? 1 - beta + beta * smaller : beta + (1 - beta) * smaller);
    s = a * exp_nonpositive(-below_x);
    return {weighted(s, log_odds < 0 ? excess : excess - log_odds),
            weighted(t, log_odds < 0 ? excess + log_odds : excess)};
  }

  // Returns the loss, from the sums of those terms.
  DEVICE Real mix(const Divergences& found, Real beta) {
    centre = found.student;
    return beta * found.teacher + (1 - beta) * found.student;
  }

  // d loss / d x
  DEVICE Real at(Real x, Real y, Real beta) const {
    if (PAIRING == COSINE) return fma(a, x, b * y);
    const Real below_x = top_x - x, below_y = top_y - y;
    Real s = a * exp_nonpositive(-below_x);
    if (PAIRING == FORWARD_KL) return s - b * exp_nonpositive(-below_y);
    if (PAIRING == REVERSE_KL) return weighted(s, below_y - below_x - centre);
    const Real own = from_mixture(x, y, beta, s).student;
    return (1 - beta) * (own - s * centre);
  }
};

// For one thread of a row, whose `label` may be MASKED or BAD.
DEVICE void record_pair(const Call& call, i64 row, int label, Real loss, const PairGradient& pair,
                        Sums& sums) {
  if (call.is_backward) return;
  if (loss < 0) loss = 0;  // which only rounding can make it
  loss = label >= 0 ? row_weight(call, row) * loss : label == BAD ? not_a_number() : 0;
  sums.total += loss;
  if (call.values) static_cast<Real*>(call.values)[row] = loss;
  if (call.saved_rows) static_cast<PairGradient*>(call.saved_rows)[row] = pair;
}
