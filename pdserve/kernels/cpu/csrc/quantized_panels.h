// How quantized weights are packed. As in panels.h, a panel is two halves of W output columns.
//
// Zeros pad the depth to a multiple of 32. A *step* is some neighbouring inputs of both halves:
//
//   INT8        (half, lane, 4 inputs), each value plus 128
//   INT4, FP4   (lane, 4 inputs), with the first half in the low four bits of each byte
//   FP8         (half, lane, 2 inputs), so that a shift or a mask makes each 16-bit word a float16
#pragma once

#include "int8_dot.h"
#include "packed_weight.h"

constexpr bool is_fp8(ValueType type) { return type == FP8_E4M3 || type == FP8_E5M2; }
constexpr i64 step_inputs(ValueType type) { return is_fp8(type) ? 2 : 4; }
constexpr i64 step_bytes(ValueType type) { return type == INT8 ? 8 * W : 4 * W; }

// Decoding gives FP4 twice its value, which is an integer, and E4M3 a 256th. This makes up for that.
constexpr float decoded_unit(ValueType type) {
  return type == FP4_E2M1 ? 0.5f : type == FP8_E4M3 ? E4M3_TO_F16_DIVISOR : 1.f;
}

template <ValueType V>
using ValueConstant = std::integral_constant<ValueType, V>;

// Calls body with the type, which is not FP8, as a constant.
template <class Body>
INLINE void with_integer_type(ValueType type, Body body) {
  if (type == INT8) body(ValueConstant<INT8>{});
  else if (type == INT4) body(ValueConstant<INT4>{});
  else body(ValueConstant<FP4_E2M1>{});
}

template <class Body>
INLINE void with_value_type(ValueType type, Body body) {
  if (type == FP8_E4M3) body(ValueConstant<FP8_E4M3>{});
  else if (type == FP8_E5M2) body(ValueConstant<FP8_E5M2>{});
  else with_integer_type(type, body);
}

// What `integer_half` adds to each value to make it unsigned. INT4's are so already.
constexpr int unsigned_bias(ValueType type) { return type == INT8 ? 128 : type == FP4_E2M1 ? 12 : 0; }
constexpr int default_zero(ValueType type) { return type == INT4 ? 8 : 0; }

// One half of a step as bytes: four inputs in each lane.
template <ValueType V, bool UNSIGNED>
INLINE Bytes integer_half(const char* step, int half) {
  if constexpr (V == INT8) return (Bytes)(read<Bits>(step + half * 4 * W) ^ (UNSIGNED ? 0 : 0x80808080));
  const Bytes nibbles = (Bytes)(read<Bits>(step) >> 4 * half & 0x0f0f0f0f);
  if constexpr (V == INT4) return nibbles;
  static constexpr int8_t DOUBLED[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr int8_t BIASED[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  return look_up(UNSIGNED ? BIASED : DOUBLED, nibbles);
}

// The FP8 numbers in the high bytes of W 16-bit words. E4M3 has one exponent bit less than float16, so it moves down
// by one. That is exact, for subnormal numbers too.
template <ValueType V>
INLINE Vec fp8_of_high_bytes(Halves words) {
  typedef int16_t Signed __attribute__((vector_size(2 * W)));
  const Halves bits = V == FP8_E5M2 ? words & 0xff00 : (Halves)((Signed)words >> 1) & 0xbf80;
  f16 numbers[W];
  memcpy(numbers, &bits, sizeof bits);
  return load(numbers);
}

template <class Byte>
INLINE Ints load_bytes(const Byte* from) {
  typedef Byte LaneBytes __attribute__((vector_size(W)));
#if defined(NATIVE_AVX512)
  const __m128i bytes = read<__m128i>(from);
  return (Ints)(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(NATIVE_AVX2)
  const __m128i bytes = _mm_cvtsi64_si128(read<i64>(from));
  return (Ints)(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  return __builtin_convertvector(read<LaneBytes>(from), Ints);
#endif
}

// For both halves of a panel, what turns one group's decoded values into weights.
struct GroupScale {
  Vec scale[2];
  Ints zero[2];
};

// Reads the scales and zeros of a panel's groups.
class PanelScales {
 public:
  static constexpr i64 LEAD = 4096;  // bytes that are fetched ahead

  PanelScales(const PackedWeight& weight, i64 groups, i64 panel)
      : weight(weight), first(panel * groups * 2 * W), scale_bytes(weight.scale_bytes()) {}

  INLINE Vec scale(i64 group, int half) const {
    const float unit = decoded_unit(weight.value_type);
    if (!weight.group_scales) return splat(unit);
    const char* from = weight.group_scales + index(group, half) * scale_bytes;
    __builtin_prefetch(from + LEAD);
    return load_scales(from) * unit;
  }

  INLINE Ints zero(i64 group, int half) const {
    if (!weight.zeros) return Ints{} + default_zero(weight.value_type);
    __builtin_prefetch(weight.zeros + index(group, half) + LEAD);
    return load_bytes(weight.zeros + index(group, half));
  }

  INLINE GroupScale operator[](i64 group) const {
    return {{scale(group, 0), scale(group, 1)}, {zero(group, 0), zero(group, 1)}};
  }

 private:
  i64 index(i64 group, int half) const { return first + (2 * group + half) * W; }

  INLINE Vec load_scales(const char* from) const {
    if (weight.scale_type == SCALE_FLOAT16) return load(reinterpret_cast<const f16*>(from));
    if (weight.scale_type == SCALE_BFLOAT16) return load(reinterpret_cast<const bf16*>(from));
    if (weight.scale_type == SCALE_FLOAT32) return load(reinterpret_cast<const float*>(from));
    if (weight.scale_type == SCALE_E4M3) return load(reinterpret_cast<const e4m3*>(from));
    return (Vec)(load_bytes(reinterpret_cast<const uint8_t*>(from)) << 23);
  }

  const PackedWeight& weight;
  const i64 first, scale_bytes;
};

// The weights of one half and one input of a step, before their row scales.
template <ValueType V>
INLINE Vec dequantize(const char* step, int half, int input, const GroupScale& group) {
  if constexpr (is_fp8(V)) {
    const Halves words = read<Halves>(step + half * 2 * W);
    return fp8_of_high_bytes<V>(input ? words : words << 8) * group.scale[half];
  } else {
    const Ints values = (Ints)((Bits)integer_half<V, false>(step, half) << (24 - 8 * input)) >> 24;
    return __builtin_convertvector(values - group.zero[half], Vec) * group.scale[half];
  }
}

// Calls body(k, step, its group's scales) for the steps of a panel that begin at the inputs k below `depth`.
template <ValueType V, class Body>
INLINE void each_step(const PackedWeight& weight, i64 panel, i64 depth, Body body) {
  const i64 groups = weight.groups();
  const PanelScales scales(weight, groups, panel);
  const char* step = weight.panel(panel);
  for (i64 group = 0, k = 0; group < groups; group++) {
    const GroupScale scale = scales[group];
    const i64 end = group + 1 < groups ? k + weight.group_size : depth;  // the padding counts as the last group's
    for (; k < end; k += step_inputs(V), step += step_bytes(V)) body(k, step, scale);
  }
}
