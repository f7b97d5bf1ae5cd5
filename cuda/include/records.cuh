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
constexpr double LEAST_WEIGHT = 0x1p-100, LARGEST_WEIGHT = 0x1p100;
enum Kind { UNSIGNED, SIGNED, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

// What stands in place of the label of a position that is not kept.
constexpr int MASKED = -1, BAD = -2;

// The fields of a table.
enum ByIndex { TOTAL, WEIGHT, COUNT, INDEX_FIELDS };
enum DiceSums { TP, FP, FN, CROSS_ENTROPY, KEPT_WEIGHT, DICE_FIELDS };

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

struct Inputs {
  Operand input, target, mask, sample_weight, class_weight, class_mask, weight, parameter;
  Operand prediction, denominator, upstream;
};

struct Outputs {
  Operand gradient;
  Summary* summary;
  void *value, *values, *second_gradient, *table;
  u64* matrix;
  double* results;
};

struct Intermediates {
  int* labels;
  double* sequence_scales;
  void *saved_rows, *table_gradient;
  u64* fingerprint;
};

struct Scratch {
  u64* ticket;
  Partial* partials;
  void* piece_results;
};

struct Batch {
  i64 positions, sequence_length;
  double fixed_denominator, empty, grad_scale;
};

struct Options {
  i64 classes, has_labels, averages, keeps_all;
  i64 sentinel_count;
  u64 sentinels[17];
  i64 ignores_nan;
  double parameters[MAX_PARAMETERS], transform[4];
  float parameters32[MAX_PARAMETERS], transform32[4];
};

struct TableOptions {
  i64 indices, index_run, table_mean, left_out[9];
};

struct Schedule {
  i64 is_backward, is_counted, samples, pieces, chunk, counting_chunk;
  i64 tile_width, scratch, is_cleared, counts_in_loop;
  i64 counting_pieces, counts_in_vectors, group, piece_length;
  i64 group_cache_bytes, thread_cache_bytes, vectorised, slices, sums_on_chip;
};

struct Call : Inputs, Outputs, Intermediates, Scratch, Batch, Options, TableOptions, Schedule {};
