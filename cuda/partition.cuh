// Divides classes `begin` to `end` of a row into aligned 16-byte vectors and single elements.
// At 50,257 classes most rows start and end inside a vector. The label's vector is taken singly
// too, so that the vector loops need not look for the label.
#pragma once
#include "numbers.cuh"

template <class T>
struct Partition {
  static constexpr int N = WIDTH<T>;
  int begin, head, vectors, tail, label_vector;

  DEVICE Partition(const char* row, bool in_vectors, int begin, int end, int label) : begin(begin) {
    const int to_boundary = -u32(u64(row) + begin * SIZE<T>) % 16 / SIZE<T>;
    head = in_vectors ? min(to_boundary, end - begin) : end - begin;
    vectors = u32(end - begin - head) / N;
    tail = u32(end - begin - head) % N;
    const u32 offset = label - first_of(0);
    label_vector = offset < u32(vectors * N) ? offset / N : -1;
  }
  DEVICE int first_of(int vector) const { return begin + head + vector * N; }
  DEVICE int singles() const { return head + tail + (label_vector >= 0 ? N : 0); }
  DEVICE int single(int i) const {
    if (i < head) return begin + i;
    return i < head + tail ? first_of(vectors) + i - head
                           : first_of(label_vector) + i - head - tail;
  }
};
