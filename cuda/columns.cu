// The softmax kernel for images (NCHW), with labels. A thread owns PIXELS adjacent pixels and walks
// over the classes, so a warp's accesses are contiguous without a transpose.
//
// If CACHED, a thread first copies all its logits to slots of its own in shared memory, and so
// reads them once. Otherwise each pass reads them, BATCH classes at a time.
//
// Reads:  input, target, mask, sample_weight, class_weight, upstream
// Writes: summary, values, saved_rows (which a backward pass reads instead), gradient
#include "include/softmax.cuh"
#include "include/transfers.cuh"

using Pixels = Vector<PIXELS>;

DEVICE Pixels& slot(int j) {
  return reinterpret_cast<Pixels*>(shared_memory)[j * THREADS + threadIdx.x];
}

DEVICE void fetch_into_cache(const Call& call, const char* logits) {
#pragma unroll BATCH
  for (int j = 0; j < int(call.classes); j++, logits += call.input.step)
    copy_async(&slot(j), reinterpret_cast<const Pixels*>(logits));
  commit_copies();
  await_copies<0>();
}

// The loads of a batch are issued together. What is not read is 0.
DEVICE void fetch_batch(const Call& call, const char* logits, int first, int end, Pixels* batch) {
#pragma unroll
  for (int k = 0, j = first; k < BATCH; k++, j++)
    batch[k] = j >= end ? Pixels{}
               : CACHED ? slot(j)
                        : vector_at<PIXELS>(logits + j * call.input.step);
}

DEVICE void scan(const Call& call, const char* logits, const int* labels, Statistics* found) {
  const int classes = call.classes;
#pragma unroll 1
  for (int first = 0; first < classes; first += BATCH) {
    Pixels batch[BATCH];
    Real x[BATCH][PIXELS], weights[BATCH];
    fetch_batch(call, logits, first, classes, batch);
#pragma unroll
    for (int k = 0; k < BATCH; k++) {
      const Logits<PIXELS> logits(call, batch[k]);
#pragma unroll
      for (int i = 0; i < PIXELS; i++)
        x[k][i] = first + k < classes ? logits.values[i] : -infinity();
      weights[k] = weight_of_class(call, min(first + k, classes - 1));
    }
#pragma unroll
    for (int i = 0; i < PIXELS; i++) {
      Real largest = x[0][i];
#pragma unroll
      for (int k = 1; k < BATCH; k++) largest = fmax(largest, x[k][i]);
      found[i].raise_maximum(largest);
      Statistics own = {found[i].maximum};
#pragma unroll
      for (int k = 0; k < BATCH; k++)
        if (!WEIGHS_CLASSES || first + k < classes)
          own.add_below(x[k][i], weights[k], first + k - labels[i]);
      found[i].add_sums(own, Add{});
    }
  }
}

DEVICE void write_gradient(const Call& call, i64 position, bool any_kept, const int* labels,
                           const RowGradient* grads) {
  const int classes = call.classes;
  const char* logits = locate(call.input, position);
  char* gradient = locate(call.gradient, position);
#pragma unroll 1
  for (int first = 0; first < classes; first += BATCH) {
    Pixels batch[BATCH];
    fetch_batch(call, logits, first, any_kept ? classes : 0, batch);
#pragma unroll
    for (int k = 0, j = first; k < BATCH; k++, j++) {
      if (j >= classes) continue;
      Real x[PIXELS];
      const Logits<PIXELS> logits(call, batch[k]);
      const Real weight = weight_of_class(call, j);
#pragma unroll
      for (int i = 0; i < PIXELS; i++)
        x[i] = labels[i] == MASKED ? 0 : grads[i].at(logits, i, weight, j == labels[i]);
      store_vector<PIXELS>(gradient + j * call.gradient.step, x);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MAX_THREADS / THREADS)
    columns(const __grid_constant__ Call call) {
  const Real scale = GRADIENT ? gradient_scale(call) : 0;
  Sums sums = {};
  for (i64 position = (i64(blockIdx.x) * THREADS + threadIdx.x) * PIXELS; position < call.positions;
       position += i64(gridDim.x) * THREADS * PIXELS) {
    int labels[PIXELS];
    bool any_kept = false;
#pragma unroll
    for (int i = 0; i < PIXELS; i++) {
      labels[i] = label_of(call, position + i), any_kept |= labels[i] >= 0;
      sums.count_position(call, position + i, labels[i]);
    }

    Statistics found[PIXELS];
    const char* logits = locate(call.input, position);
    if (any_kept && CACHED) fetch_into_cache(call, logits);
    if (any_kept && !has_saved_rows(call)) scan(call, logits, labels, found);

    RowGradient grads[PIXELS];
#pragma unroll
    for (int i = 0; i < PIXELS; i++) {
      const i64 row = position + i;
      const Saved saved = has_saved_rows(call)
                              ? saved_row(call, row, labels[i])
                              : conclude_row(call, row, labels[i], found[i], true, sums);
      grads[i] = {not_a_number(), not_a_number()};  // for bad data
      if (GRADIENT && labels[i] >= 0) grads[i] = row_gradient(call, row, saved, scale);
    }
    if (GRADIENT) write_gradient(call, position, any_kept, labels, grads);
  }
  call.is_backward ? finish_backward(call) : finish(call, block_sums(sums));
}
