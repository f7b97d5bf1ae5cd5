// The kernel for two rows at once: a student's and a teacher's logits, or two vectors' cosine.
//
// A group of threads takes one pair, and a thread WIDTH adjacent classes at a time. Those move as
// one vector where they can, and a thread fetches those of ROUNDS rounds before it uses the first.
// It keeps its first vectors in shared memory for the later passes.
//
// Reads:  input, target, mask, sample_weight, class_mask, upstream
// Writes: summary, values, saved_rows (which a backward pass reads instead), gradient
#include "include/pairs.cuh"
#include "include/partition.cuh"
#include "include/transfers.cuh"

// One row, as a thread sees it.
struct RowOf {
  const Operand& operand;
  char* start;
  int vectors_end;  // a vector may start at a class below `vectors_end`

  DEVICE RowOf(const Operand& operand, i64 row, int first, int end)
      : operand(operand), start(locate(operand, row)) {
    const bool is_aligned = u64(start + first * SIZE) % 16 == 0;
    const bool has_vectors = is_aligned && operand.step == SIZE && operand.kind == Storage::KIND;
    vectors_end = has_vectors ? max(end - WIDTH + 1, 0) : 0;
  }

  DEVICE bool is_vector(int j) const { return u32(j) < u32(vectors_end); }
};

struct PairView {
  const Call& call;
  const char* flags;
  int first, end, stride;  // this thread's classes; the first may lie before the row
  RowOf input, target;

  DEVICE PairView(const Call& call, i64 row, bool is_kept, int lane)
      : call(call),
        flags(MASKS_CLASSES ? locate(call.class_mask, row) : nullptr),
        first(lane * WIDTH -
              (call.input.step == SIZE) * int(u64(locate(call.input, row)) % 16) / SIZE),
        end(is_kept ? call.classes : -WIDTH),
        stride(call.group * WIDTH),
        input(call.input, row, first, end),
        target(call.target, row, first, end) {}

  DEVICE bool fits(int slot) const { return slot < int(call.thread_cache_bytes) / 16; }

  DEVICE Vector<> fetch(const RowOf& row, int j, int slot, bool is_first_pass) const {
    const bool is_needed = row.is_vector(j) & (is_first_pass | !fits(slot));
    return is_needed ? vector_at(row.start + i64(j) * SIZE) : Vector<>{};
  }

  DEVICE void read(const RowOf& row, int j, int slot, bool is_first_pass, Vector<> fetched,
                   Real* out) const {
    if (row.is_vector(j)) {
      Vector<>& cached = shared_vectors()[slot * blockDim.x + threadIdx.x];
      if (fits(slot) && is_first_pass) cached = fetched;
      if (fits(slot) && !is_first_pass) fetched = cached;
      return fetched.unpack(out);
    }
#pragma unroll
    for (int i = 0; i < WIDTH; i++, j++)
      out[i] = u32(j) < u32(end) ? load_real(row.operand, row.start + j * row.operand.step) : 0;
  }

  // Calls `visit(j, x, y)` for each of this thread's runs of WIDTH classes.
  template <class Visit>
  DEVICE void for_each(bool is_first_pass, Visit visit) const {
#pragma unroll 1
    for (int begin = first, slot = 0; begin < end; begin += ROUNDS * stride) {
      Vector<> fetched[ROUNDS][2];
#pragma unroll
      for (int k = 0, j = begin; k < ROUNDS; k++, j += stride) {
        fetched[k][0] = fetch(input, j, slot + 2 * k, is_first_pass);
        fetched[k][1] = fetch(target, j, slot + 2 * k + 1, is_first_pass);
      }
#pragma unroll
      for (int k = 0, j = begin; k < ROUNDS; k++, j += stride, slot += 2) {
        if (j >= end) return;
        Logits<> x, y;
        read(input, j, slot, is_first_pass, fetched[k][0], x.values);
        read(target, j, slot + 1, is_first_pass, fetched[k][1], y.values);
        x.transform<TRANSFORM>(call, 0), y.transform<TEACHER_TRANSFORM>(call, 2);
#pragma unroll
        for (int i = 0; i < WIDTH && PAIRING != COSINE; i++)
          if (u32(j + i) >= u32(end) || (MASKS_CLASSES && !allows(call.class_mask, flags, j + i)))
            x.exclude(i), y.exclude(i);
        visit(j, x, y);
      }
    }
  }

