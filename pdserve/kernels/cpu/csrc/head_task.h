// What both kinds of attention share: a task's rows, its walk through the pages, and its running softmax.
//
// Keys are taken in blocks that start at multiples of BLOCK, whatever the page size or chunk.
// A masked key adds exactly nothing, so a query's result is the same alone or inside any tile.
#pragma once

#include <cmath>

#include "threads.h"
#include "tile.h"

constexpr i64 BLOCK = 128;

struct Attention {
  const i64* sequences;
  const float* q;
  const void* pool;  // (page, head, key or value, token, dim)
  const int32_t *starts, *lengths, *page_starts, *pages;
  float* out;
  i64 heads, kv_heads, dim, page_size, window;
  Dtype dtype;
  double scale, softcap;
  const float *sinks, *gate;
  i64 rounded;  // only with MATRIX, and a 16-bit pool
};

// A run of one sequence's tokens, with every query head that reads one KV head.
template <class T>
class HeadTask {
 protected:
  // Its memory has room for whole tiles of `tall` rows and `wide` dimensions.
  HeadTask(const Attention& op, i64 sequence, i64 head, i64 token, i64 tokens, i64 wide, i64 tall)
      : op(op), head(head), token(token), group(op.heads / op.kv_heads), rows(tokens * group),
        dim(op.dim), padded(round_up(op.dim, wide)), page_start(op.page_starts[sequence]),
        position(op.lengths[sequence] - (op.starts[sequence + 1] - token)),
        begin(first_key(0)), end(position + tokens) {
    const i64 height = round_up(rows, tall), floats = height * (2 * padded + W) + round_up(rows, W) + tall * BLOCK;
    queries = reinterpret_cast<float*>(scratch(floats * sizeof(float) + 2 * padded * BLOCK * sizeof(T)));
    results = queries + height * padded;
    totals = results + height * padded;
    peaks = totals + height * W;
    scores = peaks + round_up(rows, W);
    transposed = reinterpret_cast<T*>(queries + floats);
    padded_values = transposed + padded * BLOCK;
  }

  // Runs `body` with `keys` set for each block, then writes the output.
  template <class Body>
  INLINE void each_block(Body body) {
    std::fill_n(results, rows * padded, 0.f), std::fill_n(totals, rows * W, 0.f);
    std::fill_n(peaks, rows, -1e30f);
    if (op.sinks)
      for (i64 row = 0; row < rows; row++)
        peaks[row] = op.sinks[head * group + row % group] * LOG2_E, totals[row * W] = 1;

    locate(begin / BLOCK * BLOCK, next_keys);
    for (const T* key : next_keys)
      for (i64 d = 0; d < dim; d += LINE) __builtin_prefetch(key + d);
    for (block = begin / BLOCK * BLOCK; block < end; block += BLOCK) {
      std::copy_n(next_keys, BLOCK, keys);
      if (block + BLOCK < end) locate(block + BLOCK, next_keys);
      body();
    }
    for (i64 row = 0; row < rows; row++) {
      const float inverse = 1.f / sum(load(totals + row * W));
      const i64 at = offset(row);
      for (i64 i = 0; i < dim; i += W) {
        Vec result = load(results + row * padded + i) * inverse;
        if (op.gate) result *= sigmoid(load(op.gate + at + i, dim - i));
        store(op.out + at + i, result, dim - i);
      }
    }
  }

  i64 offset(i64 row) const { return ((token + row / group) * op.heads + head * group + row % group) * dim; }
  i64 key_end(i64 row) const { return position + uint32_t(row) / uint32_t(group) + 1; }
  i64 first_key(i64 row) const { return op.window ? std::max<i64>(0, key_end(row) - op.window) : 0; }
  i64 in_block(i64 key) const { return std::clamp<i64>(key - block, 0, BLOCK); }

  // Where each key of a block lies. Keys that no query sees repeat a neighbour, to be masked.
  void locate(i64 start, const T** table) const {
    const i64 from = std::max(begin, start), to = std::min(end, start + BLOCK), size = 2 * op.page_size * dim;
    for (i64 key = from, page = from / op.page_size, slot = from % op.page_size; key < to; page++, slot = 0) {
      const T* base = static_cast<const T*>(op.pool) + (op.pages[page_start + page] * op.kv_heads + head) * size;
      for (; slot < op.page_size && key < to; slot++, key++) table[key - start] = base + slot * dim;
    }
    std::fill(table, table + (from - start), table[from - start]);
    std::fill(table + (to - start), table + BLOCK, table[to - start - 1]);
  }

  // Caps a row's scores, if the model does, at a limit that is in their own units. Then masks them.
  INLINE void confine(i64 row, float* score, i64 from, i64 to, float limit) const {
    if (op.softcap)
      for (i64 key = from; key < to; key += W) store(score + key, softcap(load(score + key), limit));
    for (i64 key = from, seen = in_block(first_key(row)); key < seen; key++) score[key] = -INFINITY;
    for (i64 key = std::max(from, in_block(key_end(row))); key < to; key++) score[key] = -INFINITY;
  }

  // Rescales what the earlier blocks gave.
  INLINE void raise_peak(i64 row, float peak) {
    const Vec shrink = exp2(splat(peaks[row] - peak));
    float* result = results + row * padded;
    for (i64 i = 0; i < padded; i += W) store(result + i, load(result + i) * shrink);
    store(totals + row * W, load(totals + row * W) * shrink);
    peaks[row] = peak;
  }

  static constexpr i64 LINE = 64 / sizeof(T);
  const Attention& op;
  const i64 head, token, group, rows, dim, padded;
  const i64 page_start;
  const i64 position, begin, end;  // of the first query; the keys that any query sees
  i64 block = 0;
  float *queries, *results, *totals, *peaks, *scores;
  T *transposed, *padded_values;
  const T *keys[BLOCK], *next_keys[BLOCK];
};
