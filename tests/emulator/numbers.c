// The conversions and bit operations of PTX that C has no operator for.
#include <math.h>

#undef isunordered
#include "runtime.h"

float flush(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

float from_bf16(uint16_t bits) { return ((Register){.u32 = (uint32_t)bits << 16}).f32; }

uint16_t to_bf16(float x) {
  uint32_t bits = ((Register){.f32 = x}).u32;
  return isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

float from_f16(uint16_t bits) {
  int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  float size = exponent == 31  ? (mantissa ? NAN : INFINITY)
               : exponent == 0 ? ldexpf(mantissa, -24)
                               : ldexpf(1024 + mantissa, exponent - 25);
  return bits >> 15 ? -size : size;
}

uint16_t to_f16(float x) {
  if (isnan(x)) return 0x7FFF;
  uint16_t sign = signbit(x) ? 0x8000 : 0;
  if (fabsf(x) >= 65520) return sign | 0x7C00;
  int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x);
  // The leading 1, and a carry from rounding, both add to the exponent field.
  return sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(fabsf(x), 10 - exponent)));
}

uint64_t saturate(double x, int bits, int is_signed) {
  double limit = ldexp(1, bits - is_signed);
  uint64_t largest = ~0ull >> (64 - bits + is_signed);
  if (isnan(x)) return 0;
  if (x >= limit) return largest;
  if (x <= (is_signed ? -limit : 0)) return is_signed ? ~largest : 0;
  return x < 0 ? (uint64_t)(int64_t)x : (uint64_t)x;
}

static uint64_t low_bits(uint32_t length) { return length >= 64 ? ~0ull : (1ull << length) - 1; }

uint64_t extract_bits(uint64_t value, uint32_t position, uint32_t length, int is_signed) {
  uint64_t field = (is_signed ? (uint64_t)((int64_t)value >> position) : value >> position);
  field &= low_bits(length);
  return is_signed && length && field >> (length - 1) ? field | ~low_bits(length) : field;
}

uint64_t insert_bits(uint64_t field, uint64_t into, uint32_t position, uint32_t length) {
  uint64_t mask = low_bits(length) << position;
  return (into & ~mask) | (field << position & mask);
}

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint64_t bytes = (uint64_t)high << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    uint8_t byte = bytes >> 8 * (selector & 7);
    result |= (uint32_t)(selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}
