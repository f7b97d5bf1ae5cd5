// The records that Python and the kernels exchange. rawmask/_problem/record.py describes each
// field.
#pragma once

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
using u8 = unsigned char;

#define DEVICE __device__ __forceinline__

constexpr int MAX_AXES = 8, MAX_PARAMETERS = 6;
enum Kind { UNSIGNED, SIGNED, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

// What stands in place of the label of a position that is not kept.
constexpr int MASKED = -1, BAD = -2;

// The fields of a table.
enum ByIndex { TOTAL, WEIGHT, COUNT, INDEX_FIELDS };
enum Overlaps { TP, FP, FN, CROSS_ENTROPY, KEPT_WEIGHT, OVERLAPS };

struct Operand {
  char* address;
  i64 kind, itemsize;
  u64 sign, one, infinity;
  i64 step, axes, sizes[MAX_AXES], strides[MAX_AXES];
};

struct Summary {
  double value, total, weight, divisor, scale;
  i64 count, invalid;
};

struct Partial {
  double total, weight;
  i64 count, invalid;
};

struct Call {
  Operand input, target, mask, sample_weight, class_weight, class_mask, weight, parameter;
  Operand denominator, upstream, gradient;

  Summary* summary;
  void* value;
  void* values;
  int* labels;
  double* sequence_scales;
  void* slopes;
  void* table;
  double* results;
  u64* ticket;
  Partial* partials;
  void* piece_results;

  i64 positions, sequence_length;
  double fixed_denominator, empty, grad_scale;

  i64 classes, indices, index_run, table_mean, has_labels, averages, keeps_all;
  i64 sentinel_count;
  u64 sentinels[9];
  i64 ignores_nan, left_out[9];
  double parameters[MAX_PARAMETERS], transform[4];
  float parameters32[MAX_PARAMETERS], transform32[4];

  i64 is_backward, is_counted, samples, pieces, chunk;
  i64 counting_chunk, tile_width, scratch, is_cleared;
  i64 counting_pieces, counts_in_vectors, group, cache_bytes, vectorised, slices, sums_on_chip;
};
