// Vectors of LANES floats, which the code calls W. Only this file, host.h, amx.h, rounding.h, int8_dot.h,
// quantized_panels.h and compressed_panels.h know an instruction set.
//
// Build with -ffp-contract=off: every fused multiply-add is then one that we wrote, so two
// instantiations of a loop cannot round differently.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define EXPORT extern "C" __attribute__((visibility("default")))

#if LANES == 16 && defined(__AVX512F__)
#define NATIVE_AVX512
#if defined(__AVX512BF16__)
#define NATIVE_BF16
#endif
#elif LANES == 8 && defined(__AVX2__)
#define NATIVE_AVX2
#elif LANES == 4 && defined(__aarch64__)
#define NATIVE_NEON
#endif

using i64 = int64_t;
constexpr int W = LANES;

// Rows of a register tile that is two vectors wide. x86 has 16 registers below AVX-512.
#if defined(__x86_64__) && LANES < 16
constexpr int TILE_ROWS = 6;
#else
constexpr int TILE_ROWS = 8;
#endif

typedef float Vec __attribute__((vector_size(4 * W)));
typedef uint32_t Bits __attribute__((vector_size(4 * W)));
typedef uint16_t Halves __attribute__((vector_size(2 * W)));
typedef uint16_t TwiceHalves __attribute__((vector_size(4 * W)));
typedef int8_t SignedBytes __attribute__((vector_size(W)));

struct f16 { uint16_t bits; };
struct bf16 { uint16_t bits; };
struct bf16x2 { uint32_t bits; };  // two neighbours along a product's inner dimension
struct e4m3 { uint8_t bits; };     // torch's float8_e4m3fn
enum Dtype : i64 { FLOAT32, FLOAT16, BFLOAT16, FLOAT8 };

constexpr i64 item_bytes(Dtype dtype) { return dtype == FLOAT32 ? 4 : dtype == FLOAT8 ? 1 : 2; }