  DEVICE Moments scan() const {
    Moments found;
    for_each(true, [&](int, const Logits<>& x, const Logits<>& y) {
      Real largest_x = x.values[0], largest_y = y.values[0];
#pragma unroll
      for (int i = 1; i < WIDTH; i++)
        largest_x = fmax(largest_x, x.values[i]), largest_y = fmax(largest_y, y.values[i]);
      found.raise_maxima(largest_x, largest_y);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) found.add(x.values[i], y.values[i]);
    });
    found.merge_group(call.group);
    return found;
  }

  DEVICE Divergences scan_mixture(const PairGradient& pair, Real beta) const {
    Real student = 0, teacher = 0, s;
    for_each(false, [&](int, const Logits<>& x, const Logits<>& y) {
#pragma unroll
      for (int i = 0; i < WIDTH; i++) {
        const Divergences terms = pair.from_mixture(x.values[i], y.values[i], beta, s);
        student += terms.student, teacher += terms.teacher;
      }
    });
    return {group_reduce(student, call.group), group_reduce(teacher, call.group)};
  }

  // Returns the loss, and leaves in `pair` what its gradient needs.
  DEVICE Real evaluate(PairGradient& pair, Real beta) const {
    const Real loss = pair.conclude(scan(), parameter_of(call, 0));
    return PAIRING == JENSEN_SHANNON ? pair.mix(scan_mixture(pair, beta), beta) : loss;
  }

  DEVICE void write_gradient(i64 row, const PairGradient& pair, Real beta, Real grad_factor) const {
    const RowOf out(call.gradient, row, first, end);
    for_each(has_saved_rows(call), [&](int j, const Logits<>& x, const Logits<>& y) {
      Real values[WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; i++)
        values[i] = x.chain(i, grad_factor * pair.at(x.values[i], y.values[i], beta));
      if (out.is_vector(j))
        return store_evict_first(out.start + i64(j) * SIZE, Vector<>::pack(values));
#pragma unroll
      for (int i = 0; i < WIDTH; i++)
        if (u32(j + i) < u32(end)) store(out.start + (j + i) * call.gradient.step, values[i]);
    });
  }
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
    pairs(const __grid_constant__ Call call) {
  const int group = call.group, groups = blockDim.x / group, lane = threadIdx.x % group;
  const Real beta = parameter_of(call, 1);
  Sums sums = {};

  // The groups of a warp shuffle together, so one without work goes along with an empty range.
  for (i64 first = i64(blockIdx.x) * groups; first < call.positions;
       first += i64(gridDim.x) * groups) {
    const i64 row = min(first + threadIdx.x / group, call.positions - 1);
    const bool has_row = row == first + threadIdx.x / group;
    int label = has_row ? label_of(call, row) : MASKED;
    if (!allowed_classes(call, row, label >= 0, lane, group) && label >= 0) label = BAD;
    const PairView view(call, row, label >= 0, lane);

    PairGradient pair = {};
    if (has_saved_rows(call)) {
      pair = static_cast<const PairGradient*>(call.saved_rows)[row];
    } else {
      const Real loss = any_in_warp(label >= 0) ? view.evaluate(pair, beta) : 0;
      if (has_row && lane == 0) {
        sums.count_position(call, row, label);
        record_pair(call, row, label, loss, pair, sums);
      }
    }
    if (!GRADIENT || !has_row) continue;

    if (label >= 0) {
      view.write_gradient(row, pair, beta, grad_factor_of(call, row, gradient_scale(call)));
    } else {
      fill_row(locate(call.gradient, row), call.gradient.step, 0, call.classes, lane, group,
               label == BAD ? not_a_number() : 0);
    }
  }
  call.is_backward ? finish_backward(call) : finish(call, block_sums(sums));
}
