// A group's two passes over the classes of one row of any layout: the statistics, and the gradient.
#pragma once
#include "partition.cuh"
#include "softmax.cuh"

struct RowView {
  // Loads that a thread has in flight. With weights, more would not fit 64 registers.
  static constexpr int IS_PLAIN = !(WEIGHS_CLASSES || MASKS_CLASSES || TRANSFORM == 2);
  static constexpr int SINGLES = IS_SOFT || MASKS_CLASSES ? 2 : 4, VECTORS = IS_PLAIN ? 4 : 1;

  const Call& call;
  const Operand& weights;  // the soft targets or the class weights
  const char *logits, *row_weights, *flags;
  int lane, group, label, begin, end;
  int classes = call.classes;  // that are allowed
  mutable int seen = 0;        // of those, by this thread
  // The first classes of the row are kept in shared memory, at the alignment that they had.
  int cache = 0, cached = 0;

  DEVICE RowView(const Call& call, i64 row, int label, int begin, int end)
      : call(call),
        weights(IS_SOFT ? call.target : call.class_weight),
        logits(locate(call.input, row)),
        row_weights(IS_SOFT ? locate(weights, row) : weights.address),
        flags(MASKS_CLASSES ? locate(call.class_mask, row) : nullptr),
        lane(threadIdx.x & (int(call.group) - 1)),
        group(call.group),
        label(IS_SOFT ? -1 : label),
        begin(begin),
        end(end) {}

  DEVICE void use_cache(int offset, int bytes) {
    const int shift = u64(logits) % 16;
    cache = offset + shift, cached = (bytes - shift) / SIZE;
  }

  template <class Unit>
  DEVICE Unit& in_cache(int j) const {
    return *reinterpret_cast<Unit*>(shared_memory + cache + j * SIZE);
  }

  DEVICE Element in_memory(int j) const {
    return *reinterpret_cast<const Element*>(logits + j * call.input.step);
  }

  DEVICE Real weight(int j) const {
    if (!WEIGHS_CLASSES || !weights.address) return 1;
    return load_real(weights, row_weights + j * weights.step);
  }

  // Weights of a rare type make the whole row go singly, which keeps the vector loops short.
  DEVICE bool allows_vectors(const Operand& operand) const {
    const bool rare = weights.address && weights.kind != Storage::KIND && weights.kind != FLOAT32;
    return operand.step == SIZE && !(WEIGHS_CLASSES && rare) && !ADJUSTS_TARGET;
  }

  DEVICE void weight_vector(int j, Real* out) const {
    if (!WEIGHS_CLASSES) return;
    const char* address = row_weights + j * weights.step;
    if (weights.kind == Storage::KIND && weights.step == SIZE && u64(address) % 16 == 0)
      return vector_at(address).unpack(out);
#pragma unroll
    for (int i = 0; i < WIDTH; i++, address += weights.step)
      out[i] = !weights.address                ? 1
               : weights.kind == Storage::KIND ? load(address)
                                               : load<Float32>(address);
  }