// Calls body with a value of the type that `dtype` names.
template <class Body>
INLINE void with_type(Dtype dtype, Body body) {
  if (dtype == BFLOAT16) body(bf16{});
  else if (dtype == FLOAT16) body(f16{});
  else if (dtype == FLOAT8) body(e4m3{});
  else body(float{});
}

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class V>
INLINE V read(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Bits splat(bf16x2 x) { return x.bits + Bits{}; }
INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE void store(float* to, Vec v) { memcpy(to, &v, sizeof v); }

// Both return b where either is NaN.
#if defined(NATIVE_AVX512)
INLINE Vec vmax(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec vmin(Vec a, Vec b) { return _mm512_min_ps(a, b); }
#elif defined(NATIVE_AVX2)
INLINE Vec vmax(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec vmin(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
INLINE Vec vmax(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec vmin(Vec a, Vec b) { return a < b ? a : b; }
#endif

INLINE Vec madd(Vec a, Vec b, Vec c) {
#if defined(NATIVE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(NATIVE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(NATIVE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The same for a bf16x2 in each lane, whose two products are both added.
INLINE Vec madd(Bits a, Bits b, Vec c) {
#if defined(NATIVE_BF16)
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#else
  return madd((Vec)(a << 16), (Vec)(b << 16), madd((Vec)(a & 0xffff0000), (Vec)(b & 0xffff0000), c));
#endif
}

// Rounds to nearest even.
INLINE void store(bf16* to, Vec v) {
#if defined(NATIVE_BF16)
  const auto half = _mm512_cvtneps_pbh(v);
#else
  const auto half = __builtin_convertvector(((Bits)v + 0x7fff + ((Bits)v >> 16 & 1)) >> 16, Halves);
#endif
  memcpy(to, &half, sizeof half);
}

// Each number moves to the upper half of its lane. On x86 one shuffle does that, which beats extending and shifting.
INLINE Vec load(const bf16* from) {
#if defined(NATIVE_AVX512)
  const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i numbers = _mm512_castsi256_si512(read<__m256i>(from));
  return (Vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)(lanes << 16), numbers);
#elif defined(NATIVE_AVX2)
  // Each lane takes two zero bytes and then its own two. The compiler would keep this table in a register, and
  // a decoding tile has none to spare.
  static constexpr Bits PLACES = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                  0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
  __m256i numbers = _mm256_broadcastsi128_si256(read<__m128i>(from));
  asm("vpshufb %1, %0, %0" : "+x"(numbers) : "m"(PLACES));
  return (Vec)numbers;
#elif defined(NATIVE_NEON)
  return (Vec)vshll_n_u16(read<uint16x4_t>(from), 16);
#else
  return (Vec)(__builtin_convertvector(read<Halves>(from), Bits) << 16);
#endif
}

INLINE Vec load(const f16* from) {
#if defined(NATIVE_AVX512)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(NATIVE_AVX2)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(NATIVE_NEON)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Bits half = __builtin_convertvector(read<Halves>(from), Bits);
  const Bits size = half & 0x7fff;
  const Bits normal = (size << 13) + (112u << 23);
  const Vec subnormal = (Vec)(size | (126u << 23)) - 0.5f;  // 0.5 has steps of 2^-24
  const Bits wide = size < 0x400 ? (Bits)subnormal : size < 0x7c00 ? normal : normal + (112u << 23);
  return (Vec)(wide | (half & 0x8000) << 16);
#endif
}

// Rounds to nearest even. Each lane must be NaN or within the range of float16.
INLINE void store(f16* to, Vec v) {
#if defined(NATIVE_AVX512)
  const auto half = _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(NATIVE_AVX2)
  const auto half = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(NATIVE_NEON)
  const auto half = vcvt_f16_f32(v);
#else
  const Bits size = (Bits)v & 0x7fffffff;
  const Bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)((Vec)size + 0.5f) - (126u << 23);
  const Bits narrow = size < (113u << 23) ? subnormal : size > 0x7f800000 ? Bits{} + 0x7e00 : normal;
  const auto half = __builtin_convertvector(narrow | ((Bits)v >> 16 & 0x8000), Halves);
#endif
  memcpy(to, &half, sizeof half);
}

// An e4m3's fields, moved to their places in a float16, make the same number divided by this. Subnormals do too.
constexpr float E4M3_TO_F16_DIVISOR = 256;

// `bits` are sign-extended e4m3s, in 16 bits each. The shift puts a copy of the sign in the exponent's top bit, which
// must be 1 for NaN alone. Only NaN carries into that bit.
template <class Words>
INLINE Words e4m3_to_f16_bits(Words bits) {
  const Words shifted = bits << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

INLINE Halves sign_extend(const e4m3* from) {
#if defined(NATIVE_AVX512)
  return (Halves)_mm256_cvtepi8_epi16(read<__m128i>(from));
#elif defined(NATIVE_AVX2)
  return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<i64>(from)));
#else
  return __builtin_convertvector(read<SignedBytes>(from), Halves);
#endif
}

INLINE void e4m3_to_f16(const e4m3* from, f16* to, i64 count) {
  i64 i = 0;
  const auto put = [&](auto halves) LAMBDA { memcpy(to + i, &halves, sizeof halves); };
#if defined(NATIVE_AVX512)
  for (; i + 32 <= count; i += 32) put(e4m3_to_f16_bits((TwiceHalves)_mm512_cvtepi8_epi16(read<__m256i>(from + i))));
#elif defined(NATIVE_AVX2)
  for (; i + 16 <= count; i += 16) put(e4m3_to_f16_bits((TwiceHalves)_mm256_cvtepi8_epi16(read<__m128i>(from + i))));
#endif
  for (; i + W <= count; i += W) put(e4m3_to_f16_bits(sign_extend(from + i)));
  for (; i < count; i++) put(e4m3_to_f16_bits<uint16_t>(int8_t(from[i].bits)));
}

INLINE Vec load(const e4m3* from) {
  f16 halves[W];
  e4m3_to_f16(from, halves, W);
  return load(halves) * E4M3_TO_F16_DIVISOR;
}

// Rounds to nearest even. Each lane must be NaN or within the range of e4m3.
INLINE void store(e4m3* to, Vec v) {
  const Bits size = (Bits)v & 0x7fffffff;
  const Bits normal = (size - (120u << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  const Bits subnormal = (Bits)((Vec)size + 0x1p14f) - (141u << 23);  // 2^14 has steps of 2^-9
  const Bits code = size < (121u << 23) ? subnormal : size > 0x7f800000 ? Bits{} + 0x7f : normal;
  const auto narrow = __builtin_convertvector(code | ((Bits)v >> 24 & 0x80), SignedBytes);
  memcpy(to, &narrow, sizeof narrow);
}

// The first `count` lanes, for the ends of rows. Missing lanes load as zero.
template <class T>
INLINE Vec load(const T* from, i64 count) {
  if (count >= W) return load(from);
  T padded[W] = {};
  memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
INLINE void store(T* to, Vec v, i64 count) {
  if (count >= W) return store(to, v);
  T padded[W];
  store(padded, v);
  memcpy(to, padded, count * sizeof(T));
}

template <class Combine>
INLINE float reduce(Vec v, Combine combine) {
  float lanes[W];
  store(lanes, v);
  UNROLL for (int half = W / 2; half; half /= 2)
    UNROLL for (int i = 0; i < half; i++) lanes[i] = combine(lanes[i], lanes[i + half]);
  return lanes[0];
}

INLINE float sum(Vec v) { return reduce(v, [](float a, float b) { return a + b; }); }
INLINE float largest(Vec v) { return reduce(v, [](float a, float b) { return a > b ? a : b; }); }

constexpr float LOG2_E = 1.4426950408889634f;

// 2^x for x up to 127. Exactly 1 at 0 and exactly 0 from -127 down, which masking relies on.
INLINE Vec exp2(Vec x) {
  x = vmax(splat(-127.f), x);
  const float rounder = 12582912.f + 127.f;  // leaves round(x) + 127 in the low bits
  const Vec shifted = x + rounder;
  const Vec fraction = x - (shifted - rounder);
  Vec power = splat(1.3264727e-3f);
  for (float term : {9.6715129e-3f, 5.5507337e-2f, 2.4022242e-1f, 6.9314698e-1f, 1.f})
    power = madd(power, fraction, splat(term));
  return power * (Vec)((Bits)shifted << 23);
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp2(vmin(splat(126.f), x * -LOG2_E))); }

// limit * tanh(x / limit)
INLINE Vec softcap(Vec x, float limit) { return (sigmoid(x * (2 / limit)) - 0.5f) * (2 * limit); }

// Transposes move raw elements in 16-byte groups. A Strip holds one group of STRIP_GROUPS rows.
#if defined(__AVX2__)
constexpr int STRIP_GROUPS = 2;
using Strip = __m256i;
INLINE Strip strip(const void* low, const void* high) {
  return _mm256_set_m128i(read<__m128i>(high), read<__m128i>(low));
}
template <int SIZE>
INLINE void interleave(Strip a, Strip b, Strip& low, Strip& high) {
  low = SIZE == 2 ? _mm256_unpacklo_epi16(a, b) : _mm256_unpacklo_epi32(a, b);
  high = SIZE == 2 ? _mm256_unpackhi_epi16(a, b) : _mm256_unpackhi_epi32(a, b);
}
#else
constexpr int STRIP_GROUPS = 1;
typedef uint16_t Strip __attribute__((vector_size(16)));
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Strip{__VA_ARGS__})
#endif
INLINE Strip strip(const void* low, const void*) { return read<Strip>(low); }
template <int SIZE>
INLINE void interleave(Strip a, Strip b, Strip& low, Strip& high) {
  low = SIZE == 2 ? SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11) : SHUFFLE(a, b, 0, 1, 8, 9, 2, 3, 10, 11);
  high = SIZE == 2 ? SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15) : SHUFFLE(a, b, 4, 5, 12, 13, 6, 7, 14, 15);
}
#endif

// to[d * stride + row] = rows[row][from + d], for 16 rows of 16-bit numbers and a cache line of each.
#if defined(NATIVE_AVX512)
constexpr bool TRANSPOSES_LINES = true;
template <class T>
INLINE void transpose_lines(const T* const* rows, i64 from, T* to, i64 stride) {
  __m512i halves[2][8];
  UNROLL for (int half = 0; half < 2; half++) {
    __m512i(&a)[8] = halves[half], b[8];
    UNROLL for (int i = 0; i < 8; i++) a[i] = read<__m512i>(rows[8 * half + i] + from);
    UNROLL for (int round = 0; round < 3; round++) {
      UNROLL for (int i = 0; i < 4; i++)
        b[2 * i] = _mm512_unpacklo_epi16(a[i], a[i + 4]), b[2 * i + 1] = _mm512_unpackhi_epi16(a[i], a[i + 4]);
      UNROLL for (int i = 0; i < 8; i++) a[i] = b[i];
    }
  }
  UNROLL for (int i = 0; i < 8; i++)
    UNROLL for (int j = 0; j < 2; j++) {
      const __m512i places = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11) + 4 * j;
      const __m512i both = _mm512_permutex2var_epi64(halves[0][i], places, halves[1][i]);
      _mm256_storeu_si256((__m256i*)(to + (16 * j + i) * stride), _mm512_castsi512_si256(both));
      _mm256_storeu_si256((__m256i*)(to + (16 * j + 8 + i) * stride), _mm512_extracti64x4_epi64(both, 1));
    }
}
#else
constexpr bool TRANSPOSES_LINES = false;
template <class T>
void transpose_lines(const T* const* rows, i64 from, T* to, i64 stride);
#endif

INLINE void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Softmax makes subnormal products, and each costs some x86 cores a hundred cycles.
struct FlushSubnormals {
#if defined(__x86_64__)
  const unsigned before = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#else
  FlushSubnormals() {}
#endif
};
