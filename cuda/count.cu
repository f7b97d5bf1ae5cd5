// The counting pass, which reads masks, labels and weights but no input. It runs first when a
// mean's gradient needs the divisor, or `sequence_mean` the weight of each sequence.
//
// Reads:  target, mask, sample_weight, class_weight, class_mask
// Writes: summary, labels, sequence_scales
#include "include/summary.cuh"

DEVICE int nonzero_bytes(u32 word) {
  return __popc((((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) & 0x80808080);
}

// One lane's share of positions `begin` to `end`.
DEVICE Partial count_range(const Call& call, i64 begin, i64 end, int lane) {
  Partial own = {};
  if (call.counts_in_vectors && !call.mask.address) {  // nothing can drop a position
    own.count = lane == 0 ? end - begin : 0;
    begin = end;
  } else if (call.counts_in_vectors) {  // only a byte mask can
    for (i64 position = begin + 16 * lane; position + 16 <= end; position += 16 * WARP) {
      const uint4 flags = *reinterpret_cast<const uint4*>(locate(call.mask, position));
      own.count += nonzero_bytes(flags.x) + nonzero_bytes(flags.y) + nonzero_bytes(flags.z) +
                   nonzero_bytes(flags.w);
    }
    begin = end - (end - begin) % 16;
  }
  own.weight = own.count;

  Sums singles = {};
  for (i64 position = begin + lane; position < end; position += WARP) {
    const int label = label_of(call, position);
    singles.count_position(call, position, label);
    if (call.labels) call.labels[position] = label;
  }
  own += singles;
  return own;
}

// Stores what turns a sequence's sum into its mean. Returns its share of the divisor.
DEVICE double close_sequence(const Call& call, i64 sequence, double weight) {
  call.sequence_scales[sequence] = reciprocal_or_zero(weight);
  return is_out_of_range(call, weight) ? not_a_number() : weight != 0;
}

// A warp takes one piece of one sequence at a time. Without sequence_mean, all is one sequence.
extern "C" __global__ void __launch_bounds__(MAX_THREADS) count(const __grid_constant__ Call call) {
  const int lane = threadIdx.x % WARP, warps = blockDim.x / WARP, pieces = call.counting_pieces;
  const i64 length = call.sequence_length, sequences = call.positions / length;
  const i64 piece_length = call.counting_chunk;
  const bool splits_sequences = call.sequence_scales && pieces > 1;
  double* const piece_weights = static_cast<double*>(call.piece_results);

  Partial own = {};
  for (i64 item = blockIdx.x * warps + threadIdx.x / WARP; item < sequences * pieces;
       item += gridDim.x * warps) {
    const i64 sequence = item / pieces, offset = min(item % pieces * piece_length, length);
    const i64 start = sequence * length;
    const Partial piece =
        count_range(call, start + offset, start + min(offset + piece_length, length), lane);
    own.count += piece.count, own.invalid += piece.invalid;
    const double weight = group_reduce(piece.weight, WARP);
    if (lane != 0) continue;
    if (splits_sequences)
      piece_weights[item] = weight;
    else
      own.weight += call.sequence_scales ? close_sequence(call, sequence, weight) : weight;
  }
  own = block_sums(own);
  if (!gather_in_last_block(call, own)) return;

  for (i64 sequence = threadIdx.x; splits_sequences && sequence < sequences;
       sequence += blockDim.x) {
    double weight = 0;
    for (int i = 0; i < pieces; i++) weight += piece_weights[sequence * pieces + i];
    own.weight += close_sequence(call, sequence, weight);
  }
  write_summary(call, own);
}
