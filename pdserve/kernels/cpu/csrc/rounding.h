// Vector work that feeds the matrix unit with bfloat16.
#pragma once

#include "simd.h"

INLINE void store_words(void* to, Bits words) { memcpy(to, &words, sizeof words); }

// All of `low`, then all of `high`.
INLINE Bits rounded_run(Vec low, Vec high) {
#if defined(NATIVE_BF16)
  return (Bits)_mm512_cvtne2ps_pbh(high, low);
#else
  bf16 run[2 * W];
  store(run, low), store(run + W, high);
  return read<Bits>(run);
#endif
}

// The first `count` values, then zeros.
template <class T>
INLINE Bits rounded_run(const T* from, i64 count) {
  if (count >= 2 * W) return std::is_same_v<T, bf16> ? read<Bits>(from) : rounded_run(load(from), load(from + W));
  return rounded_run(load(from, count), count > W ? load(from + W, count - W) : Vec{});
}

// Each word holds a lane of `even`, then the same lane of `odd`.
INLINE Bits paired(Vec even, Vec odd) {
  const Bits run = rounded_run(even, odd);
#if defined(NATIVE_BF16)
  const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Bits)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + W) << 16), (__m512i)run);
#else
  Halves halves[2];
  memcpy(halves, &run, sizeof run);
  return __builtin_convertvector(halves[0], Bits) | __builtin_convertvector(halves[1], Bits) << 16;
#endif
}

INLINE void transpose(Bits (&rows)[W]) {
#if defined(NATIVE_AVX512)
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = (__m512i)((Bits)low + W / 2);
  UNROLL for (int round = 1; round < W; round *= 2) {
    Bits mixed[W];
    UNROLL for (int i = 0; i < W; i++)
      mixed[i] = (Bits)_mm512_permutex2var_epi32((__m512i)rows[i / 2], i % 2 ? high : low, (__m512i)rows[(i + W) / 2]);
    UNROLL for (int i = 0; i < W; i++) rows[i] = mixed[i];
  }
#else
  for (int i = 0; i < W; i++)
    for (int j = 0; j < i; j++) {
      const uint32_t kept = rows[i][j];
      rows[i][j] = rows[j][i], rows[j][i] = kept;
    }
#endif
}

INLINE bool any_above(Vec v, float limit) {
#if defined(NATIVE_AVX512)
  return _mm512_cmp_ps_mask(v, splat(limit), _CMP_GT_OQ);
#else
  return largest(v) > limit;
#endif
}

// 2^x to one part in 10,000, which is enough for a result that is rounded to bfloat16. Exactly 0 at minus infinity.
INLINE Vec rough_exp2(Vec x) {
#if defined(NATIVE_AVX512) && defined(__AVX512DQ__)
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vec power = splat(7.706704e-2f);
  for (float term : {2.2764499e-1f, 6.9511679e-1f, 1.f}) power = madd(power, fraction, splat(term));
  return _mm512_scalef_ps(power, x);
#else
  return exp2(x);
#endif
}
