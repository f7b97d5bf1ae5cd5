// Reading one element of an operand whose type is known only at run time, and deciding from a
// position's operands whether it is kept.
#pragma once
#include "numbers.cuh"

// The address of `position`. A contiguous operand has one axis, and needs no division.
DEVICE char* locate(const Operand& operand, i64 position) {
  char* address = operand.address;
#pragma unroll 1
  for (int axis = operand.axes - 1; axis > 0; axis--) {
    const i64 outer = u64(position) / u64(operand.sizes[axis]);
    address += (position - outer * operand.sizes[axis]) * operand.strides[axis];
    position = outer;
  }
  return address + position * operand.strides[0];
}

DEVICE u64 load_bits(const Operand& operand, const char* address) {
  if (operand.itemsize == 1) {
    const u32 byte = *reinterpret_cast<const u8*>(address);
    return operand.one ? byte != 0 : byte;
  }
  if (operand.itemsize == 2) return *reinterpret_cast<const u16*>(address);
  if (operand.itemsize == 4) return *reinterpret_cast<const u32*>(address);
  return *reinterpret_cast<const u64*>(address);
}

DEVICE i64 as_integer(const Operand& operand, u64 bits) {
  return (bits ^ operand.sign) - operand.sign;  // extends the sign
}

template <class Number = Real>
DEVICE Number as_real(const Operand& operand, u64 bits) {
  if (operand.kind == FLOAT32) return __uint_as_float(bits);
  if (operand.kind == BFLOAT16) return Bfloat16::widen(bits);
  if (operand.kind == FLOAT16) return Float16::widen(bits);
  if (operand.kind == UNSIGNED) return bits;
  if (operand.kind == SIGNED) return as_integer(operand, bits);
  return narrowed<Number>(__longlong_as_double(bits));
}

template <class Number = Real>
DEVICE Number load_real(const Operand& operand, const char* address) {
  return as_real<Number>(operand, load_bits(operand, address));
}

template <class Number>
DEVICE Number real_or(const Operand& operand, i64 position, Number fallback) {
  return operand.address ? load_real<Number>(operand, locate(operand, position)) : fallback;
}

template <class Number = Real>
DEVICE Number class_weight_of(const Call& call, int label) {
  const Operand& weights = call.class_weight;
  if (!weights.address) return 1;
  const Number weight = load_real<Number>(weights, weights.address + label * weights.step);
  return weight < 0 ? not_a_number() : weight;
}

DEVICE Real sequence_scale(const Call& call, i64 position) {
  if (!call.sequence_scales) return 1;
  return narrowed<Real>(call.sequence_scales[u64(position) / u64(call.sequence_length)]);
}

// What a row's loss is multiplied by in the total.
DEVICE Real row_weight(const Call& call, i64 row) {
  return real_or(call.sample_weight, row, Real(1)) * sequence_scale(call, row);
}

DEVICE Real parameter_of(const Call& call, int i) {
  return SIZE == 8 ? Real(call.parameters[i]) : call.parameters32[i];
}

// These tests look at bits, so they are exact for every type and need no float64 arithmetic.
DEVICE bool is_zero(const Operand& operand, u64 bits) {
  return (operand.kind > SIGNED ? bits & ~operand.sign : bits) == 0;
}

DEVICE bool is_nan(const Operand& operand, u64 bits) {
  return (bits & ~operand.sign) > operand.infinity;
}

DEVICE bool is_sentinel(const Call& call, u64 bits) {
  bool found = call.ignores_nan && is_nan(call.target, bits);
#pragma unroll 1
  for (int i = 0; i < int(call.sentinel_count); i++) found |= bits == call.sentinels[i];
  return found;
}

enum State { DROPPED, KEPT, BAD_DATA };

struct Selection {
  State state;
  u64 target, weight;  // as bits
};

// Nothing behind a mask or a zero weight is read. The target is read only if `reads_target`.
DEVICE Selection select(const Call& call, i64 position, bool reads_target) {
  const Operand &mask = call.mask, &weights = call.sample_weight;
  u64 target = 0, weight = 0;
  if (mask.address) {
    const u64 bits = load_bits(mask, locate(mask, position));
    if (is_zero(mask, bits)) return {DROPPED};
    if (mask.kind > SIGNED && bits != mask.one) return {BAD_DATA};
  }
  if (weights.address) {
    weight = load_bits(weights, locate(weights, position));
    if (is_zero(weights, weight)) return {DROPPED};
  }
  if (reads_target) {
    target = load_bits(call.target, locate(call.target, position));
    if (is_sentinel(call, target)) return {DROPPED};
  }
  if (weight & weights.sign || is_nan(weights, weight)) return {BAD_DATA};
  return {KEPT, target, weight};
}

// `flags` is the address of a row of the class mask.
DEVICE bool allows(const Operand& mask, const char* flags, int j) {
  return !is_zero(mask, load_bits(mask, flags + j * mask.step));
}

// A float that is not whole gives -1.
DEVICE i64 whole_number(const Operand& operand, u64 bits) {
  if (!FLOAT_LABELS || operand.kind <= SIGNED) return as_integer(operand, bits);
  const double number = as_real<double>(operand, bits);
  return number == i64(number) ? i64(number) : -1;
}

// A position's label, or MASKED or BAD. Without labels, a kept position gives 0.
DEVICE int label_of(const Call& call, i64 position) {
  const bool reads_target = call.has_labels || call.sentinel_count || call.ignores_nan;
  const Selection selection = select(call, position, reads_target);
  if (selection.state != KEPT) return selection.state == DROPPED ? MASKED : BAD;
  if (!call.has_labels) return 0;
  const i64 label = whole_number(call.target, selection.target);
  if (u64(label) >= u64(call.classes)) return BAD;
  const Operand& mask = call.class_mask;
  return MASKS_CLASSES && mask.address && !allows(mask, locate(mask, position), label) ? BAD
                                                                                       : label;
}
