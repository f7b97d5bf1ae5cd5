// The four storage types, and the elementary functions of the two types that they compute in.
#pragma once
#include "records.cuh"

// exp(x) for x <= 0. In float32 this is one multiplication and one hardware instruction. For any
// other x, use `exp`.
DEVICE float exp_nonpositive(float x) { return __expf(x); }
DEVICE double exp_nonpositive(double x) { return exp(x); }

// 1 / x for x from 1 to 2^126.
DEVICE float fast_reciprocal(float x) { return __fdividef(1, x); }
DEVICE double fast_reciprocal(double x) { return 1 / x; }

// Like a cast, but CuPy's -ftz=true would add slow float64 comparisons to that.
template <class Number>
DEVICE Number narrowed(double x) {
  if (sizeof(Number) == 8) return x;
  float rounded;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(rounded) : "d"(x));
  return rounded;
}

// A storage type converts single elements, and the `PACKED` elements of one machine word.
template <class Number, Kind kind>
struct Plain {
  using Element = Number;
  using Real = Number;
  using Word = Number;
  static constexpr Kind KIND = kind;
  static constexpr int PACKED = 1;
  static DEVICE Real widen(Element x) { return x; }
  static DEVICE Element narrow(Real x) { return x; }
  static DEVICE void unpack(Word word, Real* out) { *out = word; }
  static DEVICE Word pack(const Real* x) { return *x; }
};
using Float32 = Plain<float, FLOAT32>;
using Float64 = Plain<double, FLOAT64>;

struct Half {
  using Element = u16;
  using Real = float;
  using Word = u32;
  static constexpr int PACKED = 2;
};

struct Float16 : Half {
  static constexpr Kind KIND = FLOAT16;
  static DEVICE float widen(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  static DEVICE u16 narrow(float x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
  }
  static DEVICE void unpack(u32 word, float* out) {
    out[0] = widen(word), out[1] = widen(word >> 16);
  }
  static DEVICE u32 pack(const float* x) { return narrow(x[0]) | u32(narrow(x[1])) << 16; }
};

struct Bfloat16 : Half {
  static constexpr Kind KIND = BFLOAT16;
  static DEVICE float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }
  static DEVICE void unpack(u32 word, float* out) {
    out[0] = __uint_as_float(word << 16), out[1] = __uint_as_float(word & 0xFFFF0000);
  }
#if __CUDA_ARCH__ >= 800
  static DEVICE u32 pack(const float* x) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x[1]), "f"(x[0]));
    return word;
  }
  static DEVICE u16 narrow(float x) {
    const float pair[] = {x, 0};
    return pack(pair);
  }
#else
  static DEVICE u16 narrow(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;  // to nearest even
  }
  static DEVICE u32 pack(const float* x) { return narrow(x[0]) | u32(narrow(x[1])) << 16; }
#endif
};

// A file is compiled for one input type, which Python defines as STORAGE.
using Storage = STORAGE;
using Element = Storage::Element;
using Real = Storage::Real;
constexpr int SIZE = sizeof(Element);
constexpr int WIDTH = 16 / SIZE;  // elements in the widest access

DEVICE Real infinity() { return __int_as_float(0x7F800000); }
DEVICE Real not_a_number() { return __int_as_float(0x7FC00000); }

// N adjacent elements, which move in one access.
template <int N = WIDTH, class T = Storage>
struct alignas(N * sizeof(typename T::Element)) Vector {
  typename T::Word words[N / T::PACKED];

  DEVICE void unpack(Real* out) const {
#pragma unroll
    for (int i = 0; i < N; i += T::PACKED) T::unpack(words[i / T::PACKED], out + i);
  }
  static DEVICE Vector pack(const Real* x) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < N; i += T::PACKED) vector.words[i / T::PACKED] = T::pack(x + i);
    return vector;
  }
  static DEVICE Vector filled(Real value) {
    Real x[N];
#pragma unroll
    for (int i = 0; i < N; i++) x[i] = value;
    return pack(x);
  }
};

template <>
struct Vector<1> {
  Element element;

  DEVICE void unpack(Real* out) const { *out = Storage::widen(element); }
  static DEVICE Vector pack(const Real* x) { return {Storage::narrow(*x)}; }
  static DEVICE Vector filled(Real value) { return pack(&value); }
};

template <class T = Storage>
DEVICE Real load(const char* address) {
  return T::widen(*reinterpret_cast<const typename T::Element*>(address));
}

DEVICE void store(char* address, Real x) {
  *reinterpret_cast<Element*>(address) = Storage::narrow(x);
}

template <int N = WIDTH>
DEVICE Vector<N> vector_at(const char* address) {
  return *reinterpret_cast<const Vector<N>*>(address);
}

template <int N = WIDTH, class T = Storage>
DEVICE void store_vector(char* address, const Real* x) {
  *reinterpret_cast<Vector<N, T>*>(address) = Vector<N, T>::pack(x);
}

// Unlike ==, this tells subnormal numbers from 0 even where the GPU flushes them.
DEVICE bool same_bits(float a, float b) { return __float_as_uint(a) == __float_as_uint(b); }
DEVICE bool same_bits(double a, double b) {
  return __double_as_longlong(a) == __double_as_longlong(b);
}

// What a pointwise formula gives.
struct Point {
  Real loss, grad, second_grad = -grad;  // by the input, and by the `second_input`
};
