// Divides classes `begin` to `end` of a row into aligned 16-byte vectors and single elements.
// At 50,257 classes most rows start and end inside a vector. The label's vector is taken singly
// too, so that the vector loops need not look for the label.
#pragma once
#include "transfers.cuh"

struct Partition {
  int begin, head, vectors, tail, label_vector, label;

  DEVICE Partition(const char* row, bool in_vectors, int begin, int end, int label)
      : begin(begin), label(label) {
    const int to_boundary = -u32(u64(row) + begin * SIZE) % 16 / SIZE;
    head = in_vectors ? min(to_boundary, end - begin) : end - begin;
    vectors = u32(end - begin - head) / WIDTH;
    tail = u32(end - begin - head) % WIDTH;
    const u32 offset = label - first_of(0);
    label_vector = offset < u32(vectors * WIDTH) ? int(offset / WIDTH) : -1;
  }
  DEVICE int first_of(int vector) const { return begin + head + vector * WIDTH; }
  DEVICE bool has_vector(int v) const { return u32(v) < u32(vectors) && v != label_vector; }
  DEVICE bool is_before_label(int v) const { return first_of(v) < label; }
  DEVICE int singles() const { return head + tail + (label_vector >= 0 ? WIDTH : 0); }
  DEVICE int single(int i) const {
    if (i < head) return begin + i;
    return i < head + tail ? first_of(vectors) + i - head
                           : first_of(label_vector) + i - head - tail;
  }
};

// A group writes `value` to classes `begin` to `end`: the gradient of a row that is masked, or bad.
DEVICE void fill_row(char* row, i64 step, int begin, int end, int lane, int group, Real value) {
  const Partition parts(row, step == SIZE, begin, end, -1);
  const Vector<> values = Vector<>::filled(value);
#pragma unroll 1
  for (int i = lane; i < parts.singles(); i += group) store(row + parts.single(i) * step, value);
  char* to = row + i64(parts.first_of(lane)) * SIZE;
#pragma unroll 1
  for (int v = lane; v < parts.vectors; v += group, to += 16 * group) store_evict_first(to, values);
}
