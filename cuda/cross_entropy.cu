// Masked cross-entropy and its gradient, for long contiguous rows: a language model's logits.
//
// Memory is the limit, so the kernel moves as little as it can. A masked row is not read at all.
// A kept row is read once, in 16-byte vectors, and waits on the chip while its softmax is summed.
//
// One block takes one row. Thread t owns vectors t, t + THREADS, t + 2 * THREADS and so on: one in
// each "round". It keeps them where no other thread looks, so the loops need no barriers:
//
//   round:   0 ... cached - 1      cached ... rounds - HELD - 1      rounds - HELD ... rounds - 1
//   kept in: shared memory         nowhere: read again, from L2      registers
//
// On an H100 the middle part is empty up to 155,000 bfloat16 classes.
//
// Reads:  input (rows, classes), target, mask, sample_weight, class_weight, upstream
// Writes: summary, values, saved_rows (which a backward pass reads instead), gradient
// Python defines these before the file is compiled:
//   STORAGE, FORMULA, GRADIENT   the input's type, the loss, and whether a gradient is written
//   THREADS       in a block; MAX_THREADS is how many must fit a multiprocessor
//   HELD, AHEAD   vectors that a thread holds in registers, and has on their way to the cache
//   SHIFTED       whether a row and its gradient may start at different places in a vector
#include "include/partition.cuh"
#include "include/softmax.cuh"

// A thread's share of one row.
struct RowShare {
  const Call& call;
  Partition parts;         // the row's aligned vectors, and the few single elements beside them
  const Vector<>* source;  // this thread's first vector
  int rounds, cached;
  Vector<> held[HELD] = {};

  DEVICE RowShare(const Call& call, const char* logits, int label)
      : call(call), parts(logits, true, 0, call.classes, label) {
    source = reinterpret_cast<const Vector<>*>(logits + parts.head * SIZE) + threadIdx.x;
    rounds = (parts.vectors + THREADS - 1) / THREADS;
    cached = GRADIENT ? max(0, min(rounds - HELD, int(call.thread_cache_bytes) / 16)) : 0;
  }

  DEVICE int index(int round) const { return round * THREADS + threadIdx.x; }
  DEVICE bool has(int round) const { return parts.has_vector(index(round)); }
  DEVICE Vector<>& slot(int round) const { return shared_vectors()[index(round)]; }

  DEVICE void add(Statistics& found, int round, Vector<> stored) const {
    found.add({call, stored}, parts.is_before_label(index(round)));
  }

  DEVICE void fetch_into_cache(int round) const {
    if (round < cached && has(round)) copy_async(&slot(round), source + round * THREADS);
    commit_copies();
  }

  // All HELD loads are issued before the first is used, so they wait for memory together.
  DEVICE void fetch_into_registers(int first) {
#pragma unroll
    for (int k = 0, round = first; k < HELD; k++, round++)
      held[k] = round >= cached && has(round) ? Vector<>(source[round * THREADS]) : Vector<>{};
  }

  // The first pass: the maximum and the sum of exponentials, rescaled whenever the maximum rises.
  DEVICE void scan(Statistics& found) {
    for (int round = 0; round < AHEAD; round++) fetch_into_cache(round);
#pragma unroll 1
    for (int round = 0; round < cached; round++) {
      fetch_into_cache(round + AHEAD);
      await_copies<AHEAD>();
      if (has(round)) add(found, round, slot(round));
    }
    // The batches end with the row, so that the last one, which stays, is a full one.
    int first = rounds - (rounds - cached - 1) / HELD * HELD - HELD;
#pragma unroll 1
    do {
      fetch_into_registers(first);
#pragma unroll
      for (int k = 0; k < HELD; k++)
        if (first + k >= cached && has(first + k)) add(found, first + k, held[k]);
    } while ((first += HELD) < rounds);
  }

  DEVICE void write(char* gradient, int round, const Vector<>& values) const {
    char* const to = gradient + (parts.head * SIZE + threadIdx.x * 16) + round * i64(THREADS * 16);
    if (SHIFTED)
      store_shifted(to, values, parts.has_vector(index(round) - 1), has(round),
                    parts.has_vector(index(round) + 1));
    else if (has(round))
      store_evict_first(to, values);
  }

  // The second pass goes backwards: what was read last is the most likely to be in L2 still.
  DEVICE void write_gradient(char* gradient, const RowGradient& grad, bool was_scanned) {
#pragma unroll 1
    for (int first = rounds - HELD; first + HELD > cached; first -= HELD) {
      if (!was_scanned || first < rounds - HELD) fetch_into_registers(first);
#pragma unroll
      for (int k = 0; k < HELD; k++)
        if (first + k >= cached) write(gradient, first + k, grad.at(call, held[k]));
    }
#pragma unroll 2
    for (int round = 0; round < cached; round++)
      write(gradient, round, grad.at(call, has(round) ? Vector<>(slot(round)) : Vector<>{}));
  }
};

struct Single {
  int index;
  Element stored;
};

extern "C" __global__ void __launch_bounds__(THREADS, MAX_THREADS / THREADS)
    cross_entropy(const __grid_constant__ Call call) {
  // In shared memory these leave the registers to the row. Only thread 0 adds to the sums.
  __shared__ Single singles[WARP];
  __shared__ Sums sums;
  __shared__ Real scale;
  if (threadIdx.x == 0) sums = {}, scale = GRADIENT ? gradient_scale(call) : 0;
  __syncthreads();

  for (i64 row = blockIdx.x; row < call.positions; row += gridDim.x) {
    const int label = label_of(call, row);  // from the target, the mask and the weight
    if (threadIdx.x == 0) sums.count_position(call, row, label);
    if (label < 0) {  // masked, or bad data: the logits are not read
      conclude_row(call, row, label, {}, threadIdx.x == 0, sums);
      if (GRADIENT)
        fill_row(locate(call.gradient, row), SIZE, 0, call.classes, threadIdx.x, THREADS,
                 label == MASKED ? 0 : not_a_number());
      continue;
    }

    // The row's unaligned ends and the label's vector are taken singly, one element a thread.
    const char* logits = locate(call.input, row);
    RowShare share(call, logits, label);
    const bool has_single = threadIdx.x < share.parts.singles();
    Single& single = singles[threadIdx.x % WARP];
    if (has_single) single.index = share.parts.single(threadIdx.x);
    if (has_single) single.stored = reinterpret_cast<const Element*>(logits)[single.index];

    Saved saved;
    if (has_saved_rows(call)) {  // a backward pass
      saved = saved_row(call, row, label);
    } else {
      Statistics found;
      share.scan(found);
      if (has_single) found.add(logit_of(call, single.stored), 1, single.index - label);
      found.merge_group(THREADS);  // now every thread has the statistics of the whole row
      saved = conclude_row(call, row, label, found, threadIdx.x == 0, sums);
    }
    if (!GRADIENT) continue;

    const RowGradient grad = row_gradient(call, row, saved, scale);
    char* const gradient = locate(call.gradient, row);
    if (has_single)
      store(gradient + i64(single.index) * SIZE,
            grad.at(logit_of(call, single.stored), 1, single.index == label));
    share.write_gradient(gradient, grad, !has_saved_rows(call));
  }
  call.is_backward ? finish_backward(call) : finish(call, threadIdx.x == 0 ? sums : Sums{});
}
