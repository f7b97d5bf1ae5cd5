// From the threads' sums to a call's Summary, with no further launch and no float atomics: each
// block leaves a Partial, and the block that finishes last adds them up.
#pragma once
#include "fingerprint.cuh"

// One thread's share of a Partial.
struct Sums {
  double total, weight;
  int count, invalid;

  // `label` may be MASKED or BAD.
  DEVICE void count_position(const Call& call, i64 position, int label) {
    count += label != MASKED, invalid += label == BAD;
    if (label < 0) return;
    weight += real_or(call.sample_weight, position, 1.0) * class_weight_of<double>(call, label);
  }
  DEVICE operator Partial() const { return {total, weight, count, invalid}; }
};

DEVICE void operator+=(Partial& a, const Partial& b) {
  a.total += b.total, a.weight += b.weight, a.count += b.count, a.invalid += b.invalid;
}

DEVICE Partial block_sums(const Partial& own) {
  return {block_sum(own.total), block_sum(own.weight), block_sum(own.count),
          block_sum(own.invalid)};
}

// The ticket counts the blocks that have finished, in its lower 16 bits. Clearing it beforehand
// would take a launch, so the first block to find it without this mark claims it.
constexpr u64 TICKET_MARK = 0xFFF59E3779B90000;

DEVICE bool takes_last_ticket(u64* ticket) {
  const u64 found = atomicCAS(ticket, 0, TICKET_MARK);
  if (found && found >> 16 != TICKET_MARK >> 16) atomicCAS(ticket, found, TICKET_MARK);
  const u64 taken = atomicAdd(ticket, 1);
  if (u16(taken) != gridDim.x - 1) return false;
  atomicCAS(ticket, taken + 1, 0);  // whoever gets this memory next must not find the mark
  return true;
}

// True in the one block that gets here last. That block sees all that the others wrote.
DEVICE bool is_last_block(const Call& call) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = gridDim.x == 1 || takes_last_ticket(call.ticket);
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

// Takes the block's sums from thread 0. True in the last block, whose threads then have their
// shares of all blocks' sums in `own`.
DEVICE bool gather_in_last_block(const Call& call, Partial& own) {
  if (threadIdx.x == 0) call.partials[blockIdx.x] = own;
  if (!is_last_block(call)) return false;
  own = {};
#pragma unroll 1
  for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) own += call.partials[i];
  return true;
}

DEVICE bool has_denominator(const Call& call) {
  return call.fixed_denominator >= 0 || call.denominator.address;
}

// NaN for one that is bad data.
DEVICE double denominator_of(const Call& call) {
  const double given = real_or(call.denominator, 0, call.fixed_denominator);
  return given >= 0 && isfinite(given) ? given : not_a_number();
}

DEVICE double reciprocal_or_zero(double x) { return x != 0 ? 1 / x : 0; }

// The losses are multiplied by weights in the type of the arithmetic. Those of `count` positions
// add up to `weight`. One among them that rounds to 0 does no harm.
DEVICE bool is_out_of_range(const Call& call, double weight, i64 count = 1) {
  return call.input.kind != FLOAT64 && weight != 0 &&
         !(weight >= count * LEAST_WEIGHT && weight <= count * LARGEST_WEIGHT);
}

// A block's share of the class weights that are bad data. An infinite one may go unused.
DEVICE int bad_class_weights(const Call& call) {
  const Operand& weights = call.class_weight;
  int bad = 0;
#pragma unroll 1
  for (int j = threadIdx.x; weights.address && j < call.classes; j += blockDim.x) {
    const double weight = load_real<double>(weights, weights.address + j * weights.step);
    bad += weight < 0 || (isfinite(weight) && is_out_of_range(call, weight));
  }
  return bad;
}

DEVICE Summary summary_of(const Call& call, const Partial& all, bool averages) {
  const bool has_bad_weights = all.count && is_out_of_range(call, all.weight, all.count);
  const double divisor = has_denominator(call) ? denominator_of(call) : all.weight;
  const bool is_bad = has_bad_weights || (has_denominator(call) && isnan(divisor));
  const i64 invalid = all.invalid ? all.invalid : is_bad;
  const double total = invalid ? not_a_number() : all.total;
  const double mean = divisor != 0 ? total / divisor : isfinite(total) ? call.empty : total;
  const double scale = is_bad ? not_a_number() : averages ? reciprocal_or_zero(divisor) : 1;
  return {averages ? mean : total, total, all.weight, divisor, scale, all.count, invalid};
}

// For the last block, whose threads bring their shares of the sums over every position.
DEVICE void write_summary(const Call& call, Partial own) {
  own.invalid += bad_class_weights(call);
  const Partial all = block_sums(own);
  if (call.fingerprint && threadIdx.x < WARP)
    call.fingerprint[threadIdx.x] = fingerprint_word(call);
  if (threadIdx.x != 0) return;
  const Summary summary = *call.summary = summary_of(call, all, call.averages);
  if (call.value && call.input.kind == FLOAT64)
    *static_cast<double*>(call.value) = summary.value;
  else if (call.value)
    *static_cast<float*>(call.value) = narrowed<float>(summary.value);
}

// Every thread of the grid ends a forward pass with this. Thread 0 brings its block's sums.
DEVICE void finish(const Call& call, Partial own) {
  if (!gather_in_last_block(call, own)) return;
  // The sequences were counted first.
  if (call.sequence_scales) own.weight = threadIdx.x == 0 ? call.summary->weight : 0;
  write_summary(call, own);
}

// And a backward pass with this.
DEVICE void finish_backward(const Call& call) {
  if (GRADIENT && call.fingerprint && is_last_block(call) && threadIdx.x < WARP)
    compare_fingerprint(call);
}

// What every position's gradient is multiplied by, besides its weight and its upstream. A mean's
// divisor is given, or is the number of positions, or was counted by an earlier launch.
DEVICE Real gradient_scale(const Call& call) {
  const double scale = !call.averages          ? 1
                       : has_denominator(call) ? reciprocal_or_zero(denominator_of(call))
                       : call.keeps_all        ? reciprocal_or_zero(call.positions)
                                               : call.summary->scale;
  return narrowed<Real>(scale * call.grad_scale);
}