  // A byte for each of N classes from `j` on, which is not 0 if the class mask allows it.
  template <int N>
  DEVICE u64 flag_bytes(int j) const {
    const Operand& mask = call.class_mask;
    if (N > 2 && mask.itemsize == 1 && mask.step == 1 && u64(flags + j) % N == 0)
      return N == 4 ? *reinterpret_cast<const u32*>(flags + j)
                    : *reinterpret_cast<const u64*>(flags + j);
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < N; i++) bytes |= u64(allows(mask, flags, j + i)) << 8 * i;
    return bytes;
  }

  // The logits of N classes from `j` on. Applies the class mask to them and to their weights `w`.
  template <int N>
  DEVICE Logits<N> classes_at(int j, const Vector<N>& stored, Real* w) const {
    Logits<N> x(call, stored);
    const u64 allowed = MASKS_CLASSES ? flag_bytes<N>(j) : ~0ull;
#pragma unroll
    for (int i = 0; i < N; i++) {
      adjust_class(call, j + i, u8(allowed >> 8 * i), classes, x, i, w[i]);
      if (MASKS_CLASSES) seen += u8(allowed >> 8 * i) != 0;
    }
    return x;
  }

  // Every thread of the group gets the statistics of classes `begin` to `end`.
  DEVICE Statistics scan() const {
    const Partition parts(logits, allows_vectors(call.input), begin, end, label);
    Statistics found;
    if (PICKS_LABEL) return {0, lane == 0 && label >= 0 ? Storage::widen(in_memory(label)) : 0};
    if (!any_in_warp(begin < end)) return found;  // masked rows have nothing to merge
#pragma unroll 1
    for (int first = lane; first < parts.singles(); first += SINGLES * group) {
      Element batch[SINGLES] = {};
#pragma unroll
      for (int k = 0, i = first; k < SINGLES; k++, i += group)
        if (i < parts.singles()) batch[k] = in_memory(parts.single(i));
#pragma unroll
      for (int k = 0, i = first; k < SINGLES; k++, i += group) {
        if (i >= parts.singles()) continue;
        const int j = parts.single(i);
        if (j < cached) in_cache<Element>(j) = batch[k];
        Real w = weight(j);
        const Logits<1> x = classes_at<1>(j, {batch[k]}, &w);
        found.add(x, w, j - label);
      }
    }
#pragma unroll 1
    for (int first = lane; first < parts.vectors; first += VECTORS * group) {
      Vector<> batch[VECTORS] = {};
#pragma unroll
      for (int k = 0, v = first; k < VECTORS; k++, v += group)
        if (parts.has_vector(v)) batch[k] = vector_at(logits + i64(parts.first_of(v)) * SIZE);
#pragma unroll
      for (int k = 0, v = first; k < VECTORS; k++, v += group) {
        if (!parts.has_vector(v)) continue;
        const int j = parts.first_of(v);
        if (j + WIDTH <= cached) in_cache<Vector<>>(j) = batch[k];
        Real w[WIDTH] = {};
        weight_vector(j, w);
        found.add(classes_at(j, batch[k], w), j < label, w);
      }
    }
    found.merge_group(group);
    return found;
  }

  DEVICE Element again(int j) const { return j < cached ? in_cache<Element>(j) : in_memory(j); }

  template <bool LOGITS_ALIGNED>
  DEVICE void write_vectors(const Partition& parts, char* gradient, const RowGradient& grad) const {
#pragma unroll 1
    for (int v = lane; v < parts.vectors; v += group) {
      if (v == parts.label_vector) continue;
      const int j = parts.first_of(v);
      Vector<> stored;
      if (!LOGITS_ALIGNED) {
#pragma unroll
        for (int i = 0; i < WIDTH; i++) reinterpret_cast<Element*>(&stored)[i] = again(j + i);
      } else if (j + WIDTH <= cached) {
        stored = in_cache<Vector<>>(j);
      } else {
        stored = vector_at(logits + i64(j) * SIZE);
      }
      Real w[WIDTH] = {};
      weight_vector(j, w);
      store_evict_first(gradient + i64(j) * SIZE, grad.at(classes_at(j, stored, w), w));
    }
  }

  // The vectors follow the gradient's alignment, which a sliced input need not share.
  DEVICE void write_gradient(char* gradient, const RowGradient& grad) const {
    const Partition parts(gradient, allows_vectors(call.gradient), begin, end, label);
#pragma unroll 1
    for (int first = lane; first < parts.singles(); first += SINGLES * group) {
      Element batch[SINGLES] = {};
#pragma unroll
      for (int k = 0, i = first; k < SINGLES; k++, i += group)
        if (i < parts.singles()) batch[k] = again(parts.single(i));
#pragma unroll
      for (int k = 0, i = first; k < SINGLES; k++, i += group) {
        if (i >= parts.singles()) continue;
        const int j = parts.single(i);
        Real w = weight(j);
        const Logits<1> x = classes_at<1>(j, {batch[k]}, &w);
        store(gradient + j * call.gradient.step, grad.at(x, w, j == label));
      }
    }
    if (call.input.step == SIZE && (u64(logits) - u64(gradient)) % 16 == 0)
      write_vectors<true>(parts, gradient, grad);
    else
      write_vectors<false>(parts, gradient, grad);
  }
};

// Classes `begin` to `end` of the piece that `item` stands for, when rows are split.
struct Piece {
  i64 row;
  int begin, end;

  DEVICE Piece(const Call& call, i64 item) {
    row = call.pieces == 1 ? item : u32(item) / u32(call.pieces);  // only a few rows are split
    begin = (item - row * call.pieces) * call.piece_length;
    end = min(begin + call.piece_length, call.classes);
  }
};
