// A team's two passes over the classes of one row: the statistics, and the gradient.
#pragma once
#include "partition.cuh"
#include "softmax.cuh"

template <class Formula, class T>
struct RowView {
  using Real = typename T::Real;
  static constexpr int N = WIDTH<T>;
  // Vectors for each rescaling. More than 16 elements would not fit 64 registers.
  static constexpr int BATCH = Formula::WEIGHS_CLASSES || SIZE<T> == 8 ? 1 : 16 / N;

  const Call& call;
  const Operand& weights;  // the soft targets or the class weights
  const char *logits, *row_weights;
  int lane, team, label, begin, end;
  // The first classes of the row are kept in shared memory, at the alignment that they had.
  char* cache = nullptr;
  int cached = 0;

  DEVICE RowView(const Call& call, i64 row, int label, int begin, int end)
      : call(call),
        weights(Formula::IS_SOFT ? call.target : call.class_weight),
        logits(locate(call.input, row)),
        row_weights(Formula::IS_SOFT ? locate(weights, row) : weights.address),
        lane(threadIdx.x & (int(call.team) - 1)),
        team(call.team),
        label(Formula::IS_SOFT ? -1 : label),
        begin(begin),
        end(end) {}

  DEVICE void use_cache(char* memory, int bytes) {
    const int shift = u64(logits) % 16;
    cache = memory + shift, cached = (bytes - shift) / SIZE<T>;
  }

  DEVICE Real weight(int j) const {
    if (!Formula::WEIGHS_CLASSES || !weights.address) return 1;
    return load_real<Real>(weights, row_weights + j * weights.step);
  }

  // Weights of a rare type make the whole row go singly, which keeps the vector loops short.
  DEVICE bool allows_vectors(const Operand& operand) const {
    const bool rare = weights.address && weights.kind != T::KIND && weights.kind != FLOAT32;
    return operand.step == SIZE<T> && !(Formula::WEIGHS_CLASSES && rare);
  }

  DEVICE void weight_vector(int j, Real* out) const {
    if (!Formula::WEIGHS_CLASSES) return;
    const char* address = row_weights + j * weights.step;
    if (weights.kind == T::KIND && weights.step == SIZE<T> && u64(address) % 16 == 0)
      return load_vector<T>(address, out);
#pragma unroll
    for (int i = 0; i < N; i++, address += weights.step)
      out[i] = !weights.address          ? 1
               : weights.kind == T::KIND ? load<T>(address)
                                         : load<Float32>(address);
  }

  // Every thread of the team gets the statistics of classes `begin` to `end`.
  DEVICE Statistics<Formula, Real> scan() const {
    const Partition<T> parts(logits, allows_vectors(call.input), begin, end, label);
    Statistics<Formula, Real> found;
#pragma unroll 1
    for (int i = lane; i < parts.singles(); i += team) {
      const int j = parts.single(i);
      const auto element =
          *reinterpret_cast<const typename T::Element*>(logits + j * call.input.step);
      if (j < cached) reinterpret_cast<typename T::Element*>(cache)[j] = element;
      const Real x = T::widen(element), w = weight(j);
      found.template add<1>(&x, &w, j == label);
    }

    Real x[BATCH * N], w[N];
#pragma unroll
    for (int i = 0; i < N; i++) x[i] = -infinity<Real>();
    const Vector<T> nothing = Vector<T>::pack(x);
    const auto* source =
        reinterpret_cast<const Vector<T>*>(logits + i64(parts.first_of(0)) * SIZE<T>);
    auto* copies = reinterpret_cast<Vector<T>*>(cache + parts.first_of(0) * SIZE<T>);
    const int cached_vectors = min(parts.vectors, (cached - parts.first_of(0)) / N);
#pragma unroll 1
    for (int first = lane; first < parts.vectors; first += BATCH * team) {
      if (BATCH == 1 && first == parts.label_vector) continue;
      Vector<T> batch[BATCH];
#pragma unroll
      for (int k = 0, v = first; k < BATCH; k++, v += team)
        batch[k] = v < parts.vectors && v != parts.label_vector ? source[v] : nothing;
#pragma unroll
      for (int k = 0, v = first; k < BATCH; k++, v += team) {
        if (cache && v < cached_vectors && v != parts.label_vector) copies[v] = batch[k];
        batch[k].unpack(x + k * N);
      }
      weight_vector(parts.first_of(first), w);
      found.template add<BATCH * N>(x, w);
    }
    found.merge_team(team);
    return found;
  }

  template <bool LOGITS_ALIGNED>
  DEVICE void write_vectors(const Partition<T>& parts, char* gradient,
                            const Slope<Real>& slope) const {
#pragma unroll 1
    for (int v = lane; v < parts.vectors; v += team) {
      if (v == parts.label_vector) continue;
      const int j = parts.first_of(v);
      const char* row = j + N <= cached ? cache : logits;
      Real x[N], w[N] = {};
      if (LOGITS_ALIGNED) {
        load_vector<T>(row + i64(j) * SIZE<T>, x);
      } else {
        row += j * call.input.step;
#pragma unroll
        for (int i = 0; i < N; i++, row += call.input.step) x[i] = load<T>(row);
      }
      weight_vector(j, w);
#pragma unroll
      for (int i = 0; i < N; i++) x[i] = slope.template at<Formula>(x[i], w[i], false);
      store_vector<T>(gradient + i64(j) * SIZE<T>, x);
    }
  }

  // The vectors follow the gradient's alignment, which a sliced input need not share.
  DEVICE void write_gradient(char* gradient, const Slope<Real>& slope) const {
    const i64 step = call.input.step;
    const Partition<T> parts(gradient, allows_vectors(call.gradient), begin, end, label);
#pragma unroll 1
    for (int i = lane; i < parts.singles(); i += team) {
      const int j = parts.single(i);
      const Real x = load<T>(j < cached ? cache + j * SIZE<T> : logits + j * step);
      store<T>(gradient + j * call.gradient.step,
               slope.template at<Formula>(x, weight(j), j == label));
    }
    if (step == SIZE<T> && (u64(logits) - u64(gradient)) % 16 == 0)
      write_vectors<true>(parts, gradient, slope);
    else
      write_vectors<false>(parts, gradient, slope);
  }

  // For a row that is masked, or bad. Its logits are not read.
  DEVICE void fill_gradient(char* gradient, Real value) const {
    const Partition<T> parts(gradient, call.gradient.step == SIZE<T>, begin, end, -1);
    Real values[N];
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = value;
#pragma unroll 1
    for (int i = lane; i < parts.singles(); i += team)
      store<T>(gradient + parts.single(i) * call.gradient.step, value);
#pragma unroll 1
    for (int v = lane; v < parts.vectors; v += team)
      store_vector<T>(gradient + i64(parts.first_of(v)) * SIZE<T>, values);
  }
};

// Classes `begin` to `end` of the piece that `item` stands for, when rows are split.
struct Piece {
  i64 row;
  int begin, end;

  DEVICE Piece(const Call& call, i64 item) {
    row = call.pieces == 1 ? item : u32(item) / u32(call.pieces);  // only a few rows are split
    begin = (item - row * call.pieces) * call.chunk;
    end = min(begin + call.chunk, call.classes);
  }
};
