// Dice with a softmax, with no one-hot array and no stored probabilities. The first pass adds up
// each class's TP, FP and FN. The second, with GRADIENT, gets the gradients of those sums.
//
// A block takes a tile of pixels, and GROUP threads take each pixel's softmax in shared memory. To
// add up, the threads change roles: each takes one class, over a slice of the tile's pixels. So the
// threads exchange no sums until the block has finished its piece of a sample.
//
// Reads:  input, target, mask, sample_weight; with GRADIENT, table_gradient
// Writes: summary and piece_results; with GRADIENT, only gradient
#include "include/softmax.cuh"
#include "include/transfers.cuh"

constexpr int PIXELS = THREADS / GROUP;

// What a pixel adds to the sums: its FP times `term[j]` to each class, and the rest to its label.
struct Pixel {
  Real adds[DICE_FIELDS];
  int label;
};

// Shared memory holds the Pixels, then each pixel's terms, and then the sums if they fit.
DEVICE Pixel* pixels() { return reinterpret_cast<Pixel*>(shared_memory); }
DEVICE Real* terms_of(const Call& call, int pixel) {
  return reinterpret_cast<Real*>(shared_memory + PIXELS * sizeof(Pixel) +
                                 pixel * int(call.group_cache_bytes));
}

struct Softmax {
  Real reciprocal, p, q, nll;  // p is the label's probability, and q the others'
  Real rest;                   // the sum of their p[j] * of_fp[j]
};

// If IS_PACKED, the rows lie side by side, so a warp moves those of its lanes as one run. This
// calls `visit(place in the terms, place in the operand)` for each class of each row that
// `is_wanted`.
template <class Visit>
DEVICE void for_warps_rows(const Call& call, const Operand& operand, i64 position, bool is_wanted,
                           Visit visit) {
  const u32 classes = call.classes, wanted = __ballot_sync(WHOLE_WARP, is_wanted);
  const int lane = threadIdx.x % WARP, first = (threadIdx.x - lane) / GROUP;
  char* const run = operand.address + (position - lane / GROUP) * classes * SIZE;
  __syncwarp();
  for (u32 i = lane; i < WARP / GROUP * classes; i += WARP)
    if (wanted >> i / classes * GROUP & 1)
      visit(terms_of(call, first + i / classes)[i % classes], run + i * SIZE);
  __syncwarp();
}

// Leaves exp(x[j] - maximum) in the pixel's terms, and 0 at the label. The whole warp must call
// this. A pixel that is not kept reads nothing.
DEVICE Softmax softmax_at(const Call& call, i64 position, int label, const Real* of_fp) {
  const int lane = threadIdx.x % GROUP, classes = label >= 0 ? call.classes : 0;
  Real* const terms = terms_of(call, threadIdx.x / GROUP);
  const char* logit = locate(call.input, position) + lane * call.input.step;
  Real maximum = -LARGEST, label_logit = 0, others = 0, rest = 0;
  if (IS_PACKED)
    for_warps_rows(call, call.input, position, label >= 0,
                   [](Real& term, const char* stored) { term = load(stored); });
#pragma unroll 8
  for (int j = lane; !IS_PACKED && j < classes; j += GROUP, logit += GROUP * call.input.step)
    if constexpr (SIZE == 2)  // which is too small for an asynchronous copy
      maximum = fmax(maximum, terms[j] = load(logit));
    else
      copy_async(terms + j, reinterpret_cast<const Real*>(logit));
  commit_copies();
  await_copies<0>();
#pragma unroll 8
  for (int j = lane; (IS_PACKED || SIZE > 2) && j < classes; j += GROUP)
    maximum = fmax(maximum, terms[j]);
  if (label >= 0 && label % GROUP == lane) label_logit = terms[label], terms[label] = -infinity();
  maximum = group_reduce(maximum, GROUP, Maximum{});
#pragma unroll 8
  for (int j = lane; j < classes; j += GROUP) {
    others += terms[j] = exp_nonpositive(terms[j] - maximum);
    if (GRADIENT) rest = fma(terms[j], of_fp[j], rest);
  }
  others = group_reduce(others, GROUP), rest = group_reduce(rest, GROUP);
  const Real below_max = maximum - group_reduce(label_logit, GROUP),
             own = exp_nonpositive(-below_max);
  const Real reciprocal = 1 / (others + own);
  return {reciprocal, own * reciprocal, others * reciprocal, below_max + log1p(others + (own - 1)),
          rest * reciprocal};
}

