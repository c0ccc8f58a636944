// Sums of four products of bytes in each 32-bit lane, on every instruction set.
//
// Some processors of each instruction set have one instruction for this: VNNI on x86, and SDOT on Arm. The sums are
// exact either way, so a library holds both ways and `NATIVE` picks one. That is why these two are written in assembly.
// Where the assembler does not know AVX2's form of VNNI, setup.py defines NO_AVX_VNNI.
#pragma once

#include "simd.h"

typedef int32_t Ints __attribute__((vector_size(4 * W)));
typedef int16_t Shorts __attribute__((vector_size(4 * W)));
typedef int8_t Bytes __attribute__((vector_size(4 * W)));

#if defined(NATIVE_AVX512) || defined(NATIVE_AVX2)
constexpr bool X86_BYTE_PRODUCTS = true;  // which take an unsigned and a signed byte
#else
constexpr bool X86_BYTE_PRODUCTS = false;
#endif

// Calls body with `NATIVE` as a constant. Only the ways that this library's processors can need are compiled.
template <class Body>
INLINE void with_int8_dot(bool native, Body body) {
#if defined(NATIVE_BF16)
  body(std::true_type{});
#elif defined(NATIVE_AVX512) || (defined(NATIVE_AVX2) && !defined(NO_AVX_VNNI)) || defined(NATIVE_NEON)
  native ? body(std::true_type{}) : body(std::false_type{});
#else
  body(std::false_type{});
#endif
}

// The sum of two products of 16-bit numbers in each lane.
INLINE Ints dot2(Shorts a, Shorts b) {
#if defined(NATIVE_AVX512)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(NATIVE_AVX2)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__) && LANES == 4
  return (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

// The sum of two products of bytes in each 16 bits. No input is -128, so this cannot overflow.
template <bool UNSIGNED_WEIGHTS>
INLINE Shorts dot2(Bytes weights, Bytes inputs) {
#if defined(NATIVE_AVX512)
  const __m512i w = (__m512i)weights, x = (__m512i)inputs;
  if (UNSIGNED_WEIGHTS) return (Shorts)_mm512_maddubs_epi16(w, x);
  const __m512i signed_x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
  return (Shorts)_mm512_maddubs_epi16(_mm512_abs_epi8(w), signed_x);
#elif defined(NATIVE_AVX2)
  const __m256i w = (__m256i)weights, x = (__m256i)inputs;
  if (UNSIGNED_WEIGHTS) return (Shorts)_mm256_maddubs_epi16(w, x);
  return (Shorts)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
#elif defined(NATIVE_NEON)
  const int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
  return (Shorts)vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x));
#else
  const auto even = [](Bytes bytes) LAMBDA { return (Shorts)((Bits)bytes << 8) >> 8; };
  return even(weights) * even(inputs) + ((Shorts)weights >> 8) * ((Shorts)inputs >> 8);
#endif
}

// Adds up products of bytes. SMALL says that the weights have 4 bits, so that 32 products fit in two 16-bit sums.
template <bool NATIVE, bool SMALL, bool UNSIGNED_WEIGHTS>
struct Int8Sum {
  Ints partial;

  static constexpr bool IN_16_BITS = SMALL && !NATIVE;

  // Give both the same `correction`, which is added once: at the start, or at the end if the sums have 16 bits.
  static INLINE Int8Sum start(Ints correction) { return {IN_16_BITS ? Ints{} : correction}; }
  INLINE Ints total(Ints correction) const { return IN_16_BITS ? widen((Shorts)partial) + correction : partial; }

  INLINE void add(Bytes weights, Bytes inputs) {
    if constexpr (NATIVE) {
#if defined(NATIVE_AVX512)
      asm("vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(weights), "v"(inputs));
#elif defined(NATIVE_AVX2)
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(partial) : "x"(weights), "x"(inputs));
#elif defined(NATIVE_NEON) && defined(__ARM_FEATURE_DOTPROD)
      // `.arch` would take from the assembler whatever else the compiler's flags allow.
      asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(partial) : "w"(weights), "w"(inputs));
#elif defined(NATIVE_NEON)
      asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(partial) : "w"(weights), "w"(inputs));
#endif
    } else {
      const Shorts pairs = dot2<UNSIGNED_WEIGHTS>(weights, inputs);
      partial = SMALL ? (Ints)((Shorts)partial + pairs) : partial + widen(pairs);
#if defined(NATIVE_AVX512) || defined(NATIVE_AVX2)
      asm("" : "+v"(partial));  // or GCC regroups the sums, and runs out of registers
#endif
    }
  }

  static INLINE Ints widen(Shorts pairs) { return dot2(pairs, Shorts{} + 1); }
};

// table[index] for each byte, where an index is below 16.
INLINE Bytes look_up(const int8_t (&table)[16], Bytes index) {
#if defined(NATIVE_AVX512)
  return (Bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)index);
#elif defined(NATIVE_AVX2)
  return (Bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)index);
#elif defined(NATIVE_NEON)
  return (Bytes)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)index);
#else
  int8_t bytes[4 * W];
  memcpy(bytes, &index, sizeof bytes);
  for (int8_t& byte : bytes) byte = table[byte];
  return read<Bytes>(bytes);
#endif
}

// Stores each lane, which must fit, as a byte.
INLINE void store_bytes(int8_t* to, Ints lanes) {
#if defined(NATIVE_AVX2)
  const __m128i low = _mm256_castsi256_si128((__m256i)lanes), high = _mm256_extracti128_si256((__m256i)lanes, 1);
  const __m128i shorts = _mm_packs_epi32(low, high), bytes = _mm_packs_epi16(shorts, shorts);
#else
  typedef int8_t LaneBytes __attribute__((vector_size(W)));
  const LaneBytes bytes = __builtin_convertvector(lanes, LaneBytes);
#endif
  memcpy(to, &bytes, W);
}

// Combines all lanes of a vector of int32, by halves.
template <class V, class Combine>
INLINE int32_t reduce_ints(V lanes, Combine combine) {
  if constexpr (sizeof(V) == 16) {
    return combine(combine(lanes[0], lanes[1]), combine(lanes[2], lanes[3]));
  } else {
    typedef int32_t Half __attribute__((vector_size(sizeof(V) / 2)));
    Half halves[2];
    memcpy(halves, &lanes, sizeof lanes);
    return reduce_ints(combine(halves[0], halves[1]), combine);
  }
}
