// Products with packed weights, and row look-ups in the same weights.
//
// There are four matmul classes. Each is made from the input rows, which it rounds and lays out as it needs, and has:
//
//   multiply(op, row, count, from, to)   those rows by the panels from `from` to `to`, on the calling thread
//   TALLEST_TILE                         the most rows that it multiplies at once
//   FEW_ROWS                             up to so many rows, it waits for memory and not for arithmetic
//   rows_in_cache(depth)                 so many rows stay in the second-level cache while the panels pass
#pragma once

#include "compressed_matmul.h"
#include "dense_matmul.h"
#include "dequantizing_matmul.h"
#include "integer_matmul.h"

// Calls body with the matmul for this weight and these rows.
template <class Body>
void with_matmul(Threads& threads, const PackedWeight& weight, const float* x, i64 rows, Body body) {
  if constexpr (COMPRESSES_PANELS)
    if (weight.escapes) return body(CompressedMatmul<Bfloat>(threads, weight, x, rows));
  if (weight.value_type == UNQUANTIZED)
    return with_weight_type(weight.dtype, [&](auto type) {
      body(DenseMatmul<decltype(type)>(threads, weight, x, rows));
    });
  if (weight.input_group_size) return body(IntegerMatmul(threads, weight, x, rows));
  if constexpr (PAIRED<Bfloat>)
    if (weight.dtype == BFLOAT16) return body(DequantizingMatmul<Bfloat>(threads, weight, x, rows));
  body(DequantizingMatmul<float>(threads, weight, x, rows));
}

// The first row of a block, when `count` rows are cut into `blocks` of whole tiles.
template <class Matmul>
i64 block_start(const Matmul&, i64 count, i64 blocks, i64 index) {
  return std::min(count, cut(ceil_div(count, Matmul::TALLEST_TILE), blocks, index) * Matmul::TALLEST_TILE);
}

struct Linear {
  const i64* rows;
  const float* x;
  Epilogue op;
};

EXPORT void pd_linear(Threads& threads, const Linear& linear) {
  const Epilogue& op = linear.op;
  const i64 count = *linear.rows, panels = op.panels();
  with_matmul(threads, op, linear.x, count, [&](const auto& matmul) {
    if (count <= matmul.FEW_ROWS) {
      const i64 parts = std::min(panels, threads.count() * ceil_div(panels * op.depth, threads.count() << 17));
      return threads.share(count ? parts : 0, [&](i64 part) {
        matmul.multiply(op, 0, count, cut(panels, parts, part), cut(panels, parts, part + 1));
      });
    }
    const i64 blocks = ceil_div(count, matmul.rows_in_cache(op.depth));
    const i64 tasks = threads.count() * (blocks > 1 ? 32 : count > 24 ? 6 : 2);
    const i64 parts = std::min(panels, ceil_div(tasks, blocks));
    threads.share(blocks * parts, [&](i64 task) {
      const i64 block = task / parts, part = task % parts;
      const i64 row = block_start(matmul, count, blocks, block), end = block_start(matmul, count, blocks, block + 1);
      matmul.multiply(op, row, end - row, cut(panels, parts, part), cut(panels, parts, part + 1));
    });
  });
}

struct Embed {
  const i64* rows;
  const int32_t* ids;
  const float* residual;
  float* out;
  PackedWeight weight;
  i64 first;
  double scale;
};

// Calls body(k, value) for each input of one row of a weight.
template <class Body>
void each_in_row(const PackedWeight& weight, i64 row, Body body) {
  const i64 panel = row / (2 * W), half = row / W % 2, lane = row % W;
  if (COMPRESSES_PANELS && weight.escapes)
    return each_expanded_step<1>(weight, panel, 0, 0, [&](i64 pair, int, const Bits (&halves)[2]) {
      for (i64 k = 2 * pair; k < std::min(weight.depth, 2 * pair + 2); k++)
        body(k, upcast_step(halves, k % 2, half)[lane]);
    });
  if (weight.value_type == UNQUANTIZED)
    return with_weight_type(weight.dtype, [&](auto type) {
      using T = decltype(type);
      const T* values = reinterpret_cast<const T*>(weight.panel(panel));
      for (i64 k = 0; k < weight.depth; k++)
        if constexpr (PAIRED<T>) body(k, ((Vec)(load_half(values + k / 2 * 2 * W, half) >> k % 2 * 16 << 16))[lane]);
        else body(k, load_half(values + k * 2 * W, half)[lane]);
    });
  const float row_scale = weight.scale ? weight.scale[row] : 1.f;
  with_value_type(weight.value_type, [&](auto type) {
    constexpr ValueType V = type();
    each_step<V>(weight, panel, weight.depth, [&](i64 k, const char* step, const GroupScale& group) {
      for (int input = 0; input < step_inputs(V) && k + input < weight.depth; input++)
        body(k + input, dequantize<V>(step, half, input, group)[lane] * row_scale);
    });
  });
}

EXPORT void pd_embed(Threads& threads, const Embed& op) {
  const i64 depth = op.weight.depth;
  threads.rows(*op.rows, depth * 8, [&](i64 row) {
    const i64 id = op.ids[row] - op.first;
    float* out = op.out + row * depth;
    if (op.residual) std::copy_n(op.residual + row * depth, depth, out);
    else std::fill_n(out, depth, 0.f);
    if (id < 0 || id >= op.weight.width) return;
    each_in_row(op.weight, id, [out, scale = float(op.scale)](i64 k, float value) { out[k] += value * scale; });
  });
}