DEVICE void write_gradient(const Call& call, i64 position, bool exists, int label, const Real* of) {
  const int lane = threadIdx.x % GROUP, classes = call.classes;
  const Real* of_fp = of + FP * classes;
  Real* const terms = terms_of(call, threadIdx.x / GROUP);
  const Softmax s = softmax_at(call, position, label, of_fp);
  // A pixel that is not kept joins the others' stores, with zeros or NaN.
  Real grad_factor = 0, offset = label == BAD ? not_a_number() : 0, at_label = offset;
  if (label >= 0) {
    const Real weight = row_weight(call, position), of_cost = of[CROSS_ENTROPY * classes + label];
    const Real of_p = of[TP * classes + label] - of[FN * classes + label];
    grad_factor = weight * s.reciprocal, offset = grad_factor * (of_cost - s.rest - s.p * of_p);
    at_label = weight * (s.p * (of_p * s.q - s.rest) - of_cost * s.q);
  }
  const i64 step = GROUP * call.gradient.step;
  char* gradient = locate(call.gradient, position) + lane * call.gradient.step;
  const int end = exists ? classes : 0;
#pragma unroll 1
  for (int j = lane; label < 0 && j < end; j += GROUP) terms[j] = 0;
#pragma unroll 8
  for (int j = lane, left = label - lane; j < end; j += GROUP, left -= GROUP, gradient += step) {
    const Real factor = fma(grad_factor, label < 0 ? 0 : of_fp[j], offset);
    const Real x = left == 0 ? at_label : terms[j] * factor;
    IS_PACKED ? void(terms[j] = x) : store(gradient, x);
  }
  if (IS_PACKED)
    for_warps_rows(call, call.gradient, position, exists,
                   [](Real& x, char* stored) { store(stored, x); });
}

DEVICE void describe_pixel(const Call& call, i64 position, int label) {
  const int lane = threadIdx.x % GROUP, own = threadIdx.x / GROUP;
  const Softmax s = softmax_at(call, position, label, nullptr);
  if (label < 0)
    for (int j = lane; j < call.classes; j += GROUP) terms_of(call, own)[j] = 0;
  if (lane != 0) return;
  const Real none = label == BAD ? not_a_number() : 0;
  pixels()[own] = {{none, none, none, none, none}};
  if (label < 0) return;
  const Real w = row_weight(call, position);
  pixels()[own] = {{w * s.p, w * s.reciprocal, w * s.q, w * s.nll, w}, label};
}

// `sums` has DICE_FIELDS fields of (slices, classes). Each entry belongs to one thread.
DEVICE void add_tile(const Call& call, int slices, double* sums) {
  const int classes = call.classes, entries = slices * classes;
  for (int entry = threadIdx.x; entry < entries; entry += THREADS) {
    const int slice = u32(entry) / u32(classes), j = entry - slice * classes;
    Real sum = 0;
#pragma unroll 4
    for (int i = slice; i < PIXELS; i += slices)
      sum = fma(pixels()[i].adds[FP], terms_of(call, i)[j], sum);
    sums[FP * entries + entry] += sum;
  }
  // The other fields take one addition for each pixel, so a thread takes all of a slice's classes.
  for (int own = threadIdx.x; own < DICE_FIELDS * slices; own += THREADS) {
    const int field = own % DICE_FIELDS, slice = own / DICE_FIELDS;
#pragma unroll 1
    for (int i = slice; field != FP && i < PIXELS; i += slices)
      sums[field * entries + slice * classes + pixels()[i].label] += pixels()[i].adds[field];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) dice(const __grid_constant__ Call call) {
  const int classes = call.classes, slices = call.slices, entries = slices * classes;
  const i64 length = call.sequence_length, size = DICE_FIELDS * classes;
  Sums counted = {};
  for (i64 part = blockIdx.x; part < call.samples * call.pieces; part += gridDim.x) {
    const i64 sample = part / call.pieces;  // of which this part is a piece
    const i64 begin = sample * length + part % call.pieces * call.chunk;
    const i64 end = min(begin + call.chunk, (sample + 1) * length);
    double* const table = static_cast<double*>(call.piece_results) + part * size;
    double* const sums =
        call.sums_on_chip ? reinterpret_cast<double*>(terms_of(call, PIXELS)) : table;
    for (int i = threadIdx.x; !GRADIENT && i < DICE_FIELDS * entries; i += THREADS) sums[i] = 0;

    for (i64 start = begin; start < end; start += PIXELS) {
      const i64 position = start + threadIdx.x / GROUP;
      const int label = position < end ? label_of(call, position) : MASKED;
      if (GRADIENT) {
        write_gradient(call, position, position < end, label,
                       static_cast<const Real*>(call.table_gradient) + sample * size);
        continue;
      }
      if (threadIdx.x % GROUP == 0) counted.count_position(call, position, label);
      describe_pixel(call, position, label);
      __syncthreads();
      add_tile(call, slices, sums);
      __syncthreads();
    }
    if (GRADIENT || !call.sums_on_chip) continue;

    for (int i = threadIdx.x; i < size; i += THREADS) {
      double sum = 0;
      for (int slice = 0; slice < slices; slice++)
        sum += sums[i / classes * entries + slice * classes + i % classes];
      table[i] = sum;
    }
    __syncthreads();
  }
  GRADIENT ? finish_backward(call) : finish(call, block_sums(counted));
}
