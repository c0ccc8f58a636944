// A packed weight, and what every matmul does with its sums: scale, bias, activation and residual.
#pragma once

#include <cmath>

#include "panels.h"

enum Activation : i64 { NONE, GELU_TANH, RELU2, SOFTCAP, SWIGLU, GEGLU_TANH, CLAMPED_SWIGLU, LIMITED_SWIGLU };
enum ValueType : i64 { UNQUANTIZED = -1, INT8, INT4, FP8_E4M3, FP8_E5M2, FP4_E2M1 };
enum ScaleType : i64 { SCALE_FLOAT32, SCALE_FLOAT16, SCALE_BFLOAT16, SCALE_E4M3, SCALE_E8M0 };

// A linear layer, or the first of a stack of them. `weight_arguments` in ../packing.py fills it.
struct PackedWeight {
  const char* values;        // panels
  const float* bias;         // in panel order, or null
  const float* scale;        // in the order of the weight's rows, or null
  const char* group_scales;  // (panel, group, half, lane), or null
  const int8_t* zeros;       // the same
  const char* escapes;       // of compressed panels, or null: see compressed_panels.h
  i64 depth, width;          // in_features and out_features
  i64 panel_bytes, escape_bytes;
  Dtype dtype;  // of the values or, if those are quantized, the type that they are dequantized to
  Activation activation;
  double limit, alpha;
  ValueType value_type;
  ScaleType scale_type;
  i64 group_size;        // inputs that share a scale. With row scales alone, it covers the whole depth.
  i64 input_group_size;  // of inputs that are rounded to int8, or 0 if they are not
  i64 has_int8_dot;      // whether to use the processor's instruction for that: see int8_dot.h

  bool gated() const { return activation >= SWIGLU; }
  i64 panels() const { return ceil_div(width, gated() ? W : 2 * W); }
  const char* panel(i64 index) const { return values + index * panel_bytes; }
  i64 groups() const { return ceil_div(depth, group_size); }
  i64 scale_bytes() const { return scale_type == SCALE_FLOAT32 ? 4 : scale_type < SCALE_E4M3 ? 2 : 1; }

  // One weight of a stack.
  PackedWeight operator[](i64 index) const {
    PackedWeight one = *this;
    const i64 columns_before = index * panels() * 2 * W;
    one.values = panel(index * panels());
    if (bias) one.bias += columns_before;
    if (scale) one.scale += index * width * (gated() ? 2 : 1);
    if (group_scales) one.group_scales += columns_before * groups() * scale_bytes();
    if (zeros) one.zeros += columns_before * groups();
    if (escapes) one.escapes += index * escape_bytes;
    return one;
  }
};

INLINE Vec gelu_tanh(Vec x) { return x * sigmoid(x * madd(x * x, splat(0.0713548163f), splat(1.5957691216f))); }

// A weight, and where its products go.
struct Epilogue : PackedWeight {
  const float* residual;
  float* out;

  // Asks for the cache lines that `finish` will touch. A long prompt's do not fit in the core's cache.
  INLINE void fetch_outputs(i64 row, int count, i64 panel) const {
    const i64 columns = gated() ? W : 2 * W;
    for (i64 r = row; r < row + count; r++)
      for (i64 at = r * width + panel * columns, end = at + columns; at < end; at += 16) {
        __builtin_prefetch(out + at, 1);
        if (residual) __builtin_prefetch(residual + at);
      }
  }

  // Writes `count` rows of a panel's outputs. A row's two vectors of sums lie `stride` vectors before the next row's.
  __attribute__((noinline)) void finish(i64 row, int count, i64 panel, const Vec* sums, int stride) const {
    const i64 column = panel * (gated() ? W : 2 * W), left = width - column;
    Vec low_scale = splat(1), high_scale = splat(1);
    if (scale) {
      low_scale = load(scale + column, left);
      if (gated()) high_scale = load(scale + width + column, left);
      else if (left > W) high_scale = load(scale + column + W, left - W);
    }
    for (int r = 0; r < count; r++) {
      Vec low = sums[r * stride] * low_scale, high = sums[r * stride + 1] * high_scale;
      if (bias) low += load(bias + panel * 2 * W), high += load(bias + panel * 2 * W + W);
      if (gated()) {
        emit(row + r, column, activate(low, high));
      } else {
        emit(row + r, column, activate(low));
        emit(row + r, column + W, activate(high));
      }
    }
  }

  // The same for a register tile of R rows by panels that lie `apart` panels from each other.
  template <int R, int N>
  INLINE void finish_tile(i64 row, i64 panel, i64 apart, const Vec (&sums)[R][N]) const {
    Vec done[R][N];  // a copy, so that the loops of `finish` cannot push `sums` out of registers
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int n = 0; n < N; n++) done[r][n] = sums[r][n];
    for (int p = 0; p < N / 2; p++) finish(row, R, panel + p * apart, &done[0][2 * p], N);
  }

  INLINE Vec activate(Vec x) const {
    if (activation == NONE) return x;
    if (activation == RELU2) return x * vmax(Vec{}, x);
    return activation == GELU_TANH ? gelu_tanh(x) : softcap(x, limit);
  }

  INLINE Vec activate(Vec gate, Vec up) const {
    if (activation == SWIGLU) return gate * sigmoid(gate) * up;
    if (activation == GEGLU_TANH) return gelu_tanh(gate) * up;
    gate = vmin(splat(limit), gate);
    up = vmin(splat(limit), vmax(splat(-limit), up));
    if (activation == LIMITED_SWIGLU) return gate * sigmoid(gate) * up;
    return gate * sigmoid(gate * float(alpha)) * (up + 1.f);
  }

  INLINE void emit(i64 row, i64 column, Vec value) const {
    if (column >= width) return;
    if (residual) value += load(residual + row * width + column, width - column);
    store(out + row * width + column, value, width - column);
  }
};

// Cuts `count` rows into the fewest tiles of at most MOST, whose heights differ by at most one.
// Calls body(height as a constant, first row, tile's index).
template <int MOST, class Body>
INLINE void each_tile(i64 row, i64 count, Body body) {
  const uint32_t tiles = ceil_div(count, MOST), least = uint32_t(count) / tiles, taller = uint32_t(count) % tiles;
  for (i64 tile = 0; tile < tiles; row += least + (tile < taller), tile++)
    with_constant<MOST>(least + (tile < taller), [&](auto R) LAMBDA { body(R, row, tile); });
}
