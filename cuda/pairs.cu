// The kernel for two rows at once: a student's and a teacher's logits, or two vectors' cosine.
//
// A group of threads takes one pair, and a thread WIDTH adjacent classes at a time. Those move as
// one vector where they can. A thread keeps its first vectors in shared memory for the later
// passes.
#include "arrays/transfers.cuh"
#include "backends/pairs.cuh"
#include "backends/partition.cuh"

struct Classes {
  Logits<> x, y;
};

struct PairView {
  const Call& call;
  const char *input, *target, *flags;
  int first, end, stride;  // this thread's classes; the first may lie before the row

  DEVICE PairView(const Call& call, i64 row, bool is_kept, int lane)
      : call(call),
        input(locate(call.input, row)),
        target(locate(call.target, row)),
        flags(MASKS_CLASSES ? locate(call.class_mask, row) : nullptr),
        first(lane * WIDTH - (call.input.step == SIZE ? int(u64(input) % 16) / SIZE : 0)),
        end(is_kept ? call.classes : -WIDTH),
        stride(call.group * WIDTH) {}

  DEVICE bool is_vector(const Operand& operand, const char* row, int j) const {
    const bool is_inside = j >= 0 && j + WIDTH <= end;
    return is_inside && operand.step == SIZE && operand.kind == Storage::KIND &&
           u64(row + i64(j) * SIZE) % 16 == 0;
  }

  DEVICE void read(const Operand& operand, const char* row, int j, int slot, bool is_first_pass,
                   Real* out) const {
    if (is_vector(operand, row, j)) {
      Vector<>* const cached =
          reinterpret_cast<Vector<>*>(shared_memory) + slot * blockDim.x + threadIdx.x;
      const bool fits = slot < int(call.cache_bytes) / 16;
      Vector<> stored;
      if (fits && !is_first_pass)
        stored = *cached;
      else
        stored = vector_at(row + i64(j) * SIZE);
      if (fits && is_first_pass) *cached = stored;
      return stored.unpack(out);
    }
#pragma unroll
    for (int i = 0; i < WIDTH; i++, j++)
      out[i] = u32(j) < u32(end) ? load_real(operand, row + j * operand.step) : 0;
  }

  DEVICE Classes classes_at(int j, int round, bool is_first_pass) const {
    Classes both;
    read(call.input, input, j, 2 * round, is_first_pass, both.x.values);
    read(call.target, target, j, 2 * round + 1, is_first_pass, both.y.values);
    both.x.transform<TRANSFORM>(call, 0), both.y.transform<TEACHER_TRANSFORM>(call, 2);
#pragma unroll
    for (int i = 0; i < WIDTH && PAIRING != COSINE; i++, j++)
      if (u32(j) >= u32(end) || (MASKS_CLASSES && !allows(call.class_mask, flags, j)))
        both.x.exclude(i), both.y.exclude(i);
    return both;
  }

  DEVICE Moments scan() const {
    Moments found;
#pragma unroll 1
    for (int j = first, round = 0; j < end; j += stride, round++) {
      const auto [x, y] = classes_at(j, round, true);
      Real largest_x = x.values[0], largest_y = y.values[0];
#pragma unroll
      for (int i = 1; i < WIDTH; i++)
        largest_x = fmax(largest_x, x.values[i]), largest_y = fmax(largest_y, y.values[i]);
      found.raise_maxima(largest_x, largest_y);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) found.add(x.values[i], y.values[i]);
    }
    found.merge_group(call.group);
    return found;
  }

  DEVICE Divergences scan_mixture(const PairSlope& slope, Real beta) const {
    Real student = 0, teacher = 0, s;
#pragma unroll 1
    for (int j = first, round = 0; j < end; j += stride, round++) {
      const auto [x, y] = classes_at(j, round, false);
#pragma unroll
      for (int i = 0; i < WIDTH; i++) {
        const Divergences terms = slope.from_mixture(x.values[i], y.values[i], beta, s);
        student += terms.student, teacher += terms.teacher;
      }
    }
    return {group_reduce(student, call.group), group_reduce(teacher, call.group)};
  }

  DEVICE void write_gradient(char* gradient, const PairSlope& slope, Real beta, Real gain) const {
#pragma unroll 1
    for (int j = first, round = 0; j < end; j += stride, round++) {
      auto [x, y] = classes_at(j, round, has_saved_slopes(call));
#pragma unroll
      for (int i = 0; i < WIDTH; i++)
        x.values[i] = x.chain(i, gain * slope.at(x.values[i], y.values[i], beta));
      if (is_vector(call.gradient, gradient, j)) {
        store_evict_first(gradient + i64(j) * SIZE, Vector<>::pack(x.values));
        continue;
      }
#pragma unroll
      for (int i = 0; i < WIDTH; i++)
        if (u32(j + i) < u32(end)) store(gradient + (j + i) * call.gradient.step, x.values[i]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS) pairs(const __grid_constant__ Call call) {
  const int group = call.group, groups = blockDim.x / group, lane = threadIdx.x % group;
  const Real beta = parameter_of(call, 1);
  PairSlope* const saved = static_cast<PairSlope*>(call.slopes);
  Sums sums = {};

  // The groups of a warp shuffle together, so one without work goes along with an empty range.
  for (i64 first = i64(blockIdx.x) * groups; first < call.positions;
       first += i64(gridDim.x) * groups) {
    const i64 row = min(first + threadIdx.x / group, call.positions - 1);
    const bool has_row = row == first + threadIdx.x / group;
    int label = has_row ? label_of(call, row) : MASKED;
    if (!allowed_classes(call, row, label >= 0, lane, group) && label >= 0) label = BAD;
    const PairView view(call, row, label >= 0, lane);

    PairSlope slope = {};
    if (has_saved_slopes(call)) {
      slope = saved[row];
    } else {
      Real loss = slope.conclude(view.scan(), parameter_of(call, 0));
      if (PAIRING == JENSEN_SHANNON) {
        const Divergences found = view.scan_mixture(slope, beta);
        loss = beta * found.teacher + (1 - beta) * found.student, slope.centre = found.student;
      }
      if (has_row && lane == 0 && !call.is_backward) {
        loss = label >= 0 ? row_weight(call, row) * loss : label == BAD ? not_a_number() : 0;
        sums.total += loss, sums.count_position(call, row, label);
        if (call.values) static_cast<Real*>(call.values)[row] = loss;
        if (saved) saved[row] = slope;
      }
    }
    if (!GRADIENT || !has_row) continue;

    char* const gradient = locate(call.gradient, row);
    if (label >= 0)
      view.write_gradient(
          gradient, slope, beta,
          row_weight(call, row) * gradient_scale(call) * real_or(call.upstream, row, Real(1)));
    else
      fill_row(gradient, call.gradient.step, 0, call.classes, lane, group,
               label == BAD ? not_a_number() : 0);
  }
  if (!call.is_backward) finish(call, sums);
}
