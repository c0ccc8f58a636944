// bfloat16 panels in 12 bits a weight, with no bit lost. Decoding waits for memory, so it gains what the panels shrink.
//
// A weight's high byte is its sign and the top of its exponent, and nearly all weights of a matrix have one of 16 high
// bytes. So a step of a panel keeps its low bytes, and a 4-bit code for each high byte. The few steps with any other
// high byte are *escapes*: their high bytes are stored apart, and the step holds their index in place of codes.
#pragma once

#include <numeric>

#include "panels.h"

#if defined(NATIVE_AVX2)
constexpr bool COMPRESSES_PANELS = true;
#else
constexpr bool COMPRESSES_PANELS = PAIRED<Bfloat> && !HAS_MATRIX;
#endif

// A step is two inputs of a panel, which fill two vectors, its *halves*: see panels.h for what each of them holds.
constexpr int STEP_WEIGHTS = 4 * W;
constexpr i64 compressed_steps(i64 depth) { return (depth + 1) / 2; }

// One byte for each weight of a step.
typedef uint8_t StepBytes __attribute__((vector_size(STEP_WEIGHTS)));

// Where the low or the high byte of a half's weight stands, so that the fewest instructions join the two.
constexpr int byte_place(int half, int index, bool is_high) {
#if defined(NATIVE_AVX2)
  return index / 8 * 16 + half * 8 + index % 8;  // for an interleave
#else
  return 2 * index + (half != is_high);  // for a mask or a shift
#endif
}

struct CompressedStep {
  static constexpr uint64_t ESCAPE_MARK = ~uint64_t{};

  uint8_t low[STEP_WEIGHTS];
  uint8_t codes[STEP_WEIGHTS / 2];  // or the mark and then the index

  INLINE bool is_escape() const { return read<uint64_t>(codes) == ESCAPE_MARK; }

  // `escapes` starts with the table of the 16 high bytes, repeated to fill a vector.
  INLINE void expand(const StepBytes* escapes, StepBytes table, Bits (&halves)[2]) const {
    TwiceHalves high;
    if (__builtin_expect(is_escape(), false)) {
      const StepBytes* escape = escapes + read<uint64_t>(codes + sizeof ESCAPE_MARK);
      __builtin_prefetch(escape + 1), __builtin_prefetch(escape + 2);  // they are used in order
      high = read<TwiceHalves>(escape);
    } else {
      high = (TwiceHalves)look_up(table);
    }
    const TwiceHalves lows = read<TwiceHalves>(low);
#if defined(NATIVE_AVX2)
    halves[0] = (Bits)_mm256_unpacklo_epi8((__m256i)lows, (__m256i)high);
    halves[1] = (Bits)_mm256_unpackhi_epi8((__m256i)lows, (__m256i)high);
#else
    halves[0] = (Bits)((lows & 0x00ff) | (high & 0xff00));
    halves[1] = (Bits)(lows >> 8 | high << 8);
#endif
  }

 private:
  // The low nibbles of `codes` are for the first places, and the high nibbles for the rest.
  INLINE StepBytes look_up(StepBytes table) const {
#if defined(NATIVE_AVX512)
    const __m512i twice = _mm512_broadcast_i64x4(read<__m256i>(codes));
    const StepBytes places = (StepBytes)_mm512_mask_srli_epi32(twice, 0xff00, twice, 4) & 15;
    return (StepBytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)places);
#elif defined(NATIVE_AVX2)
    const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(codes));
    const StepBytes places = (StepBytes)_mm256_srlv_epi64(twice, _mm256_set_epi64x(4, 4, 0, 0)) & 15;
    return (StepBytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
#else
    uint8_t high[STEP_WEIGHTS];
    for (int i = 0; i < STEP_WEIGHTS / 2; i++)
      high[i] = table[codes[i] & 15], high[i + STEP_WEIGHTS / 2] = table[codes[i] >> 4];
    return read<StepBytes>(high);
#endif
  }
};

// Writes the 16 commonest high bytes to `table`, from a sample of the weights.
inline void choose_high_bytes(const uint16_t* weights, i64 count, uint8_t* table) {
  constexpr i64 SAMPLE_STRIDE = 7;
  i64 counts[256] = {};
  for (i64 i = 0; i < count; i += SAMPLE_STRIDE) counts[weights[i] >> 8]++;
  uint8_t bytes[256];
  std::iota(bytes, bytes + 256, 0);
  std::stable_sort(bytes, bytes + 256, [&](uint8_t a, uint8_t b) { return counts[a] > counts[b]; });
  for (int i = 0; i < STEP_WEIGHTS; i++) table[i] = bytes[i % 16];
}

// Compresses `count` steps. `escapes` has room for the table and for every step. Returns how many entries it has used.
EXPORT i64 pd_compress_panels(const uint16_t* weights, i64 count, CompressedStep* steps, uint8_t* escapes) {
  constexpr uint8_t NO_CODE = 16;
  constexpr int HALF = STEP_WEIGHTS / 2;
  choose_high_bytes(weights, count * STEP_WEIGHTS, escapes);
  uint8_t code_of[256];
  std::fill_n(code_of, 256, NO_CODE);
  for (int code = 0; code < 16; code++) code_of[escapes[code]] = code;

  uint64_t used = 1;
  for (CompressedStep* step = steps; step < steps + count; step++, weights += STEP_WEIGHTS) {
    uint8_t high[STEP_WEIGHTS], all_codes = 0;
    for (int i = 0; i < HALF; i++)
      UNROLL for (int half = 0; half < 2; half++) {
        step->low[byte_place(half, i, false)] = weights[half * HALF + i];
        high[byte_place(half, i, true)] = weights[half * HALF + i] >> 8;
      }
    for (int i = 0; i < HALF; i++) {
      const uint8_t first = code_of[high[i]], second = code_of[high[HALF + i]];
      step->codes[i] = first | second << 4;
      all_codes |= first | second;
    }
    if (all_codes & NO_CODE || step->is_escape()) {  // codes that look like the mark must escape too
      const uint64_t mark_and_index[] = {CompressedStep::ESCAPE_MARK, used};
      memcpy(step->codes, mark_and_index, std::min(sizeof mark_and_index, sizeof step->codes));
      memcpy(escapes + used++ * STEP_WEIGHTS, high, STEP_WEIGHTS);
    }
  }
  return used;
}
