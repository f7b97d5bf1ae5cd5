// The counting pass, which reads masks, labels and weights but no input. `count` leaves a partial
// sum for each block, and `tally`, one block, turns those into the divisor.
#include "operands.cuh"
#include "reduce.cuh"

DEVICE Partial block_sum(const Partial& own) {
  const int team = blockDim.x;
  return {team_reduce(own.sum, team), team_reduce(own.count, team), team_reduce(own.invalid, team)};
}

DEVICE int nonzero_bytes(u32 word) {
  return __popc((((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) & 0x80808080);
}

// For a class loss this leaves one int32 for each row, so the softmax loops need no masks.
DEVICE void count_position(const Call& call, i64 position, Partial& own) {
  const bool reads_target = call.has_labels || call.sentinel_count || call.ignores_nan;
  Selection selection = select(call, position, reads_target);
  const i64 label = call.has_labels ? as_integer(call.target, selection.target) : 0;
  if (selection.state == KEPT && call.has_labels && u64(label) >= u64(call.classes))
    selection.state = BAD_DATA;

  const double weight = sample_weight_of<double>(call, selection);
  own.count += selection.state != DROPPED;
  own.invalid += selection.state == BAD_DATA;
  if (selection.state == KEPT) own.sum += weight * class_weight_of<double>(call, label);
  if (call.labels)
    call.labels[position] = selection.state == KEPT      ? label
                            : selection.state == DROPPED ? MASKED
                                                         : BAD;
  if (call.weights) call.weights[position] = selection.state == KEPT ? weight : 0;
}

// One lane's share of positions `begin` to `end`.
DEVICE Partial count_range(const Call& call, i64 begin, i64 end, int lane) {
  Partial own = {};
  if (call.vectorised && !call.mask.address) {  // nothing can drop a position
    own.count = lane == 0 ? end - begin : 0;
    begin = end;
  } else if (call.vectorised) {  // only a byte mask can
    for (i64 position = begin + 16 * lane; position + 16 <= end; position += 16 * WARP) {
      const uint4 flags = *reinterpret_cast<const uint4*>(locate(call.mask, position));
      own.count += nonzero_bytes(flags.x) + nonzero_bytes(flags.y) + nonzero_bytes(flags.z) +
                   nonzero_bytes(flags.w);
    }
    begin = end - (end - begin) % 16;
  }
  own.sum = own.count;
  for (i64 position = begin + lane; position < end; position += WARP)
    count_position(call, position, own);
  return own;
}

// Stores what turns a sequence's sum into its mean. Returns its share of the divisor.
DEVICE double close_sequence(const Call& call, i64 sequence, double weight) {
  call.sequence_scales[sequence] = weight != 0 ? 1 / weight : 0;
  return weight != 0;
}

// A warp takes one piece of one sequence at a time. Without sequence_mean, all is one sequence.
DEVICE void count(const Call& call) {
  const int lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
  const i64 length = call.sequence_length, items = call.positions / length * call.pieces;
  Partial own = {};
  for (i64 item = blockIdx.x * warps + threadIdx.x / WARP; item < items;
       item += gridDim.x * warps) {
    const i64 sequence = item / call.pieces, offset = item % call.pieces * call.chunk;
    const i64 start = sequence * length;
    const Partial piece =
        count_range(call, start + offset, start + min(offset + call.chunk, length), lane);
    own.count += piece.count, own.invalid += piece.invalid;
    const double weight = team_reduce(piece.sum, WARP);
    if (lane != 0) continue;
    if (!call.sequence_scales)
      own.sum += weight;
    else if (call.pieces == 1)
      own.sum += close_sequence(call, sequence, weight);
    else
      static_cast<double*>(call.piece_results)[item] = weight;
  }
  const Partial block = block_sum(own);
  if (threadIdx.x == 0) call.partials[blockIdx.x] = block;
}

DEVICE void tally(const Call& call) {
  Partial own = {};
  for (int i = threadIdx.x; i < call.partial_count; i += blockDim.x) {
    const Partial partial = call.partials[i];
    own.sum += partial.sum, own.count += partial.count, own.invalid += partial.invalid;
  }
  const i64 split_sequences = call.piece_results ? call.positions / call.sequence_length : 0;
  for (i64 sequence = threadIdx.x; sequence < split_sequences; sequence += blockDim.x) {
    const double* pieces = static_cast<double*>(call.piece_results) + sequence * call.pieces;
    double weight = 0;
    for (int i = 0; i < call.pieces; i++) weight += pieces[i];
    own.sum += close_sequence(call, sequence, weight);
  }
  const Partial all = block_sum(own);
  if (threadIdx.x != 0) return;
  const double divisor =
      call.fixed_denominator >= 0 ? call.fixed_denominator : real_or(call.denominator, 0, all.sum);
  const double scale = !call.averages ? 1 : divisor != 0 ? 1 / divisor : 0;
  *call.summary = {0, 0, all.sum, divisor, scale, all.count, all.invalid};
}
